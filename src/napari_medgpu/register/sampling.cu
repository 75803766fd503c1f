// Samples volumes at given points, with B-splines of ORDER 0, 1 or 3.
// One thread a point, which finds its taps once and walks the frames.

#include "../filters/taps.cuh"

// `places` are (3, count): i, j and k. `out` is (frames, count).
extern "C" __global__ void sample_at(const float* __restrict__ volumes, int frames, int depth, int height, int width,
                                     const float* __restrict__ places, int count, float fill,
                                     float* __restrict__ out) {
  const int n = blockIdx.x * blockDim.x + threadIdx.x;
  if (n >= count) return;
  const float x = places[n], y = places[(long long)count + n], z = places[2LL * count + n];
  const bool inside =
      x >= -0.5f && x <= width - 0.5f && y >= -0.5f && y <= height - 0.5f && z >= -0.5f && z <= depth - 0.5f;
  const Taps along_z = taps_at(z, depth), along_y = taps_at(y, height), along_x = taps_at(x, width);
  for (int frame = 0; frame < frames; ++frame) {
    const float* volume = volumes + (long long)frame * depth * height * width;
    const float value = inside ? spline_at(volume, height, width, along_z, along_y, along_x) : fill;
    out[(long long)frame * count + n] = value;
  }
}
