// The position of the largest value, or largest magnitude, in each row of a matrix. One block a row.
#include "device.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
row_peaks(const float* __restrict__ matrix, int columns, bool magnitude, int* __restrict__ peaks) {
  __shared__ float warp_least[THREADS / WARP];
  __shared__ int warp_where[THREADS / WARP];
  const float* row = matrix + (size_t)blockIdx.x * columns;
  float least = infinity();
  int where = 0;
#pragma unroll 8
  for (int column = threadIdx.x; column < columns; column += THREADS) {
    const float negated = magnitude ? -fabsf(row[column]) : -row[column];
    if (negated < least) {
      least = negated;
      where = column;
    }
  }
  warp_argmin(least, where);
  if (threadIdx.x % WARP == 0) {
    warp_least[threadIdx.x / WARP] = least;
    warp_where[threadIdx.x / WARP] = where;
  }
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  least = warp_least[threadIdx.x % (THREADS / WARP)];
  where = warp_where[threadIdx.x % (THREADS / WARP)];
  warp_argmin(least, where);
  if (threadIdx.x == 0) peaks[blockIdx.x] = where;
}
