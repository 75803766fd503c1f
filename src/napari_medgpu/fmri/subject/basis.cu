// Applies the filter basis of restricted CCA to series, and sums the products of each two outputs over time.
//
// One thread a voxel; neighbours come through the cache. The grid's second axis is the permutation.
// Defines: THREADS, FILTERS.
#include "quads.cuh"

constexpr int PRODUCTS = FILTERS * (FILTERS + 1) / 2, WEIGHT_QUADS = (FILTERS + 3) / 4;

// The filters are even, so a neighbour and its mirror image share their weights.
__device__ __forceinline__ void filter(const float4* __restrict__ centre, const int* __restrict__ offsets,
                                       const float4* __restrict__ weights, int pairs, float4 (&out)[FILTERS]) {
#pragma unroll 4
  for (int pair = 0; pair < pairs; ++pair) {
    const float4 both = centre[offsets[pair]] + centre[-offsets[pair]];
    float weight[4 * WEIGHT_QUADS];
#pragma unroll
    for (int q = 0; q < WEIGHT_QUADS; ++q) unpack(weights[pair * WEIGHT_QUADS + q], weight + 4 * q, 1);
#pragma unroll
    for (int f = 0; f < FILTERS; ++f) out[f] = out[f] + weight[f] * both;
  }
}

// `squares` is (PRODUCTS, permutations, voxels).
extern "C" __global__ void __launch_bounds__(THREADS) sum_squares(
    const float4* __restrict__ series, int quads_kept, int quads, int cells, const int* __restrict__ cell_of,
    const int* __restrict__ offsets, const float4* __restrict__ weights, int pairs, bool adds,
    float* __restrict__ squares, int voxels) {
  const int voxel = blockIdx.x * THREADS + threadIdx.x;
  if (voxel >= voxels) return;
  float sums[PRODUCTS] = {};
  series += size_t(blockIdx.y) * quads_kept * cells + cell_of[voxel];
  for (int quad = 0; quad < quads; ++quad, series += cells) {
    float4 out[FILTERS] = {};
    filter(series, offsets, weights, pairs, out);
#pragma unroll
    for (int i = 0, k = 0; i < FILTERS; ++i)
#pragma unroll
      for (int j = 0; j <= i; ++j, ++k) sums[k] = add_dot(sums[k], out[i], out[j]);
  }
#pragma unroll
  for (int k = 0; k < PRODUCTS; ++k) {
    float& total = squares[(size_t(k) * gridDim.y + blockIdx.y) * voxels + voxel];
    total = sums[k] + (adds ? total : 0);
  }
}

// Filters the quads themselves, the grid's third axis, into (frames, FILTERS, permutations, voxels).
extern "C" __global__ void __launch_bounds__(THREADS) filter_frames(
    const float4* __restrict__ series, int cells, const int* __restrict__ cell_of, const int* __restrict__ offsets,
    const float4* __restrict__ weights, int pairs, float* __restrict__ frames, int voxels) {
  const int voxel = blockIdx.x * THREADS + threadIdx.x;
  if (voxel >= voxels) return;
  const size_t stride = size_t(gridDim.y) * voxels;
  float4 out[FILTERS] = {};
  filter(series + (size_t(blockIdx.y) * gridDim.z + blockIdx.z) * cells + cell_of[voxel], offsets, weights, pairs, out);
  frames += 4 * blockIdx.z * FILTERS * stride + size_t(blockIdx.y) * voxels + voxel;
#pragma unroll
  for (int f = 0; f < FILTERS; ++f) unpack(out[f], frames + f * stride, FILTERS * stride);
}
