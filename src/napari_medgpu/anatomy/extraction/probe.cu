// Reads an image, linearly, at points that each of several matrices moves. See probe.py.
// One thread a point, and one row of blocks a matrix.

extern "C" __global__ void probe(const float* image, int depth, int height, int width, const float* matrices,
                                 const float* points, int count, int channels, float* out) {
  const int point = blockIdx.x * blockDim.x + threadIdx.x;
  if (point >= count) return;
  const float* matrix = matrices + 12 * blockIdx.y;
  const int lengths[3] = {width, height, depth};
  int below[3];
  float share[3];
  bool is_seen = true;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const float* row = matrix + 4 * axis;
    float place = row[0] * points[point] + row[1] * points[count + point] + row[2] * points[2 * count + point] + row[3];
    const float last = lengths[axis] - 1;
    is_seen = is_seen && place >= -0.5f && place <= last + 0.5f;
    place = fminf(fmaxf(place, 0.0f), last);
    below[axis] = min((int)place, lengths[axis] - 2);
    share[axis] = place - below[axis];
  }
  const float* corner = image + (below[2] * height + below[1]) * width + below[0];
  float rows[4], steps[4];
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    const float* pair = corner + (row / 2 * height + row % 2) * width;
    steps[row] = pair[1] - pair[0];
    rows[row] = pair[0] + share[0] * steps[row];
  }
  const float lower = rows[0] + share[1] * (rows[1] - rows[0]);
  const float upper = rows[2] + share[1] * (rows[3] - rows[2]);
  out += (long long)blockIdx.y * channels * count + point;
  out[0] = is_seen ? 1.0f : 0.0f;
  out[count] = lower + share[2] * (upper - lower);
  if (channels == 2) return;
  const float lower_step = steps[0] + share[1] * (steps[1] - steps[0]);
  const float upper_step = steps[2] + share[1] * (steps[3] - steps[2]);
  const float along_i = lower_step + share[2] * (upper_step - lower_step);
  const float along_j = (1 - share[2]) * (rows[1] - rows[0]) + share[2] * (rows[3] - rows[2]);
  const float along_k = upper - lower;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    out[(2 + axis) * count] = along_i * matrix[axis] + along_j * matrix[4 + axis] + along_k * matrix[8 + axis];
}
