// The loops of greedy diffeomorphic registration. loops_cpu.py has the same for the CPU.
// A field is (3, z, y, x): the displacement along x, y and z, in voxels. Beyond a grid, the values at its faces go on.
// A block is a tile of 32 x 8 voxels, and walks through `planes` planes. Outputs are gathered, so no sum has atomics.

constexpr int TILE_X = 32, TILE_Y = 8;
constexpr float VARIANCE_FLOOR = 1e-4f, LEAST_SUPPORT = 1e-3f, FORCE_FLOOR = 1e-4f, JACOBIAN_FLOOR = 0.05f;
constexpr float FIRST_DECAY = 0.9f, SECOND_DECAY = 0.99f;
constexpr int NEWTON_STEPS = 60;
constexpr float NEWTON_TOLERANCE = 1e-3f, SHORT_MOVE = 0.125f;

struct Grid {
  int depth, height, width;
  __device__ int voxels() const { return depth * height * width; }
  __device__ int at(int x, int y, int z) const { return (z * height + y) * width + x; }
  __device__ int nearest(int x, int y, int z) const {
    return at(min(max(x, 0), width - 1), min(max(y, 0), height - 1), min(max(z, 0), depth - 1));
  }
};

struct Vector { float x, y, z; };
__device__ inline Vector operator+(Vector a, Vector b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
__device__ inline Vector operator-(Vector a, Vector b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
__device__ inline Vector operator*(float factor, Vector a) { return {factor * a.x, factor * a.y, factor * a.z}; }
__device__ inline Vector vector_of(int x, int y, int z) { return {float(x), float(y), float(z)}; }
__device__ inline Vector unit(int axis) { return vector_of(axis == 0, axis == 1, axis == 2); }

__device__ inline float determinant(Vector a, Vector b, Vector c) {
  return a.x * (b.y * c.z - b.z * c.y) + a.y * (b.z * c.x - b.x * c.z) + a.z * (b.x * c.y - b.y * c.x);
}

__device__ inline Vector vector_at(const float* field, Grid grid, int at) {
  return {field[at], field[grid.voxels() + at], field[2 * grid.voxels() + at]};
}

__device__ inline void put(float* field, Grid grid, int at, Vector value) {
  field[at] = value.x;
  field[grid.voxels() + at] = value.y;
  field[2 * grid.voxels() + at] = value.z;
}

// The first corner of the cell around a point, the strides to its other corners, and the point's fractions.
struct Cell {
  int at, dx, dy, dz;
  float tx, ty, tz;
};

__device__ inline Cell cell_at(Vector place, Grid grid) {
  const float x = fminf(fmaxf(place.x, 0.f), grid.width - 1.f);
  const float y = fminf(fmaxf(place.y, 0.f), grid.height - 1.f);
  const float z = fminf(fmaxf(place.z, 0.f), grid.depth - 1.f);
  const int i = int(x), j = int(y), k = int(z);
  const int dx = min(1, grid.width - 1 - i);
  const int dy = min(1, grid.height - 1 - j) * grid.width;
  const int dz = min(1, grid.depth - 1 - k) * grid.height * grid.width;
  return {grid.at(i, j, k), dx, dy, dz, x - i, y - j, z - k};
}

__device__ inline float between(float first, float second, float fraction) {
  return first + fraction * (second - first);
}

__device__ inline float linear(const float* values, Cell cell) {
  const float *front = values + cell.at, *back = front + cell.dz;
  const int dx = cell.dx, dy = cell.dy;
  return between(between(between(front[0], front[dx], cell.tx), between(front[dy], front[dy + dx], cell.tx), cell.ty),
                 between(between(back[0], back[dx], cell.tx), between(back[dy], back[dy + dx], cell.tx), cell.ty),
                 cell.tz);
}

__device__ inline Vector displacement(const float* field, Grid grid, Cell cell) {
  return {linear(field, cell), linear(field + grid.voxels(), cell), linear(field + 2 * grid.voxels(), cell)};
}

// Calls work(x, y, z, index) for each of this thread's voxels.
template <class Work> __device__ inline void each_voxel(Grid grid, int planes, Work work) {
  const int x = blockIdx.x * TILE_X + threadIdx.x, y = blockIdx.y * TILE_Y + threadIdx.y;
  if (x >= grid.width || y >= grid.height) return;
  const int start = blockIdx.z * planes, stop = min(start + planes, grid.depth);
  for (int z = start; z < stop; ++z) work(x, y, z, grid.at(x, y, z));
}

// A separable filter of several channels in one pass over memory. `taps` has 4 for each of x, y and z, from the centre.
// load(index, values) gives a voxel's channels, and store(x, y, z, index, values) takes the filtered ones.
// Each plane is filtered along x and y in shared memory, and the last few planes stay in registers for z.
template <int CHANNELS, int RADIUS, class Load, class Store>
__device__ inline void filter(Grid grid, int planes, const float* taps, Load load, Store store) {
  constexpr int WIDE = TILE_X + 2 * RADIUS, HIGH = TILE_Y + 2 * RADIUS, SPAN = 2 * RADIUS + 1;
  __shared__ float tile[CHANNELS][HIGH][WIDE];
  __shared__ float rows[CHANNELS][HIGH][TILE_X];
  const int column = threadIdx.x, row = threadIdx.y;
  const int left = blockIdx.x * TILE_X, top = blockIdx.y * TILE_Y;
  const int x = left + column, y = top + row;
  const int start = blockIdx.z * planes, stop = min(start + planes, grid.depth);
  float weights[3][SPAN];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
#pragma unroll
    for (int tap = 0; tap < SPAN; ++tap) weights[axis][tap] = taps[4 * axis + max(tap - RADIUS, RADIUS - tap)];
  }
  float recent[CHANNELS][SPAN] = {};
  for (int z = start - RADIUS; z < stop + RADIUS; ++z) {
    float values[CHANNELS];
    for (int n = row * TILE_X + column; n < HIGH * WIDE; n += TILE_X * TILE_Y) {
      load(grid.nearest(left - RADIUS + n % WIDE, top - RADIUS + n / WIDE, z), values);
#pragma unroll
      for (int channel = 0; channel < CHANNELS; ++channel) tile[channel][n / WIDE][n % WIDE] = values[channel];
    }
    __syncthreads();
    for (int line = row; line < HIGH; line += TILE_Y) {
#pragma unroll
      for (int channel = 0; channel < CHANNELS; ++channel) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < SPAN; ++tap) sum += weights[0][tap] * tile[channel][line][column + tap];
        rows[channel][line][column] = sum;
      }
    }
    __syncthreads();
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) {
      float in_plane = 0, sum = 0;
#pragma unroll
      for (int tap = 0; tap < SPAN; ++tap) in_plane += weights[1][tap] * rows[channel][row + tap][column];
#pragma unroll
      for (int tap = 1; tap < SPAN; ++tap) recent[channel][tap - 1] = recent[channel][tap];
      recent[channel][SPAN - 1] = in_plane;
#pragma unroll
      for (int tap = 0; tap < SPAN; ++tap) sum += weights[2][tap] * recent[channel][tap];
      values[channel] = sum;
    }
    const int done = z - RADIUS;
    if (done >= start && x < grid.width && y < grid.height) store(x, y, done, grid.at(x, y, done), values);
  }
}

