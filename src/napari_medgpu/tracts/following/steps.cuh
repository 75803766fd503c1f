// For each METHOD: `start` finds a seed's first heading, and `step` moves a point and turns its heading.
// Either returns false where there is no way on. `draw` keys a step's random numbers.
#define ALONG_ARCS 0
#define TO_PEAKS 1
#define ALONG_AXES 2

constexpr int LANES = METHOD == ALONG_ARCS ? WARP : 1;

// `index` gives each voxel's row of `values`, and repeats its edges once. Row 0 is zeros.
struct Field { const float* frame; const int* index; const float* values; const float* arcs; };

// The eight voxels around a point.
struct Cell {
  const int* corner;
  int row, plane;
  Vector share;
  __device__ __forceinline__ Cell(const Field& field, Vector v) {
    const int i = int(v.x + 0.5f), j = int(v.y + 0.5f), k = int(v.z + 0.5f);
    row = int(field.frame[12]) + 2, plane = row * (int(field.frame[13]) + 2);
    corner = field.index + k * plane + j * row + i;
    share = {v.x + 0.5f - i, v.y + 0.5f - j, v.z + 0.5f - k};
  }
  __device__ __forceinline__ long long at(int i, int j, int k) const { return corner[k * plane + j * row + i]; }
  __device__ __forceinline__ long long nearest() const { return at(share.x >= 0.5f, share.y >= 0.5f, share.z >= 0.5f); }
  __device__ __forceinline__ float weight(int i, int j, int k) const {
    return (i ? share.x : 1 - share.x) * (j ? share.y : 1 - share.y) * (k ? share.z : 1 - share.z);
  }
};

__device__ inline Vector on_sphere(float u, float v) {
  const float z = 2 * u - 1, radius = sqrtf(1 - z * z);
  return {radius * cospif(2 * v), radius * sinpif(2 * v), z};
}

#if METHOD != ALONG_AXES
constexpr int QUADS = (TERMS + 3) / 4, WIDTH = (TERMS + 15) / 16 * 16;

// The FOD's polynomial at a point, interpolated trilinearly. False outside the image.
__device__ __forceinline__ bool interpolate(const Field& field, Vector point, float* terms) {
  const Vector v = in_voxels(field.frame, point);
  if (!is_within(field.frame, v)) return false;
  const Cell cell(field, v);
#pragma unroll
  for (int term = 0; term < 4 * QUADS; ++term) terms[term] = 0;
#pragma unroll 2
  for (int corner = 0; corner < 8; ++corner) {
    const int i = corner & 1, j = corner >> 1 & 1, k = corner >> 2;
    const float weight = cell.weight(i, j, k);
    const float4* row = reinterpret_cast<const float4*>(field.values + cell.at(i, j, k) * WIDTH);
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      const float4 own = __ldg(row + quad);
      float* sums = terms + 4 * quad;
      sums[0] += weight * own.x, sums[1] += weight * own.y, sums[2] += weight * own.z, sums[3] += weight * own.w;
    }
  }
  return true;
}
#endif

#if METHOD == ALONG_ARCS
// The lanes try 32 arcs at once. They read the same few voxels, so most loads are broadcasts. The first arc that is
// accepted is taken, as it would be if they were tried in turn.

__device__ inline int first_lane(unsigned votes) { return __popc((votes & (0u - votes)) - 1); }

__device__ inline Vector from_lane(Vector v, int lane) {
  return {__shfl_sync(ALL_LANES, v.x, lane), __shfl_sync(ALL_LANES, v.y, lane), __shfl_sync(ALL_LANES, v.z, lane)};
}

// Two numbers for each trial, so that the CPU can share a draw between two.
__device__ inline float2 for_trial(const Rules& rules, unsigned line, int draw, int trial) {
  const float4 u = uniforms(line, draw, trial / 2, rules.seed);
  return trial % 2 ? make_float2(u.z, u.w) : make_float2(u.x, u.y);
}

__device__ inline bool start(const Rules& rules, const Field& field, unsigned line, Vector point, Vector& heading) {
  float terms[4 * QUADS];
  interpolate(field, point, terms);
  for (int first = 0; first < TRIALS; first += WARP) {
    const int trial = first + threadIdx.x % WARP;
    const float2 u = for_trial(rules, line, 1, trial);
    const Vector tried = on_sphere(u.x, u.y);
    const unsigned votes = __ballot_sync(ALL_LANES, trial < TRIALS && amplitude(terms, tried) > rules.cutoff);
    if (votes) return heading = from_lane(tried, first_lane(votes)), true;
  }
  return false;
}

