// TFCE of many maps, one block a map and one level at a time from the top, by union-find over the basins of basins.cu.
#include "basins.cuh"
#include "union_find.cuh"

// A root's cluster has had `size` voxels since the level `since`, and `score` is what came before that: the highest of
// its voxels' sums, or for WHOLE_MAPS the root's own. For WHOLE_MAPS, a node that is no root any more has `since` 0,
// `size` is the root that it joined, and `score` is how far its final sum will lie above that root's.
#if WHOLE_MAPS
typedef double Score;
#else
typedef float Score;
#endif
struct Node { int size, since; Score score; };

// `below[l]` sums the height weights of the levels up to l. Fills `out` with each map's largest score, or for
// WHOLE_MAPS with every voxel's. It must start at 0. `nodes`, `lists` and `missed` are room; only WHOLE_MAPS need the
// last, and `owners`.
extern "C" __global__ void __launch_bounds__(1024) tfce(
    int voxels, int cells, const short* __restrict__ heights, const int* __restrict__ offsets,
    const int* __restrict__ basins, const int* __restrict__ n_basins, const int* __restrict__ stops, Entry* entries,
    const int* __restrict__ owners, const double* __restrict__ below, float extent_power, Node* nodes, int* lists,
    double* missed, float* __restrict__ out) {
  __shared__ int stop_of[LEVELS + 1], n_losers[2];
  __shared__ Score weight[LEVELS];
  const size_t map = blockIdx.x;
  const short* const height = heights + map * cells;
  const int* const basin = basins + map * cells;
  Entry* const entry = entries + map * voxels;
  Node* const node = nodes + map * voxels;
  int *const parent = lists + 2 * map * voxels, *const loser = parent + voxels;
  const auto gained = [&](int size, int from, int to) {
    const float extent = extent_power == 0.5f ? sqrtf(size) : powf(size, extent_power);
    return size ? extent * (weight[from] - weight[to]) : 0;
  };

  for (int l = threadIdx.x; l <= LEVELS; l += blockDim.x) stop_of[l] = stops[map * (LEVELS + 1) + l];
  for (int l = threadIdx.x; l < LEVELS; l += blockDim.x) weight[l] = below[l];
  for (int b = threadIdx.x; b < n_basins[map]; b += blockDim.x) parent[b] = b, node[b] = {0, LEVELS - 1, 0};
  if (threadIdx.x < 2) n_losers[threadIdx.x] = 0;
  __syncthreads();

  for (int l = LEVELS - 1, turn = 0; l > 0; --l) {
    const int first = stop_of[l + 1], stop = stop_of[l];
    if (first == stop) continue;
    const auto join = [&](int one, int other) {
      if (one == other) return;
      if (const int lost = unite(parent, one, other); lost >= 0) loser[atomicAdd(n_losers + turn, 1)] = lost;
    };
    for (int r = first + threadIdx.x; r < stop; r += blockDim.x) {
      const Entry own = entry[r];
      if (own.other >= 0) {
        join(own.basin, own.other);
        continue;
      }
#pragma unroll 1
      for (int k = 0; k < NEIGHBOURS; ++k)
        if (const int next = ~own.other + offsets[k]; height[next] >= l) join(own.basin, ~basin[next]);
    }
    __syncthreads();

    // Each cluster that grows at this level is credited for the levels at its old size, by one of its new voxels.
    if (threadIdx.x == 0) n_losers[turn ^ 1] = 0;
    for (int r = first + threadIdx.x; r < stop; r += blockDim.x) {
      const int root = entry[r].basin = root_of(parent, entry[r].basin);
      if (*(volatile int*)&node[root].since == l) continue;
      const int since = atomicExch(&node[root].since, l);
      if (since != l) node[root].score += gained(node[root].size, since, l);
    }
    __syncthreads();

    // The new voxels are counted, and the roots that have lost hand over their sizes and scores.
    for (int r = first + threadIdx.x; r < stop; r += blockDim.x) {
      atomicAdd(&node[entry[r].basin].size, 1);
      if (WHOLE_MAPS) missed[map * voxels + r] = node[entry[r].basin].score;
    }
    for (int i = threadIdx.x; i < n_losers[turn]; i += blockDim.x) {
      const Node old = node[loser[i]];
      const int root = root_of(parent, loser[i]);
      const Score score = old.score + gained(old.size, old.since, l);
      atomicAdd(&node[root].size, old.size);
#if WHOLE_MAPS
      node[loser[i]] = {root, 0, score - node[root].score};
#else
      atomicMax(reinterpret_cast<int*>(&node[root].score), __float_as_int(score));
#endif
    }
    turn ^= 1;
    __syncthreads();
  }

#if WHOLE_MAPS
  for (int r = threadIdx.x; r < stop_of[1]; r += blockDim.x) {
    Node last = node[entry[r].basin];
    Score sum = last.score - missed[map * voxels + r];
    while (!last.since) {
      last = node[last.size];
      sum += last.score;
    }
    out[map * voxels + owners[map * voxels + r]] = sum + gained(last.size, last.since, 0);
  }
#else
  for (int b = threadIdx.x; b < n_basins[map]; b += blockDim.x) {
    if (parent[b] != b) continue;
    const float score = node[b].score + gained(node[b].size, node[b].since, 0);
    atomicMax(reinterpret_cast<int*>(out + map), __float_as_int(score));
  }
#endif
}