template <int RADIUS, class Store>
__device__ inline void filter_field(const float* field, Grid grid, int planes, const float* taps, Store store) {
  const auto load = [&](int at, float* values) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) values[axis] = field[axis * grid.voxels() + at];
  };
  filter<3, RADIUS>(grid, planes, taps, load, store);
}

__device__ inline bool is_inside(float place, int length) {
  return length == 1 || (place >= -0.5f && place <= length - 0.5f);
}

// The moving image at matrix @ (x + field(x)), and each voxel's weight: 0 outside either mask or the moving image.
extern "C" __global__ void warp(const float* __restrict__ field, const float* __restrict__ matrix,
                                const float* __restrict__ moving, const float* __restrict__ moving_weight,
                                int moving_depth, int moving_height, int moving_width, bool is_masked,
                                const float* __restrict__ fixed_weight, float* __restrict__ warped,
                                float* __restrict__ weight, int depth, int height, int width, int planes) {
  const Grid grid{depth, height, width}, source{moving_depth, moving_height, moving_width};
  each_voxel(grid, planes, [&](int x, int y, int z, int at) {
    const Vector p = vector_of(x, y, z) + vector_at(field, grid, at);
    const Vector place{matrix[0] * p.x + matrix[1] * p.y + matrix[2] * p.z + matrix[3],
                       matrix[4] * p.x + matrix[5] * p.y + matrix[6] * p.z + matrix[7],
                       matrix[8] * p.x + matrix[9] * p.y + matrix[10] * p.z + matrix[11]};
    const Cell cell = cell_at(place, source);
    warped[at] = linear(moving, cell);
    float share = 0;
    if (is_inside(place.x, source.width) && is_inside(place.y, source.height) && is_inside(place.z, source.depth))
      share = is_masked ? linear(moving_weight, cell) : 1.f;
    weight[at] = share * fixed_weight[at];
  });
}

