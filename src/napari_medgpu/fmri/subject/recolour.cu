// Reorders white series in time, recolours them with each voxel's AR model, smooths them along x, and multiplies them
// with the regressors.
//
// One thread a slot, walking time. The slots are the mask's rows end to end, with REACH empty ones on either side of
// each, and neighbouring blocks overlap by 2 REACH. The grid's first and last axes make the permutation, so the blocks
// that run together share their voxels, which come from the cache, and write to few pages.
// Defines: THREADS, LAGS, REACH, COLUMNS, LONGEST (the most frames in a launch), AHEAD (quads that are read early).
#include "quads.cuh"

constexpr int COLUMN_QUADS = (COLUMNS + 3) / 4;
struct RowTaps { float at[REACH + 1]; };

extern "C" __global__ void __launch_bounds__(THREADS) recolour(
    const float* __restrict__ white, const float* __restrict__ colours, int voxels,
    const int* __restrict__ orders, int permutations, int order_length, int first, int frames,
    const int* __restrict__ voxel_of, const int* __restrict__ cell_of, RowTaps taps,
    const float4* __restrict__ regressors,  // (quads, COLUMNS)
    float* histories, bool continues_run, bool ends_run, bool adds,
    float4* __restrict__ series, int quads_kept, float4* __restrict__ products, int cells) {
  __shared__ float4 rows[2][THREADS];
  __shared__ __align__(16) int order[LONGEST + 4 * AHEAD];
  const size_t permutation = blockIdx.z * gridDim.x + blockIdx.x;
  if (permutation >= permutations) return;
  const int lane = threadIdx.x, slot = blockIdx.y * (THREADS - 2 * REACH) + lane;
  const int voxel = voxel_of[slot], cell = lane >= REACH && lane < THREADS - REACH ? cell_of[slot] : -1;
  for (int t = lane; t < LONGEST + 4 * AHEAD; t += THREADS)
    order[t] = orders[permutation * order_length + first + min(t, frames - 1)];
  __syncthreads();
  float* history = histories + (permutation * gridDim.y + blockIdx.y) * LAGS * THREADS + lane;

  float colour[LAGS], past[LAGS], product[4 * COLUMN_QUADS] = {};
#pragma unroll
  for (int lag = 0; lag < LAGS; ++lag) {
    colour[lag] = voxel < 0 ? 0 : colours[size_t(lag) * voxels + voxel];
    past[lag] = continues_run ? history[lag * THREADS] : 0;
  }
  const float* own = white + max(voxel, 0);
  const auto fetch = [&](int quad) {
    const int4 t = reinterpret_cast<const int4*>(order)[quad];
    const auto at = [&](unsigned frame) { return own[size_t(frame) * unsigned(voxels)]; };
    return make_float4(at(t.x), at(t.y), at(t.z), at(t.w));
  };
  float4 ahead[AHEAD];
#pragma unroll
  for (int quad = 0; quad < AHEAD; ++quad) ahead[quad] = fetch(quad);
  const float inside = voxel >= 0;
  float4* out = series + permutation * quads_kept * cells + max(cell, 0);

#pragma unroll 2
  for (int quad = 0; 4 * quad < frames; ++quad, out += cells) {
    float now[4];
    unpack(inside * ahead[0], now, 1);
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) ahead[i] = i + 1 < AHEAD ? ahead[min(i + 1, AHEAD - 1)] : fetch(quad + AHEAD);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float value = now[i];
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
    float4& total = products[(permutation * COLUMN_QUADS + c / 4) * cells + cell];
    total = make_float4(product[c], product[c + 1], product[c + 2], product[c + 3]) + (adds ? total : no_quad());
  }
}
