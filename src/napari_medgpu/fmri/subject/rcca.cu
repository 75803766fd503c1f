// Restricted CCA: the largest correlation of the tested regressors with any mixture of the filters' outputs whose
// weights are not negative. The best mixture is the plain CCA solution of the filters that it uses, so every subset is
// solved, and the best one whose weights share a sign is kept. One thread a voxel of a permutation.
// Defines: THREADS, FILTERS, RANK (1 or 2).
#include "device.cuh"

constexpr int PRODUCTS = FILTERS * (FILTERS + 1) / 2;
__device__ constexpr int at(int row, int column) { return row * (row + 1) / 2 + column; }

// The root of explained over residual variance for one subset, negative if its weights are, or NaN if their signs differ.
// A filter outside the subset gets an inverse pivot of 0, which takes it out of every sum.
__device__ __forceinline__ float solve(int subset, const float (&residual)[PRODUCTS], const float (&tested)[RANK][FILTERS],
                                       float least_pivot) {
  float lower[PRODUCTS], z[RANK][FILTERS];
  bool sound = true;
#pragma unroll
  for (int i = 0; i < FILTERS; ++i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      float value = residual[at(i, j)];
#pragma unroll
      for (int k = 0; k < j; ++k) value -= lower[at(i, k)] * lower[at(j, k)];
      if (j < i) {
        lower[at(i, j)] = value * lower[at(j, j)];
      } else {
        const bool used = subset >> i & 1;
        sound &= !used || value > least_pivot * residual[at(i, i)];
        lower[at(i, i)] = used ? rsqrtf(value) : 0;
      }
    }
#pragma unroll
    for (int r = 0; r < RANK; ++r) {
      float value = tested[r][i];
#pragma unroll
      for (int k = 0; k < i; ++k) value -= lower[at(i, k)] * z[r][k];
      z[r][i] = value * lower[at(i, i)];
    }
  }
  float a = 0, b = 0, c = 0, weight[FILTERS];
#pragma unroll
  for (int i = 0; i < FILTERS; ++i) a += z[0][i] * z[0][i], b += z[0][i] * z[RANK - 1][i], c += z[RANK - 1][i] * z[RANK - 1][i];
  float ratio = a, first = 1, second = 0;
  if (RANK == 2) {  // the top eigenpair of [a b; b c]
    ratio = 0.5f * (a + c) + sqrtf(0.25f * (a - c) * (a - c) + b * b);
    first = a >= c ? ratio - c : b, second = a >= c ? b : ratio - a;
  }
  bool above = false, below = false;
#pragma unroll
  for (int i = FILTERS - 1; i >= 0; --i) {
    float value = first * z[0][i] + second * z[RANK - 1][i];
#pragma unroll
    for (int k = i + 1; k < FILTERS; ++k) value -= lower[at(k, i)] * weight[k];
    weight[i] = value * lower[at(i, i)];
    above |= weight[i] > 0, below |= weight[i] < 0;
  }
  return !sound || (above && below) ? infinity() - infinity() : below && RANK == 1 ? -sqrtf(ratio) : sqrtf(ratio);
}

// `squares` is (PRODUCTS, count), `products` (columns, FILTERS, count), `contrast` (RANK, columns) and `fitted`, which
// is added to the tested products, (RANK, FILTERS, voxels).
extern "C" __global__ void __launch_bounds__(THREADS) correlate(
    const float* __restrict__ squares, const float* __restrict__ products, int columns, long long count,
    const float* __restrict__ contrast, const float* __restrict__ fitted, int voxels, bool two_sided, float least_pivot,
    float ridge, float* __restrict__ out) {
  const long long own = (long long)blockIdx.x * THREADS + threadIdx.x;
  if (own >= count) return;
  float residual[PRODUCTS], tested[RANK][FILTERS];
#pragma unroll
  for (int k = 0; k < PRODUCTS; ++k) residual[k] = squares[k * count + own];
#pragma unroll
  for (int k = 0; k < RANK * FILTERS; ++k) tested[k / FILTERS][k % FILTERS] = fitted ? fitted[k * (long long)voxels + own % voxels] : 0;
  for (int column = 0; column < columns; ++column) {
    float product[FILTERS];
#pragma unroll
    for (int i = 0; i < FILTERS; ++i) {
      product[i] = products[(column * FILTERS + i) * count + own];
#pragma unroll
      for (int j = 0; j <= i; ++j) residual[at(i, j)] -= product[i] * product[j];
#pragma unroll
      for (int r = 0; r < RANK; ++r) tested[r][i] += contrast[r * columns + column] * product[i];
    }
  }
#pragma unroll
  for (int k = 0; k < RANK * FILTERS; ++k) {
    const float value = tested[k / FILTERS][k % FILTERS];
    residual[at(k % FILTERS, k % FILTERS)] += ridge * value * value;
  }
  float best = two_sided ? 0 : -infinity();
#pragma unroll(FILTERS <= 4 ? 1 << FILTERS : 1)
  for (int subset = 1; subset < 1 << FILTERS; ++subset) {
    const float value = solve(subset, residual, tested, least_pivot);
    if (two_sided ? fabsf(value) > fabsf(best) : value > best) best = value;
  }
  out[own] = isfinite(best) ? best * rsqrtf(1 + best * best) : 0;
}
