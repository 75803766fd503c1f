// Brute-force assignment in float32. With x and c measured from the points' mean, a score is |c|^2 - 2 x.c. Values are
// (features, points), so that the threads of a warp read neighbouring floats.
#include "device.cuh"

constexpr int IN_DOUBT = -1;

// Each point's best centre by float32 scores, or IN_DOUBT. A thread scores POINTS points against GROUP centres at a
// time in registers. `table` is (groups, features + 1, GROUP): |c|^2, then -2c. With few features, FEATURES is their
// number and the points stay in registers; otherwise it is 0. IN_SHARED says that the table fits in shared memory.
extern "C" __global__ void __launch_bounds__(THREADS) nearest(
    const float* __restrict__ values, int count, int any_features, const float* __restrict__ mean,
    const float4* __restrict__ table, int groups, const float* __restrict__ longest, float rounding,
    int* __restrict__ choices) {
  const int features = FEATURES ? FEATURES : any_features;
  DYNAMIC_SHARED(float4, staged);
  if (IN_SHARED) {
    for (int i = threadIdx.x; i < groups * (features + 1) * (GROUP / 4); i += THREADS) staged[i] = table[i];
    __syncthreads();
  }
  const float4* rows = IN_SHARED ? staged : table;

  const int first = blockIdx.x * POINTS * THREADS + threadIdx.x;
  int at[POINTS], choice[POINTS] = {};
  float kept[FEATURES ? FEATURES : 1][POINTS], length[POINTS] = {}, best[POINTS], second[POINTS];
#pragma unroll
  for (int p = 0; p < POINTS; ++p) {
    at[p] = min(first + p * THREADS, count - 1);
    best[p] = second[p] = infinity();
  }
  const auto centred = [&](int f, int p) { return values[(size_t)f * count + at[p]] - mean[f]; };
#pragma unroll (FEATURES ? FEATURES : 4)
  for (int f = 0; f < features; ++f)
#pragma unroll
    for (int p = 0; p < POINTS; ++p) {
      const float x = centred(f, p);
      if (FEATURES) kept[f][p] = x;
      length[p] += x * x;
    }

  for (int group = 0; group < groups; ++group) {
    float score[POINTS][GROUP];
    alignas(16) float row[GROUP];
    const auto next_row = [&] {
#pragma unroll
      for (int q = 0; q < GROUP / 4; ++q) reinterpret_cast<float4*>(row)[q] = *rows++;
    };
    next_row();
#pragma unroll
    for (int p = 0; p < POINTS; ++p)
#pragma unroll
      for (int c = 0; c < GROUP; ++c) score[p][c] = row[c];
#pragma unroll (FEATURES ? FEATURES : 4)
    for (int f = 0; f < features; ++f) {
      next_row();
#pragma unroll
      for (int p = 0; p < POINTS; ++p) {
        const float x = FEATURES ? kept[f][p] : centred(f, p);
#pragma unroll
        for (int c = 0; c < GROUP; ++c) score[p][c] += x * row[c];
      }
    }
#pragma unroll
    for (int p = 0; p < POINTS; ++p)
#pragma unroll
      for (int c = 0; c < GROUP; ++c) {
        second[p] = fminf(second[p], fmaxf(best[p], score[p][c]));
        if (score[p][c] < best[p]) choice[p] = group * GROUP + c;
        best[p] = fminf(best[p], score[p][c]);
      }
  }

#pragma unroll
  for (int p = 0; p < POINTS; ++p) {
    // A centre that could win is no longer than the longest, nor than the way through the point to the best.
    const float x = sqrtf(length[p]);
    const float c = fminf(sqrtf(*longest), 1.01f * (x + sqrtf(fmaxf(length[p] + best[p], 0.0f))));
    const bool is_clear = second[p] - best[p] > rounding * c * (c + 2 * x) + 1e-33f;  // which covers underflow
    if (first + p * THREADS < count) choices[at[p]] = is_clear ? choice[p] : IN_DOUBT;
  }
}
