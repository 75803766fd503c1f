// Local ambient occlusion: each voxel looks along the same short rays, and sums what it sees through the tissue.
// One thread a voxel. The steps are whole voxels, the same for all, so a warp reads neighbouring values.
// A step past the end of a row lands in the grid's empty margin, so only the two ends of the array need a check.

// With SOURCES, `out` gets warm and cool light from the positive and negative `source`; without, the ambient light.
extern "C" __global__ void gather(const unsigned char* __restrict__ density, const float* __restrict__ source,
                                  const bool* __restrict__ needed, int depth, int height, int width,
                                  const int* __restrict__ offsets, int rays, float loss, float own,
                                  float* __restrict__ out) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  const int z = blockIdx.z * blockDim.z + threadIdx.z;
  if (x >= width || y >= height || z >= depth) return;
  const int voxel = (z * height + y) * width + x;
  const unsigned voxels = depth * height * width;
  float sum = 0, magnitude = 0;
  if (needed[(z / BLOCK * (height / BLOCK) + y / BLOCK) * (width / BLOCK) + x / BLOCK]) {
    for (int ray = 0; ray < rays; ++ray) {
      float clear = 1;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const unsigned at = min(unsigned(voxel + offsets[ray * STEPS + step]), voxels - 1);
#if SOURCES
        const float emitted = source[at];
        sum += clear * emitted;
        magnitude += clear * fabsf(emitted);
#endif
        clear *= 1 - loss * density[at];
      }
#if !SOURCES
      sum += clear;
#endif
    }
  }
#if SOURCES
  sum = sum / (rays * STEPS) + own * source[voxel];
  magnitude = magnitude / (rays * STEPS) + own * fabsf(source[voxel]);
  reinterpret_cast<float2*>(out)[voxel] = make_float2(0.5f * (magnitude + sum), 0.5f * (magnitude - sum));
#else
  out[voxel] = sum / rays;
#endif
}
