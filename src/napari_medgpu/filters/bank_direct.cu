// Direct convolution with GROUP kernels at once.
//
// A block computes SIDE x SIDE voxels of one slice. It goes through the kernel in chunks of `rows` x TAPS taps of one
// (t, z), holding those weights and the voxels under them in shared memory. A thread keeps RUN neighbours along x for
// every kernel in registers, so that a row of a chunk costs it a few 16-byte loads for RUN x TAPS x GROUP products.
#include "bank.cuh"

constexpr int RUN = 8, THREADS = SIDE * SIDE / RUN;
constexpr int WINDOW = (RUN + TAPS + 2) / 4;    // float4s that a thread reads from a row
constexpr int WIDTH = (SIDE + TAPS + 2) / 4;    // and that a block does
constexpr int PITCH = WIDTH | 1;                // odd, so that two rows' runs fall into different banks
constexpr int WEIGHTS = (TAPS * GROUP + 3) / 4;  // float4s in a row of a chunk

template <int COUNT> __device__ inline void read(const float4* from, float* into) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const float4 four = from[i];
    into[4 * i] = four.x, into[4 * i + 1] = four.y, into[4 * i + 2] = four.z, into[4 * i + 3] = four.w;
  }
}

// `weights` are (groups, t, z, chunks along y, chunks along x, rows, WEIGHTS), the kernel varying fastest in a row.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
direct(const float4* __restrict__ planes, const int* __restrict__ at_t, const int* __restrict__ at_z,
       const float4* __restrict__ weights, float* __restrict__ out, Layout l, int rows, int kernels, int first_block) {
  __shared__ float4 voxels[(SIDE + MOST_TAPS - 1) * PITCH], chunk[MOST_TAPS * WEIGHTS];
  // z varies fastest between blocks, so that those in flight find each other's voxels in the L2 cache.
  int rest = first_block + blockIdx.x;
  const int z = rest % l.size[1];
  rest /= l.size[1];
  const int t = rest % l.size[0];
  rest /= l.size[0];
  const int across = (l.size[3] + SIDE - 1) / SIDE, left = rest % across * SIDE, top = rest / across * SIDE;
  const int x = threadIdx.x % (SIDE / RUN) * RUN, y = threadIdx.x / (SIDE / RUN), stride = l.planes[3] / 4;
  const bool has_work = top + y < l.size[2] && left + x < l.size[3];
  weights += (size_t)blockIdx.y * l.taps[0] * l.taps[1] * l.taps[2] * (l.taps[3] / TAPS) * WEIGHTS;

  float sums[GROUP][RUN] = {};
  for (int a = 0; a < l.taps[0]; ++a)
    for (int b = 0; b < l.taps[1]; ++b) {
      const float4* plane = planes + l.plane(at_t[t + a], at_z[z + b]) * l.planes[2] * stride;
      for (int c = 0; c < l.taps[2]; c += rows)
        for (int d = 0; d < l.taps[3]; d += TAPS, weights += rows * WEIGHTS) {
          __syncthreads();
          for (int i = threadIdx.x; i < rows * WEIGHTS; i += THREADS) chunk[i] = weights[i];
#pragma unroll
          for (int i = threadIdx.x; i < (SIDE + MOST_TAPS - 1) * WIDTH; i += THREADS) {
            const int row = top + c + i / WIDTH, column = (left + d) / 4 + i % WIDTH;
            const bool needed = i < (SIDE + rows - 1) * WIDTH && row < l.planes[2] && column < stride;
            voxels[i / WIDTH * PITCH + i % WIDTH] = needed ? plane[row * stride + column] : make_float4(0, 0, 0, 0);
          }
          __syncthreads();
          if (!has_work) continue;
          for (int row = 0; row < rows; ++row) {
            float window[4 * WINDOW], w[4 * WEIGHTS];
            read<WINDOW>(voxels + (y + row) * PITCH + x / 4, window);
            read<WEIGHTS>(chunk + row * WEIGHTS, w);
#pragma unroll
            for (int tap = 0; tap < TAPS; ++tap)
#pragma unroll
              for (int k = 0; k < GROUP; ++k)
#pragma unroll
                for (int i = 0; i < RUN; ++i) sums[k][i] += w[tap * GROUP + k] * window[tap + i];
          }
        }
    }

  if (!has_work) return;
#pragma unroll
  for (int k = 0; k < GROUP; ++k) {
    const int kernel = blockIdx.y * GROUP + k;
    float* into = out + l.place(kernel, t, z, top + y, left + x);
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      if (kernel < kernels && left + x + i < l.size[3]) into[i] = sums[k][i];
  }
}
