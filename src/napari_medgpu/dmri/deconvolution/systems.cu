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

// An element of the matrix is its `base` plus the moments `which` times `shares`, from its place in `starts`.
__device__ void assemble(Real* factor, const Real* moments, const Real* base, const int* starts, const int* which,
                         const Real* shares, int lane) {
  __syncwarp();
  for (int at = lane; at < PACKED; at += WARP) {
    Real sum = base[at];
    for (int term = starts[at]; term < starts[at + 1]; ++term) sum += shares[term] * moments[which[term]];
    factor[at] = sum;
  }
  __syncwarp();
}

// Solves for a voxel's side, whose rows lie `voxels` apart, into `x`.
__device__ void substitute(const Real* factor, const Real* side, long long voxels, Real* x, int lane) {
  for (int row = lane; row < UNKNOWNS; row += WARP) x[row] = side[row * voxels];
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
  for (int row = lane; row < UNKNOWNS; row += WARP) x[row] *= factor[row_start(row) + row];
  __syncwarp();
}

// `moments` is (voxel, moment), or null to solve with the `kept` factors, which are (voxel, packed) or null.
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
    assemble(factor, x, base, starts, which, shares, lane);
    factorise(factor, lane);
    if (kept)
      for (int at = lane; at < PACKED; at += WARP) kept[voxel * PACKED + at] = factor[at];
  } else {
    for (int at = lane; at < PACKED; at += WARP) factor[at] = kept[voxel * PACKED + at];
  }
  substitute(factor, sides + voxel, voxels, x, lane);
  for (int row = lane; row < UNKNOWNS; row += WARP) sides[(long long)row * voxels + voxel] = x[row];
}

// Solves again and again with a weight of 1 on the axes whose amplitude is negative, until those stay the same.
// `first` is (voxel, axis), `amplitudes` is (unknown, axis) and `to_moments` is (axis, moment).
extern "C" __global__ void penalise(const Real* __restrict__ first, const Real* __restrict__ amplitudes,
                                    const Real* __restrict__ to_moments, const Real* __restrict__ base,
                                    const int* __restrict__ starts, const int* __restrict__ which,
                                    const Real* __restrict__ shares, int rounds, Real* sides, int voxels) {
  constexpr int WORDS = (AXES + WARP - 1) / WARP, OWN_MOMENTS = (MOMENTS + WARP - 1) / WARP;
  __shared__ Real factors[WARPS][PACKED], vectors[WARPS][MOMENTS];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const long long voxel = (long long)blockIdx.x * WARPS + warp;
  if (voxel >= voxels) return;
  Real *factor = factors[warp], *x = vectors[warp];
  unsigned negative[WORDS];
#pragma unroll
  for (int word = 0; word < WORDS; ++word) {
    const int axis = word * WARP + lane;
    negative[word] = __ballot_sync(ALL_LANES, axis < AXES && first[voxel * AXES + axis] < 0);
  }
  for (bool has_changed = true; has_changed && rounds--;) {
    Real sums[OWN_MOMENTS] = {};
#pragma unroll
    for (int word = 0; word < WORDS; ++word)
      for (unsigned left = negative[word]; left; left &= left - 1) {
        const Real* row = to_moments + (word * WARP + __popc((left & (0u - left)) - 1)) * MOMENTS;
#pragma unroll
        for (int n = 0; n < OWN_MOMENTS; ++n) sums[n] += row[min(n * WARP + lane, MOMENTS - 1)];
      }
    __syncwarp();
#pragma unroll
    for (int n = 0; n < OWN_MOMENTS; ++n)
      if (n * WARP + lane < MOMENTS) x[n * WARP + lane] = sums[n];
    assemble(factor, x, base, starts, which, shares, lane);
    factorise(factor, lane);
    substitute(factor, sides + voxel, voxels, x, lane);

    Real heights[WORDS] = {};
    for (int row = 0; row < UNKNOWNS; ++row)
#pragma unroll
      for (int word = 0; word < WORDS; ++word)
        heights[word] += x[row] * amplitudes[row * AXES + min(word * WARP + lane, AXES - 1)];
    has_changed = false;
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      const unsigned now = __ballot_sync(ALL_LANES, word * WARP + lane < AXES && heights[word] < 0);
      has_changed |= now != negative[word];
      negative[word] = now;
    }
  }
  for (int row = lane; row < UNKNOWNS; row += WARP) sides[(long long)row * voxels + voxel] = x[row];
}
