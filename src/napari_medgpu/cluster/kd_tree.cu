// Assignment by a kd-tree of the centres; kd_tree.py describes the method and the arrays. A warp takes 32 POINTS
// neighbours on the curve, and all its lanes follow one path, so that they read the same nodes and never diverge.
#include "device.cuh"

constexpr int IN_DOUBT = -1;

struct alignas(8) Box { float least[FEATURES], negated_most[FEATURES]; };
struct alignas(16) Leaf { float values[FEATURES][LEAF]; };

__device__ __forceinline__ float squared_gap(const Box& box, const float* point) {
  float sum = 0.0f;
#pragma unroll
  for (int f = 0; f < FEATURES; ++f) {
    const float gap = fmaxf(fmaxf(box.least[f] - point[f], box.negated_most[f] + point[f]), 0.0f);
    sum += gap * gap;
  }
  return sum;
}

extern "C" __global__ void descend(int count, int first_leaf, const float* __restrict__ sorted,
                                   const int* __restrict__ order, const Box* __restrict__ boxes,
                                   const Leaf* __restrict__ leaves, const int* __restrict__ members, float slack,
                                   int* __restrict__ last, int* __restrict__ choices) {
  const int lane = threadIdx.x % WARP, first = (blockIdx.x * blockDim.x + threadIdx.x - lane) * POINTS + lane;
  // Nothing beyond a point's `reach`, which is squared like the distances, can be its nearest centre.
  float x[POINTS][FEATURES], middle[FEATURES], length[POINTS] = {}, best[POINTS], second[POINTS], reach[POINTS];
  int choice[POINTS] = {};
#pragma unroll
  for (int p = 0; p < POINTS; ++p) {
#pragma unroll
    for (int f = 0; f < FEATURES; ++f) {
      x[p][f] = sorted[(size_t)f * count + min(first + p * WARP, count - 1)];
      length[p] += fabsf(x[p][f]);
    }
    best[p] = second[p] = reach[p] = infinity();
  }
#pragma unroll
  for (int f = 0; f < FEATURES; ++f) middle[f] = __shfl_sync(ALL_LANES, x[POINTS / 2][f], 0);

  // A bit of `waiting` for each level above says whether the sibling there is still to be visited.
  for (unsigned node = 1, waiting = 0;;) {
    const Box box = boxes[node];
    bool is_near = false;
#pragma unroll
    for (int p = 0; p < POINTS; ++p) is_near |= squared_gap(box, x[p]) <= reach[p];
    is_near = __any_sync(ALL_LANES, is_near);
    if (is_near && node < first_leaf) {
      node = 2 * node + (squared_gap(boxes[2 * node + 1], middle) < squared_gap(boxes[2 * node], middle));
      waiting = 2 * waiting + 1;
      continue;
    }
    if (is_near) {
      const Leaf leaf = leaves[node - first_leaf];
#pragma unroll
      for (int p = 0; p < POINTS; ++p) {
#pragma unroll
        for (int c = 0; c < LEAF; ++c) {
          float distance = 0.0f;
#pragma unroll
          for (int f = 0; f < FEATURES; ++f) distance += (x[p][f] - leaf.values[f][c]) * (x[p][f] - leaf.values[f][c]);
          second[p] = fminf(second[p], fmaxf(best[p], distance));
          if (distance < best[p]) choice[p] = (node - first_leaf) * LEAF + c;
          best[p] = fminf(best[p], distance);
        }
        const float radius = sqrtf(best[p]) * (1 + slack) + length[p] * slack;
        reach[p] = radius * radius + 1e-30f;
      }
    }
    if (!waiting) break;
    for (; waiting % 2 == 0; waiting /= 2) node /= 2;
    node ^= 1, waiting ^= 1;
  }

#pragma unroll
  for (int p = 0; p < POINTS; ++p) {
    const int i = first + p * WARP, chosen = second[p] > reach[p] ? members[choice[p]] : IN_DOUBT;
    if (i < count && chosen != last[i]) last[i] = choices[order[i]] = chosen;
  }
}
