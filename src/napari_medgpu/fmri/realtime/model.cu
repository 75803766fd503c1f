// Folds one volume into every voxel's least-squares fit, by the plane rotations that folded its row into the design.
// One thread a voxel; `products` is (column, voxel), so a warp reads neighbouring values. The sums are doubles, since
// they live for thousands of volumes, and with six operations for 16 bytes the kernel waits for memory on any card.

extern "C" __global__ void fold_in(const float* __restrict__ smoothed, const float* __restrict__ raw,
                                   const float* __restrict__ first_values, const double* __restrict__ rotations,
                                   double* __restrict__ products, double* __restrict__ rss, bool* __restrict__ varying,
                                   int columns, int voxels) {
  const int voxel = blockIdx.x * blockDim.x + threadIdx.x;
  if (voxel >= voxels) return;
  double rest = smoothed[voxel];
  for (int column = 0; column < columns; ++column) {
    const double cosine = rotations[2 * column], sine = rotations[2 * column + 1];
    double* product = products + (long long)column * voxels + voxel;
    const double old = *product;
    *product = cosine * old + sine * rest;
    rest = cosine * rest - sine * old;
  }
  rss[voxel] += rest * rest;
  if (raw[voxel] != first_values[voxel]) varying[voxel] = true;
}