// The weighted correlation r in the box around each voxel. The derivative of r^2 / 2 by the warped value m of a voxel
// in that box is its weight times (a f - b m - c), and `out` gets a, b and c.
// With `is_signed` it is that of r |r| / 2, so that an edge is not drawn to one of the opposite sign.
// When measuring, `out` gets |r| and r times the fixed image's structure, and that structure, which is from 0 to 1.
extern "C" __global__ void __launch_bounds__(256)
correlate(const float* __restrict__ fixed, const float* __restrict__ warped, const float* __restrict__ weight,
          const float* __restrict__ box, bool is_signed, bool is_measuring, float* __restrict__ out, int depth,
          int height, int width, int planes) {
  const Grid grid{depth, height, width};
  const auto load = [&](int at, float* terms) {
    const float k = weight[at], f = fixed[at], m = warped[at];
    terms[0] = k;
    terms[1] = k * f;
    terms[2] = k * m;
    terms[3] = k * f * f;
    terms[4] = k * m * m;
    terms[5] = k * f * m;
  };
  filter<6, 2>(grid, planes, box, load, [&](int, int, int, int at, const float* sums) {
    const float support = sums[0], share = 1.f / fmaxf(support, LEAST_SUPPORT);
    const float fixed_mean = sums[1] * share, warped_mean = sums[2] * share;
    const float fixed_variance = fmaxf(sums[3] - sums[1] * fixed_mean, 0.f) + VARIANCE_FLOOR;
    const float warped_variance = fmaxf(sums[4] - sums[2] * warped_mean, 0.f) + VARIANCE_FLOOR;
    const float cross = sums[5] - sums[1] * warped_mean;
    if (is_measuring) {
      const float structure = support * (1.f - VARIANCE_FLOOR / fixed_variance);
      const float agreement = structure * cross / sqrtf(fixed_variance * warped_variance);
      put(out, grid, at, {fabsf(agreement), agreement, structure});
    } else {
      const float a = support * (is_signed ? fabsf(cross) : cross) / (fixed_variance * warped_variance);
      const float b = a * cross / warped_variance;
      put(out, grid, at, {a, b, a * fixed_mean - b * warped_mean});
    }
  });
}

// The force on each voxel: the derivatives of all the boxes that hold it, times the slope of the warped image.
// `scale` is the finest spacing over that of each axis.
extern "C" __global__ void __launch_bounds__(256)
pull(const float* __restrict__ terms, const float* __restrict__ fixed, const float* __restrict__ warped,
     const float* __restrict__ weight, const float* __restrict__ box, const float* __restrict__ scale,
     float* __restrict__ force, int depth, int height, int width, int planes) {
  const Grid grid{depth, height, width};
  filter_field<2>(terms, grid, planes, box, [&](int x, int y, int z, int at, const float* sums) {
    const float factor = 0.5f * weight[at] * (fixed[at] * sums[0] - warped[at] * sums[1] - sums[2]);
    const Vector slope{scale[0] * (warped[grid.nearest(x + 1, y, z)] - warped[grid.nearest(x - 1, y, z)]),
                       scale[1] * (warped[grid.nearest(x, y + 1, z)] - warped[grid.nearest(x, y - 1, z)]),
                       scale[2] * (warped[grid.nearest(x, y, z + 1)] - warped[grid.nearest(x, y, z - 1)])};
    put(force, grid, at, factor * slope);
  });
}

