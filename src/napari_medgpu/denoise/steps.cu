// The steps of the multi-scale filter other than its blurs; multiscale.py says what each computes.
// Except in `steer`, a thread takes one (z, y, x) and walks through time.
#include "tile.cuh"

constexpr int COMPONENTS = DIMS * (DIMS + 1) / 2;

struct Constants {
  float rate[4], axis_gain[4];  // by filtered axis
  float near_tap, far_tap;      // of the first derivative
  float gradient_gain, hessian_gain, strongest, noise_floor, rounding;
};

// The slot of (i, j) in a symmetric matrix that is stored as its upper triangle.
__device__ constexpr int slot(int i, int j) {
  const int row = i < j ? i : j, column = i + j - row;
  return row * DIMS - row * (row - 1) / 2 + column - row;
}

// A voxel, and the offsets to those 2 and 1 before it and 1 and 2 after it along each filtered axis.
struct Stencil {
  int position[4], at;
  int offset[DIMS][4];
  bool mirrored[DIMS][4];

  __device__ Stencil(const Region& r) : position{0, thread_z(r), thread_y(r), thread_x(r)} {
#pragma unroll
    for (int axis = FIRST_AXIS > 1 ? FIRST_AXIS : 1; axis < 4; ++axis) look_along(r, axis);
  }
  __device__ bool inside(const Region& r) const {
    return position[1] < r.stop[1] && position[2] < r.stop[2] && position[3] < r.stop[3];
  }
  __device__ void go_to_frame(const Region& r, int t) {
    position[0] = t;
    at = t * r.stride(0) + position[1] * r.stride(1) + position[2] * r.stride(2) + position[3];
    if (DIMS == 4) look_along(r, 0);
  }
  __device__ void look_along(const Region& r, int axis) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int there = r.fold(axis, position[axis] + k - 2 + k / 2, mirrored[axis - FIRST_AXIS][k]);
      offset[axis - FIRST_AXIS][k] = (there - position[axis]) * r.stride(axis);
    }
  }
  __device__ float before(const float* field, int i) const { return field[at + offset[i][1]]; }
  __device__ float after(const float* field, int i) const { return field[at + offset[i][2]]; }

  // A flux changes sign in a mirror, so that nothing flows over the border and the image's mean is kept.
  template <bool IS_FLUX = false> __device__ float derivative(const float* field, int i, const Constants& c) const {
    float v[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      v[k] = field[at + offset[i][k]];
      if (IS_FLUX && mirrored[i][k]) v[k] = -v[k];
    }
    return c.rate[i] * (c.near_tap * (v[2] - v[1]) + c.far_tap * (v[3] - v[0]));
  }
};

extern "C" __global__ void __launch_bounds__(256)
gradient(const float* __restrict__ image, float* __restrict__ out, Constants c, Region r) {
  Stencil s(r);
  if (!s.inside(r)) return;
  for (int t = r.start[0]; t < r.stop[0]; ++t) {
    s.go_to_frame(r, t);
#pragma unroll
    for (int i = 0; i < DIMS; ++i) out[i * r.voxels() + s.at] = s.derivative(image, i, c);
  }
}

extern "C" __global__ void __launch_bounds__(256)
mix(float* __restrict__ image, float weight, const float* __restrict__ other, float other_weight, Region r) {
  const int x = thread_x(r), y = thread_y(r), z = thread_z(r);
  if (x >= r.stop[3] || y >= r.stop[2] || z >= r.stop[1]) return;
#pragma unroll 4
  for (int t = r.start[0]; t < r.stop[0]; ++t) {
    const int at = t * r.stride(0) + z * r.stride(1) + y * r.stride(2) + x;
    image[at] = weight * image[at] + other_weight * other[at];
  }
}

