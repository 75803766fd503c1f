// One stage of a tempered population, for a generated model without axes. population.py describes the method.
// One thread a voxel. Members are (member, row, voxel), and all voxels move a member by the same two others, so a
// warp reads neighbouring floats everywhere but in resampling.
#include "model.cuh"
#include "random.cuh"

constexpr int ENERGY = N_PARAMETERS;  // the last row of a member
constexpr unsigned FIRST_DRAWS = 1 << 16, LAST_DRAWS = 1 << 17, EVERY_VOXEL = 0xFFFFFFFFu;  // no stage's or voxel's

struct Tempering { float kept, shrinking, octaves, leaps, attempts, most_stages; };
struct Rule { float lower, upper, logarithmic, linear, quadratic, centre, is_free; };

// -log posterior, infinite where the state is not allowed; and the mean and the SD of s0 over the state's own.
struct Energy { float value, mean, spread; };

struct Voxel {
  const float* signals;
  const float4* table;
  const Rule* rules;
  int measurements, voxels;
  float gain, sigma;
};

struct Cloud {
  float* first;
  int count, voxels;
  __device__ __forceinline__ float& operator()(int member, int row) const {
    return first[((long long)member * (ENERGY + 1) + row) * voxels];
  }
};

__device__ __forceinline__ Energy energy_of(const float* state, const Voxel& voxel) {
  float energy = 0.0f, hoisted[N_SIGNAL_HOISTED];
  bool is_within = true;
#pragma unroll
  for (int i = 1; i < N_PARAMETERS; ++i) {
    const Rule rule = voxel.rules[i];
    if (rule.is_free == 0.0f) continue;
    is_within &= state[i] >= rule.lower && state[i] <= rule.upper;
    energy += rule.linear * state[i] + rule.quadratic * (state[i] - rule.centre) * (state[i] - rule.centre);
    if (rule.logarithmic != 0.0f) energy += rule.logarithmic * logf(state[i]);
  }
  prepare_signal(state, hoisted);
  if (!(is_within && is_allowed(hoisted))) return {infinity(), 1.0f, 0.0f};
  float cost = 0.0f, slope = 0.0f, square = 0.0f, change = 0.0f, spread = 0.0f;
  for (int m = 0; m < voxel.measurements; ++m) {
    const float signal = signal_of(hoisted, voxel.table, voxel.measurements, m);
    const float residual = __ldg(voxel.signals + (long long)m * voxel.voxels) * voxel.gain - signal;
    cost += residual * residual, slope += residual * signal, square += signal * signal;
  }
  if (voxel.rules[0].is_free != 0.0f) {
    change = slope / square, spread = voxel.sigma * rsqrtf(square);
    energy += 0.5f * logf(square);
  }
  energy += 0.5f * (cost - change * slope) / (voxel.sigma * voxel.sigma);
  return {energy < infinity() ? energy : infinity(), 1.0f + change, spread};
}

__device__ __forceinline__ float weight_of(float energy, float least, float step) {
  return energy < infinity() ? __expf(step * (least - energy)) : 0.0f;
}

// Sums the weights for a step in the power, and returns their effective share of the members that are allowed.
__device__ __forceinline__ float weigh(const Cloud& cloud, float least, float step, float& total) {
  float squares = 0.0f, allowed = 0.0f;
  total = 0.0f;
  for (int p = 0; p < cloud.count; ++p) {
    const float energy = cloud(p, ENERGY), weight = weight_of(energy, least, step);
    total += weight, squares += weight * weight, allowed += energy < infinity() ? 1.0f : 0.0f;
  }
  return total * total / (squares * allowed);
}

// Systematically, so that a member of the mean weight is copied once.
__device__ __forceinline__ void resample(const Cloud& cloud, float least, float step, float total, float offset,
                                         const Cloud& spare) {
  int source = 0;
  float reached = weight_of(cloud(0, ENERGY), least, step);
  for (int p = 0; p < cloud.count; ++p) {
    while (reached < (p + offset) / cloud.count * total && source < cloud.count - 1)
      reached += weight_of(cloud(++source, ENERGY), least, step);
#pragma unroll
    for (int i = 0; i <= ENERGY; ++i) spare(p, i) = cloud(source, i);
  }
  for (int p = 0; p < cloud.count; ++p) {
#pragma unroll
    for (int i = 0; i <= ENERGY; ++i) cloud(p, i) = spare(p, i);
  }
}

