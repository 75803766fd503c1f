// Clusters and TFCE of many maps, one block a map, by union-find over the voxels that are above a threshold.
//
// Those voxels are numbered, highest first, and a component's root is its lowest number. `ranks` holds the numbers on
// a padded grid, in which `places` locates each voxel and `offsets` lead to its neighbours; every other cell is NONE.
#include "device.cuh"

constexpr int NONE = 0x7fffffff;

__device__ inline int root_of(volatile int* parent, int node) {
  for (int above = parent[node]; above != node;) {
    const int next = parent[above];
    if (next != above) parent[node] = next;  // any ancestor is a valid parent, so this needs no lock
    node = above;
    above = next;
  }
  return node;
}

// Joins a voxel to its neighbours of lower rank, and calls `lost` for each root that this puts under another.
template <class Lost>
__device__ inline void join(int rank, const int* cell, const int* offsets, int* parent, Lost lost) {
  int neighbour[NEIGHBOURS];
#pragma unroll
  for (int k = 0; k < NEIGHBOURS; ++k) neighbour[k] = cell[offsets[k]];
  int own = rank;
#pragma unroll
  for (int k = 0; k < NEIGHBOURS; ++k) {
    if (neighbour[k] > rank) continue;
    for (int other = root_of(parent, neighbour[k]); other != own;) {
      const int low = min(own, other), high = max(own, other), before = atomicCAS(parent + high, high, low);
      own = low;
      if (before == high) {
        lost(high);
        break;
      }
      own = root_of(parent, low);  // another thread was first
      other = root_of(parent, before);
    }
  }
}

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
  for (int r = threadIdx.x; r < count; r += THREADS) join(r, rank + places[voxel[r]], offsets, parent, [](int) {});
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

// A root's component has had `size` voxels since the level `since`, and `score` is what came before that: the highest
// of its voxels' sums, or for WHOLE_MAPS the root's own. For WHOLE_MAPS, a node that is no root any more has `since`
// 0, `size` is the root that it joined, and `score` is how far its final sum will lie above that root's.
#if WHOLE_MAPS
typedef double Score;
#else
typedef float Score;
#endif
struct Node { int size, since; Score score; };

// TFCE, one level at a time from the top. A voxel's level is `side * value * per_step + rounding`, rounded down, and
// `below[l]` sums the height weights of the levels up to l. Fills `out` with each map's largest score, which must
// start at 0, or for WHOLE_MAPS with every voxel's.
extern "C" __global__ void __launch_bounds__(THREADS) tfce(
    const float* __restrict__ maps, int voxels, float side, const float* __restrict__ per_step, float rounding,
    const double* __restrict__ below, float extent_power, const int* __restrict__ places,
    const int* __restrict__ offsets, int cells, int* ranks, int* work, int work_size, float* __restrict__ out) {
  __shared__ int stop_of[LEVELS + 1], n_losers[2];
  __shared__ Score weight[LEVELS];
  const float* map = maps + (size_t)blockIdx.x * voxels;
  int* const rank = ranks + (size_t)blockIdx.x * cells;
  Node* const node = reinterpret_cast<Node*>(work + (size_t)blockIdx.x * work_size);
  int *const place = reinterpret_cast<int*>(node + voxels), *const parent = place + voxels, *const loser = parent + voxels;
  const float scale = side * per_step[blockIdx.x];
  const auto level_of = [&](int v) { return (int)fminf(fmaxf(map[v] * scale + rounding, 0.0f), LEVELS - 1); };
  const auto gained = [&](int size, int from, int to) {
    const float extent = extent_power == 0.5f ? sqrtf(size) : powf(size, extent_power);
    return extent * (weight[from] - weight[to]);
  };

  // A counting sort, after which level l has the ranks from stop_of[l + 1] up to stop_of[l].
  for (int l = threadIdx.x; l < LEVELS; l += THREADS) stop_of[l] = 0, weight[l] = below[l];
  __syncthreads();
#pragma unroll 4
  for (int v = threadIdx.x; v < voxels; v += THREADS)
    if (const int l = level_of(v)) atomicAdd(stop_of + l, 1);
  __syncthreads();
  if (threadIdx.x == 0) {
    stop_of[LEVELS] = n_losers[0] = n_losers[1] = 0;
    for (int l = LEVELS - 1, start = 0; l > 0; --l) {
      const int count = stop_of[l];
      stop_of[l] = start;
      start += count;
    }
  }
  __syncthreads();
#pragma unroll 4
  for (int v = threadIdx.x; v < voxels; v += THREADS) {
    const int l = level_of(v), r = l ? atomicAdd(stop_of + l, 1) : NONE;
    rank[places[v]] = r;
    if (l) place[r] = places[v];
  }
  __syncthreads();
  const int active = stop_of[1];
  for (int r = threadIdx.x; r < active; r += THREADS) parent[r] = r;
  __syncthreads();

  for (int l = LEVELS - 1, turn = 0; l > 0; --l) {
    const int first = stop_of[l + 1], stop = stop_of[l];
    if (first == stop) continue;
    for (int r = first + threadIdx.x; r < stop; r += THREADS)
      join(r, rank + place[r], offsets, parent, [&](int root) {
        if (root < first) loser[atomicAdd(n_losers + turn, 1)] = root;
      });
    __syncthreads();

    // Each component that grows at this level is credited for the levels at its old size, by one of its new voxels.
    if (threadIdx.x == 0) n_losers[turn ^ 1] = 0;
    for (int r = first + threadIdx.x; r < stop; r += THREADS) {
      const int root = place[r] = root_of(parent, r);  // its place is needed no more
      if (root == r) {
        node[r] = {1, l, 0};
      } else if (root < first && *(volatile int*)&node[root].since != l) {
        const int since = atomicExch(&node[root].since, l);
        if (since != l) node[root].score += gained(node[root].size, since, l);
      }
    }
    __syncthreads();

    // The new voxels and the old roots that have lost hand over their sizes and scores.
    const auto absorb = [&](int from, int root, int size, Score score) {
      atomicAdd(&node[root].size, size);
#if WHOLE_MAPS
      node[from] = {root, 0, score - node[root].score};
#else
      if (score > 0) atomicMax(reinterpret_cast<int*>(&node[root].score), __float_as_int(score));
#endif
    };
    for (int r = first + threadIdx.x; r < stop; r += THREADS)
      if (place[r] != r) absorb(r, place[r], 1, 0);
    for (int i = threadIdx.x; i < n_losers[turn]; i += THREADS) {
      const Node old = node[loser[i]];
      absorb(loser[i], root_of(parent, loser[i]), old.size, old.score + gained(old.size, old.since, l));
    }
    turn ^= 1;
    __syncthreads();
  }

#if WHOLE_MAPS
  for (int v = threadIdx.x; v < voxels; v += THREADS) {
    Score sum = 0;
    for (int r = rank[places[v]]; r != NONE;) {
      const Node n = node[r];
      sum += n.score + (n.since ? gained(n.size, n.since, 0) : 0);
      r = n.since ? NONE : n.size;
    }
    out[(size_t)blockIdx.x * voxels + v] = sum;
  }
#else
  for (int r = threadIdx.x; r < active; r += THREADS) {
    if (parent[r] != r) continue;
    const float score = node[r].score + gained(node[r].size, node[r].since, 0);
    atomicMax(reinterpret_cast<int*>(out + blockIdx.x), __float_as_int(score));
  }
#endif
}