extern "C" __global__ void __launch_bounds__(256) tensor(
    const float* __restrict__ image, const float* __restrict__ gradient, const float* __restrict__ variance,
    float* __restrict__ out, Constants c, Region r) {
  Stencil s(r);
  if (!s.inside(r)) return;
  const auto clamped = [&](float value) { return fminf(fmaxf(value, -c.strongest), c.strongest); };
  for (int t = r.start[0]; t < r.stop[0]; ++t) {
    s.go_to_frame(r, t);
    float g[DIMS], h[COMPONENTS];
    const float centre = image[s.at], local = variance ? __fdividef(1.0f, variance[s.at]) : 1.0f;
#pragma unroll
    for (int i = 0; i < DIMS; ++i) {
      const float* slope = gradient + i * r.voxels();
      g[i] = clamped(c.gradient_gain * slope[s.at]);
      const float bend = (s.before(image, i) - centre) + (s.after(image, i) - centre);
      h[slot(i, i)] = clamped(c.hessian_gain * (c.rate[i] * c.rate[i] * bend));
      // Of the two orders of a mixed derivative, this one takes its neighbours from the nearer memory.
#pragma unroll
      for (int j = i + 1; j < DIMS; ++j) h[slot(i, j)] = clamped(c.hessian_gain * s.derivative(slope, j, c));
    }
#pragma unroll
    for (int i = 0; i < DIMS; ++i)
#pragma unroll
      for (int j = i; j < DIMS; ++j) {
        float sum = g[i] * g[j];
#pragma unroll
        for (int k = 0; k < DIMS; ++k) sum += h[slot(i, k)] * h[slot(k, j)];
        out[slot(i, j) * r.voxels() + s.at] = c.axis_gain[i] * c.axis_gain[j] * local * sum;
      }
  }
}

// M = (I + A^2)^-1, where A is the tensor less the noise floor, as the real part of (I + iA)^-1. Squaring A would
// lose the identity in float32 at strong edges. The complex matrix needs no pivoting: each pivot's real part is >= 1.
__device__ inline void diffusivity(float* im, float* m, const Constants& c) {
  float trace = 0;
#pragma unroll
  for (int i = 0; i < DIMS; ++i) trace += im[slot(i, i)];
#pragma unroll
  for (int i = 0; i < DIMS; ++i) {
    im[slot(i, i)] += c.rounding * trace - c.noise_floor;
#pragma unroll
    for (int j = i; j < DIMS; ++j) m[slot(i, j)] = i == j;
  }
#pragma unroll
  for (int k = 0; k < DIMS; ++k) {  // sweeping every pivot leaves minus the inverse
    const int kk = slot(k, k);
    const float scale = __fdividef(1.0f, m[kk] * m[kk] + im[kk] * im[kk]);
    const float inverse_re = m[kk] * scale, inverse_im = -im[kk] * scale;
#pragma unroll
    for (int i = 0; i < DIMS; ++i) {
      if (i == k) continue;
      const int ik = slot(i, k);
      const float ratio_re = m[ik] * inverse_re - im[ik] * inverse_im;
      const float ratio_im = m[ik] * inverse_im + im[ik] * inverse_re;
#pragma unroll
      for (int j = i; j < DIMS; ++j) {
        if (j == k) continue;
        m[slot(i, j)] -= ratio_re * m[slot(j, k)] - ratio_im * im[slot(j, k)];
        im[slot(i, j)] -= ratio_re * im[slot(j, k)] + ratio_im * m[slot(j, k)];
      }
      m[ik] = ratio_re;
      im[ik] = ratio_im;
    }
    m[kk] = -inverse_re;
    im[kk] = -inverse_im;
  }
#pragma unroll
  for (int i = 0; i < COMPONENTS; ++i) m[i] = -m[i];
}

