// A generated model's signal: predicted for a state, and compared with the data over a grid. See forward.py.
// One thread a voxel; signals and states are (row, voxel), so a warp reads neighbouring floats.
#include "model.cuh"

extern "C" __global__ void predict(const float4* __restrict__ table, int measurements, int voxels,
                                   const float* __restrict__ states, float* __restrict__ signals) {
  const int voxel = blockIdx.x * blockDim.x + threadIdx.x;
  if (voxel >= voxels) return;
  float state[N_STORED], hoisted[N_SIGNAL_HOISTED];
#pragma unroll
  for (int i = 0; i < N_STORED; ++i) state[i] = states[(long long)i * voxels + voxel];
  prepare_signal(state, hoisted);
  for (int m = 0; m < measurements; ++m)
    signals[(long long)m * voxels + voxel] = signal_of(hoisted, table, measurements, m);
}

extern "C" __global__ void search(const float* __restrict__ signals, const float* __restrict__ scales,
                                  const float4* __restrict__ table, const float* __restrict__ points, int count,
                                  int fits_s0, int constrained, int measurements, int voxels,
                                  const float* __restrict__ start, float* __restrict__ best) {
  const int voxel = blockIdx.x * blockDim.x + threadIdx.x;
  if (voxel >= voxels || !(scales[voxel] > 0.0f)) return;
  const auto stored = [&](int row) -> float& { return best[(long long)row * voxels + voxel]; };
  const float gain = 1.0f / scales[voxel];
  float state[N_STORED], hoisted[N_SIGNAL_HOISTED], least = stored(N_STORED);
  for (int point = 0; point < count; ++point) {
#pragma unroll
    for (int i = 0; i < N_STORED; ++i) {
      const float value = points[(long long)point * N_STORED + i];
      state[i] = value == value ? value : start[(long long)i * voxels + voxel];
    }
    prepare_signal(state, hoisted);
    if (constrained && !is_allowed(hoisted)) continue;
    float cost = 0.0f, slope = 0.0f, square = 0.0f;
    for (int m = 0; m < measurements; ++m) {
      const float signal = signal_of(hoisted, table, measurements, m);
      const float residual = signals[(long long)m * voxels + voxel] * gain - signal;
      cost += residual * residual, slope += residual * signal, square += signal * signal;
    }
    if (fits_s0 && square > 0.0f) {
      const float change = fmaxf(slope / square, -1.0f);
      cost -= change * (2.0f * slope - change * square);
      state[0] += state[0] * change;
    }
    if (cost < least) {
      least = cost;
#pragma unroll
      for (int i = 0; i < N_STORED; ++i) stored(i) = state[i];
      stored(N_STORED) = fmaxf(cost, 0.0f);
      stored(N_STORED + 1) = 1.0f;
    }
  }
}
