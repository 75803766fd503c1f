// The indices and weights of a B-spline of ORDER 0, 1 or 3 along one axis.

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
