// Convolves the planes' spectra along t and z with the conjugate spectra of one kernel's planes.
//
// A thread takes one frequency of RUN consecutive slices of one frame, and goes through the kernel in chunks of TAPS
// along z. A block's warps take the same 32 frequencies of neighbouring frames, and so share most of what they load.
#include "bank.cuh"

extern "C" __global__ void __launch_bounds__(256, 2)
multiply(const float2* __restrict__ spectra, const int* __restrict__ at_t, const int* __restrict__ at_z,
         const float2* __restrict__ weights, float2* __restrict__ products, Layout l) {
  const int frequencies = l.planes[2] * (l.planes[3] / 2 + 1);
  const int items = l.size[0] * ((l.size[1] + RUN - 1) / RUN), groups = (items + blockDim.y - 1) / blockDim.y;
  const int item = blockIdx.x % groups * blockDim.y + threadIdx.y, f = blockIdx.x / groups * blockDim.x + threadIdx.x;
  if (item >= items || f >= frequencies) return;
  const int t = item % l.size[0], z = item / l.size[0] * RUN;

  float2 sums[RUN] = {};
  for (int b = 0; b < l.taps[1]; b += TAPS)
    for (int a = 0; a < l.taps[0]; ++a) {
      const float2* frame = spectra + l.plane(at_t[t + a], 0) * frequencies + f;
      const float2* row = weights + (size_t)(a * l.taps[1] + b) * frequencies + f;
      float2 w[TAPS];
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) w[tap] = row[(size_t)tap * frequencies];
#pragma unroll
      for (int j = 0; j < RUN + TAPS - 1; ++j) {
        const float2 value = frame[(size_t)at_z[z + b + j] * frequencies];
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap)
          if (j - tap >= 0 && j - tap < RUN) {
            float2& sum = sums[j - tap];
            sum.x = fmaf(w[tap].y, value.y, fmaf(w[tap].x, value.x, sum.x));
            sum.y = fmaf(-w[tap].y, value.x, fmaf(w[tap].x, value.y, sum.y));
          }
      }
    }
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (z + i < l.size[1]) products[((size_t)t * l.size[1] + z + i) * frequencies + f] = sums[i];
}
