// Filters moved volumes where the reference responds strongly, and compares the phases.
// One thread a response and one row of blocks a volume. Responses are in voxel order, so a warp reads runs of floats.

// `reference` and `taps` hold real parts, then imaginary parts. For each volume, `out` gets three rows: the certainty,
// the certainty times the difference in phase, and the strength. They are 0 where a voxel is out of view (NaN).
extern "C" __global__ void compare_phases(const float* __restrict__ moved, int voxels, const int* __restrict__ places,
                                          const int* __restrict__ strides, const float* __restrict__ reference,
                                          const float* __restrict__ taps, int responses, float* __restrict__ out) {
  const int response = blockIdx.x * blockDim.x + threadIdx.x;
  if (response >= responses) return;
  constexpr int TAPS = 2 * RADIUS + 1;
  const float* middle = moved + (long long)blockIdx.y * voxels + places[response];
  const int stride = strides[response];
  float even = 0, odd = 0;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    const float value = middle[(tap - RADIUS) * stride];
    even += taps[tap] * value;
    odd += taps[TAPS + tap] * value;
  }
  const float their_even = reference[response], their_odd = reference[responses + response];
  const float real = their_even * even + their_odd * odd, imaginary = their_odd * even - their_even * odd;
  const float strength = sqrtf(real * real + imaginary * imaginary);
  const float certainty = 0.5f * (strength + real);  // the strength times cos^2 of half the difference
  const bool seen = isfinite(strength);
  out += 3LL * blockIdx.y * responses + response;
  out[0] = seen ? certainty : 0;
  out[responses] = seen ? certainty * atan2f(imaginary, real) : 0;
  out[2 * responses] = seen ? strength : 0;
}
