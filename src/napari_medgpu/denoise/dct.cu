// Adds the change that one grid of 4^DIMS blocks makes to the first result (see dct.py). No two blocks overlap.
// Four neighbouring threads share a block, one for each x, so a warp reads 32 neighbouring floats. The transform along x
// goes through shuffles, and the others stay in registers.
#include "device.cuh"

constexpr int VALUES = 1 << 2 * (DIMS - 1);  // for each thread
constexpr float NEAR = 0.6532814824f, FAR = 0.2705980501f;

struct Grid { int first[4], count[4]; };
struct Constants { float gain[4][4], trusted, doubted, weight; };

// The position of a thread's value `v` inside its block, along t, z or y.
__device__ constexpr int digit(int v, int axis) { return v >> 2 * (2 - axis) & 3; }

// The transform is a fold about the middle and then a turn of each pair. Both are symmetric, so the inverse swaps them.
__device__ inline void fold(float& a, float& b, float& c, float& d) {
  const float outer = a + d, inner = b + c;
  d = a - d, c = b - c, a = outer, b = inner;
}
__device__ inline void turn(float& a, float& b, float& c, float& d) {
  const float mean = 0.5f * (a + b), fast = FAR * d - NEAR * c;
  b = 0.5f * (a - b), d = NEAR * d + FAR * c, a = mean, c = fast;
}

template <bool INVERSE> __device__ inline void transform(float* values, int x) {
  const float sign = x < 2 ? 1.0f : -1.0f, other = x < 2 ? 0.5f : FAR;
  const float own = x == 0 ? 0.5f : x == 1 ? -0.5f : x == 2 ? -NEAR : NEAR;
#pragma unroll
  for (int v = 0; v < VALUES; ++v) {
    float value = values[v];
    if (!INVERSE) value = sign * value + __shfl_xor_sync(ALL_LANES, value, 3);
    value = own * value + other * __shfl_xor_sync(ALL_LANES, value, 1);
    if (INVERSE) value = sign * value + __shfl_xor_sync(ALL_LANES, value, 3);
    values[v] = value;
  }
#pragma unroll
  for (int axis = 0; axis < DIMS - 1; ++axis)
#pragma unroll
    for (int line = 0; line < VALUES / 4; ++line) {
      const int step = 1 << 2 * axis;
      float* p = values + line / step * 4 * step + line % step;
      if (!INVERSE) fold(p[0], p[step], p[2 * step], p[3 * step]);
      turn(p[0], p[step], p[2 * step], p[3 * step]);
      if (INVERSE) fold(p[0], p[step], p[2 * step], p[3 * step]);
    }
}

// Where a thread's values lie in one array.
struct Places {
  int along[3][4], x;

  __device__ Places(const int* table, int row_length, const int* corner) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
#pragma unroll
      for (int i = 0; i < 4; ++i) along[axis][i] = table[axis * row_length + corner[axis] + i];
    x = table[3 * row_length + corner[3]];
  }
  __device__ int of(int v) const { return along[0][digit(v, 0)] + along[1][digit(v, 1)] + along[2][digit(v, 2)] + x; }
  __device__ bool has(int v) const {
    return (along[0][digit(v, 0)] | along[1][digit(v, 1)] | along[2][digit(v, 2)] | x) >= 0;
  }
};

extern "C" __global__ void __launch_bounds__(128) shrink_blocks(
    const float* __restrict__ image, const float* __restrict__ variance, const float* __restrict__ first,
    const int* __restrict__ places, int row_length, Grid grid, Constants c, float* __restrict__ core) {
  const int x = threadIdx.x % 4;
  int block = blockIdx.x * (blockDim.x / 4) + threadIdx.x / 4, corner[4];
#pragma unroll
  for (int axis = 3; axis >= 0; --axis) {
    corner[axis] = grid.first[axis] + block % grid.count[axis] * (axis < 4 - DIMS ? 1 : 4);
    block /= grid.count[axis];
  }
  corner[3] += x;
  const bool is_spare = block > 0;  // it repeats a block, since the shuffles need the whole warp

  float kept[VALUES], removed[VALUES], gain = c.gain[3][0];
#pragma unroll
  for (int i = 1; i < 4; ++i) gain = x == i ? c.gain[3][i] : gain;
  const Places in_image(places, row_length, corner), in_first(places + 4 * row_length, row_length, corner);
  if (variance) {
    float sum = 0;
#pragma unroll
    for (int v = 0; v < VALUES; ++v) sum += variance[in_image.of(v)];
    sum += __shfl_xor_sync(ALL_LANES, sum, 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    gain *= rsqrtf(sum / (4 * VALUES));
  }
#pragma unroll
  for (int v = 0; v < VALUES; ++v) {
    kept[v] = first[in_first.of(v)];
    removed[v] = image[in_image.of(v)] - kept[v];
  }
  transform<false>(kept, x);
  transform<false>(removed, x);
#pragma unroll
  for (int v = 0; v < VALUES; ++v) {
    const float size = kept[v] * gain * (c.gain[0][digit(v, 0)] * c.gain[1][digit(v, 1)] * c.gain[2][digit(v, 2)]);
    const float power = fminf(size * size, 1e6f), q = power * power;
    kept[v] = removed[v] * __fdividef(q, q + c.trusted) - kept[v] * __fdividef(c.doubted, q + c.doubted);
  }
  if (x == 0) kept[0] = 0;  // the block's mean stays
  transform<true>(kept, x);

  const Places in_core(places + 8 * row_length, row_length, corner);
  if (is_spare) return;
  // No other thread adds to these voxels. An atomic addition only spares this one the wait for their values.
#pragma unroll
  for (int v = 0; v < VALUES; ++v)
    if (in_core.has(v)) atomicAdd(core + in_core.of(v), c.weight * kept[v]);
}