// `powers` has how far each voxel has come: 0 before the first stage, and 1 when it is done or is not wanted.
extern "C" __global__ void temper(const float* __restrict__ signals, const float* __restrict__ scales,
                                  const float* __restrict__ sigmas, const unsigned* __restrict__ places,
                                  const float4* __restrict__ table, const Rule* __restrict__ rules, Tempering tempering,
                                  unsigned long long seed, int stage, int sweeps, int count, int measurements, int voxels,
                                  const float* __restrict__ start, float* __restrict__ powers, float* members,
                                  float* spare) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= voxels || powers[index] >= 1.0f) return;
  const Voxel voxel = {signals + index, table, rules, measurements, voxels, 1.0f / scales[index], sigmas[index]};
  const Cloud cloud = {members + index, count, voxels};
  const unsigned place = places[index];
  float state[N_PARAMETERS], power = powers[index], least = infinity();

  for (int p = 0; p < count; ++p) {
    for (int attempt = 0; stage == 0 && attempt < int(tempering.attempts); ++attempt) {
#pragma unroll
      for (int i = 0; i < N_PARAMETERS; ++i) {
        state[i] = start[(long long)i * voxels + index];
        if (i > 0 && rules[i].is_free != 0.0f) {
          const float share = uniforms(place, FIRST_DRAWS + attempt, p * N_PARAMETERS + i, seed).x;
          state[i] = rules[i].lower + share * (rules[i].upper - rules[i].lower);
        }
        cloud(p, i) = state[i];
      }
      if ((cloud(p, ENERGY) = energy_of(state, voxel).value) < infinity()) break;
    }
    least = fminf(least, cloud(p, ENERGY));
  }
  if (!(least < infinity())) {
    powers[index] = 1.0f;
    return;
  }

  const bool is_last = stage == int(tempering.most_stages) - 1;
  float step = is_last || stage == 0 ? 1.0f - power : fminf(1.0f - power, 4.0f * power), total;
  while (weigh(cloud, least, step, total) < tempering.kept && !is_last) step *= tempering.shrinking;
  powers[index] = power = step >= 1.0f - power ? 1.0f : power + step;
  resample(cloud, least, step, total, uniforms(place, stage, EVERY_VOXEL, seed).x, {spare + index, count, voxels});

  const int half = count / 2;
  for (int turn = 0; turn < 2 * sweeps * (power >= 1.0f ? 2 : 1); ++turn) {
    const float4 pair = uniforms(EVERY_VOXEL, stage, turn, seed);
    const int first = turn % 2 * half, others = half - first;
    const int shift = int(pair.x * half), second_shift = (shift + 1 + int(pair.y * (half - 1))) % half;
    for (int k = 0; k < half; ++k) {
      const float4 u = uniforms(place, stage, turn * half + k, seed);
      const float share = __expf(-0.69314718f * tempering.octaves * fmaxf(u.x - tempering.leaps, 0.0f));
      const int p = first + k, one = others + k + shift - (k + shift >= half ? half : 0);
      const int other = others + k + second_shift - (k + second_shift >= half ? half : 0);
#pragma unroll
      for (int i = 0; i < N_PARAMETERS; ++i) state[i] = cloud(p, i) + share * (cloud(one, i) - cloud(other, i));
      const float energy = energy_of(state, voxel).value;
      if (power * (energy - cloud(p, ENERGY)) < -__logf(u.y)) {
#pragma unroll
        for (int i = 0; i < N_PARAMETERS; ++i) cloud(p, i) = state[i];
        cloud(p, ENERGY) = energy;
      }
    }
  }

  for (int p = 0; power >= 1.0f && p < count; ++p) {
#pragma unroll
    for (int i = 0; i < N_PARAMETERS; ++i) state[i] = cloud(p, i);
    const Energy energy = energy_of(state, voxel);
    const float4 u = uniforms(place, LAST_DRAWS, p, seed);
    cloud(p, 0) = state[0] * (energy.mean + energy.spread * sqrtf(-2.0f * logf(u.x)) * cospif(2.0f * u.y));
  }
}
