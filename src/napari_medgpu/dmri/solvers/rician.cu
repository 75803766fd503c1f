// Fits that allow for a noise floor. LANES threads share a voxel, as in levenberg.cuh, and run all its rounds.
constexpr bool REFINES = true;
#include "levenberg.cuh"

struct Rounds { float most, settled, patience, least_variance; };

// The rounds that rician.py describes. Each lane adjusts its own measurements, and alone reads them back.
// `start` has a row more than a state: its sum of squares. A voxel that has settled waits for its warp.
// `floors` has each voxel's sigma in the scan's units, or 0 where the noise is Rician and its level is fitted.
extern "C" __global__ void refine(const float* __restrict__ signals, const float* __restrict__ scales,
                                  const float* __restrict__ floors, const float4* __restrict__ table,
                                  const float* __restrict__ bounds, Rules rules,
                                  Rounds rounds, int measurements, int voxels, const float* __restrict__ start,
                                  float* __restrict__ best, float* adjusted, float* __restrict__ variances) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, voxel = min(thread / LANES, voxels - 1);
  const float scale = scales[voxel], gain = 1.0f / scale, floor_sigma = floors[voxel];
  float cost = start[(long long)N_STORED * voxels + voxel], outcome = 0.0f;
  const bool wanted = thread / LANES < voxels && scale > 0.0f && cost < infinity();
  float state[N_STATE], variance = fmaxf(cost / measurements, rounds.least_variance);
  read_state(start + voxel, voxels, state);

  bool active = wanted;
  for (int round = 0; round < int(rounds.most); ++round) {
    float stored[N_STORED], hoisted[N_SIGNAL_HOISTED], squares = 0.0f, spread = 0.0f, change = 0.0f;
#pragma unroll
    for (int i = 0; i < N_STORED; ++i) stored[i] = state[place(i)];
    prepare_signal(stored, hoisted);
    for (int m = active ? threadIdx.x % LANES : measurements; m < measurements; m += LANES) {
      const long long at = (long long)m * voxels + voxel;
      const float measured = signals[at] * gain, signal = signal_of(hoisted, table, measurements, m);
      float out[2] = {0.0f, 0.0f};
      if (floor_sigma > 0.0f) {
        const float two[2] = {signal, floor_sigma * gain};
        excess(two, out);
        out[0] = measured - out[0];
      } else {
        const float three[3] = {measured, signal, 1.0f / variance};
        expectation(three, out);
      }
      const float residual = fmaxf(measured, 0.0f) - fabsf(signal), value = signal < 0.0f ? -out[0] : out[0];
      const float moved = value - adjusted[at] * gain;
      squares += residual * residual, spread += out[1], change += moved * moved;
      adjusted[at] = value * scale;
    }
    squares = voxel_sum<LANES>(squares), spread = voxel_sum<LANES>(spread), change = voxel_sum<LANES>(change);
    if (active) {
      // Rearranged so that, where the signal is far above the noise, one round gives the mean square.
      const float share = floor_sigma > 0.0f ? 1.0f : 2.0f - 2.0f * spread / measurements;
      const float after = fmaxf(squares / measurements / share, rounds.least_variance);
      const float shift = sqrtf(after) - sqrtf(variance), late = round / rounds.patience;
      const float tolerance = rounds.settled * (1.0f + late * late);
      variance = after;
      active = round == 0 || change / measurements + shift * shift > tolerance * tolerance * after + rounds.least_variance;
    }
    if (LANES == 1 ? !active : !__any_sync(ALL_LANES, active)) break;
    float ended;
    const float found = minimise(state, adjusted + voxel, voxels, gain, table, measurements, bounds, active, rules, ended);
    if (active) cost = found, outcome = ended;
  }
  if (wanted && thread % LANES == 0) {
    write_best(state, cost, active ? 0.0f : outcome, voxels, best + voxel);
    variances[voxel] = variance;
  }
}
