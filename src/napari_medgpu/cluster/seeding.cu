// One step of greedy k-means++ on a (features, size) sample; see seeding.py. `outcomes` is (TRIALS, size): each point's
// squared distance from its nearest centre, were that trial's candidate taken. `sums` adds them up in strips of 32.
#include "device.cuh"

// A block takes a strip, and its SLICES warps divide the features. `before` holds the last step's outcomes, if any.
extern "C" __global__ void try_candidates(const double* __restrict__ sample, int size, int features,
                                          const int* __restrict__ candidates, const double* __restrict__ before,
                                          const int* __restrict__ taken, double* __restrict__ outcomes,
                                          double* __restrict__ sums) {
  __shared__ double parts[SLICES][TRIALS][WARP];
  const int lane = threadIdx.x % WARP, slice = threadIdx.x / WARP, point = blockIdx.x * WARP + lane;
  double distances[TRIALS] = {};
#pragma unroll 2
  for (int f = slice; f < features; f += SLICES) {
    const double* row = sample + (size_t)f * size;
    const double value = row[min(point, size - 1)];
#pragma unroll
    for (int t = 0; t < TRIALS; ++t) distances[t] += (value - row[candidates[t]]) * (value - row[candidates[t]]);
  }
#pragma unroll
  for (int t = 0; t < TRIALS; ++t) parts[slice][t][lane] = distances[t];
  __syncthreads();
  for (int t = slice; t < TRIALS; t += SLICES) {
    double distance = 0;
    for (int s = 0; s < SLICES && point < size; ++s) distance += parts[s][t][lane];
    if (before && point < size) distance = fmin(distance, before[(size_t)*taken * size + point]);
    if (point < size) outcomes[(size_t)t * size + point] = distance;
    distance = warp_sum(distance);
    if (lane == 0) sums[t * gridDim.x + blockIdx.x] = distance;
  }
}

// The first of some weights at which their running sum passes `share`, which then loses those before it. By a warp.
template <class Weight> __device__ inline int passing(Weight weight_of, int count, double& share) {
  const int lane = threadIdx.x % WARP;
  for (int first = 0;; first += WARP) {
    const double own = first + lane < count ? weight_of(first + lane) : 0;
    double running = own;
    for (int step = 1; step < WARP; step *= 2) running += __shfl_sync(ALL_LANES, running, max(lane - step, 0)) * (lane >= step);
    const unsigned passed = __ballot_sync(ALL_LANES, running > share || first + lane == count - 1);
    const int found = __popc(~passed & (passed - 1));
    share -= passed ? __shfl_sync(ALL_LANES, running - own, found) : __shfl_sync(ALL_LANES, running, WARP - 1);
    if (passed) return first + found;
  }
}

// Takes the best candidate, and draws the next ones by their outcomes under it. One block, with a warp for each trial.
extern "C" __global__ void draw_candidates(const double* __restrict__ outcomes, const double* __restrict__ sums, int size,
                                           double unit, const double* __restrict__ draws, int* __restrict__ candidates,
                                           int* __restrict__ taken, int* __restrict__ chosen) {
  __shared__ double totals[TRIALS];
  const int lane = threadIdx.x % WARP, trial = threadIdx.x / WARP, strips = (size + WARP - 1) / WARP;
  double total = 0;
  for (int strip = lane; strip < strips; strip += WARP) total += sums[trial * strips + strip];
  total = warp_sum(total);
  if (lane == 0) totals[trial] = total;
  __syncthreads();
  int best = 0;
  for (int t = 1; t < TRIALS; ++t) best = float(totals[t] / unit) < float(totals[best] / unit) ? t : best;
  if (threadIdx.x == 0) *taken = best, *chosen = candidates[best];
  __syncthreads();
  double share = draws[trial] * totals[best];
  const int first = WARP * passing([&](int strip) { return sums[best * strips + strip]; }, strips, share);
  const double* nearest = outcomes + (size_t)best * size + first;
  const int place = passing([&](int i) { return nearest[i]; }, min(WARP, size - first), share);
  if (lane == 0) candidates[trial] = first + place;
}
