// Addressing in a (t, z, y, x) tile, of which the last DIMS axes are filtered together.
#include "device.cuh"

constexpr int FIRST_AXIS = 4 - DIMS;

struct Region {
  int length[4];          // of the tile
  int start[4], stop[4];  // the box to fill
  int cyclic_axis;        // or -1

  __device__ int stride(int axis) const {
    return (axis < 3 ? length[3] : 1) * (axis < 2 ? length[2] : 1) * (axis < 1 ? length[1] : 1);
  }
  __device__ size_t voxels() const { return (size_t)length[0] * stride(0); }

  // The position inside the tile that `i` stands for. `mirrored` tells whether it is seen in a mirror.
  __device__ int fold(int axis, int i, bool& mirrored) const {
    const int n = length[axis];
    mirrored = false;
    while ((unsigned)i >= (unsigned)n) {  // more than once only on an axis shorter than the filter
      if (axis == cyclic_axis) {
        i += i < 0 ? n : -n;
      } else {
        i = (i < 0 ? -1 : 2 * n - 1) - i;
        mirrored = !mirrored;
      }
    }
    return i;
  }
  __device__ int fold(int axis, int i) const {
    bool mirrored;
    return fold(axis, i, mirrored);
  }
};

struct Taps { float along[4][13]; };

// Where a thread works. z varies fastest between blocks: neighbouring slices are then in flight together, and find
// each other's data in the L2 cache.
__device__ inline int thread_x(const Region& r) { return r.start[3] + blockIdx.z * blockDim.x + threadIdx.x; }
__device__ inline int thread_y(const Region& r) { return r.start[2] + blockIdx.y * blockDim.y + threadIdx.y; }
__device__ inline int thread_z(const Region& r, int run = 1) {
  return r.start[1] + (blockIdx.x * blockDim.z + threadIdx.z) * run;
}

// A filter over a stream of samples, with its partial sums in registers.
template <int R> struct Running {
  float sums[2 * R + 1] = {};
  // Takes the next sample, and returns the output that is centred R samples back.
  __device__ float push(float sample, const float* taps) {
#pragma unroll
    for (int k = 0; k < 2 * R; ++k) sums[k] = sums[k + 1] + taps[2 * R - k] * sample;
    sums[2 * R] = taps[0] * sample;
    return sums[0];
  }
};
