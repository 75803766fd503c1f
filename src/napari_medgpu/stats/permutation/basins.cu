// Prepares TFCE: the watershed basins of many maps, and each map's voxels in the order of their levels.
//
// The way uphill from a voxel never drops below its level, so the voxel always lies in its summit's cluster. Clusters
// are thus unions of basins, which are few, and tfce.cu need not visit a map at random.
//
// `heights` and `basins` are padded grids, in which `places` locates each voxel and `offsets` lead to its neighbours.
// A height is a level, and 0 counts for nothing. A block takes CHUNK voxels of one map.
#include "basins.cuh"

struct Chunk {
  size_t map;
  int first, stop;

  __device__ Chunk(int voxels) {
    const int chunks = (voxels + CHUNK - 1) / CHUNK;
    map = blockIdx.x / chunks;
    first = blockIdx.x % chunks * CHUNK;
    stop = min(first + CHUNK, voxels);
  }
};

// Of two cells at one level, the first counts as the higher.
__device__ inline bool is_above(int level, int cell, int other_level, int other_cell) {
  return level > other_level || (level == other_level && cell < other_cell);
}

// A voxel's level is `side * value * per_step + rounding`, rounded down. Counts each level's voxels in `stops`.
extern "C" __global__ void __launch_bounds__(THREADS) set_levels(
    const int* __restrict__ places, int voxels, int cells, short* __restrict__ heights, const float* __restrict__ maps,
    float side, const float* __restrict__ per_step, float rounding, int* __restrict__ stops) {
  __shared__ int counts[LEVELS];
  const Chunk chunk(voxels);
  const float scale = side * per_step[chunk.map];
  for (int l = threadIdx.x; l < LEVELS; l += THREADS) counts[l] = 0;
  __syncthreads();
#pragma unroll 4
  for (int v = chunk.first + threadIdx.x; v < chunk.stop; v += THREADS) {
    const int l = (int)fminf(fmaxf(maps[chunk.map * voxels + v] * scale + rounding, 0.0f), LEVELS - 1);
    heights[chunk.map * cells + places[v]] = l;
    if (l) atomicAdd(counts + l, 1);
  }
  __syncthreads();
  for (int l = threadIdx.x; l < LEVELS; l += THREADS)
    if (counts[l]) atomicAdd(stops + chunk.map * (LEVELS + 1) + l, counts[l]);
}

// Turns the counts of the levels into the sums of those above.
__device__ void accumulate(int* counts) {
  constexpr int OWN = LEVELS / THREADS;
  __shared__ int sums[THREADS];
  int* const own = counts + threadIdx.x * OWN;
  sums[threadIdx.x] = 0;
  for (int l = 0; l < OWN; ++l) sums[threadIdx.x] += own[l];
  __syncthreads();
  int above = 0;
  for (int thread = threadIdx.x + 1; thread < THREADS; ++thread) above += sums[thread];
  for (int l = OWN - 1; l >= 0; --l) {
    const int count = own[l];
    own[l] = above;
    above += count;
  }
}

// Gives each voxel its highest neighbour's cell, and each summit the complement of a new basin's number.
// Also sets `stops` to where each level's entries start, highest first.
extern "C" __global__ void __launch_bounds__(THREADS) look_uphill(
    const int* __restrict__ places, int voxels, int cells, const short* __restrict__ heights,
    const int* __restrict__ offsets, int* __restrict__ basins, int* __restrict__ n_basins, int* __restrict__ stops) {
  const Chunk chunk(voxels);
  if (chunk.first == 0) accumulate(stops + chunk.map * (LEVELS + 1));
  const short* const height = heights + chunk.map * cells;
  for (int v = chunk.first + threadIdx.x; v < chunk.stop; v += THREADS) {
    const int cell = places[v];
    int best = cell, highest = height[cell];
    if (!highest) continue;
#pragma unroll
    for (int k = 0; k < NEIGHBOURS; ++k) {
      const int next = cell + offsets[k], level = height[next];
      if (is_above(level, next, highest, best)) best = next, highest = level;
    }
    basins[chunk.map * cells + cell] = best == cell ? ~atomicAdd(n_basins + chunk.map, 1) : best;
  }
}

// Gives each voxel its summit's value. A cell on the way that another thread has finished only shortens the climb.
extern "C" __global__ void __launch_bounds__(THREADS) climb(
    const int* __restrict__ places, int voxels, int cells, const short* __restrict__ heights, int* basins) {
  const Chunk chunk(voxels);
  int* const basin = basins + chunk.map * cells;
  for (int v = chunk.first + threadIdx.x; v < chunk.stop; v += THREADS) {
    const int cell = places[v];
    if (!heights[chunk.map * cells + cell]) continue;
    int found = basin[cell];
    while (found >= 0) found = basin[found];
    basin[cell] = found;
  }
}

// A counting sort, after which level l has the entries from stops[l + 1] up to stops[l]. `owners` may be null.
// An entry's `other` is the basin to which the voxel's higher neighbours join its own, which may be the same one.
// If there are several, it is the complement of the voxel's cell.
extern "C" __global__ void __launch_bounds__(THREADS) list_by_level(
    const int* __restrict__ places, int voxels, int cells, const short* __restrict__ heights,
    const int* __restrict__ offsets, const int* __restrict__ basins, int* __restrict__ stops,
    Entry* __restrict__ entries, int* __restrict__ owners) {
  __shared__ int next_of[LEVELS];
  const Chunk chunk(voxels);
  const short* const height = heights + chunk.map * cells;
  const int* const basin = basins + chunk.map * cells;
  for (int l = threadIdx.x; l < LEVELS; l += THREADS) next_of[l] = 0;
  __syncthreads();
#pragma unroll 4
  for (int v = chunk.first + threadIdx.x; v < chunk.stop; v += THREADS)
    if (const int l = height[places[v]]) atomicAdd(next_of + l, 1);
  __syncthreads();
  for (int l = threadIdx.x; l < LEVELS; l += THREADS)
    if (next_of[l]) next_of[l] = atomicAdd(stops + chunk.map * (LEVELS + 1) + l, next_of[l]);
  __syncthreads();
  for (int v = chunk.first + threadIdx.x; v < chunk.stop; v += THREADS) {
    const int cell = places[v], l = height[cell];
    if (!l) continue;
    const int own = ~basin[cell];
    int other = own;
#pragma unroll
    for (int k = 0; k < NEIGHBOURS; ++k) {
      const int next = cell + offsets[k];
      const int met = is_above(height[next], next, l, cell) ? ~basin[next] : own;
      if (met != own && met != other) other = other == own ? met : ~cell;
    }
    const size_t at = chunk.map * voxels + atomicAdd(next_of + l, 1);
    entries[at] = {own, other};
    if (owners) owners[at] = v;
  }
}
