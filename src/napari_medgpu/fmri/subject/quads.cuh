// Series are kept in quads, four consecutive frames of a voxel in a float4, so every access moves 16 bytes.
// An array of quads is (permutations, quads, cells), where the cells are a padded box that is 0 outside the mask.
#include "device.cuh"

__device__ inline float4 operator+(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }
__device__ inline float4 operator*(float s, float4 a) { return make_float4(s * a.x, s * a.y, s * a.z, s * a.w); }
__device__ inline float4 no_quad() { return make_float4(0, 0, 0, 0); }
__device__ inline float add_dot(float sum, float4 a, float4 b) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Writes a quad's frames `stride` apart.
__device__ inline void unpack(float4 quad, float* out, size_t stride) {
  out[0] = quad.x, out[stride] = quad.y, out[2 * stride] = quad.z, out[3 * stride] = quad.w;
}