__device__ inline bool step(const Rules& rules, const Field& field, unsigned line, int draw, Vector& point,
                            Vector& heading) {
  Vector u, w;
  across(heading, u, w);
  float bound = 0;
  for (int first = -rules.probes; first < TRIALS; first += WARP) {  // the first round's first lanes are the probes
    const int trial = first + int(threadIdx.x % WARP);
    const float2 chance = for_trial(rules, line, draw, max(trial, 0));
    const float* arc = field.arcs + 16 * (trial < 0 ? ARCS + rules.probes + trial : int(chance.x * ARCS));
    const Vector side = arc[12] * u + arc[13] * w;
    float weight = 1;
    for (int sample = 0; sample < 3 && weight > 0; ++sample) {
      const float* own = arc + 4 * sample;
      float terms[4 * QUADS];
      const bool is_inside = interpolate(field, point + own[0] * heading + own[1] * side, terms);
      const float height = is_inside ? amplitude(terms, own[2] * heading + own[3] * side) : 0;
      weight *= height < rules.cutoff ? 0 : sample ? height : sqrtf(height);
    }
    if (first < 0) {
      bound = trial < 0 ? weight : 0;
      for (int gap = WARP / 2; gap > 0; gap /= 2) bound = fmaxf(bound, __shfl_xor_sync(ALL_LANES, bound, gap));
      if (!(bound > 0)) return false;
    }
    const float level = chance.y * (HEADROOM_PERCENT / 100.0f);
    const bool is_accepted = trial >= 0 && trial < TRIALS && level * level * level * bound < weight;
    const unsigned votes = __ballot_sync(ALL_LANES, is_accepted);
    if (votes) {
      const int lane = first_lane(votes);
      point = from_lane(point + arc[0] * heading + arc[1] * side, lane);
      heading = from_lane(unit(arc[2] * heading + arc[3] * side), lane);
      return true;
    }
  }
  return false;
}

#elif METHOD == TO_PEAKS

__device__ inline bool find_peak(const Rules& rules, const Field& field, Vector point, Vector& heading) {
  float terms[4 * QUADS];
  return interpolate(field, point, terms) && climb(terms, heading, ROUNDNESS_PERMILLE / 1000.0f) > rules.cutoff;
}

__device__ inline bool start(const Rules& rules, const Field& field, unsigned line, Vector point, Vector& heading) {
  const float4 u = uniforms(line, 1, 0, rules.seed);
  heading = on_sphere(u.x, u.y);
  return find_peak(rules, field, point, heading);
}

__device__ inline bool step(const Rules& rules, const Field& field, unsigned, int, Vector& point, Vector& heading) {
  const Vector before = heading;
  if (!find_peak(rules, field, point, heading) || dot(before, heading) < rules.cosine) return false;
  point = point + rules.step * heading;
  return true;
}

#else
// A row holds x, y, z and a weight for each stick of each sample. With one sample, the voxels' axes are interpolated.

__device__ inline const float4* sticks_of(const Rules& rules, const Field& field, long long row, float chance) {
  const int sample = min(int(chance * rules.samples), rules.samples - 1);
  return reinterpret_cast<const float4*>(field.values) + (row * rules.samples + sample) * rules.sticks;
}

// The weight of the stick that is nearest the heading, and its axis. 0 if none is within the angle.
__device__ inline float nearest_stick(const Rules& rules, const float4* sticks, Vector heading, Vector& axis) {
  float best = rules.cosine, weight = 0;
  axis = heading;
  for (int n = 0; n < rules.sticks; ++n) {
    const float4 stick = __ldg(sticks + n);
    const Vector own = {stick.x, stick.y, stick.z};
    const float cosine = dot(own, heading);
    const bool counts = stick.w > rules.cutoff || (n == 0 && rules.samples == 1);
    if (counts && fabsf(cosine) > best)
      best = fabsf(cosine), weight = stick.w, axis = (cosine < 0 ? -1.0f : 1.0f) * own;
  }
  return weight;
}

__device__ inline bool start(const Rules& rules, const Field& field, unsigned line, Vector point, Vector& heading) {
  const Cell cell(field, in_voxels(field.frame, point));
  const float4 stick = *sticks_of(rules, field, cell.nearest(), uniforms(line, 1, 0, rules.seed).x);
  heading = {stick.x, stick.y, stick.z};
  return stick.w > rules.cutoff;
}

__device__ inline bool step(const Rules& rules, const Field& field, unsigned line, int draw, Vector& point,
                            Vector& heading) {
  const Cell cell(field, in_voxels(field.frame, point));
  Vector sum = {0, 0, 0}, axis;
  float total = 0;
  if (rules.samples > 1) {
    const float4 u = uniforms(line, draw, 0, rules.seed);
    const long long row = cell.at(u.x < cell.share.x, u.y < cell.share.y, u.z < cell.share.z);
    total = nearest_stick(rules, sticks_of(rules, field, row ? row : cell.nearest(), u.w), heading, sum);
  } else {
    for (int corner = 0; corner < 8; ++corner) {
      const int i = corner & 1, j = corner >> 1 & 1, k = corner >> 2;
      const float4* sticks = sticks_of(rules, field, cell.at(i, j, k), 0);
      const float weight = cell.weight(i, j, k) * nearest_stick(rules, sticks, heading, axis);
      sum = sum + weight * axis, total += weight;
    }
  }
  if (!(total > rules.cutoff)) return false;
  heading = unit(sum);
  point = point + rules.step * heading;
  return true;
}
#endif
