// Vectors of three floats.
#ifndef MEDGPU_VECTORS_CUH
#define MEDGPU_VECTORS_CUH

struct Vector { float x, y, z; };

__device__ __forceinline__ Vector operator+(Vector a, Vector b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
__device__ __forceinline__ Vector operator-(Vector a, Vector b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
__device__ __forceinline__ Vector operator*(float s, Vector a) { return {s * a.x, s * a.y, s * a.z}; }
__device__ __forceinline__ float dot(Vector a, Vector b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
__device__ __forceinline__ Vector unit(Vector a) { return rsqrtf(dot(a, a)) * a; }
__device__ __forceinline__ Vector vector_at(const float* at) { return {at[0], at[1], at[2]}; }
__device__ __forceinline__ void store(float* at, Vector a) { at[0] = a.x, at[1] = a.y, at[2] = a.z; }

// A 3x3 matrix, stored by rows, times a vector.
__device__ __forceinline__ Vector times(const float* matrix, Vector v) {
  return {dot(vector_at(matrix), v), dot(vector_at(matrix + 3), v), dot(vector_at(matrix + 6), v)};
}

// Two unit vectors at right angles to a unit vector and to each other (Duff et al. 2017).
__device__ __forceinline__ void across(Vector v, Vector& u, Vector& w) {
  const float sign = v.z < 0 ? -1.0f : 1.0f, a = -1 / (sign + v.z), b = v.x * v.y * a;
  u = {1 + sign * v.x * v.x * a, sign * b, -sign * v.x};
  w = {b, sign + v.y * v.y * a, -v.y};
}

#endif
