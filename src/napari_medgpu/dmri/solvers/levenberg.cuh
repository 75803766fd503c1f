// Levenberg-Marquardt with bounds, for any model. The model's generated code (see codegen.py) comes before this text,
// and levenberg.py, which describes the method and the arrays, defines LANES.
// The kernel sets REFINES before this text, to say whether it writes the signals that it fits.
// LANES neighbouring threads share a voxel. They split its measurements, add up their sums, and then all take the same
// step in their own registers. Signals are (measurement, voxel), so neighbouring voxels share their reads.
#ifndef MEDGPU_LEVENBERG_CUH
#define MEDGPU_LEVENBERG_CUH
#include "model.cuh"
#include "solve.cuh"

constexpr int N_STATE = N_PARAMETERS + 9 * N_AXES;
constexpr int TRIANGLE = packed(N_FREE, 0);

struct Rules { float first_damping, least_damping, relative_gain, absolute_gain, most_steps, margin, stiffness; };

// The sum of squares about a state, as cost - 2 slope.step + step.curvature.step. The cost includes the penalty.
struct Quadratic { float cost, penalty, slope[N_FREE], curvature[TRIANGLE]; };

// Makes an axis a unit vector and puts two tangents after it (Duff et al. 2017). A pair has the first already.
__device__ __forceinline__ void complete_frame(float* frame) {
  straighten(frame);
  if constexpr (TWISTS != 0) return cross(frame, frame + 3, frame + 6);
  const float x = frame[0], y = frame[1], z = frame[2];
  const float sign = copysignf(1.0f, z), a = -1.0f / (sign + z), b = x * y * a;
  const float whole[9] = {x, y, z, 1.0f + sign * x * x * a, sign * b, -sign * x, b, sign + y * y * a, -y};
#pragma unroll
  for (int i = 0; i < 9; ++i) frame[i] = whole[i];
}

__device__ __forceinline__ Quadratic linearise(const float* state, const float* signals, int voxels, float gain,
                                               const float4* table, int measurements, bool wanted,
                                               const Rules& rules) {
  float hoisted[N_HOISTED];
  prepare(state, hoisted);
  Quadratic sums = {};
  for (int m = wanted ? threadIdx.x % LANES : measurements; m < measurements; m += LANES) {
    float row[N_COLUMNS + 3], out[1 + N_FREE];
    read_row<N_COLUMNS>(table, measurements, m, row);
    evaluate(hoisted, row, out);
    const float* measured = signals + (long long)m * voxels;
    const float residual = (REFINES ? *measured : __ldg(measured)) * gain - out[0];
    sums.cost += residual * residual;
#pragma unroll
    for (int i = 0; i < N_FREE; ++i) {
      sums.slope[i] += out[1 + i] * residual;
#pragma unroll
      for (int j = 0; j <= i; ++j) sums.curvature[packed(i, j)] += out[1 + i] * out[1 + j];
    }
  }
  sums.cost = voxel_sum<LANES>(sums.cost);
#pragma unroll
  for (int i = 0; i < N_FREE; ++i) sums.slope[i] = voxel_sum<LANES>(sums.slope[i]);
#pragma unroll
  for (int i = 0; i < TRIANGLE; ++i) sums.curvature[i] = voxel_sum<LANES>(sums.curvature[i]);
#pragma unroll
  for (int limit = 0; limit != N_LIMITS; ++limit) {
    const float *wall = hoisted + limit * (1 + N_PARAMETERS), *normal = wall + 1;
    float square = 1e-30f;
#pragma unroll
    for (int i = 0; i < N_PARAMETERS; ++i) square += normal[i] * normal[i];
    const float depth = rules.margin * sqrtf(square) - wall[0];
    const float weight = depth > 0.0f ? rules.stiffness * measurements / square : 0.0f;
    sums.penalty += weight * depth * depth;
#pragma unroll
    for (int i = 0; i < N_PARAMETERS; ++i) {
      sums.slope[i] += weight * depth * normal[i];
#pragma unroll
      for (int j = 0; j <= i; ++j) sums.curvature[packed(i, j)] += weight * normal[i] * normal[j];
    }
  }
  if (N_LIMITS) sums.cost += sums.penalty;
  return sums;
}

