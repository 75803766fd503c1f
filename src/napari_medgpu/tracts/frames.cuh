// A frame is 15 floats: the rows of the matrix from RAS mm to voxels, and the grid's size along i, j and k.
#ifndef MEDGPU_FRAMES_CUH
#define MEDGPU_FRAMES_CUH
#include "../core/vectors.cuh"

// Voxel i reaches from i to i + 1.
__device__ __forceinline__ Vector in_voxels(const float* frame, Vector p) {
  return {dot(vector_at(frame), p) + frame[3], dot(vector_at(frame + 4), p) + frame[7],
          dot(vector_at(frame + 8), p) + frame[11]};
}

__device__ __forceinline__ bool is_within(const float* frame, Vector v) {
  return v.x >= 0 && v.x < frame[12] && v.y >= 0 && v.y < frame[13] && v.z >= 0 && v.z < frame[14];
}

__device__ __forceinline__ int flat_index(const float* frame, int i, int j, int k) {
  return (k * int(frame[13]) + j) * int(frame[12]) + i;
}

__device__ __forceinline__ bool is_in_region(const float* frame, const unsigned char* region, Vector p) {
  const Vector v = in_voxels(frame, p);
  return is_within(frame, v) && region[flat_index(frame, int(v.x), int(v.y), int(v.z))];
}

#endif
