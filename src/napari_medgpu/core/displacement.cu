// Moves points by a field of displacements, or by its inverse.
// One thread a point. Points are (3, n) and neighbours in the array are neighbours in space, so the cache serves the taps.

// A job is three 3x4 matrices and a tolerance in voxels.
constexpr int BEFORE = 0, TO_VOXELS = 12, TO_MM = 24, TOLERANCE = 36;

struct Triple {
  float x, y, z;
};

__device__ inline Triple turned(const float* m, Triple v) {
  return {m[0] * v.x + m[1] * v.y + m[2] * v.z, m[4] * v.x + m[5] * v.y + m[6] * v.z,
          m[8] * v.x + m[9] * v.y + m[10] * v.z};
}

__device__ inline Triple plus(Triple a, float factor, Triple b) {
  return {a.x + factor * b.x, a.y + factor * b.y, a.z + factor * b.z};
}

__device__ inline Triple mapped(const float* m, Triple v) { return plus(turned(m, v), 1.f, {m[3], m[7], m[11]}); }

__device__ inline float dot(Triple a, Triple b) { return a.x * b.x + a.y * b.y + a.z * b.z; }

__device__ inline Triple cross(Triple a, Triple b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

// The voxels on both sides, and the second one's weight. Beyond an end, both are the outermost voxel.
struct Taps {
  int below, above;
  float weight;
};

__device__ inline Taps taps_at(float place, int length) {
  const float held = fminf(fmaxf(place, 0.f), length - 1.f);
  const int below = int(held);
  return {below, place >= 0 ? min(below + 1, length - 1) : 0, held - below};
}

// A value, and its slopes along i, j and k.
template <class T> struct Sloped {
  T value, by_i, by_j, by_k;
};

struct Field {
  const float* values;
  int depth, height, width;

  __device__ bool contains(Triple p) const {
    return p.x >= -0.5f && p.x < width - 0.5f && p.y >= -0.5f && p.y < height - 0.5f && p.z >= -0.5f &&
           p.z < depth - 0.5f;
  }

  __device__ Sloped<float> component(int axis, Taps i, Taps j, Taps k) const {
    const float* volume = values + (long long)axis * depth * height * width;
    float row[4], rise[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float* line = volume + ((n / 2 ? k.above : k.below) * height + (n % 2 ? j.above : j.below)) * width;
      rise[n] = line[i.above] - line[i.below];
      row[n] = line[i.below] + i.weight * rise[n];
    }
    const float t = j.weight, u = k.weight;
    const float plane0 = row[0] + t * (row[1] - row[0]), plane1 = row[2] + t * (row[3] - row[2]);
    const float by_i = (1 - u) * (rise[0] + t * (rise[1] - rise[0])) + u * (rise[2] + t * (rise[3] - rise[2]));
    const float by_j = (1 - u) * (row[1] - row[0]) + u * (row[3] - row[2]);
    return {plane0 + u * (plane1 - plane0), by_i, by_j, plane1 - plane0};
  }

  // The displacement in mm at a place in voxels.
  __device__ Sloped<Triple> at(Triple p) const {
    const Taps i = taps_at(p.x, width), j = taps_at(p.y, height), k = taps_at(p.z, depth);
    const Sloped<float> x = component(0, i, j, k), y = component(1, i, j, k), z = component(2, i, j, k);
    return {{x.value, y.value, z.value}, {x.by_i, y.by_i, z.by_i}, {x.by_j, y.by_j, z.by_j}, {x.by_k, y.by_k, z.by_k}};
  }
};

// The place that the field takes to `target`, in voxels, by Newton's method with halved steps.
__device__ inline Triple solved(Field field, const float* job, Triple target, Triple place) {
  Triple best = place, step = {0.f, 0.f, 0.f};
  float least = 1e30f, share = 1.f;
  for (int count = 0; count < MOST_STEPS; ++count) {
    const Sloped<Triple> shift = field.at(place);
    const Triple miss = plus(plus(target, -1.f, place), -1.f, turned(job + TO_VOXELS, shift.value));
    const float error = dot(miss, miss);
    if (error < least) {
      best = place;
      least = error;
      if (error < job[TOLERANCE] * job[TOLERANCE]) break;
      const Triple a = plus({1.f, 0.f, 0.f}, 1.f, turned(job + TO_VOXELS, shift.by_i));
      const Triple b = plus({0.f, 1.f, 0.f}, 1.f, turned(job + TO_VOXELS, shift.by_j));
      const Triple c = plus({0.f, 0.f, 1.f}, 1.f, turned(job + TO_VOXELS, shift.by_k));
      const float determinant = dot(a, cross(b, c));
      step = miss;
      share = 1.f;
      if (determinant > 1e-3f) {
        step = {dot(miss, cross(b, c)), dot(miss, cross(c, a)), dot(miss, cross(a, b))};
        share = 1.f / determinant;
      }
    } else {
      share *= 0.5f;
    }
    place = plus(best, share, step);
  }
  return best;
}

__device__ inline Triple fetch(const float* points, long long count, int n) {
  return {points[n], points[count + n], points[2 * count + n]};
}

__device__ inline void store(float* points, long long count, int n, Triple point) {
  points[n] = point.x;
  points[count + n] = point.y;
  points[2 * count + n] = point.z;
}

extern "C" __global__ void displace(float* __restrict__ points, int count, const float* __restrict__ values, int depth,
                                    int height, int width, const float* __restrict__ job) {
  const int n = blockIdx.x * blockDim.x + threadIdx.x;
  if (n >= count) return;
  const Field field = {values, depth, height, width};
  Triple point = mapped(job + BEFORE, fetch(points, count, n));
  const Triple place = mapped(job + TO_VOXELS, point);
  if (field.contains(place)) point = plus(point, 1.f, field.at(place).value);
  store(points, count, n, point);
}

// `start` is an estimate of the inverse's displacement, or null.
extern "C" __global__ void undo(float* __restrict__ points, int count, const float* __restrict__ values, int depth,
                                int height, int width, const float* __restrict__ job, const float* __restrict__ start) {
  const int n = blockIdx.x * blockDim.x + threadIdx.x;
  if (n >= count) return;
  const Field field = {values, depth, height, width}, estimate = {start ? start : values, depth, height, width};
  Triple point = mapped(job + BEFORE, fetch(points, count, n));
  const Triple target = mapped(job + TO_VOXELS, point);
  if (dot(target, target) < 1e12f) {
    const Triple guess = plus(target, start ? 1.f : -1.f, turned(job + TO_VOXELS, estimate.at(target).value));
    const Triple place = solved(field, job, target, guess);
    if (field.contains(place) || field.contains(target)) point = mapped(job + TO_MM, place);
  }
  store(points, count, n, point);
}
