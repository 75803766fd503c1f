// Follows fibres both ways from each seed, in RAS mm. METHOD chooses how a step is taken (steps.cuh).
// A thread has a seed, or for iFOD2 a warp has. Random numbers are keyed by the seed's number and the step.
#include "device.cuh"
#include "random.cuh"
#include "../frames.cuh"
#include "../../core/harmonics.cuh"

// As in rules.py.
struct Rules {
  unsigned long long seed;
  long long first, places, place_stride, place_offset;
  float step, cosine, cutoff, min_length;
  int most_steps, stride, checks, reach, samples, sticks, probes, has_spheres;
};
enum Outcome { NO_START, TOO_SHORT, ENDED, STOPPED };

#include "steps.cuh"

__device__ inline Vector seed_point(const Rules& rules, const float* places, const float* cell, unsigned line) {
  const float* place = places + 4 * ((rules.place_offset + line * rules.place_stride) % rules.places);
  const float4 u = uniforms(line, 0, 0, rules.seed);
  if (rules.has_spheres) return vector_at(place) + (place[3] * powf(u.z, 1.0f / 3)) * on_sphere(u.x, u.y);
  const Vector within = {u.x - 0.5f, u.y - 0.5f, u.z - 0.5f};
  return vector_at(place) + times(cell, within);
}

// Each line has room for 2 reach + 1 points, with its seed in the middle.
extern "C" __global__ void __launch_bounds__(128) follow(
    Rules rules, const float* frame, const int* index, const float* values, const float* arcs, const float* mask_frame,
    const unsigned char* mask, const float* stop_frame, const unsigned char* stop, const float* places,
    const float* cell, float* points, long long* starts, int* counts, float* lengths, unsigned char* outcomes,
    int lines) {
  const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x, own = thread / LANES;
  if (own >= lines) return;
  const bool writes = thread % LANES == 0;
  const unsigned line = unsigned(rules.first + own);
  const Field field = {frame, index, values, arcs};
  const auto is_allowed = [&](Vector p) {
    return is_in_region(mask_frame, mask, p) && is_within(frame, in_voxels(frame, p));
  };
  const Vector seed = seed_point(rules, places, cell, line);
  const long long middle = own * (2 * rules.reach + 1) + rules.reach;
  Vector first_heading;
  if (!is_allowed(seed) || !start(rules, field, line, seed, first_heading)) {
    if (writes) starts[own] = middle, counts[own] = 0, lengths[own] = 0, outcomes[own] = NO_START;
    return;
  }
  if (writes) store(points + 3 * middle, seed);
  int steps = 0, total = 1, stored = 0, outcome = ENDED;
  float length = 0;
  for (int way = 1; way >= -1; way -= 2) {
    Vector point = seed, last = seed, heading = float(way) * first_heading;
    bool goes_on = true, was_in_stop = is_in_region(stop_frame, stop, seed);
    int unstored = 0;
    stored = 0;
    while (goes_on) {
      Vector next = point;
      goes_on = steps < rules.most_steps && step(rules, field, line, 2 + steps, next, heading);
      steps += steps < rules.most_steps;
      const Vector from = point;
      for (int check = 1; check <= rules.checks && goes_on; ++check) {
        const Vector between = from + (float(check) / rules.checks) * (next - from);
        if (!(goes_on = is_allowed(between))) break;
        point = between, unstored += check == 1;
        const bool is_in_stop = is_in_region(stop_frame, stop, between);
        if (is_in_stop && !was_in_stop) goes_on = false, outcome = STOPPED;
        was_in_stop = is_in_stop;
      }
      if (unstored == rules.stride || (unstored && !goes_on)) {
        ++stored, unstored = 0;
        if (writes) store(points + 3 * (middle + way * stored), point);
        length += sqrtf(dot(point - last, point - last));
        last = point;
      }
    }
    total += stored;
  }
  if (total < 2 || length < rules.min_length) total = 0, outcome = TOO_SHORT;
  if (writes) starts[own] = middle - stored, counts[own] = total, lengths[own] = length, outcomes[own] = outcome;
}
