// A permutation test's products, statistics and peaks in one pass, so that no product reaches the device's memory.
//
// A warp takes ROWS shuffled basis vectors through a strip of voxels, of which each lane has OWN. A block's warps share
// the strip, STAGE maps at a time, and blocks that run together share most of theirs, so it comes from the cache.
#include "device.cuh"
#include "statistic.cuh"

constexpr int RUN = ROWS / VECTORS;  // shuffles for a warp

// A whole number that grows with a float's value.
__device__ inline unsigned in_order(float value) {
  const int bits = __float_as_int(value);
  return bits ^ (bits >> 31 | 0x80000000u);
}

// `bases` is (runs, maps, ROWS) and `unit` is (maps, voxels). The rest is as for `statistics` in voxelwise.cu, but that
// `maps` may be null. `peaks` start at 0, and get each shuffle's largest value above the complement of its voxel.
extern "C" __global__ void __launch_bounds__(THREADS) sweep(
    const float4* __restrict__ bases, int shuffles, int n, const float* __restrict__ unit, int voxels,
    const float* __restrict__ totals, const float* __restrict__ signs, int f_rank, float df, float least_rss,
    bool two_sided, const float* __restrict__ bar, int* __restrict__ counts, float* __restrict__ maps,
    unsigned long long* peaks) {
  constexpr int WARPS = THREADS / WARP;
  const int runs = (shuffles + RUN - 1) / RUN, groups = (runs + WARPS - 1) / WARPS, lane = threadIdx.x % WARP;
  const int run = blockIdx.x % groups * WARPS + threadIdx.x / WARP, first = blockIdx.x / groups * (OWN * WARP) + lane;
  static_assert(THREADS == OWN * WARP && OWN == 4, "a thread stages one voxel, and reads four at once");
  __shared__ float4 strip[STAGE][WARP], staged_bases[WARPS][STAGE][ROWS / 4];
  const int warp = threadIdx.x / WARP;

  const unsigned highest_yet = peaks[min(run * RUN + lane % RUN, shuffles - 1)] >> 32;  // a shuffle for each lane
  float products[ROWS][OWN] = {};
  const float4* basis = bases + (size_t)min(run, runs - 1) * n * (ROWS / 4);
  const float* values = unit + min(first + warp * WARP, voxels - 1);
  for (int start = 0; start < n; start += STAGE) {
    const int staged = min(STAGE, n - start);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < STAGE; ++i) (&strip[i][lane].x)[warp] = values[(size_t)min(start + i, n - 1) * voxels];
#pragma unroll
    for (int i = lane; i < STAGE * ROWS / 4; i += WARP)
      staged_bases[warp][i / (ROWS / 4)][i % (ROWS / 4)] = basis[min(start * (ROWS / 4) + i, n * (ROWS / 4) - 1)];
    __syncthreads();
#pragma unroll 4
    for (int i = 0; i < staged; ++i) {
      const float4 own_four = strip[i][lane];
      const float own[OWN] = {own_four.x, own_four.y, own_four.z, own_four.w};
#pragma unroll
      for (int row = 0; row < ROWS; row += 4) {
        const float4 four = staged_bases[warp][i][row / 4];
#pragma unroll
        for (int j = 0; j < OWN; ++j) {
          products[row][j] += four.x * own[j];
          products[row + 1][j] += four.y * own[j];
          products[row + 2][j] += four.z * own[j];
          products[row + 3][j] += four.w * own[j];
        }
      }
    }
  }
  if (run >= runs) return;

  float total[OWN], own_bar[OWN];
  int count[OWN] = {};
#pragma unroll
  for (int j = 0; j < OWN; ++j) {
    total[j] = totals[min(first + j * WARP, voxels - 1)];
    own_bar[j] = bar[min(first + j * WARP, voxels - 1)];
  }
#pragma unroll
  for (int s = 0; s < RUN; ++s) {
    const int shuffle = run * RUN + s;
    if (shuffle >= shuffles) break;
    float least = infinity();
    int where = 0;
#pragma unroll
    for (int j = 0; j < OWN; ++j) {
      const int v = first + j * WARP;
      Statistic sums;
      sums.start(products[s * VECTORS][j], signs[0]);
#pragma unroll
      for (int k = 1; k < VECTORS; ++k) sums.add(products[s * VECTORS + k][j], signs[k], k, f_rank);
      const float statistic = sums.value(total[j], f_rank, df, least_rss);
      const float strength = two_sided ? fabsf(statistic) : statistic;
      count[j] += strength >= own_bar[j];
      if (maps && v < voxels) maps[(size_t)shuffle * voxels + v] = statistic;
      if (-strength < least && v < voxels) least = -strength, where = v;
    }
    if (__all_sync(ALL_LANES, in_order(-least) < __shfl_sync(ALL_LANES, highest_yet, s))) continue;  // as nearly always
    warp_argmin(least, where);
    if (lane == 0) atomicMax(peaks + shuffle, (unsigned long long)in_order(-least) << 32 | (unsigned)~where);
  }
#pragma unroll
  for (int j = 0; j < OWN; ++j)
    if (count[j] && first + j * WARP < voxels) atomicAdd(counts + first + j * WARP, count[j]);
}
