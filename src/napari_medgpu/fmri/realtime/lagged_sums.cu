// Adds one volume's products with its neighbours in time, and with their rows of the design, to the lagged sums.
// One thread a voxel; the voxel is every array's last axis, so a warp reads neighbouring values.
// `pairs` holds each neighbour's place in `recent` and its lag. `halves` holds half of each one's row of the design,
// and then half of the volume's own.

extern "C" __global__ void add_pairs(const float* __restrict__ values, const float* __restrict__ recent,
                                     const int* __restrict__ pairs, const double* __restrict__ halves,
                                     double* __restrict__ squares, double* __restrict__ products, int count,
                                     int columns, int voxels) {
  const int voxel = blockIdx.x * blockDim.x + threadIdx.x;
  if (voxel >= voxels) return;
  const double own = values[voxel];
  for (int pair = 0; pair < count; ++pair) {
    const long long slot = pairs[2 * pair], lag = pairs[2 * pair + 1];
    const double other = recent[slot * voxels + voxel];
    squares[lag * voxels + voxel] += own * other;
    for (int column = 0; column < columns; ++column) {
      products[(lag * columns + column) * voxels + voxel] +=
          halves[pair * columns + column] * own + halves[count * columns + column] * other;
    }
  }
}
