// Device code that several kernels share.
#ifndef MEDGPU_DEVICE_CUH
#define MEDGPU_DEVICE_CUH

// Declares the block's dynamic shared memory. A macro, so that the tests can supply it on the host.
#ifndef DYNAMIC_SHARED
#define DYNAMIC_SHARED(type, name) \
  extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[]; \
  type* name = reinterpret_cast<type*>(dynamic_shared_bytes)
#endif

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ inline float infinity() { return __int_as_float(0x7f800000); }

// The sum over a warp, in every lane.
template <class T> __device__ inline T warp_sum(T value) {
#pragma unroll
  for (int step = WARP / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// The least value in a warp and its index, in every lane. Of equal values, the lowest index wins.
template <class T> __device__ inline void warp_argmin(T& value, int& index) {
#pragma unroll
  for (int step = WARP / 2; step > 0; step /= 2) {
    const T other = __shfl_xor_sync(ALL_LANES, value, step);
    const int other_index = __shfl_xor_sync(ALL_LANES, index, step);
    if (other < value || (other == value && other_index < index)) {
      value = other;
      index = other_index;
    }
  }
}

#endif
