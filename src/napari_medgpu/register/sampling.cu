// Samples volumes at given points, with B-splines of ORDER 0, 1 or 3.
// One thread a point, which finds its taps once and walks the frames.

constexpr int TAPS = ORDER + 1;

struct Taps {
  int index[TAPS];
  float weight[TAPS];
};

__device__ inline Taps taps_at(float place, int length) {
  place = fminf(fmaxf(place, 0.f), length - 1.f);
  const int below = int(ORDER ? place : place + 0.5f);
  Taps taps;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) taps.index[tap] = min(max(below + tap - ORDER / 2, 0), length - 1);
#if ORDER == 0
  taps.weight[0] = 1;
#else
  const float t = place - below, s = 1 - t;
#if ORDER == 1
  taps.weight[0] = s;
  taps.weight[1] = t;
#else
  taps.weight[0] = s * s * s * (1.f / 6);
  taps.weight[1] = 2.f / 3 - t * t * (1 - 0.5f * t);
  taps.weight[2] = 2.f / 3 - s * s * (1 - 0.5f * s);
  taps.weight[3] = t * t * t * (1.f / 6);
#endif
#endif
  return taps;
}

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
    float value = fill;
    if (inside) {
      const float* volume = volumes + (long long)frame * depth * height * width;
      value = 0;
#pragma unroll
      for (int k = 0; k < TAPS; ++k) {
#pragma unroll
        for (int j = 0; j < TAPS; ++j) {
          const int start = (along_z.index[k] * height + along_y.index[j]) * width;
          float line = 0;
#pragma unroll
          for (int i = 0; i < TAPS; ++i) line += along_x.weight[i] * volume[start + along_x.index[i]];
          value += along_z.weight[k] * along_y.weight[j] * line;
        }
      }
    }
    out[(long long)frame * count + n] = value;
  }
}
