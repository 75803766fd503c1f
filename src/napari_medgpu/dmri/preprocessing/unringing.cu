// Chooses for each voxel the sub-voxel shift with the least variation on either side, and interpolates back.
// One thread a voxel, walking the shifts; data are (shift, place, line), so a warp reads neighbouring floats.

extern "C" __global__ void least_variation(const float* __restrict__ shifted, const float* __restrict__ shifts,
                                           int n_shifts, int length, int lines, float* __restrict__ out) {
  const int voxel = blockIdx.x * blockDim.x + threadIdx.x, voxels = length * lines;
  if (voxel >= voxels) return;
  const int place = voxel / lines, line = voxel % lines;
  int at[9];
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) at[tap] = (place + tap - 4 + length) % length * lines + line;
  float least = __int_as_float(0x7f800000), chosen = shifted[voxel];
  for (int number = 0; number < n_shifts; ++number) {
    const float* values = shifted + (long long)number * voxels;
    float v[9];
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) v[tap] = values[at[tap]];
    const float before = fabsf(v[3] - v[2]) + fabsf(v[2] - v[1]) + fabsf(v[1] - v[0]);
    const float after = fabsf(v[5] - v[6]) + fabsf(v[6] - v[7]) + fabsf(v[7] - v[8]);
    const float variation = fminf(before, after), shift = shifts[number];
    if (variation < least) {
      least = variation;
      chosen = v[4] + fabsf(shift) * ((shift > 0 ? v[3] : v[5]) - v[4]);
    }
  }
  out[voxel] = chosen;
}
