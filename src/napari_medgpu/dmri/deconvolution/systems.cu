// Assembles each voxel's matrix from its moments, and solves for its side by Cholesky's method.
// One warp a voxel. Its packed lower triangle lies in shared memory, and a lane has every 32nd row.
#include "device.cuh"

#if DOUBLE
typedef double Real;
#else
typedef float Real;
#endif

constexpr int WARPS = 4, PACKED = UNKNOWNS * (UNKNOWNS + 1) / 2;

__device__ inline int row_start(int row) { return row * (row + 1) / 2; }

// The factor holds the reciprocals of its diagonal. A pivot that rounding has used up takes its unknown out.
__device__ void factorise(Real* factor, int lane) {
  for (int column = 0; column < UNKNOWNS; ++column) {
    const Real* above = factor + row_start(column);
    for (int row = column + lane; row < UNKNOWNS; row += WARP) {
      Real* own = factor + row_start(row);
      Real sum = own[column];
      for (int k = 0; k < column; ++k) sum -= own[k] * above[k];
      own[column] = sum;
    }
    __syncwarp();
    const Real pivot = above[column], scale = pivot > 0 ? 1 / sqrt(pivot) : 0;
    __syncwarp();
    for (int row = column + lane; row < UNKNOWNS; row += WARP) {
      Real* own = factor + row_start(row) + column;
      *own = row == column ? scale : *own * scale;
    }
    __syncwarp();
  }
}

// `moments` is (voxel, moment), or null to solve with the `kept` factors, which are (voxel, packed) or null.
// An element of the matrix is its `base` plus the moments `which` times `shares`, from its place in `starts`.
// `sides` is (unknown, voxel), and gets the solutions.
extern "C" __global__ void solve(const Real* moments, const Real* base, const int* starts, const int* which,
                                 const Real* shares, Real* kept, Real* sides, int voxels) {
  __shared__ Real factors[WARPS][PACKED], vectors[WARPS][MOMENTS];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const long long voxel = (long long)blockIdx.x * WARPS + warp;
  if (voxel >= voxels) return;
  Real *factor = factors[warp], *x = vectors[warp];
  if (moments) {
    for (int at = lane; at < MOMENTS; at += WARP) x[at] = moments[voxel * MOMENTS + at];
    __syncwarp();
    for (int at = lane; at < PACKED; at += WARP) {
      Real sum = base[at];
      for (int term = starts[at]; term < starts[at + 1]; ++term) sum += shares[term] * x[which[term]];
      factor[at] = sum;
    }
    __syncwarp();
    factorise(factor, lane);
    if (kept)
      for (int at = lane; at < PACKED; at += WARP) kept[voxel * PACKED + at] = factor[at];
  } else {
    for (int at = lane; at < PACKED; at += WARP) factor[at] = kept[voxel * PACKED + at];
  }
  for (int row = lane; row < UNKNOWNS; row += WARP) x[row] = sides[(long long)row * voxels + voxel];
  __syncwarp();
  // In both passes, x keeps each unknown times its diagonal.
  for (int column = 0; column < UNKNOWNS; ++column) {
    const Real known = x[column] * factor[row_start(column) + column];
    for (int row = column + 1 + lane; row < UNKNOWNS; row += WARP) x[row] -= factor[row_start(row) + column] * known;
    __syncwarp();
  }
  for (int row = lane; row < UNKNOWNS; row += WARP) x[row] *= factor[row_start(row) + row];
  __syncwarp();
  for (int row = UNKNOWNS - 1; row >= 0; --row) {
    const Real known = x[row] * factor[row_start(row) + row];
    for (int column = lane; column < row; column += WARP) x[column] -= factor[row_start(row) + column] * known;
    __syncwarp();
  }
  for (int row = lane; row < UNKNOWNS; row += WARP)
    sides[(long long)row * voxels + voxel] = x[row] * factor[row_start(row) + row];
}
