// `excess` of sharpening.py, in one block with a thread for each of the PADDED_BINS. The transforms are plain sums.
#include "device.cuh"

constexpr int STEPS = (BINS - 1) * STEPS_PER_BIN + 1, WARPS = PADDED_BINS / WARP;
constexpr double TURN = 6.283185307179586;

__device__ inline double largest_in_block(double value, double* of_warps) {
  for (int gap = WARP / 2; gap > 0; gap /= 2) value = fmax(value, __shfl_xor_sync(ALL_LANES, value, gap));
  __syncthreads();
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
  __syncthreads();
  for (int warp = 0; warp < WARPS; ++warp) value = fmax(value, of_warps[warp]);
  return value;
}

// This thread's term of the Fourier transform of an even sequence.
__device__ inline double transformed(const double* values, const double* cosines) {
  double sum = 0;
  for (int n = 0; n < PADDED_BINS; ++n) sum += values[n] * cosines[n * threadIdx.x % PADDED_BINS];
  return sum;
}

// Replaces each thread's value in `shared`, when all have read the old ones.
__device__ inline void share(double* shared, double value) {
  __syncthreads();
  shared[threadIdx.x] = value;
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(PADDED_BINS)
excess(const float* __restrict__ logs, int count, double blur, double wiener_noise, double least_range,
       float* __restrict__ out) {
  __shared__ int counts[STEPS];
  __shared__ double of_warps[WARPS], cosines[PADDED_BINS], gaussian[PADDED_BINS], taps[PADDED_BINS], bins[PADDED_BINS];
  const int bin = threadIdx.x;

  float least = infinity(), most = -infinity();
  for (int n = bin; n < count; n += PADDED_BINS) least = fminf(least, logs[n]), most = fmaxf(most, logs[n]);
  for (int step = bin; step < STEPS; step += PADDED_BINS) counts[step] = 0;
  const float low = -largest_in_block(-least, of_warps);
  const double width = fmax(largest_in_block(most, of_warps) - low, least_range) / (BINS - 1);
  const float steps_per_unit = STEPS_PER_BIN / width;
  const auto step_of = [&](int n) { return min(max(int((logs[n] - low) * steps_per_unit + 0.5f), 0), STEPS - 1); };
  // All threads add equally often. After a loop of atomics that they leave apart, CUDA 13.0 does not rejoin a warp.
  for (int first = 0; first < count; first += PADDED_BINS)
    atomicAdd(counts + step_of(min(first + bin, count - 1)), int(first + bin < count));
  share(cosines, cos(TURN * bin / PADDED_BINS));

  double histogram = 0;
  for (int offset = 1 - STEPS_PER_BIN; offset < STEPS_PER_BIN; ++offset) {
    const int step = bin * STEPS_PER_BIN + offset;
    if (step >= 0 && step < STEPS) histogram += counts[step] * (1 - fabs(double(offset)) / STEPS_PER_BIN);
  }
  share(bins, histogram);

  const double distance = min(bin, PADDED_BINS - bin) * width / blur;
  share(gaussian, exp(-0.5 * distance * distance));
  share(taps, transformed(gaussian, cosines));
  const double gain = taps[bin] / taps[0];
  share(taps, gain / (gain * gain + wiener_noise));
  share(taps, transformed(taps, cosines));
  double sharp = 0;
  for (int n = 0; n < BINS; ++n) sharp += bins[n] * taps[(bin - n + PADDED_BINS) % PADDED_BINS];
  share(bins, fmax(sharp, 0.0));

  constexpr int MARGIN = (PADDED_BINS - BINS) / 2;
  double mass = 0, moment = 0;
  for (int n = 0; n < PADDED_BINS && bin <= BINS; ++n) {
    const double part = bins[n] * gaussian[(bin - n + PADDED_BINS) % PADDED_BINS];
    mass += part;
    moment += part * ((n + MARGIN) % PADDED_BINS - MARGIN);
  }
  const bool has_mass = mass > 1e-9 * largest_in_block(mass, of_warps);
  share(bins, bin - (has_mass ? moment / mass : bin));

  for (int n = bin; n < count; n += PADDED_BINS) {
    const int step = step_of(n), below = step / STEPS_PER_BIN;
    const double upper_share = double(step % STEPS_PER_BIN) / STEPS_PER_BIN;
    out[n] = (bins[below] + upper_share * (bins[below + 1] - bins[below])) * width;
  }
}
