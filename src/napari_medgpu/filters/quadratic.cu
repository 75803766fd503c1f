// Resamples volumes through an affine map and a quadratic shift along one direction. See quadratic.py.
// One thread an output voxel and one row of blocks a volume. Neighbouring threads read neighbouring voxels.

#include "taps.cuh"

// A job is a 3x4 matrix, the direction, and the coefficients of the shift and of the gain about the middle of the grid.
constexpr int DIRECTION = 12, SHIFT = 15, GAIN = 25, JOB = 29;

extern "C" __global__ void sample_shifted(const float* __restrict__ splines, int depth, int height, int width,
                                          const float* __restrict__ jobs, const float* __restrict__ field,
                                          const bool* __restrict__ where, float reach, float* __restrict__ out) {
  const unsigned voxel = blockIdx.x * blockDim.x + threadIdx.x, voxels = depth * height * width;
  if (voxel >= voxels) return;
  const long long first = (long long)blockIdx.y * voxels;
  if (where && !where[voxel]) {
    out[first + voxel] = 0;
    return;
  }
  const float *job = jobs + JOB * blockIdx.y, *s = job + SHIFT, *g = job + GAIN;
  const unsigned row = voxel / width;
  const float z = row / height, y = row % height, x = voxel % width;
  const float a = z - 0.5f * (depth - 1), b = y - 0.5f * (height - 1), c = x - 0.5f * (width - 1);
  float shift = s[0] + a * (s[1] + s[4] * a + s[7] * b) + b * (s[2] + s[5] * b) +
                c * (s[3] + s[8] * a + s[9] * b + s[6] * c);
  float gain = g[0] + g[1] * a + g[2] * b + g[3] * c;
  if (field) {
    shift += field[voxel];
    gain *= field[voxels + voxel];
  }
  const int lengths[3] = {depth, height, width};
  float place[3];
  bool inside = true;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const float* m = job + 4 * axis;
    place[axis] = m[0] * z + m[1] * y + m[3] + m[2] * x + job[DIRECTION + axis] * shift;
    inside &= place[axis] >= -reach && place[axis] <= lengths[axis] - 1 + reach;
  }
  if (!inside) {
    out[first + voxel] = __int_as_float(0x7fc00000);
    return;
  }
  const float* volume = splines + first;
  const Taps along_z = taps_at(place[0], depth), along_y = taps_at(place[1], height);
  const Taps along_x = taps_at(place[2], width);
  out[first + voxel] = gain * spline_at(volume, height, width, along_z, along_y, along_x);
}