// Fills `trial` with the damped step from `state`, within the bounds. Returns the fall in cost that it promises.
__device__ __forceinline__ float propose(const float* state, const Quadratic& here, float damping,
                                         const float* lower, const float* upper, float* trial) {
  bool held[N_FREE] = {};
  float step[N_FREE] = {};
#pragma unroll
  for (int i = 0; i < N_PARAMETERS; ++i) {
    held[i] = here.slope[i] < 0.0f ? state[i] <= lower[i] : state[i] >= upper[i];
    trial[i] = state[i];
  }
#pragma unroll
  for (int i = N_PARAMETERS; i < N_FREE; ++i) held[i] = lower[i] > upper[i];
  for (bool crossed = true; crossed;) {
    float matrix[TRIANGLE], vector[N_FREE];
#pragma unroll
    for (int i = 0; i < N_FREE; ++i) {
      vector[i] = here.slope[i];
#pragma unroll
      for (int j = 0; j < N_FREE; ++j) {
        const float element = here.curvature[j <= i ? packed(i, j) : packed(j, i)];
        if (held[j]) vector[i] -= element * step[j];
        if (j <= i) matrix[packed(i, j)] = held[i] || held[j] ? 0.0f : element + (i == j ? damping : 0.0f);
      }
    }
    solve<N_FREE>(matrix, vector);
    crossed = false;
#pragma unroll
    for (int i = 0; i < N_FREE; ++i) {
      if (held[i]) continue;
      step[i] = vector[i];
      if (i >= N_PARAMETERS) continue;
      const float wanted = state[i] + step[i];
      trial[i] = fminf(fmaxf(wanted, lower[i]), upper[i]);
      if (trial[i] != wanted) {
        step[i] = trial[i] - state[i];
        held[i] = crossed = true;
      }
    }
  }
#pragma unroll
  for (int axis = 0; axis < N_AXES; ++axis) {
    const float *frame = state + N_PARAMETERS + 9 * axis, *along = step + N_PARAMETERS + (2 + TWISTS) * axis;
    float* moved = trial + N_PARAMETERS + 9 * axis;
#pragma unroll
    for (int i = 0; i < 3; ++i) moved[i] = frame[i] + along[0] * frame[3 + i] + along[1] * frame[6 + i];
    if constexpr (TWISTS != 0) {
#pragma unroll
      for (int i = 0; i < 3; ++i) moved[3 + i] = frame[3 + i] - along[0] * frame[i] + along[2] * frame[6 + i];
    }
    complete_frame(moved);
  }
  float promised = 0.0f;
#pragma unroll
  for (int i = 0; i < N_FREE; ++i) {
    float pull = 2.0f * here.slope[i] - here.curvature[packed(i, i)] * step[i];
#pragma unroll
    for (int j = 0; j < i; ++j) pull -= 2.0f * here.curvature[packed(i, j)] * step[j];
    promised += pull * step[i];
  }
  return promised;
}

// Where row `i` of a stored state, which has no tangents, stands in a working one.
__device__ constexpr int place(int i) {
  return i < N_PARAMETERS ? i : i + (i - N_PARAMETERS) / AXIS_STORED * (9 - AXIS_STORED);
}

// Descends from `state`, and leaves the end there. Returns the sum of squares without the penalty, and sets `outcome`
// to 0 at the step limit, 1 for convergence, and 2 for convergence at a constraint. The whole warp must call it.
__device__ __forceinline__ float minimise(float* state, const float* signals, int voxels, float gain,
                                          const float4* table, int measurements, const float* bounds, bool wanted,
                                          const Rules& rules, float& outcome) {
  float trial[N_STATE];
#pragma unroll
  for (int i = 0; i < N_STATE; ++i) trial[i] = state[i];
  Quadratic here = {infinity()};
  float damping = rules.first_damping * measurements, growth = 2.0f, promised = 0.0f;
  bool done = !wanted;
  for (int steps = 0; steps < int(rules.most_steps); ++steps) {
    if (LANES == 1 ? done : __all_sync(ALL_LANES, done)) break;
    const Quadratic there = linearise(trial, signals, voxels, gain, table, measurements, !done, rules);
    if (done) continue;
    if (there.cost < here.cost) {
      if (promised > 0.0f) {
        const float trust = 2.0f * fminf((here.cost - there.cost) / promised, 1.0f) - 1.0f;
        damping = fmaxf(damping * fmaxf(0.2f, 1.0f - trust * trust * trust), rules.least_damping * measurements);
      }
      growth = 2.0f;
      here = there;
#pragma unroll
      for (int i = 0; i < N_STATE; ++i) state[i] = trial[i];
    } else {
      damping *= growth;
      growth *= 2.0f;
    }
    promised = propose(state, here, damping, bounds, bounds + N_FREE, trial);
    done = fabsf(promised) <= rules.relative_gain * here.cost + rules.absolute_gain * measurements;
  }
  const float penalty = N_LIMITS ? here.penalty : 0.0f;
  outcome = done * (1 + (penalty > 0.0f));
  return here.cost - penalty;
}

__device__ __forceinline__ void read_state(const float* stored, int voxels, float* state) {
#pragma unroll
  for (int i = 0; i < N_STORED; ++i) state[place(i)] = stored[(long long)i * voxels];
#pragma unroll
  for (int axis = 0; axis < N_AXES; ++axis) complete_frame(state + N_PARAMETERS + 9 * axis);
}

__device__ __forceinline__ void write_best(const float* state, float cost, float outcome, int voxels, float* best) {
#pragma unroll
  for (int i = 0; i < N_STORED; ++i) best[(long long)i * voxels] = state[place(i)];
  best[(long long)N_STORED * voxels] = cost;
  best[(long long)(N_STORED + 1) * voxels] = outcome;
}

#endif
