// Runs unchanged CUDA kernels on the CPU, for tests.
//
// Blocks run one after another. Each thread of a block is a fiber that runs until it has to wait at a barrier or a
// warp-wide operation, so a missing barrier gives a wrong result every time rather than now and then.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __constant__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define DYNAMIC_SHARED(type, name) type* name = reinterpret_cast<type*>(host::dynamic_shared)

struct uint3 { unsigned x, y, z; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace host {
constexpr size_t STACK_BYTES = 1 << 16, SHARED_BYTES = 48 << 10;
constexpr unsigned char POISON = 0xff;  // NaN as a float, -1 as an int
enum Status { FINE, DEADLOCK, SHARED_OVERRUN, WRONG_ARGUMENTS };

struct Barrier { unsigned members, waiting, round; };
using Place = void* [5];
struct Fiber { Place place; bool is_made, finished; };
alignas(16) static unsigned char dynamic_shared[SHARED_BYTES + 1024];
static Place scheduler;
static Fiber fibers[1024];
static Barrier block_barrier, warp_barriers[32];
static uint64_t lanes[1024];
static unsigned current;
static bool progressed;
static std::function<void()> body;

// Not swapcontext, which makes a system call each time.
[[gnu::noinline]] static void resume(Place place) { __builtin_longjmp(place, 1); }
[[gnu::noinline]] static void hand_over(Place from, Place to, const ucontext_t* fresh = nullptr) {
  if (__builtin_setjmp(from)) return;
  if (fresh) setcontext(fresh);
  resume(to);
}

static void release_if_complete(Barrier& barrier) {
  if (barrier.waiting == barrier.members) { barrier.waiting = 0; ++barrier.round; }
  progressed = true;
}

static void wait(Barrier& barrier) {
  const unsigned round = barrier.round;
  ++barrier.waiting;
  release_if_complete(barrier);
  while (barrier.round == round) hand_over(fibers[current].place, scheduler);
}

// A fiber serves one block after another.
static void run_threads() {
  for (;; hand_over(fibers[current].place, scheduler)) {
    body();
    fibers[current].finished = true;
    for (Barrier* barrier : {&block_barrier, &warp_barriers[current / 32]}) {
      --barrier->members;
      release_if_complete(*barrier);
    }
  }
}

static void run_current() {
  static std::unique_ptr<char[]> stacks(new char[1024 * STACK_BYTES]);
  static ucontext_t fresh;
  if (std::exchange(fibers[current].is_made, true)) return hand_over(scheduler, fibers[current].place);
  getcontext(&fresh);
  fresh.uc_stack = {.ss_sp = &stacks[current * STACK_BYTES], .ss_size = STACK_BYTES};
  makecontext(&fresh, run_threads, 0);
  hand_over(scheduler, nullptr, &fresh);
}

static Status run_block(unsigned threads, size_t shared) {
  std::memset(dynamic_shared, POISON, shared + 1024);
  std::memset(lanes, 0, threads * sizeof *lanes);
  block_barrier = {threads, 0, 0};
  for (unsigned t = 0; t < threads; ++t) {
    if (t % 32 == 0) warp_barriers[t / 32] = {std::min(32u, threads - t), 0, 0};
    fibers[t].is_made &= std::exchange(fibers[t].finished, false);  // one that a deadlock left waiting starts anew
  }
  while (block_barrier.members) {
    progressed = false;
    for (current = 0; current < threads; ++current) {
      if (fibers[current].finished) continue;
      threadIdx = {current % blockDim.x, current / blockDim.x % blockDim.y, current / blockDim.x / blockDim.y};
      run_current();
    }
    if (!progressed) return DEADLOCK;
  }
  const auto untouched = [](unsigned char byte) { return byte == POISON; };
  return std::all_of(dynamic_shared + shared, dynamic_shared + shared + 1024, untouched) ? FINE : SHARED_OVERRUN;
}

// `shape` holds the grid, the block and the bytes of dynamic shared memory; `values` point at the arguments.
template <class... Parameters>
Status launch(void (*kernel)(Parameters...), const unsigned* shape, void** values, const size_t* sizes) {
  const size_t declared[] = {sizeof(Parameters)...};
  if (!std::equal(declared, declared + sizeof...(Parameters), sizes)) return WRONG_ARGUMENTS;
  body = [&] {
    [&]<size_t... I>(std::index_sequence<I...>) {
      kernel(*static_cast<Parameters*>(values[I])...);
    }(std::index_sequence_for<Parameters...>{});
  };
  gridDim = {shape[0], shape[1], shape[2]};
  blockDim = {shape[3], shape[4], shape[5]};
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
        if (Status status = run_block(blockDim.x * blockDim.y * blockDim.z, shape[6])) return status;
  return FINE;
}

// Every lane offers a value; `read` then sees the whole warp's.
template <class T, class Read> auto exchange(T value, Read read) {
  std::memcpy(&lanes[current], &value, sizeof value);
  wait(warp_barriers[current / 32]);
  const auto result = read([](unsigned lane) {
    T offered;
    std::memcpy(&offered, &lanes[current / 32 * 32 + lane], sizeof offered);
    return offered;
  });
  wait(warp_barriers[current / 32]);
  lanes[current] = 0;
  return result;
}
}  // namespace host

inline void __syncthreads() { host::wait(host::block_barrier); }
inline void __syncwarp(unsigned = ~0u) { host::wait(host::warp_barriers[host::current / 32]); }
template <class T> T __shfl_xor_sync(unsigned, T value, int mask, int = 32) {
  return host::exchange(value, [&](auto lane) { return lane((host::current % 32) ^ mask); });
}
template <class T> T __shfl_sync(unsigned, T value, int source, int width = 32) {
  return host::exchange(value, [&](auto lane) { return lane(host::current % 32 / width * width + source % width); });
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  return host::exchange(vote, [](auto lane) {
    unsigned votes = 0;
    for (unsigned i = 0; i < 32; ++i) votes |= unsigned(lane(i)) << i;
    return votes;
  });
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T, class U> T atomicAdd(T* at, U value) { return std::exchange(*at, T(*at + value)); }
template <class T, class U> T atomicMax(T* at, U value) { return std::exchange(*at, std::max(*at, T(value))); }
template <class T, class U> T atomicMin(T* at, U value) { return std::exchange(*at, std::min(*at, T(value))); }
template <class T, class U> T atomicExch(T* at, U value) { return std::exchange(*at, T(value)); }
template <class T> T atomicCAS(T* at, T expected, T value) { return std::exchange(*at, *at == expected ? value : *at); }

using std::isfinite, std::isnan, std::max, std::min;
template <class T> T __ldg(const T* at) { return *at; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline long long __double2ll_rn(double value) { return std::llrint(value); }
inline long long __float2ll_rn(float value) { return std::llrint(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline float sinpif(float value) { return std::sin(M_PI * value); }
inline float cospif(float value) { return std::cos(M_PI * value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
#define __expf expf
#define __logf logf

// In place of halves.cuh. Like a tensor core, `multiply_add` cuts its sum off rather than round it.
#define MEDGPU_HALVES_CUH
inline unsigned short to_half(float value) {
  const int exponent = value ? std::max(std::ilogb(value), -14) : -14;
  const int bits = (exponent + 14) * 1024 + int(std::nearbyint(std::ldexp(std::abs(value), 10 - exponent)));
  return std::min(bits, 0x7c00) | std::signbit(value) << 15;
}
inline float from_half(unsigned short half) {
  const int exponent = half >> 10 & 31, digits = (half & 1023) + (exponent ? 1024 : 0);
  return (half >> 15 ? -1 : 1) * (exponent == 31 ? INFINITY : float(digits * double(1ull << std::max(exponent, 1)) * 0x1p-25));
}
inline void multiply_add(const unsigned* rows, const unsigned* column, float* sums) {
  static float offered[1024][3][4];
  const unsigned operands[3][2] = {{rows[0], rows[2]}, {rows[1], rows[3]}, {column[0], column[1]}};
  for (int i = 0; i < 12; ++i) offered[host::current][i / 4][i % 4] = from_half(operands[i / 4][i % 4 / 2] >> i % 2 * 16);
  __syncwarp();
  const unsigned quad = host::current / 4 * 4, columns = host::current / 32 * 32 + host::current % 4 * 8;
  for (int i = 0; i < 4; ++i) {
    double sum = sums[i];
    for (int j = 0; j < 16; ++j)
      sum += double(offered[quad + j / 4][i / 2][j % 4]) * offered[columns + i % 2 * 4 + j / 4][2][j % 4];
    sums[i] = std::abs(float(sum)) > std::abs(sum) ? std::nextafter(float(sum), 0.0f) : float(sum);
  }
  __syncwarp();
}