// Half the difference between the logarithms of two Jacobians, where they are near, and never above 1.
__device__ inline float log_slope(float ahead, float behind) {
  ahead = fmaxf(ahead, JACOBIAN_FLOOR);
  behind = fmaxf(behind, JACOBIAN_FLOOR);
  return (ahead - behind) / (ahead + behind);
}

// Smooths the force and turns it into a step by Adam. The axes share one second moment, so that none is preferred.
// To that it adds `stiffness` times the slope of the log Jacobian, which evens out changes of volume.
extern "C" __global__ void __launch_bounds__(256)
adam(const float* __restrict__ force, const float* __restrict__ taps, const float* __restrict__ scale,
     float* __restrict__ first, float* __restrict__ second, float first_gain, float second_gain, float rate,
     const float* __restrict__ jacobians, float stiffness, float* __restrict__ step, int depth, int height, int width,
     int planes) {
  const Grid grid{depth, height, width};
  filter_field<3>(force, grid, planes, taps, [&](int x, int y, int z, int at, const float* g) {
    const float square = SECOND_DECAY * second[at] + (1.f - SECOND_DECAY) * (g[0] * g[0] + g[1] * g[1] + g[2] * g[2]);
    const Vector mean = FIRST_DECAY * vector_at(first, grid, at) + (1.f - FIRST_DECAY) * Vector{g[0], g[1], g[2]};
    const float size = rate * first_gain / (sqrtf(second_gain * square) + FORCE_FLOOR);
    second[at] = square;
    put(first, grid, at, mean);
    const Vector slope{
        scale[0] * log_slope(jacobians[grid.nearest(x + 1, y, z)], jacobians[grid.nearest(x - 1, y, z)]),
        scale[1] * log_slope(jacobians[grid.nearest(x, y + 1, z)], jacobians[grid.nearest(x, y - 1, z)]),
        scale[2] * log_slope(jacobians[grid.nearest(x, y, z + 1)], jacobians[grid.nearest(x, y, z - 1)])};
    const Vector move = size * mean + stiffness * slope;
    put(step, grid, at, {scale[0] * move.x, scale[1] * move.y, scale[2] * move.z});
  });
}

// step(x) + field(x + step(x)).
extern "C" __global__ void compose(const float* __restrict__ step, const float* __restrict__ field,
                                   float* __restrict__ out, int depth, int height, int width, int planes) {
  const Grid grid{depth, height, width};
  each_voxel(grid, planes, [&](int x, int y, int z, int at) {
    const Vector move = vector_at(step, grid, at);
    put(out, grid, at, move + displacement(field, grid, cell_at(vector_of(x, y, z) + move, grid)));
  });
}

extern "C" __global__ void __launch_bounds__(256)
smooth(const float* __restrict__ field, const float* __restrict__ taps, float* __restrict__ out, int depth, int height,
       int width, int planes) {
  const Grid grid{depth, height, width};
  filter_field<3>(field, grid, planes, taps, [&](int, int, int, int at, const float* values) {
    put(out, grid, at, {values[0], values[1], values[2]});
  });
}

// The mean and the least of the Jacobian determinants in the eight cells that meet at a voxel.
// The mean is what central differences give. At a face, the cells that there are stand for those beyond.
extern "C" __global__ void jacobian(const float* __restrict__ field, float* __restrict__ out, int depth, int height,
                                    int width, int planes) {
  const Grid grid{depth, height, width};
  each_voxel(grid, planes, [&](int x, int y, int z, int at) {
    const int index[3] = {x, y, z}, length[3] = {width, height, depth}, stride[3] = {1, width, height * width};
    const Vector here = vector_at(field, grid, at);
    Vector edges[3][2];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const bool has_before = index[axis] > 0, has_after = index[axis] < length[axis] - 1;
      const Vector before = unit(axis) + (here - vector_at(field, grid, at - has_before * stride[axis]));
      const Vector after = unit(axis) + (vector_at(field, grid, at + has_after * stride[axis]) - here);
      edges[axis][0] = has_before ? before : after;
      edges[axis][1] = has_after ? after : before;
    }
    float total = 0, least = 3e38f;
#pragma unroll
    for (int corner = 0; corner < 8; ++corner) {
      const float volume = determinant(edges[0][corner & 1], edges[1][corner >> 1 & 1], edges[2][corner >> 2]);
      total += volume;
      least = fminf(least, volume);
    }
    out[at] = total / 8;
    out[grid.voxels() + at] = least;
  });
}

