// The voxels that lines pass through, and the labels at their ends. Line n has counts[n] points from starts[n].
// One thread a line, but for `pack`.
#include "device.cuh"
#include "../frames.cuh"

#define OWN_LINE \
  const long long line = (long long)blockIdx.x * blockDim.x + threadIdx.x; \
  if (line >= lines) return

// Cuts a segment, given in voxels, to the grid. False if it misses it.
__device__ inline bool clip(const float* frame, Vector& a, Vector& b) {
  const Vector way = b - a;
  const float from[3] = {a.x, a.y, a.z}, by[3] = {way.x, way.y, way.z};
  float enter = 0, leave = 1;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    if (by[axis] == 0) {
      if (!(from[axis] >= 0 && from[axis] < frame[12 + axis])) return false;
      continue;
    }
    const float low = -from[axis] / by[axis], high = (frame[12 + axis] - from[axis]) / by[axis];
    enter = fmaxf(enter, fminf(low, high)), leave = fminf(leave, fmaxf(low, high));
  }
  b = a + leave * way, a = a + enter * way;
  return enter < leave;
}

__device__ inline int voxel_along(float place, float size) { return int(fminf(fmaxf(place, 0), size - 1)); }

// Where along a segment it leaves `voxel` for `last`, on one axis.
__device__ inline float crossing(int voxel, int last, float from, float to) {
  return voxel == last ? infinity() : (voxel + (last > voxel) - from) / (to - from);
}

// Calls `visit` with each voxel that the line enters, until it returns true.
template <class Visit> __device__ inline bool walk(const float* points, int count, const float* frame, Visit visit) {
  int current = -1;
  for (int point = min(count - 1, 1); point < count && count; ++point) {
    Vector a = in_voxels(frame, vector_at(points + 3 * max(point - 1, 0)));
    Vector b = in_voxels(frame, vector_at(points + 3 * point));
    if (!(is_within(frame, a) && is_within(frame, b)) && !clip(frame, a, b)) continue;
    int i = voxel_along(a.x, frame[12]), j = voxel_along(a.y, frame[13]), k = voxel_along(a.z, frame[14]);
    const int to_i = voxel_along(b.x, frame[12]), to_j = voxel_along(b.y, frame[13]);
    const int to_k = voxel_along(b.z, frame[14]);
    for (int left = abs(to_i - i) + abs(to_j - j) + abs(to_k - k);; --left) {
      const int voxel = flat_index(frame, i, j, k);
      if (voxel != current && visit(voxel)) return true;
      current = voxel;
      if (!left) break;
      const float x = crossing(i, to_i, a.x, b.x), y = crossing(j, to_j, a.y, b.y), z = crossing(k, to_k, a.z, b.z);
      if (i != to_i && !(y < x) && !(z < x)) i += to_i > i ? 1 : -1;
      else if (j != to_j && !(z < y)) j += to_j > j ? 1 : -1;
      else k += to_k > k ? 1 : -1;
    }
  }
  return false;
}

extern "C" __global__ void meets(const float* points, const long long* starts, const int* counts, const float* frame,
                                 const unsigned char* region, bool* met, int lines) {
  OWN_LINE;
  met[line] = walk(points + 3 * starts[line], counts[line], frame, [&](int voxel) { return region[voxel] != 0; });
}

extern "C" __global__ void count_visits(const float* points, const long long* starts, const int* counts,
                                        const float* frame, long long* visits, int lines) {
  OWN_LINE;
  long long total = 0;
  walk(points + 3 * starts[line], counts[line], frame, [&](int) { return ++total, false; });
  visits[line] = total;
}

// A line counts once in a voxel. It notes those it has been in, in a hash table of twice its visits, which is zeros.
extern "C" __global__ void add_density(const float* points, const long long* starts, const int* counts,
                                       const float* frame, const long long* visits, const long long* visits_so_far,
                                       int* tables, int* density, int lines) {
  OWN_LINE;
  const unsigned size = unsigned(2 * visits[line]);
  int* table = tables + 2 * (visits_so_far[line] - visits[line]);
  walk(points + 3 * starts[line], counts[line], frame, [&](int voxel) {
    unsigned slot = unsigned((unsigned long long)(voxel * 2654435761u) * size >> 32);
    for (unsigned tried = 1; tried < size && table[slot] && table[slot] != voxel + 1; ++tried) slot = (slot + 1) % size;
    if (size && !table[slot]) table[slot] = voxel + 1, atomicAdd(density + voxel, 1);
    return false;
  });
}

// `nodes` is (2, lines). An end takes the label of its voxel, or else of the nearest voxel's centre within `radius`.
// `offsets` are (count, 3) steps of i, j and k, and `cell` takes such steps to mm.
extern "C" __global__ void label_ends(const float* points, const long long* starts, const int* counts,
                                      const float* frame, const int* labels, const int* offsets, int offset_count,
                                      const float* cell, float radius, int* nodes, int lines) {
  OWN_LINE;
  for (int end = 0; end < 2; ++end) {
    int label = 0;
    if (counts[line]) {
      const Vector v = in_voxels(frame, vector_at(points + 3 * (starts[line] + end * (counts[line] - 1))));
      const Vector corner = {floorf(v.x), floorf(v.y), floorf(v.z)};
      float nearest = radius * radius;
      for (int n = 0; n < offset_count; ++n) {
        const int* offset = offsets + 3 * n;
        const Vector centre = corner + Vector{offset[0] + 0.5f, offset[1] + 0.5f, offset[2] + 0.5f}, gap = centre - v;
        if (!is_within(frame, centre)) continue;
        const int own = labels[flat_index(frame, int(centre.x), int(centre.y), int(centre.z))];
        if (!own) continue;
        const Vector mm = times(cell, gap);
        if (n == 0 || dot(mm, mm) < nearest) label = own, nearest = dot(mm, mm);
        if (n == 0) break;
      }
    }
    nodes[(long long)end * lines + line] = label;
  }
}

// Copies the lines into one run of points. One warp a line, so that reads and writes are coalesced.
extern "C" __global__ void pack(const float* points, const long long* starts, const int* counts,
                                const long long* points_so_far, float* packed, int lines) {
  const long long line = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / WARP;
  if (line >= lines) return;
  const float* from = points + 3 * starts[line];
  float* to = packed + 3 * (points_so_far[line] - counts[line]);
  for (int at = threadIdx.x % WARP; at < 3 * counts[line]; at += WARP) to[at] = from[at];
}
