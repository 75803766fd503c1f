// The hot loops of linear registration. See loops.py for what each returns. No thread adds to another's output.

// The trilinear value at a place (z, y, x) and its slope along each axis.
// The value is NaN next to a NaN, and more than half a voxel beyond the outermost centres.
__device__ inline float interpolate(const float* __restrict__ volume, const int* lengths, const float* place,
                                    float* slope) {
  int below[3], above[3];
  float t[3];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    slope[axis] = 0;
    if (!(place[axis] >= -0.5f && place[axis] <= lengths[axis] - 0.5f)) return __int_as_float(0x7fc00000);
    const float inside = fmaxf(place[axis], 0.f);
    below[axis] = int(inside);
    above[axis] = min(below[axis] + int(place[axis] >= 0), lengths[axis] - 1);
    t[axis] = inside - below[axis];
  }
  float line[4], along_x[4];
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const int start = ((corner / 2 ? above[0] : below[0]) * lengths[1] + (corner % 2 ? above[1] : below[1])) * lengths[2];
    const float first = volume[start + below[2]];
    along_x[corner] = volume[start + above[2]] - first;
    line[corner] = first + t[2] * along_x[corner];
  }
  const float near_y = line[1] - line[0], far_y = line[3] - line[2];
  const float near_x = along_x[0] + t[1] * (along_x[1] - along_x[0]);
  const float far_x = along_x[2] + t[1] * (along_x[3] - along_x[2]);
  const float nearer = line[0] + t[1] * near_y;
  slope[0] = line[2] + t[1] * far_y - nearer;
  slope[1] = near_y + t[0] * (far_y - near_y);
  slope[2] = near_x + t[0] * (far_x - near_x);
  return nearer + t[0] * slope[0];
}

__device__ inline void transform(const float* __restrict__ matrix, float x, float y, float z, float* place) {
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const float* row = matrix + 4 * axis;
    place[axis] = row[0] * x + row[1] * y + row[2] * z + row[3];
  }
}

// One thread a point.
extern "C" __global__ void probe(const float* __restrict__ volume, int depth, int height, int width,
                                 const float* __restrict__ matrix, const float* __restrict__ points, int count,
                                 float* __restrict__ out) {
  const int point = blockIdx.x * blockDim.x + threadIdx.x;
  if (point >= count) return;
  const int lengths[3] = {depth, height, width};
  float place[3], slope[3] = {0, 0, 0};
  transform(matrix, points[3 * point], points[3 * point + 1], points[3 * point + 2], place);
  out[4 * point] = interpolate(volume, lengths, place, slope);
  for (int axis = 0; axis < 3; ++axis)
    out[4 * point + 1 + axis] = slope[0] * matrix[axis] + slope[1] * matrix[4 + axis] + slope[2] * matrix[8 + axis];
}

// One thread a patch, and one row of blocks a matrix. f is the patch's own value, and m the volume's.
extern "C" __global__ void correlate(const float* __restrict__ volume, int depth, int height, int width,
                                     const float* __restrict__ matrices, const float* __restrict__ centres, int count,
                                     const float* __restrict__ offsets, int size, const float* __restrict__ values,
                                     float floor_variance, float* __restrict__ out) {
  const int patch = blockIdx.x * blockDim.x + threadIdx.x;
  if (patch >= count) return;
  const int lengths[3] = {depth, height, width};
  const float *matrix = matrices + 12 * blockIdx.y, *centre = centres + 3 * patch;
  float n = 0, sum_f = 0, sum_m = 0, ff = 0, fm = 0, mm = 0, origin = 0;
  float sum_g[3] = {0, 0, 0}, fg[3] = {0, 0, 0}, mg[3] = {0, 0, 0}, gg[6] = {0, 0, 0, 0, 0, 0};
  for (int sample = 0; sample < size; ++sample) {
    const float *offset = offsets + 3 * sample, f = values[patch * size + sample];
    float place[3], g[3];
    transform(matrix, centre[0] + offset[0], centre[1] + offset[1], centre[2] + offset[2], place);
    float m = interpolate(volume, lengths, place, g);
    if (f != f || m != m) continue;
    if (n == 0) origin = m;  // keeps the sums small, so that float32 is enough
    m -= origin;
    n += 1;
    sum_f += f;
    sum_m += m;
    ff += f * f;
    fm += f * m;
    mm += m * m;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      sum_g[a] += g[a];
      fg[a] += f * g[a];
      mg[a] += m * g[a];
#pragma unroll
      for (int b = 0; b <= a; ++b) gg[a * (a + 1) / 2 + b] += g[a] * g[b];
    }
  }
  const float weight = fmaxf(1.5f * n / size - 0.5f, 0.f), share = 1 / fmaxf(n, 1.f);
  ff += floor_variance * size - sum_f * sum_f * share;
  mm += floor_variance * size - sum_m * sum_m * share;
  fm -= sum_f * sum_m * share;
  const float gain = fm / mm, scale = weight * gain / ff;
  float* terms = out + (long long)blockIdx.y * 11 * count + patch;
  terms[0] = scale * fm;
  terms[count] = weight;
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    fg[a] -= sum_f * sum_g[a] * share;
    mg[a] -= sum_m * sum_g[a] * share;
    terms[(2 + a) * count] = scale * (fg[a] - gain * mg[a]);
#pragma unroll
    for (int b = 0; b <= a; ++b) {
      const int pair = a * (a + 1) / 2 + b;
      terms[(5 + pair) * count] = scale * gain * (gg[pair] - sum_g[a] * sum_g[b] * share - mg[a] * mg[b] / mm);
    }
  }
}

// One thread a shift, and one row of blocks a rotation, so that a warp reads neighbouring cells of the field.
extern "C" __global__ void match_edges(const float* __restrict__ field, int depth, int height, int width,
                                       const int* __restrict__ cells, const float* __restrict__ normals, int count,
                                       int shifts_z, int shifts_y, int shifts_x, float chance,
                                       float* __restrict__ out) {
  const int shift = blockIdx.x * blockDim.x + threadIdx.x, shifts = shifts_z * shifts_y * shifts_x;
  if (shift >= shifts) return;
  const int row = shift / shifts_x, size = depth * height * width;
  const float* shifted = field + (row / shifts_y * height + row % shifts_y) * width + shift % shifts_x;
  float score = 0;
  for (int point = 0; point < count; ++point) {
    const int* cell = cells + 3 * (blockIdx.y * count + point);
    const float* n = normals + 3 * (blockIdx.y * count + point);
    const float* g = shifted + (cell[0] * height + cell[1]) * width + cell[2];
    const float a = g[0], b = g[size], c = g[2 * size], along = n[0] * a + n[1] * b + n[2] * c;
    score += along * along - chance * (n[0] * n[0] + n[1] * n[1] + n[2] * n[2]) * (a * a + b * b + c * c);
  }
  out[(long long)blockIdx.y * shifts + shift] = score;
}
