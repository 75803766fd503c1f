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

// The nearest centre in float64, found by a whole warp. `point` is the first of a point's features.
__device__ inline int exactly_nearest(const float* point, int count, int features, const double* centres, int k) {
  double least = infinity();
  int choice = k;
  for (int c = threadIdx.x % WARP; c < k; c += WARP) {
    double distance = 0;
    for (int f = 0; f < features; ++f) {
      const double difference = point[(size_t)f * count] - centres[(size_t)f * k + c];
      distance += difference * difference;
    }
    if (distance < least) least = distance, choice = c;
  }
  warp_argmin(least, choice);
  return choice;
}

// Shared memory adds only 32 bits at a time without a retry loop.
__device__ inline void add_in_halves(unsigned* halves, unsigned long long amount) {
  const unsigned low = amount, before = atomicAdd(halves, low);
  atomicAdd(halves + 1, (unsigned)(amount >> 32) + (before + low < low));
}

// Decides the points in doubt, and moves those whose cluster has changed between the sums. Few points move, so a warp
// first lists those in STRIPS x 32 points, and then shares out all their features among its lanes. With `gathers`, a
// block adds its changes up in shared memory.
extern "C" __global__ void __launch_bounds__(THREADS) settle(
    const float* __restrict__ values, int count, int features, const double* __restrict__ mean,
    const double* __restrict__ scale, const double* __restrict__ centres, int k, const int* __restrict__ choices,
    int* __restrict__ labels, long long* __restrict__ sums, bool gathers) {
  struct Move { int point, from, to; };
  __shared__ Move lists[THREADS / WARP][STRIPS * WARP];
  DYNAMIC_SHARED(unsigned, gathered);
  unsigned long long* const totals = reinterpret_cast<unsigned long long*>(sums);
  const size_t size = (size_t)k * (features + 1);
  const int lane = threadIdx.x % WARP;
  Move* const moves = lists[threadIdx.x / WARP];
  if (gathers) {
    for (int i = threadIdx.x; i < 2 * size; i += THREADS) gathered[i] = 0;
    __syncthreads();
  }
  const auto add = [&](int label, int f, long long amount) {
    if (gathers) add_in_halves(gathered + 2 * (label * (features + 1) + f), amount);
    else atomicAdd(totals + (size_t)label * (features + 1) + f, (unsigned long long)amount);
  };

  int moved = 0;
  const int first = (blockIdx.x * THREADS + threadIdx.x - lane) * STRIPS;
  for (int start = first; start < count; start += gridDim.x * THREADS * STRIPS) {
    int old[STRIPS], label[STRIPS], listed = 0;
#pragma unroll
    for (int s = 0; s < STRIPS; ++s) {
      const int i = start + s * WARP + lane;
      old[s] = i < count ? labels[i] : 0;
      label[s] = i < count ? choices[i] : 0;
    }
#pragma unroll
    for (int s = 0; s < STRIPS; ++s) {
      for (unsigned doubts = __ballot_sync(ALL_LANES, label[s] == IN_DOUBT); doubts; doubts &= doubts - 1) {
        const int owner = __popc(~doubts & (doubts - 1));
        const int choice = exactly_nearest(values + start + s * WARP + owner, count, features, centres, k);
        if (lane == owner) label[s] = choice;
      }
      const unsigned movers = __ballot_sync(ALL_LANES, label[s] != old[s]);
      if (label[s] != old[s]) {
        const int i = start + s * WARP + lane;
        moves[listed + __popc(movers & ((1u << lane) - 1))] = {i, old[s], label[s]};
        labels[i] = label[s];
      }
      listed += __popc(movers);
    }
    __syncwarp();
    for (int item = lane; item < listed * (features + 1); item += WARP) {
      const Move move = moves[item % listed];
      const int f = item / listed;
      long long amount = 1;
      if (f < features) amount = __double2ll_rn((values[(size_t)f * count + move.point] - mean[f]) * scale[f]);
      add(move.to, f, amount);
      if (move.from >= 0) add(move.from, f, -amount);
    }
    __syncwarp();
    moved += listed;
  }

  if (lane == 0 && moved) atomicAdd(totals + size, (unsigned long long)moved);
  if (!gathers) return;
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += THREADS) {
    const unsigned long long amount = (unsigned long long)gathered[2 * i + 1] << 32 | gathered[2 * i];
    if (amount) atomicAdd(totals + i, amount);
  }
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
