// Finishes the Gaussian smoothing of series that are smooth along x, and sums their squares over time.
//
// One thread a patch of DEPTH planes and ROWS rows at one x, so a warp reads neighbouring quads. It goes through the
// planes with a window of them in registers. The grid's second axis is the permutation.
// Defines: THREADS, DEPTH, ROWS, REACH_Y, REACH_Z, STEPS.
#include "quads.cuh"

struct Smoothing {
  int planes, plane, row;  // the box's depth, and its strides in cells
  float y[REACH_Y + 1], z[REACH_Z + 1];
};

// Calls use(plane, row, smoothed quad) for each cell of the patch that starts at `corner`, in the box's plane `top`.
template <class Use>
__device__ __forceinline__ void smooth_patch(const float4* __restrict__ corner, int top, const Smoothing& g, Use use) {
  float4 window[ROWS][2 * REACH_Z + 1] = {};
#pragma unroll
  for (int z = -REACH_Z; z < DEPTH + REACH_Z; ++z) {
    float4 fresh[ROWS] = {};
    if (top + z >= 0 && top + z < g.planes) {
#pragma unroll(REACH_Y <= 6 ? 2 * REACH_Y + ROWS : 1)
      for (int y = -REACH_Y; y < ROWS + REACH_Y; ++y) {
        const float4 quad = corner[z * g.plane + y * g.row];
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
          if (abs(y - r) <= REACH_Y) fresh[r] = fresh[r] + g.y[abs(y - r)] * quad;
      }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
#pragma unroll
      for (int i = 0; i < 2 * REACH_Z; ++i) window[r][i] = window[r][i + 1];
      window[r][2 * REACH_Z] = fresh[r];
      if (z < REACH_Z) continue;
      float4 smooth = g.z[0] * window[r][REACH_Z];
#pragma unroll
      for (int d = 1; d <= REACH_Z; ++d) smooth = smooth + g.z[d] * (window[r][REACH_Z - d] + window[r][REACH_Z + d]);
      use(z - REACH_Z, r, smooth);
    }
  }
}

// `squares` is (1 or 3, permutations, voxels): the squares, the squared steps, and the last frame so far.
// `links` has a 1 for each frame that follows another of its run.
extern "C" __global__ void __launch_bounds__(THREADS) sum_squares(
    const float4* __restrict__ series, int quads_kept, int quads, int cells, const int* __restrict__ corners,
    int patches, const int* __restrict__ voxel_of, Smoothing g, const float4* __restrict__ links, bool adds,
    float* __restrict__ squares, int voxels) {
  const int patch = blockIdx.x * THREADS + threadIdx.x;
  if (patch >= patches) return;
  const int corner = corners[patch];
  const size_t stride = size_t(gridDim.y) * voxels;
  squares += size_t(blockIdx.y) * voxels;
  float sums[DEPTH][ROWS][1 + 2 * STEPS] = {};
  const auto each_sum = [&](auto act) {
#pragma unroll
    for (int i = 0; i < DEPTH * ROWS; ++i) {
      const int voxel = voxel_of[corner + i / ROWS * g.plane + i % ROWS * g.row];
#pragma unroll
      for (int k = 0; k <= 2 * STEPS; ++k)
        if (voxel >= 0) act(sums[i / ROWS][i % ROWS][k], squares[k * stride + voxel]);
    }
  };
  if (adds) each_sum([](float& own, float& kept) { own = kept; });
  series += size_t(blockIdx.y) * quads_kept * cells + corner;
  for (int quad = 0; quad < quads; ++quad, series += cells) {
    const float4 link = links[quad];
    smooth_patch(series, corner / g.plane, g, [&](int z, int r, float4 v) {
      float* sum = sums[z][r];
      sum[0] = add_dot(sum[0], v, v);
#if STEPS
      const float4 step =
          make_float4(link.x * (v.x - sum[2]), link.y * (v.y - v.x), link.z * (v.z - v.y), link.w * (v.w - v.z));
      sum[1] = add_dot(sum[1], step, step), sum[2] = v.w;
#endif
    });
  }
  each_sum([](float& own, float& kept) { kept = own; });
}

// Smooths the quads themselves, the grid's third axis, into (frames, permutations, voxels).
extern "C" __global__ void __launch_bounds__(THREADS) filter_frames(
    const float4* __restrict__ series, int cells, const int* __restrict__ corners, int patches,
    const int* __restrict__ voxel_of, Smoothing g, float* __restrict__ out, int voxels) {
  const int patch = blockIdx.x * THREADS + threadIdx.x;
  if (patch >= patches) return;
  const int corner = corners[patch];
  const size_t stride = size_t(gridDim.y) * voxels;
  series += (size_t(blockIdx.y) * gridDim.z + blockIdx.z) * cells + corner;
  out += 4 * blockIdx.z * stride + size_t(blockIdx.y) * voxels;
  smooth_patch(series, corner / g.plane, g, [&](int z, int r, float4 v) {
    const int voxel = voxel_of[corner + z * g.plane + r * g.row];
    if (voxel >= 0) unpack(v, out + voxel, stride);
  });
}
