// The clusters of many maps, one block a map, by union-find over the voxels that are above a threshold.
//
// Those voxels are numbered. `ranks` holds the numbers on a padded grid, in which `places` locates each voxel and
// `offsets` lead to its neighbours; every other cell is NONE.
#include "union_find.cuh"

constexpr int NONE = 0x7fffffff;

// The largest extent and mass among each map's clusters. Mass is summed in fixed point, so that it is repeatable.
extern "C" __global__ void __launch_bounds__(THREADS) cluster_maxima(
    const float* __restrict__ maps, int voxels, float side, float threshold, const int* __restrict__ places,
    const int* __restrict__ offsets, int cells, int* ranks, int* work, int work_size, float mass_unit,
    unsigned long long* __restrict__ maxima) {
  __shared__ int count;
  const float* map = maps + (size_t)blockIdx.x * voxels;
  int* const rank = ranks + (size_t)blockIdx.x * cells;
  unsigned long long* const mass = reinterpret_cast<unsigned long long*>(work + (size_t)blockIdx.x * work_size);
  int *const voxel = reinterpret_cast<int*>(mass + voxels), *const parent = voxel + voxels, *const size = parent + voxels;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
#pragma unroll 4
  for (int v = threadIdx.x; v < voxels; v += THREADS) {
    if (side * map[v] <= threshold) continue;
    const int r = atomicAdd(&count, 1);
    rank[places[v]] = parent[r] = r;
    voxel[r] = v, size[r] = 0, mass[r] = 0;
  }
  __syncthreads();
  for (int r = threadIdx.x; r < count; r += THREADS) {
    const int* const cell = rank + places[voxel[r]];
    for (int k = 0; k < NEIGHBOURS; ++k)
      if (const int neighbour = cell[offsets[k]]; neighbour < r) unite(parent, r, neighbour);
  }
  __syncthreads();
  for (int r = threadIdx.x; r < count; r += THREADS) {
    const int root = root_of(parent, r);
    atomicAdd(size + root, 1);
    atomicAdd(mass + root, (unsigned long long)__float2ll_rn(side * map[voxel[r]] / mass_unit));
    rank[places[voxel[r]]] = NONE;
  }
  __syncthreads();
  for (int r = threadIdx.x; r < count; r += THREADS) {
    if (parent[r] != r) continue;
    atomicMax(maxima + 2 * blockIdx.x, (unsigned long long)size[r]);
    atomicMax(maxima + 2 * blockIdx.x + 1, mass[r]);
  }
}
