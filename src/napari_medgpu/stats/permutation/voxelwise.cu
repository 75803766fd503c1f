// The voxelwise part of a permutation test. Maps are (shuffles, voxels).
#include "device.cuh"
#include "statistic.cuh"

// t or F from the (shuffles, vectors, width) products of one tile of voxels (see glm.py and welch.py), and for each
// voxel the number of shuffles that reach its `bar`. A thread takes one voxel through RUN shuffles.
extern "C" __global__ void __launch_bounds__(THREADS) statistics(
    const float* __restrict__ products, int shuffles, int vectors, int width, const float* __restrict__ totals,
    int total_rows, const float* __restrict__ signs, int f_rank, float df, float least_rss, bool two_sided,
    const float* __restrict__ bar, int* __restrict__ counts, float* __restrict__ maps, int voxels, int first_voxel) {
  const int v = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * RUN;
  if (v >= width) return;
  const float* own[RUN];
  Statistic sums[RUN];
#pragma unroll
  for (int s = 0; s < RUN; ++s) {
    own[s] = products + (size_t)min(first + s, shuffles - 1) * vectors * width + v;
    sums[s].start(*own[s], signs[0]);
  }
  for (int k = 1; k < vectors; ++k)
#pragma unroll
    for (int s = 0; s < RUN; ++s) sums[s].add(own[s][(size_t)k * width], signs[k], k, f_rank);
  const float own_bar = bar[first_voxel + v];
  int count = 0;
#pragma unroll
  for (int s = 0; s < RUN; ++s) {
    if (first + s >= shuffles) break;
    const float total = totals[(size_t)min(first + s, total_rows - 1) * width + v];
    const float statistic = sums[s].value(total, f_rank, df, least_rss);
    maps[(size_t)(first + s) * voxels + first_voxel + v] = statistic;
    count += (two_sided ? fabsf(statistic) : statistic) >= own_bar;
  }
  if (count) atomicAdd(counts + first_voxel + v, count);
}

// The voxel of each map's largest value times `side`, or of its largest magnitude if `side` is 0. One block a map.
extern "C" __global__ void __launch_bounds__(THREADS)
peaks(const float* __restrict__ maps, int voxels, float side, int* __restrict__ out) {
  __shared__ float warp_least[THREADS / WARP];
  __shared__ int warp_where[THREADS / WARP];
  const float* map = maps + (size_t)blockIdx.x * voxels;
  float least = infinity();
  int where = 0;
#pragma unroll 8
  for (int v = threadIdx.x; v < voxels; v += THREADS) {
    const float negated = side == 0 ? -fabsf(map[v]) : -side * map[v];
    if (negated < least) {
      least = negated;
      where = v;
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
  if (threadIdx.x == 0) out[blockIdx.x] = where;
}