// A block takes WIDTH columns by `rows` rows of one slice and walks down them. Each row of every component is blurred
// along x in shared memory and along y in registers, while the next row's loads are in flight.
extern "C" __global__ void __launch_bounds__(WIDTH) steer(
    const float* __restrict__ tensor, float* __restrict__ gradient, float* __restrict__ diagonal, Taps taps,
    Constants c, Region r, int rows) {
  static_assert(WIDTH >= 2 * RADIUS * COMPONENTS, "each value of the row's margins needs a thread");
  __shared__ float lines[2][COMPONENTS][WIDTH + 2 * RADIUS];
  const int slices = r.stop[1] - r.start[1];
  const int slice = (r.start[0] + blockIdx.x / slices) * r.stride(0) + (r.start[1] + blockIdx.x % slices) * r.stride(1);
  const int x = thread_x(r), first = r.start[2] + blockIdx.y * rows, stop = min(first + rows, r.stop[2]);
  const size_t voxels = r.voxels();

  const bool loads_margin = threadIdx.x < 2 * RADIUS * COMPONENTS;
  const int margin_component = threadIdx.x / (2 * RADIUS), side = threadIdx.x % (2 * RADIUS);
  const int margin_place = side < RADIUS ? side : WIDTH + side;
  const float* own = tensor + slice + r.fold(3, x);
  const float* margin = tensor + margin_component * voxels + slice + r.fold(3, x - threadIdx.x + margin_place - RADIUS);

  float next[COMPONENTS], next_margin = 0;
  const auto fetch = [&](int y) {
    const int row = r.fold(2, y) * r.stride(2);
#pragma unroll
    for (int i = 0; i < COMPONENTS; ++i) next[i] = own[i * voxels + row];
    if (loads_margin) next_margin = margin[row];
  };

  Running<RADIUS> down[COMPONENTS];
  fetch(first - RADIUS);
  for (int y = first - RADIUS; y < stop + RADIUS; ++y) {
    auto& line = lines[y & 1];
#pragma unroll
    for (int i = 0; i < COMPONENTS; ++i) line[i][threadIdx.x + RADIUS] = next[i];
    if (loads_margin) line[margin_component][margin_place] = next_margin;
    if (y + 1 < stop + RADIUS) fetch(y + 1);

    const bool has_output = y - RADIUS >= first && x < r.stop[3];
    const int at = slice + (y - RADIUS) * r.stride(2) + x;
    float g[DIMS], smoothed[COMPONENTS], m[COMPONENTS];
#pragma unroll
    for (int i = 0; i < DIMS; ++i) g[i] = has_output ? gradient[i * voxels + at] : 0.0f;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COMPONENTS; ++i) {
      float sum = 0;
#pragma unroll
      for (int k = 0; k <= 2 * RADIUS; ++k) sum += taps.along[3][k] * line[i][threadIdx.x + k];
      smoothed[i] = down[i].push(sum, taps.along[2]);
    }
    if (!has_output) continue;
    diffusivity(smoothed, m, c);
#pragma unroll
    for (int i = 0; i < DIMS; ++i) {
      float flux = 0;
#pragma unroll
      for (int j = 0; j < DIMS; ++j)
        if (j != i) flux += m[slot(i, j)] * g[j];
      gradient[i * voxels + at] = flux;
      diagonal[i * voxels + at] = m[slot(i, i)];
    }
  }
}

extern "C" __global__ void __launch_bounds__(256) diffuse(
    const float* __restrict__ image, const float* __restrict__ flux, const float* __restrict__ diagonal, float weight,
    const float* __restrict__ start, float* __restrict__ core, Constants c, Region r) {
  Stencil s(r);
  if (!s.inside(r)) return;
  for (int t = r.start[0]; t < r.stop[0]; ++t) {
    s.go_to_frame(r, t);
    int in_core = 0;
#pragma unroll
    for (int axis = 0; axis < 4; ++axis)
      in_core = in_core * (r.stop[axis] - r.start[axis]) + s.position[axis] - r.start[axis];
    const float so_far = start ? start[s.at] : core[in_core], centre = image[s.at];
    float change = 0;
#pragma unroll
    for (int i = 0; i < DIMS; ++i) {
      const float* m = diagonal + i * r.voxels();
      const float inflow = (m[s.at] + s.before(m, i)) * (s.before(image, i) - centre)
                         + (m[s.at] + s.after(m, i)) * (s.after(image, i) - centre);
      change += 0.5f * c.rate[i] * c.rate[i] * inflow + s.derivative<true>(flux + i * r.voxels(), i, c);
    }
    core[in_core] = so_far + weight * change;
  }
}
