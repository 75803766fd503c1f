// Counter-based random numbers, so that a draw depends only on its seed and its place.
#ifndef MEDGPU_RANDOM_CUH
#define MEDGPU_RANDOM_CUH

// Philox4x32-10 (Salmon et al. 2011), as four numbers strictly between 0 and 1.
__device__ __forceinline__ float4 uniforms(unsigned a, unsigned b, unsigned c, unsigned long long seed) {
  unsigned d = 0, low = unsigned(seed), high = unsigned(seed >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const unsigned long long first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
    a = unsigned(second >> 32) ^ b ^ low, b = unsigned(second);
    c = unsigned(first >> 32) ^ d ^ high, d = unsigned(first);
    low += 0x9E3779B9u, high += 0xBB67AE85u;
  }
  const auto unit = [](unsigned bits) { return (float(bits >> 9) + 0.5f) * (1.0f / 8388608.0f); };
  return make_float4(unit(a), unit(b), unit(c), unit(d));
}

#endif
