// Reorders white series in time, recolours them with each voxel's AR model, smooths them along x, and multiplies them
// with the regressors.
//
// One thread a slot, walking time. The slots are the mask's rows end to end, with REACH empty ones on either side of
// each, and neighbouring blocks overlap by 2 REACH. The grid's first axis is the permutation, so the blocks that run
// together read the same voxels, from the cache.
// Defines: THREADS, LAGS, REACH, COLUMNS (a multiple of 4).
#include "quads.cuh"

struct RowTaps { float at[REACH + 1]; };

extern "C" __global__ void __launch_bounds__(THREADS) recolour(
    const float* __restrict__ white, const float* __restrict__ colours, int voxels,
    const int* __restrict__ orders, int order_length, int first, int frames,
    const int* __restrict__ voxel_of, const int* __restrict__ cell_of, RowTaps taps,
    const float4* __restrict__ regressors,  // (quads, COLUMNS)
    float* histories, bool continues_run, bool ends_run, bool adds,
    float4* __restrict__ series, int quads_kept, float4* __restrict__ products, int cells) {
  __shared__ float4 rows[2][THREADS];
  const int lane = threadIdx.x, slot = blockIdx.y * (THREADS - 2 * REACH) + lane;
  const int voxel = voxel_of[slot], cell = lane >= REACH && lane < THREADS - REACH ? cell_of[slot] : -1;
  const int* order = orders + size_t(blockIdx.x) * order_length + first;
  float* history = histories + (size_t(blockIdx.x) * gridDim.y + blockIdx.y) * LAGS * THREADS + lane;

  float colour[LAGS], past[LAGS], product[COLUMNS] = {};
#pragma unroll
  for (int lag = 0; lag < LAGS; ++lag) {
    colour[lag] = voxel < 0 ? 0 : colours[size_t(lag) * voxels + voxel];
    past[lag] = continues_run ? history[lag * THREADS] : 0;
  }
  const float* own = white + max(voxel, 0);
  const auto fetch = [&](int t) { return voxel >= 0 && t < frames ? own[size_t(order[t]) * voxels] : 0.0f; };
  float ahead[4] = {fetch(0), fetch(1), fetch(2), fetch(3)};
  float4* out = series + size_t(blockIdx.x) * quads_kept * cells + max(cell, 0);

  for (int quad = 0; 4 * quad < frames; ++quad, out += cells) {
    float now[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float value = ahead[i];
      ahead[i] = fetch(4 * quad + 4 + i);
#pragma unroll
      for (int lag = LAGS - 1; lag >= 0; --lag) {
        value += colour[lag] * past[lag];
        past[lag] = lag ? past[max(lag - 1, 0)] : value;
      }
      now[i] = 4 * quad + i < frames ? value : 0;
    }
    float4 smooth = make_float4(now[0], now[1], now[2], now[3]);
    float4* row = rows[quad % 2] + lane;
    if (REACH) {
      *row = smooth;
      __syncthreads();
    }
    if (cell < 0) continue;
    smooth = taps.at[0] * smooth;
#pragma unroll
    for (int d = 1; d <= REACH; ++d) smooth = smooth + taps.at[d] * (row[-d] + row[d]);
    *out = smooth;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) product[c] = add_dot(product[c], smooth, regressors[quad * COLUMNS + c]);
  }

  if (!ends_run) {
#pragma unroll
    for (int lag = 0; lag < LAGS; ++lag) history[lag * THREADS] = past[lag];
  }
  if (cell < 0) return;
#pragma unroll
  for (int c = 0; c < COLUMNS; c += 4) {
    float4& total = products[(size_t(blockIdx.x) * (COLUMNS / 4) + c / 4) * cells + cell];
    total = make_float4(product[c], product[c + 1], product[c + 2], product[c + 3]) + (adds ? total : no_quad());
  }
}
