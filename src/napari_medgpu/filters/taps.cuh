// A B-spline of ORDER 0, 1 or 3: its indices and weights along one axis, and its value from those of all three.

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

__device__ inline float spline_at(const float* __restrict__ volume, int height, int width, const Taps& along_z,
                                  const Taps& along_y, const Taps& along_x) {
  float value = 0;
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
  return value;
}
