// Random-walk Metropolis for any generated model. mcmc.py describes the method and the arrays, and defines LANES
// and RICIAN. LANES neighbouring threads share a voxel: they split its measurements, which each keeps in its own
// column of shared memory, and then all make the same move in their own registers.
#include "model.cuh"
#include "random.cuh"

constexpr int AXIS_MOVES = 1 + TWISTS, NOISE_MOVE = N_PARAMETERS + AXIS_MOVES * N_AXES;
constexpr int SIGMA = N_STORED, MISFIT = N_STORED + 1, WIDTHS = N_STORED + 2;  // rows of a chain

struct Tuning { float acceptance, settling, widest, least_cost; };
struct Rule { float lower, upper, logarithmic, linear, quadratic, centre; };

// Turns a vector about `about`, whose length is the tangent of half the angle.
__device__ __forceinline__ void turn(const float* about, float* vector) {
  float once[3], twice[3];
  cross(about, vector, once);
  cross(about, once, twice);
  const float scale = __fdividef(2.0f, 1.0f + dot(about, about));
#pragma unroll
  for (int i = 0; i < 3; ++i) vector[i] += scale * (once[i] + twice[i]);
}

// Moves a parameter, adds the rise in its prior's energy to `rise`, and says whether it stays within its bounds.
__device__ __forceinline__ bool shift(const Rule* rules, int row, float step, float* state, float& rise) {
  float old = 0.0f;
#pragma unroll
  for (int i = 0; i < N_PARAMETERS; ++i) {  // an index that is not constant would move the state to memory
    old = i == row ? state[i] : old;
    state[i] = i == row ? state[i] + step : state[i];
  }
  const Rule rule = rules[row];
  const float value = old + step;
  rise += (value - old) * (rule.linear + rule.quadratic * (value + old - 2.0f * rule.centre));
  if (rule.logarithmic != 0.0f) rise += rule.logarithmic * logf(value / old);
  return value >= rule.lower && value <= rule.upper;
}

