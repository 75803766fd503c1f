// float16 values, and their products on tensor cores. The tests supply these on the host.
#ifndef MEDGPU_HALVES_CUH
#define MEDGPU_HALVES_CUH

__device__ __forceinline__ unsigned short to_half(float value) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

__device__ __forceinline__ float from_half(unsigned short half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// A warp adds the products of 16 rows with 8 columns, each of 16 halves, to float32 sums. Lane 4g + t holds two words of
// column g, the same two of rows g and g + 8 by turns, and those rows' sums with columns 2t and 2t + 1.
__device__ __forceinline__ void multiply_add(const unsigned* rows, const unsigned* column, float* sums) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(column[0]), "r"(column[1]));
#else
#pragma unroll
  for (int word = 0; word < 2; ++word)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(rows[2 * word]), "r"(rows[2 * word + 1]), "r"(column[word]));
#endif
}

#endif
