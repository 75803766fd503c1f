// Separable blur of radius RADIUS, two axes a pass.
#include "tile.cuh"

// Along t and z. A thread takes RUN consecutive slices at one (y, x) and walks through time.
extern "C" __global__ void __launch_bounds__(256)
blur_outer(const float* __restrict__ source, float* __restrict__ target, Taps taps, Region r) {
  constexpr int TIME_RADIUS = DIMS == 4 ? RADIUS : 0;
  const int x = thread_x(r), y = thread_y(r), z = thread_z(r, RUN);
  if (x >= r.stop[3] || y >= r.stop[2] || z >= r.stop[1]) return;
  const int in_slice = y * r.stride(2) + x;
  int at[RUN + 2 * RADIUS];
#pragma unroll
  for (int k = 0; k < RUN + 2 * RADIUS; ++k) at[k] = r.fold(1, z + k - RADIUS) * r.stride(1) + in_slice;

  Running<TIME_RADIUS> in_time[RUN];
  for (int t = r.start[0] - TIME_RADIUS; t < r.stop[0] + TIME_RADIUS; ++t) {
    const float* frame = source + r.fold(0, t) * r.stride(0);
    float column[RUN + 2 * RADIUS];
#pragma unroll
    for (int k = 0; k < RUN + 2 * RADIUS; ++k) column[k] = frame[at[k]];
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
      float sum = 0;
#pragma unroll
      for (int k = 0; k <= 2 * RADIUS; ++k) sum += taps.along[1][k] * column[j + k];
      if (TIME_RADIUS) sum = in_time[j].push(sum, taps.along[0]);
      if (t - TIME_RADIUS >= r.start[0] && z + j < r.stop[1])
        target[(t - TIME_RADIUS) * r.stride(0) + at[j + RADIUS]] = sum;
    }
  }
}

// Along y and x. A block takes `rows` rows of one slice; a thread takes one column of them and walks down it.
extern "C" __global__ void __launch_bounds__(256)
blur_inner(const float* __restrict__ source, float* __restrict__ target, Taps taps, Region r, int rows) {
  constexpr int BATCH = 4;  // rows whose loads are in flight together
  const int slices = r.stop[1] - r.start[1];
  const int slice = (r.start[0] + blockIdx.x / slices) * r.stride(0) + (r.start[1] + blockIdx.x % slices) * r.stride(1);
  const int x = thread_x(r), first = r.start[2] + blockIdx.y * rows, stop = min(first + rows, r.stop[2]);
  if (x >= r.stop[3]) return;
  int at[2 * RADIUS + 1];
#pragma unroll
  for (int k = 0; k <= 2 * RADIUS; ++k) at[k] = slice + r.fold(3, x + k - RADIUS);

  Running<RADIUS> down;
  for (int y = first - RADIUS; y < stop + RADIUS; y += BATCH) {
    const float* row[BATCH];
    float across[BATCH] = {};
#pragma unroll
    for (int j = 0; j < BATCH; ++j) row[j] = source + r.fold(2, y + j) * r.stride(2);
#pragma unroll
    for (int k = 0; k <= 2 * RADIUS; ++k)
#pragma unroll
      for (int j = 0; j < BATCH; ++j) across[j] += taps.along[3][k] * row[j][at[k]];
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
      const float sum = down.push(across[j], taps.along[2]);
      const int centre = y + j - RADIUS;
      if (centre >= first && centre < stop) target[at[RADIUS] + centre * r.stride(2)] = sum;
    }
  }
}