extern "C" __global__ void walk(const float* __restrict__ signals, const float* __restrict__ scales,
                                const unsigned* __restrict__ places, const float4* __restrict__ table,
                                const Rule* __restrict__ rules, const int* __restrict__ moves, int count, Tuning tuning,
                                unsigned long long seed, int first, int last, int burn_in, int thin, int measurements,
                                int voxels, float* __restrict__ chain, float* __restrict__ samples) {
  // Threads with nothing to sample stay to the end, since the shuffles need the whole warp.
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, voxel = min(thread / LANES, voxels - 1);
  const int lane = threadIdx.x % LANES;
  const bool wanted = thread / LANES < voxels && scales[voxel] > 0.0f, writes = wanted && lane == 0;
  if (!__any_sync(ALL_LANES, wanted)) return;
  const auto stored = [&](int row) -> float& { return chain[(long long)row * voxels + voxel]; };

  DYNAMIC_SHARED(float, shared);
  float *widths = shared + threadIdx.x, *values = widths + count * BLOCK;
  const int share = wanted ? (measurements - lane + LANES - 1) / LANES : 0;
  for (int k = 0; k < share; ++k)
    values[k * BLOCK] = signals[(long long)(lane + k * LANES) * voxels + voxel] / scales[voxel];
  for (int k = 0; k < count; ++k) widths[k * BLOCK] = stored(WIDTHS + k);
  float state[N_STORED], sigma = stored(SIGMA), misfit = stored(MISFIT);
#pragma unroll
  for (int i = 0; i < N_STORED; ++i) state[i] = stored(i);
  const unsigned place = places[voxel];

  for (int sweep = first; sweep < last; ++sweep) {
    const float gain = rsqrtf(1.0f + sweep / tuning.settling);
    for (int k = 0; k < count; ++k) {
      const int move = moves[k];
      const float4 u = uniforms(place, sweep, move, seed);
      const float radius = widths[k * BLOCK] * sqrtf(-2.0f * logf(u.x)), step = radius * cospif(2.0f * u.y);
      float trial[N_STORED], new_sigma = sigma, rise = 0.0f;
      bool allowed = true;
#pragma unroll
      for (int i = 0; i < N_STORED; ++i) trial[i] = state[i];

      if (move < N_PARAMETERS) {
        allowed = shift(rules, move, step, trial, rise);
      } else if (move > NOISE_MOVE) {
        const int pair = move - NOISE_MOVE - 1;
        allowed = shift(rules, pair / N_PARAMETERS, step, trial, rise);
        allowed &= shift(rules, pair % N_PARAMETERS, -step, trial, rise);
      } else if (move < NOISE_MOVE) {
        const float z = 2.0f * u.z - 1.0f, ring = sqrtf(1.0f - z * z);
        const float any[3] = {ring * step, ring * radius * sinpif(2.0f * u.y), radius * z};
#pragma unroll
        for (int axis = 0; axis != N_AXES; ++axis) {
          const int kind = move - N_PARAMETERS - AXIS_MOVES * axis;
          float moved[AXIS_STORED], about[3];
#pragma unroll
          for (int i = 0; i < AXIS_STORED; ++i) moved[i] = state[N_PARAMETERS + AXIS_STORED * axis + i];
          const float along = dot(any, moved);
#pragma unroll
          for (int i = 0; i < 3; ++i) about[i] = kind == 0 ? any[i] - along * moved[i] : step * moved[i];
          turn(about, moved);
          if constexpr (TWISTS != 0) turn(about, moved + 3);
          straighten(moved);
#pragma unroll
          for (int i = 0; i < AXIS_STORED; ++i) {
            const int row = N_PARAMETERS + AXIS_STORED * axis + i;
            trial[row] = kind == 0 || (TWISTS && kind == 1) ? moved[i] : state[row];
          }
        }
      } else {
        new_sigma = sigma * expf(step);
        rise = 2.0f * measurements * step;
      }

      float hoisted[N_SIGNAL_HOISTED], sum = 0.0f;
      prepare_signal(trial, hoisted);
      const float precision = 1.0f / (new_sigma * new_sigma);
      for (int j = 0; j < share; ++j) {
        const float signal = signal_of(hoisted, table, measurements, lane + j * LANES), measured = values[j * BLOCK];
        const float three[3] = {measured, signal, precision};
        float term = (measured - signal) * (measured - signal);
        if (RICIAN) rician(three, &term);
        sum += term;
      }
      sum = voxel_sum<LANES>(sum);
      if (!RICIAN) sum += tuning.least_cost * measurements;
      rise += RICIAN ? sum - misfit : 0.5f * measurements * logf(sum / misfit);

      const bool accepted = allowed && is_allowed(hoisted) && rise < -logf(u.w);
      if (sweep < burn_in && misfit < infinity())
        widths[k * BLOCK] = fminf(widths[k * BLOCK] * expf(gain * (accepted - tuning.acceptance)), tuning.widest);
      misfit = accepted ? sum : misfit;
      sigma = accepted ? new_sigma : sigma;
#pragma unroll
      for (int i = 0; i < N_STORED; ++i) state[i] = accepted ? trial[i] : state[i];
    }

    const int recorded = sweep + 1 - burn_in;
    if (writes && recorded > 0 && recorded % thin == 0) {
      float* sample = samples + (long long)(recorded / thin - 1) * (N_STORED + 1) * voxels + voxel;
#pragma unroll
      for (int i = 0; i < N_STORED; ++i) sample[(long long)i * voxels] = state[i];
      sample[(long long)SIGMA * voxels] = RICIAN && misfit < infinity() ? sigma : misfit;
    }
  }

  __syncwarp();  // every lane has read the chain
  if (!writes) return;
#pragma unroll
  for (int i = 0; i < N_STORED; ++i) stored(i) = state[i];
  stored(SIGMA) = sigma, stored(MISFIT) = misfit;
  for (int k = 0; k < count; ++k) stored(WIDTHS + k) = widths[k * BLOCK];
}
