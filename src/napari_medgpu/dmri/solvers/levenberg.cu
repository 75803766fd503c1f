// Least squares from one start for each voxel. levenberg.cuh has the method, and how threads share a voxel.
constexpr bool REFINES = false;
#include "levenberg.cuh"

extern "C" __global__ void descend(const float* __restrict__ signals, const float* __restrict__ scales,
                                   const float4* __restrict__ table, const float* __restrict__ bounds, Rules rules,
                                   int measurements, int voxels, const float* __restrict__ start,
                                   float* __restrict__ best) {
  // Threads with nothing to fit stay to the end, since the shuffles need the whole warp.
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, voxel = min(thread / LANES, voxels - 1);
  const bool wanted = thread / LANES < voxels && scales[voxel] > 0.0f;
  const float gain = 1.0f / scales[voxel];
  float state[N_STATE], outcome;
  read_state(start + voxel, voxels, state);
  const float cost = minimise(state, signals + voxel, voxels, gain, table, measurements, bounds, wanted, rules, outcome);
  if (wanted && thread % LANES == 0 && cost < best[(long long)N_STORED * voxels + voxel])
    write_best(state, cost, outcome, voxels, best + voxel);
}
