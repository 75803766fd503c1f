// Welch's F from the (shuffles, vectors, width) products of one tile of voxels (see welch.py), and for each voxel the
// number of shuffles that reach its `bar`. A thread takes one voxel through RUN shuffles.
// The first RANK vectors are the tested basis. Those of group g follow, up to `stops[g]`.
#include "device.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) welch_f(
    const float* __restrict__ products, int shuffles, int vectors, int width, const float* __restrict__ totals,
    int total_rows, const float* __restrict__ signs, const int* __restrict__ stops, const float* __restrict__ shares,
    const float* __restrict__ sizes, const float* __restrict__ group_df, float df, float least_rss,
    const float* __restrict__ bar, int* __restrict__ counts, float* __restrict__ maps, int voxels, int first_voxel) {
  const int v = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * RUN;
  if (v >= width) return;
  const float own_bar = bar[first_voxel + v];
  int count = 0;
  for (int s = first; s < min(first + RUN, shuffles); ++s) {
    const float* own = products + (size_t)s * vectors * width + v;
    const float* total = totals + (size_t)min(s, total_rows - 1) * GROUPS * width + v;
    float effect[RANK], covariance[RANK][RANK], precision[GROUPS], all_precision = 0;
#pragma unroll
    for (int i = 0; i < RANK; ++i) {
      effect[i] = own[(size_t)i * width];
#pragma unroll
      for (int j = 0; j <= i; ++j) covariance[i][j] = 0;
    }
    int k = RANK;
#pragma unroll
    for (int g = 0; g < GROUPS; ++g) {
      float rss = total[(size_t)g * width];
      for (; k < stops[g]; ++k) rss -= signs[k] * own[(size_t)k * width] * own[(size_t)k * width];
      const float variance = __fdividef(fmaxf(rss, least_rss), df);
      precision[g] = __fdividef(sizes[g], variance);
      all_precision += precision[g];
#pragma unroll
      for (int i = 0; i < RANK; ++i)
#pragma unroll
        for (int j = 0; j <= i; ++j) covariance[i][j] += shares[(g * RANK + i) * RANK + j] * variance;
    }

    float form = 0, imbalance = 0;
#pragma unroll
    for (int i = 0; i < RANK; ++i) {  // Gaussian elimination
      const float inverse = 1 / fmaxf(covariance[i][i], least_rss / df);
      form += effect[i] * effect[i] * inverse;
#pragma unroll
      for (int j = i + 1; j < RANK; ++j) {
        const float ratio = covariance[j][i] * inverse;
        effect[j] -= ratio * effect[i];
#pragma unroll
        for (int m = i + 1; m <= j; ++m) covariance[j][m] -= ratio * covariance[m][i];
      }
    }
#pragma unroll
    for (int g = 0; g < GROUPS; ++g) {
      const float rest = 1 - __fdividef(precision[g], all_precision);
      imbalance += __fdividef(rest * rest, group_df[g]);
    }
    const float statistic = form / (RANK + 2.0f * (RANK - 1) / (RANK + 2) * imbalance);
    maps[(size_t)s * voxels + first_voxel + v] = statistic;
    count += statistic >= own_bar;
  }
  if (count) atomicAdd(counts + first_voxel + v, count);
}
