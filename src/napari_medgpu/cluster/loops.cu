// The loops of k-means; points.py says what each computes. Values are (features, points), so that the threads of a
// warp, one for each point, read neighbouring floats.
#include "device.cuh"

constexpr int IN_DOUBT = -1, AHEAD = 5;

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
    const auto shift = [&](Move move, int f, float value) {
      const long long amount = f < features ? __double2ll_rn((value - mean[f]) * scale[f]) : 1;
      add(move.to, f, amount);
      if (move.from >= 0) add(move.from, f, -amount);
    };
    const auto value_of = [&](Move move, int f) { return f < features ? values[(size_t)f * count + move.point] : 0.0f; };
    if (features < WARP) {
      for (int item = lane; item < listed * (features + 1); item += WARP)
        shift(moves[item % listed], item / listed, value_of(moves[item % listed], item / listed));
    } else {  // a move's additions fall side by side, and several reads are under way at once
      for (int base = lane; base <= features; base += AHEAD * WARP)
        for (int item = 0; item < listed; ++item) {
          float read[AHEAD];
#pragma unroll
          for (int a = 0; a < AHEAD; ++a) read[a] = value_of(moves[item], base + a * WARP);
#pragma unroll
          for (int a = 0; a < AHEAD; ++a)
            if (base + a * WARP <= features) shift(moves[item], base + a * WARP, read[a]);
        }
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
