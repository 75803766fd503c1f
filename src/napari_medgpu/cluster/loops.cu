// The loops of k-means; lloyd.py says what each computes. Values are (features, points), so that the threads of a
// warp, one for each point, read neighbouring floats.
#include "device.cuh"

constexpr int IN_DOUBT = -1;

// A block takes a share of one feature's values, and each of its warps writes four partial results.
extern "C" __global__ void __launch_bounds__(THREADS)
summarise(const float* __restrict__ values, int count, double* __restrict__ partial) {
  const float* feature = values + (size_t)blockIdx.x * count;
  const double first = feature[0];
  double sum = 0, squares = 0;
  float least = infinity(), negated_most = infinity();
#pragma unroll 4
  for (int i = blockIdx.y * THREADS + threadIdx.x; i < count; i += gridDim.y * THREADS) {
    const float value = feature[i];
    sum += value - first;
    squares += (value - first) * (value - first);
    least = fminf(least, value);
    negated_most = fminf(negated_most, -value);
  }
  int unused = 0;
  sum = warp_sum(sum);
  squares = warp_sum(squares);
  warp_argmin(least, unused);
  warp_argmin(negated_most, unused);
  if (threadIdx.x % WARP) return;
  double* out = partial + 4 * (((size_t)blockIdx.x * gridDim.y + blockIdx.y) * THREADS + threadIdx.x) / WARP;
  out[0] = sum, out[1] = squares, out[2] = least, out[3] = -negated_most;
}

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
    const bool is_clear = second[p] - best[p] > rounding * c * (c + 2 * x);
    if (first + p * THREADS < count) choices[at[p]] = is_clear ? choice[p] : IN_DOUBT;
  }
}

// Decides the points in doubt, each by a whole warp in float64, and moves those whose cluster has changed between the
// sums. With `gathers`, a block first adds its changes up in shared memory.
extern "C" __global__ void __launch_bounds__(THREADS) settle(
    const float* __restrict__ values, int count, int features, const double* __restrict__ mean,
    const double* __restrict__ scale, const double* __restrict__ centres, int k, const int* __restrict__ choices,
    int* __restrict__ labels, long long* __restrict__ sums, bool gathers) {
  DYNAMIC_SHARED(unsigned long long, gathered);
  unsigned long long* const totals = reinterpret_cast<unsigned long long*>(sums);
  const size_t size = (size_t)k * (features + 1);
  const int lane = threadIdx.x % WARP;
  if (gathers) {
    for (int i = threadIdx.x; i < size; i += THREADS) gathered[i] = 0;
    __syncthreads();
  }
  const auto add = [&](int label, int f, long long amount) {
    if (gathers) atomicAdd(gathered + label * (features + 1) + f, (unsigned long long)amount);
    else atomicAdd(totals + (size_t)label * (features + 1) + f, (unsigned long long)amount);
  };

  int moved = 0;
  for (int start = blockIdx.x * THREADS + threadIdx.x - lane; start < count; start += gridDim.x * THREADS) {
    const int i = start + lane;
    const int old = i < count ? labels[i] : 0;
    int label = i < count ? choices[i] : 0;
    for (unsigned doubts = __ballot_sync(ALL_LANES, label == IN_DOUBT); doubts; doubts &= doubts - 1) {
      const int owner = __popc(~doubts & (doubts - 1));
      double least = infinity();
      int choice = k;
      for (int c = lane; c < k; c += WARP) {
        double distance = 0;
        for (int f = 0; f < features; ++f) {
          const double difference = values[(size_t)f * count + start + owner] - centres[(size_t)f * k + c];
          distance += difference * difference;
        }
        if (distance < least) least = distance, choice = c;
      }
      warp_argmin(least, choice);
      if (lane == owner) label = choice;
    }
    if (label == old) continue;
    labels[i] = label;
    ++moved;
    for (int f = 0; f <= features; ++f) {
      const long long amount = f < features ? __double2ll_rn((values[(size_t)f * count + i] - mean[f]) * scale[f]) : 1;
      add(label, f, amount);
      if (old >= 0) add(old, f, -amount);
    }
  }

  moved = warp_sum(moved);
  if (lane == 0 && moved) atomicAdd(totals + size, (unsigned long long)moved);
  if (!gathers) return;
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += THREADS)
    if (gathered[i]) atomicAdd(totals + i, gathered[i]);
}

extern "C" __global__ void __launch_bounds__(THREADS) distances(
    const float* __restrict__ values, int count, int features, const double* __restrict__ centres, int k,
    const int* __restrict__ labels, double* __restrict__ out) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i >= count) return;
  double distance = 0;
#pragma unroll 4
  for (int f = 0; f < features; ++f) {
    const double difference = values[(size_t)f * count + i] - centres[(size_t)f * k + labels[i]];
    distance += difference * difference;
  }
  out[i] = distance;
}
