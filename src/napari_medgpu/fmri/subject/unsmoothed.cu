// Reorders a run's white series in time, recolours them with each voxel's AR model, and sums their squares and their
// products with the regressors. With no filter in space, the series never leave the registers.
//
// One thread a voxel, walking time. The grid's first axis is the permutation, so the blocks that run together share
// their voxels, which come from the cache.
// Defines: THREADS, LAGS, COLUMNS, STEPS (whether to sum the squared steps too), AHEAD (quads that are read early).
#include "quads.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) sum_unsmoothed(
    const float* __restrict__ white, const float* __restrict__ colours, int voxels,
    const int4* __restrict__ orders,        // (permutations, quads + AHEAD)
    const float4* __restrict__ regressors,  // (quads, COLUMNS)
    int frames, bool adds, float* __restrict__ squares, float* __restrict__ products) {
  const int voxel = blockIdx.y * THREADS + threadIdx.x;
  if (voxel >= voxels) return;
  const int quads = (frames + 3) / 4;
  const int4* order = orders + size_t(blockIdx.x) * (quads + AHEAD);

  float colour[LAGS], past[LAGS] = {}, product[COLUMNS] = {}, square = 0, steps = 0;
#pragma unroll
  for (int lag = 0; lag < LAGS; ++lag) colour[lag] = colours[size_t(lag) * voxels + voxel];
  const float* own = white + voxel;
  const auto fetch = [&](int quad) {
    const int4 t = order[quad];
    const auto at = [&](unsigned frame) { return own[size_t(frame) * unsigned(voxels)]; };
    return make_float4(at(t.x), at(t.y), at(t.z), at(t.w));
  };
  float4 ahead[AHEAD];
#pragma unroll
  for (int quad = 0; quad < AHEAD; ++quad) ahead[quad] = fetch(quad);

#pragma unroll 2
  for (int quad = 0; quad < quads; ++quad) {
    float now[4];
    unpack(ahead[0], now, 1);
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) ahead[i] = i + 1 < AHEAD ? ahead[min(i + 1, AHEAD - 1)] : fetch(quad + AHEAD);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int t = 4 * quad + i;
      const float last = past[0];
      float value = now[i];
#pragma unroll
      for (int lag = LAGS - 1; lag >= 0; --lag) {
        value += colour[lag] * past[lag];
        past[lag] = lag ? past[max(lag - 1, 0)] : value;
      }
      now[i] = t < frames ? value : 0;
      if (STEPS && t > 0 && t < frames) steps += (value - last) * (value - last);
    }
    const float4 coloured = make_float4(now[0], now[1], now[2], now[3]);
    square = add_dot(square, coloured, coloured);
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) product[c] = add_dot(product[c], coloured, regressors[quad * COLUMNS + c]);
  }

  const auto store = [&](float* sums, int row, float value) {
    float& total = sums[(size_t(row) * gridDim.x + blockIdx.x) * voxels + voxel];
    total = adds ? total + value : value;
  };
  store(squares, 0, square);
  if (STEPS) store(squares, 1, steps);
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) store(products, c, product[c]);
}
