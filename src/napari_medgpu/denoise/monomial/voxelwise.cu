// The structure and control tensors of the monomial method, in DIMS dimensions. One thread a voxel; a field is
// (components, voxels), so a warp reads neighbouring floats.

constexpr int COMPONENTS = DIMS * (DIMS + 1) / 2;

struct Constants { float strongest, threshold, steepness, untouched; };  // see design.py

struct Symmetric {
  float upper[COMPONENTS];

  __device__ float& operator()(int i, int j) { return i > j ? at(j, i) : at(i, j); }
  __device__ float& at(int i, int j) { return upper[i * DIMS - i * (i + 1) / 2 + j]; }
};

#define EACH_PAIR(i, j) \
  _Pragma("unroll") for (int i = 0; i < DIMS; ++i) _Pragma("unroll") for (int j = 0; j < DIMS; ++j) if (j >= i)

// Of matrices that commute, so that it is symmetric too.
__device__ inline Symmetric operator*(Symmetric a, Symmetric b) {
  Symmetric product = {};
  EACH_PAIR(i, j) {
#pragma unroll
    for (int k = 0; k < DIMS; ++k) product(i, j) += a(i, k) * b(k, j);
  }
  return product;
}

// offset I + factor A
__device__ inline Symmetric affine(float offset, float factor, Symmetric a) {
  EACH_PAIR(i, j) a(i, j) = factor * a(i, j) + (i == j ? offset : 0);
  return a;
}

__device__ inline Symmetric eighth_power(Symmetric a) {
  a = a * a;
  a = a * a;
  return a * a;
}

// The sum of a_ij b_ij over the whole matrix.
__device__ inline float inner(Symmetric a, Symmetric b) {
  float sum = 0;
  EACH_PAIR(i, j) sum += (i == j ? 1 : 2) * a(i, j) * b(i, j);
  return sum;
}

__device__ inline Symmetric load(const float* field, size_t voxels) {
  Symmetric a;
#pragma unroll
  for (int c = 0; c < COMPONENTS; ++c) a.upper[c] = field[c * voxels];
  return a;
}

__device__ inline float clamp(float value, float most) { return fminf(fmaxf(value, -most), most); }

extern "C" __global__ void __launch_bounds__(256)
tensor(float* responses, float gain, const float* __restrict__ variance, Constants c, long long voxels) {
  const size_t v = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (v >= voxels) return;
  if (variance) gain *= rsqrtf(variance[v]);
  float odd[DIMS];
#pragma unroll
  for (int i = 0; i < DIMS; ++i) odd[i] = clamp(gain * responses[i * voxels + v], c.strongest);
  Symmetric even = load(responses + DIMS * voxels + v, voxels);
  EACH_PAIR(i, j) even(i, j) = clamp(gain * even(i, j), c.strongest);
  Symmetric t = even * even;
  EACH_PAIR(i, j) t(i, j) += odd[i] * odd[j];
#pragma unroll
  for (int k = 0; k < COMPONENTS; ++k) responses[k * voxels + v] = t.upper[k];
}

extern "C" __global__ void __launch_bounds__(256)
remove_noise(const float* __restrict__ image, const float* __restrict__ tensor, float* parts, float most,
             const float* __restrict__ variance, Constants c, long long voxels) {
  const size_t v = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (v >= voxels) return;
  Symmetric a = affine(1 / c.strongest, 1, load(tensor + v, voxels));  // never all zero
  const Symmetric high = load(parts + voxels + v, voxels);
  float trace = 0;
#pragma unroll
  for (int i = 0; i < DIMS; ++i) trace += a(i, i);
  a = affine(0, 1 / trace, a);
  const Symmetric power = eighth_power(a);
  const float share = sqrtf(sqrtf(sqrtf(sqrtf(inner(power, power))))), largest = share * trace;
  a = affine(0, 1 / share, a);

  const Symmetric f = a * a * affine(3, -2, a);
  const Symmetric control = affine(1, -1, eighth_power(affine(1, -1, f)) * affine(1, 8, f));
  const float m = 1 - 1 / (1 + powf(largest / (c.threshold * c.threshold), c.steepness / 2));
  const float removed = (image[v] - parts[v] - m * inner(control, high)) / (1 + largest / (c.untouched * c.untouched));
  parts[v] = clamp(removed, variance ? most * sqrtf(variance[v]) : most);
}
