// What the kernels of a generated model share. The model's code (see codegen.py) comes before this text.
#ifndef MEDGPU_MODEL_CUH
#define MEDGPU_MODEL_CUH
#include "device.cuh"

constexpr int AXIS_STORED = 3 + 3 * TWISTS;

// The sum over the neighbouring threads that share a voxel. Each gets the same bits, so they never disagree.
template <int WIDTH> __device__ __forceinline__ float voxel_sum(float value) {
#pragma unroll
  for (int step = WIDTH / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// The first columns of one measurement. The table is (quad, measurement), and `row` has room for whole quads.
template <int COLUMNS> __device__ __forceinline__ void read_row(const float4* table, int measurements, int m, float* row) {
#pragma unroll
  for (int i = 0; i < (COLUMNS + 3) / 4; ++i) {
    const float4 quad = __ldg(table + i * measurements + m);
    row[4 * i] = quad.x, row[4 * i + 1] = quad.y, row[4 * i + 2] = quad.z, row[4 * i + 3] = quad.w;
  }
}

__device__ __forceinline__ float signal_of(const float* hoisted, const float4* table, int measurements, int m) {
  float row[N_SIGNAL_COLUMNS + 3], signal;
  read_row<N_SIGNAL_COLUMNS>(table, measurements, m, row);
  signal_at(hoisted, row, &signal);
  return signal;
}

// Whether the state that `prepare_signal` was given meets the constraints.
__device__ __forceinline__ bool is_allowed(const float* hoisted) {
  bool allowed = true;
#pragma unroll
  for (int i = 0; i != N_LIMITS; ++i) allowed &= hoisted[i] >= 0.0f;
  return allowed;
}

__device__ __forceinline__ float dot(const float* a, const float* b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

__device__ __forceinline__ void cross(const float* a, const float* b, float* out) {
  out[0] = a[1] * b[2] - a[2] * b[1], out[1] = a[2] * b[0] - a[0] * b[2], out[2] = a[0] * b[1] - a[1] * b[0];
}

__device__ __forceinline__ void normalise(float* vector) {
  const float scale = rsqrtf(dot(vector, vector));
  vector[0] *= scale, vector[1] *= scale, vector[2] *= scale;
}

// Makes an axis a unit vector, and the second of a pair a perpendicular one.
__device__ __forceinline__ void straighten(float* axis) {
  normalise(axis);
  if constexpr (TWISTS != 0) {
    const float along = dot(axis, axis + 3);
#pragma unroll
    for (int i = 0; i < 3; ++i) axis[3 + i] -= along * axis[i];
    normalise(axis + 3);
  }
}

#endif