// The derivative of the warp along an axis, inside a cell. Beyond the grid the displacement is constant.
__device__ inline Vector derivative(const float* field, Grid grid, Cell cell, int axis, bool is_within) {
  Cell low = cell, high = cell;
  if (axis == 0) low.tx = 0, high.tx = 1;
  if (axis == 1) low.ty = 0, high.ty = 1;
  if (axis == 2) low.tz = 0, high.tz = 1;
  return unit(axis) + float(is_within) * (displacement(field, grid, high) - displacement(field, grid, low));
}

// Solves w + field(x + w) = 0 in each voxel by Newton's method. A move that does not help is halved, but a short one
// is taken all the same, since the derivative changes at the face of a cell.
extern "C" __global__ void invert(const float* __restrict__ field, float* __restrict__ out, int depth, int height,
                                  int width, int planes) {
  const Grid grid{depth, height, width};
  each_voxel(grid, planes, [&](int x, int y, int z, int at) {
    Vector best{0.f, 0.f, 0.f}, move = -1.f * vector_at(field, grid, at);
    float least = 3e38f;
    for (int attempt = 0; attempt < NEWTON_STEPS; ++attempt) {
      const Vector trial = best + move, place = vector_of(x, y, z) + trial;
      const Cell cell = cell_at(place, grid);
      const Vector miss = -1.f * (trial + displacement(field, grid, cell));
      const float distance = sqrtf(miss.x * miss.x + miss.y * miss.y + miss.z * miss.z);
      const bool is_short = fabsf(move.x) + fabsf(move.y) + fabsf(move.z) < SHORT_MOVE;
      if (distance >= least && !is_short) {
        move = 0.5f * move;
        continue;
      }
      best = trial;
      least = distance;
      if (distance < NEWTON_TOLERANCE) break;
      const Vector a = derivative(field, grid, cell, 0, place.x >= 0);
      const Vector b = derivative(field, grid, cell, 1, place.y >= 0);
      const Vector c = derivative(field, grid, cell, 2, place.z >= 0);
      const float share = 1.f / fmaxf(determinant(a, b, c), LEAST_SUPPORT);
      move = share * Vector{determinant(miss, b, c), determinant(a, miss, c), determinant(a, b, miss)};
    }
    put(out, grid, at, best);
  });
}

// The label that has the greatest trilinear weight at x + field(x).
extern "C" __global__ void carry(const float* __restrict__ field, const int* __restrict__ labels, int* __restrict__ out,
                                 int depth, int height, int width, int planes) {
  const Grid grid{depth, height, width};
  each_voxel(grid, planes, [&](int x, int y, int z, int at) {
    const Cell cell = cell_at(vector_of(x, y, z) + vector_at(field, grid, at), grid);
    int found[8];
    float shares[8];
#pragma unroll
    for (int corner = 0; corner < 8; ++corner) {
      found[corner] = labels[cell.at + (corner & 1) * cell.dx + (corner >> 1 & 1) * cell.dy + (corner >> 2) * cell.dz];
      shares[corner] = (corner & 1 ? cell.tx : 1.f - cell.tx) * (corner & 2 ? cell.ty : 1.f - cell.ty) *
                       (corner & 4 ? cell.tz : 1.f - cell.tz);
    }
    int winner = found[0];
    float most = 0;
#pragma unroll
    for (int corner = 0; corner < 8; ++corner) {
      float votes = 0;
#pragma unroll
      for (int other = 0; other < 8; ++other) votes += found[other] == found[corner] ? shares[other] : 0.f;
      if (votes > most) {
        most = votes;
        winner = found[corner];
      }
    }
    out[at] = winner;
  });
}
