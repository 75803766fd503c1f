// Each point's nearest affine subspace by float32 scores, or IN_DOUBT; see subspaces.py. A thread projects POINTS points
// on ROWS rows at a time in registers. `table` is (k, groups, 1 + features, ROWS), and values are (features, points).
#include "device.cuh"

constexpr int IN_DOUBT = -1;

struct alignas(16) Rows { float values[ROWS]; };

extern "C" __global__ void nearest_subspace(const float* __restrict__ values, int count, int features,
                                            const float* __restrict__ mean, const Rows* __restrict__ table, int k,
                                            int groups, float longest, float rounding, int* __restrict__ choices) {
  const int first = blockIdx.x * POINTS * blockDim.x + threadIdx.x;
  const auto centred = [&](int f, int p) {
    return values[(size_t)f * count + min(first + p * int(blockDim.x), count - 1)] - mean[f];
  };
  float best[POINTS], second[POINTS];
  int choice[POINTS] = {};
#pragma unroll
  for (int p = 0; p < POINTS; ++p) best[p] = second[p] = infinity();

  for (int cluster = 0; cluster < k; ++cluster) {
    float score[POINTS] = {};
    for (int group = 0; group < groups; ++group) {
      Rows products[POINTS];
#pragma unroll
      for (int p = 0; p < POINTS; ++p) products[p] = *table;
      ++table;
#pragma unroll 4
      for (int f = 0; f < features; ++f) {
        const Rows rows = *table++;
#pragma unroll
        for (int p = 0; p < POINTS; ++p) {
          const float x = centred(f, p);
#pragma unroll
          for (int r = 0; r < ROWS; ++r) products[p].values[r] += x * rows.values[r];
        }
      }
#pragma unroll
      for (int p = 0; p < POINTS; ++p)
#pragma unroll
        for (int r = 0; r < ROWS; ++r) score[p] += products[p].values[r] * (group + r ? -products[p].values[r] : 1.0f);
    }
#pragma unroll
    for (int p = 0; p < POINTS; ++p) {
      second[p] = fminf(second[p], fmaxf(best[p], score[p]));
      if (score[p] < best[p]) choice[p] = cluster;
      best[p] = fminf(best[p], score[p]);
    }
  }

#pragma unroll
  for (int p = 0; p < POINTS; ++p) {
    float squares = 0.0f;
    for (int f = 0; f < features; ++f) squares += centred(f, p) * centred(f, p);
    const float size = sqrtf(squares) + longest;
    const int i = first + p * blockDim.x;
    const bool is_clear = second[p] - best[p] > rounding * size * size + 1e-33f;  // which covers underflow
    if (i < count) choices[i] = is_clear ? choice[p] : IN_DOUBT;
  }
}
