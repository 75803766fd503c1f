// A function on the sphere as a homogeneous polynomial of degree DEGREE (harmonics.py), and the way to its peaks.
#ifndef MEDGPU_HARMONICS_CUH
#define MEDGPU_HARMONICS_CUH
#include "vectors.cuh"

constexpr int TERMS = (DEGREE + 1) * (DEGREE + 2) / 2;

// By Horner's rule in x and y. Unrolled, the terms stay in registers.
__device__ __forceinline__ float amplitude(const float* terms, Vector v) {
  float powers[DEGREE + 1];
  powers[0] = 1;
#pragma unroll
  for (int k = 1; k <= DEGREE; ++k) powers[k] = powers[k - 1] * v.z;
  float sum = 0;
#pragma unroll
  for (int rest = 0; rest <= DEGREE; ++rest) {
    float inner = 0;
#pragma unroll
    for (int k = 0; k <= rest; ++k) inner = inner * v.y + terms[rest * (rest + 1) / 2 + k] * powers[k];
    sum = sum * v.x + inner;
  }
  return sum;
}

// Moves `axis` to the peak above it by Newton's method, with differences in the tangent plane. Returns its height, or
// 0 if none is reached. It is 0 too for a ridge: where the lesser curvature is below about `roundness` of the greater.
__device__ __forceinline__ float climb(const float* terms, Vector& axis, float roundness) {
  constexpr float H = 0.02f, LONGEST = 0.2f, ARRIVED = 0.01f;
  for (int round = 0; round < 50; ++round) {
    Vector u, w;
    across(axis, u, w);
    const float here = amplitude(terms, axis);
    const float u_up = amplitude(terms, unit(axis + H * u)), u_down = amplitude(terms, unit(axis - H * u));
    const float w_up = amplitude(terms, unit(axis + H * w)), w_down = amplitude(terms, unit(axis - H * w));
    const float both_up = amplitude(terms, unit(axis + H * (u + w)));
    const float gu = (u_up - u_down) * (0.5f * H), gw = (w_up - w_down) * (0.5f * H);
    const float uu = 2 * here - u_up - u_down, ww = 2 * here - w_up - w_down, uw = u_up + w_up - both_up - here;
    const float determinant = uu * ww - uw * uw;
    const bool is_cap = uu > 0 && determinant > 0;
    float a, b;
    if (is_cap) {
      a = (ww * gu - uw * gw) / determinant, b = (uu * gw - uw * gu) / determinant;
    } else {
      const float slope = gu * gu + gw * gw;
      if (!(slope > 0)) return 0;
      const float bend = fabsf(uu * gu * gu + 2 * uw * gu * gw + ww * gw * gw) / slope;
      const float scale = 1 / fmaxf(bend, sqrtf(slope) / LONGEST);
      a = gu * scale, b = gw * scale;
    }
    const float length = sqrtf(a * a + b * b), share = LONGEST / fmaxf(length, LONGEST);
    axis = unit(axis + (share * a) * u + (share * b) * w);
    if (!(length < (is_cap ? ARRIVED : ARRIVED * ARRIVED))) continue;
    if (roundness > 0 && determinant < roundness * (uu + ww) * (uu + ww)) return 0;
    return here + (gu * a + gw * b) * (0.5f / (H * H));
  }
  return 0;
}

#endif
