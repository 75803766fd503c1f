// Products of float16 rows in registers with 64 columns in shared memory. Hopper does them for four warps at once.
//
// Columns lie in eights, `stride` words apart. For 16 halves, an eight has the first and then the second word that
// `multiply_add` takes from each lane. Sums are as for `multiply_add`, for one eight after another.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Between writing columns and the block's barrier.
__device__ __forceinline__ void publish_columns() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving any use of the sums past this point.
__device__ __forceinline__ void pin(float* sums, int count) {
#pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

__device__ __forceinline__ void begin_products(float* sums, int count) {
  pin(sums, count);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void await_products(float* sums, int count) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums, count);
}

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])

__device__ __forceinline__ void multiply_add_64(const unsigned* rows, const unsigned* columns, int stride, float* sums) {
  // Hopper's descriptor: the address, the step to the second words and that to the next eight, in units of 16 bytes.
  const unsigned long long descriptor =
      (unsigned(__cvta_generic_to_shared(columns)) >> 4 & 0x3fff) | WARP / 4 << 16 | (unsigned long long)(stride / 4) << 32;
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
      "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
      : FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28)
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(descriptor));
}

#else

__device__ __forceinline__ void publish_columns() {}
__device__ __forceinline__ void begin_products(float*, int) {}
__device__ __forceinline__ void await_products(float*, int) {}

__device__ __forceinline__ void multiply_add_64(const unsigned* rows, const unsigned* columns, int stride, float* sums) {
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    const unsigned* own = columns + n * stride + threadIdx.x % WARP;
    const unsigned column[2] = {own[0], own[WARP]};
    multiply_add(rows, column, sums + 4 * n);
  }
}

#endif
