// Climbs from each local maximum among the sampled axes, and keeps the highest distinct peaks.
// One thread a voxel; all arrays have the voxel last, so a warp reads neighbouring floats.
#include "../../core/harmonics.cuh"

extern "C" __global__ void find_peaks(const float* all_terms, const float* heights, const float* least,
                                      const float* axes, const int* neighbours, float* found, int voxels) {
  const long long voxel = (long long)blockIdx.x * blockDim.x + threadIdx.x, stride = voxels;
  if (voxel >= voxels) return;
  float terms[TERMS];
#pragma unroll
  for (int term = 0; term < TERMS; ++term) terms[term] = all_terms[term * stride + voxel];
  heights += voxel, found += voxel;
  for (int start = 0;; ++start) {
    for (; start < AXES; ++start) {  // the lanes each find their next maximum, and then climb together
      const float own = heights[start * stride];
      bool is_top = own > least[voxel];
      for (int n = 0; n < NEIGHBOURS && is_top; ++n)
        is_top = own >= heights[neighbours[start * NEIGHBOURS + n] * stride];
      if (is_top) break;
    }
    if (start >= AXES) return;
    Vector axis = vector_at(axes + 3 * start);
    const float height = climb(terms, axis, 0);
    int place = 0;
    bool is_new = height > 0;
    for (int peak = 0; peak < PEAKS; ++peak) {
      const float* other = found + 4 * peak * stride;
      is_new &= fabsf(dot(axis, {other[0], other[stride], other[2 * stride]})) < 0.99f;
      place += other[3 * stride] >= height;
    }
    if (!is_new || place == PEAKS) continue;
    for (int row = 4 * PEAKS - 1; row >= 4 * (place + 1); --row) found[row * stride] = found[(row - 4) * stride];
    float* own = found + 4 * place * stride;
    own[0] = axis.x, own[stride] = axis.y, own[2 * stride] = axis.z, own[3 * stride] = height;
  }
}
