// Affine resampling with B-splines of ORDER 0, 1 or 3.
// One thread an output voxel and one row of blocks a volume. Neighbouring threads read neighbouring voxels unless the
// turn is large, so the cache serves nearly all the taps.

#include "taps.cuh"

// A job is 16 numbers: a 3x4 matrix, the reach along each axis, and the volume to read.
extern "C" __global__ void sample(const float* __restrict__ volumes, int depth, int height, int width,
                                  const float* __restrict__ jobs, float fill, const bool* __restrict__ where,
                                  float* __restrict__ out, int out_depth, int out_height, int out_width) {
  const unsigned voxel = blockIdx.x * blockDim.x + threadIdx.x, voxels = out_depth * out_height * out_width;
  if (voxel >= voxels) return;
  const float* job = jobs + 16 * blockIdx.y;
  const unsigned row = voxel / out_width;
  const float z = row / out_height, y = row % out_height, x = voxel % out_width;
  const int lengths[3] = {depth, height, width};
  float place[3];
  bool inside = !where || where[voxel];
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const float *m = job + 4 * axis, reach = job[12 + axis];
    place[axis] = m[0] * z + m[1] * y + m[3] + m[2] * x;
    inside &= place[axis] >= -reach && place[axis] <= lengths[axis] - 1 + reach;
  }
  float value = fill;
  if (inside) {
    const float* volume = volumes + (long long)job[15] * depth * height * width;
    const Taps along_z = taps_at(place[0], depth), along_y = taps_at(place[1], height);
    const Taps along_x = taps_at(place[2], width);
    value = spline_at(volume, height, width, along_z, along_y, along_x);
  }
  out[(long long)blockIdx.y * voxels + voxel] = value;
}
