// Loops along the phase-encoding axis. Arrays are (length, columns), so a warp reads neighbouring floats.

// The cubic B-spline of each frame, and its slope if `slopes` is given, at each voxel's place plus its shift.
// One thread a voxel, walking the frames. Beyond a column's ends the spline is constant.
extern "C" __global__ void sample(const float* __restrict__ splines, const float* __restrict__ shifts,
                                  float* __restrict__ values, float* __restrict__ slopes, int frames, int length,
                                  int columns) {
  const int voxel = blockIdx.x * blockDim.x + threadIdx.x;
  if (voxel >= length * columns) return;
  const float wanted = voxel / columns + shifts[voxel];
  const float place = fminf(fmaxf(wanted, 0.0f), length - 1.0f);
  const int below = (int)place;
  const float t = place - below;
  const float s = 1 - t;
  for (int frame = 0; frame < frames; ++frame) {
    const long long start = (long long)frame * length * columns;
    const float* column = splines + start + voxel % columns;
    const float a = column[max(below - 1, 0) * columns];
    const float b = column[below * columns];
    const float c = column[min(below + 1, length - 1) * columns];
    const float d = column[min(below + 2, length - 1) * columns];
    values[start + voxel] =
        (a * s * s * s + b * (4 - 3 * t * t * (1 + s)) + c * (4 - 3 * s * s * (1 + t)) + d * t * t * t) / 6;
    if (slopes) {
      const float slope = ((b - a) * s * s + (c - b) * (1 + 2 * s * t) + (d - c) * t * t) / 2;
      slopes[start + voxel] = place == wanted ? slope : 0.0f;
    }
  }
}

// The product of a symmetric seven-point matrix with `vector`. One thread a voxel.
extern "C" __global__ void multiply(const float* __restrict__ diagonal, const float* __restrict__ upper,
                                    float between_rows, float within_rows, const float* __restrict__ vector,
                                    float* __restrict__ product, int length, int rows, int width) {
  const int columns = rows * width;
  const int voxel = blockIdx.x * blockDim.x + threadIdx.x;
  if (voxel >= length * columns) return;
  const int index = voxel / columns;
  const int row = voxel % columns / width;
  const int x = voxel % width;
  float sum = diagonal[voxel] * vector[voxel];
  if (index > 0) sum += upper[voxel - columns] * vector[voxel - columns];
  if (index < length - 1) sum += upper[voxel] * vector[voxel + columns];
  if (row > 0) sum += between_rows * vector[voxel - width];
  if (row < rows - 1) sum += between_rows * vector[voxel + width];
  if (x > 0) sum += within_rows * vector[voxel - 1];
  if (x < width - 1) sum += within_rows * vector[voxel + 1];
  product[voxel] = sum;
}

// Solves each column's symmetric tridiagonal system by the Thomas algorithm. One thread a column.
extern "C" __global__ void solve(const float* __restrict__ diagonal, const float* __restrict__ upper,
                                 const float* __restrict__ target, float* __restrict__ pivots,
                                 float* __restrict__ solution, int length, int columns) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= columns) return;
  float pivot = diagonal[column];
  float value = target[column] / pivot;
  pivots[column] = pivot;
  solution[column] = value;
  for (int at = column + columns; at < length * columns; at += columns) {
    const float link = upper[at - columns];
    pivot = diagonal[at] - link * link / pivot;
    value = (target[at] - link * value) / pivot;
    pivots[at] = pivot;
    solution[at] = value;
  }
  for (int at = column + (length - 2) * columns; at >= 0; at -= columns) {
    value = solution[at] - upper[at] / pivots[at] * value;
    solution[at] = value;
  }
}

// Makes each column's shifts fall by at most `steepest` a voxel: the mean of the nearest such shifts above and below.
// One thread a column.
extern "C" __global__ void unfold(const float* __restrict__ shifts, float steepest, float* __restrict__ unfolded,
                                  int length, int columns) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= columns) return;
  float bound = shifts[column];
  for (int at = column; at < length * columns; at += columns) {
    bound = fmaxf(shifts[at], bound - steepest);
    unfolded[at] = bound;
  }
  bound = shifts[column + (length - 1) * columns];
  for (int at = column + (length - 1) * columns; at >= 0; at -= columns) {
    bound = fminf(shifts[at], bound + steepest);
    unfolded[at] = (unfolded[at] + bound) / 2;
  }
}

// The shifts that undo these, which must not fold. One thread a column.
extern "C" __global__ void invert(const float* __restrict__ shifts, float* __restrict__ inverse, int length,
                                  int columns) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= columns) return;
  int below = 0;
  for (int index = 0; index < length; ++index) {
    while (below < length - 2 && below + 1 + shifts[column + (below + 1) * columns] < index) ++below;
    const float first = shifts[column + below * columns];
    const float rise = shifts[column + (below + 1) * columns] - first;
    const float share = fminf(fmaxf((index - below - first) / (1 + rise), 0.0f), 1.0f);
    inverse[column + index * columns] = -(first + share * rise);
  }
}
