// Fits the diffusion tensor by weighted least squares on the log signal, and finds its eigensystem.
// One thread a voxel, walking the measurements; signals are (measurement, voxel), so a warp reads neighbouring floats.
// tensor.py describes the table and the output, and defines ROWS, SWEEPS and HIGHEST_LOG.
#include "device.cuh"
#include "solve.cuh"

constexpr int UNKNOWNS = 7;  // xx, xy, yy, xz, yz, zz, log S0
constexpr float LARGEST = 1e30f;  // a value beyond it counts as infinite, and one below its inverse as 0

// One Jacobi rotation, which zeroes element (Q, P) of the packed tensor. R is the third axis.
template <int P, int Q, int R> __device__ __forceinline__ void rotate(float* tensor, float* axes) {
  const float off = tensor[packed(Q, P)], half = 0.5f * (tensor[packed(Q, Q)] - tensor[packed(P, P)]);
  const float tangent = off / (half + copysignf(sqrtf(half * half + off * off) + 1e-18f, half));
  const float cosine = rsqrtf(1.0f + tangent * tangent), sine = tangent * cosine;
  const auto turn = [&](float& p, float& q) {
    const float old = p;
    p = cosine * old - sine * q;
    q = sine * old + cosine * q;
  };
  tensor[packed(P, P)] -= tangent * off;
  tensor[packed(Q, Q)] += tangent * off;
  tensor[packed(Q, P)] = 0.0f;
  turn(tensor[R > P ? packed(R, P) : packed(P, R)], tensor[R > Q ? packed(R, Q) : packed(Q, R)]);
#pragma unroll
  for (int i = 0; i < 3; ++i) turn(axes[3 * P + i], axes[3 * Q + i]);
}

extern "C" __global__ void fit_tensors(const float* __restrict__ signals, const float* __restrict__ table,
                                       int measurements, int voxels, float* __restrict__ out) {
  const int voxel = blockIdx.x * blockDim.x + threadIdx.x;
  if (voxel >= voxels) return;
  const auto signal = [&](int m) { return signals[(long long)m * voxels + voxel]; };
  const auto store = [&](int row, float value) { out[(long long)row * voxels + voxel] = value; };

  float peak = 0.0f, lowest = LARGEST, highest = 0.0f;  // the last two are of the positive values
  for (int m = 0; m < measurements; ++m) {
    const float value = signal(m);
    peak = fmaxf(peak, fabsf(value) < LARGEST ? fabsf(value) : LARGEST);
    if (value > 1.0f / LARGEST) {
      lowest = fminf(lowest, value);
      highest = fmaxf(highest, value);
    }
  }
  if (peak == LARGEST || highest <= lowest) {
    store(0, -peak);
    for (int row = 1; row < ROWS; ++row) store(row, 0.0f);
    return;
  }
  const float gain = 1.0f / peak;
  const auto log_signal = [&](int m) { return logf(fmaxf(fmaxf(signal(m), lowest) * gain, 1.0f / LARGEST)); };

  float fit[UNKNOWNS] = {};
  for (int m = 0; m < measurements; ++m) {
    const float value = log_signal(m);
#pragma unroll
    for (int i = 0; i < UNKNOWNS; ++i) fit[i] += table[(UNKNOWNS + i) * measurements + m] * value;
  }

  // Solving for the change from the unweighted fit keeps the rounding of the normal equations small.
  float matrix[packed(UNKNOWNS, 0)] = {}, change[UNKNOWNS] = {};
  for (int m = 0; m < measurements; ++m) {
    float design[UNKNOWNS], predicted = 0.0f;
#pragma unroll
    for (int i = 0; i < UNKNOWNS; ++i) {
      design[i] = table[i * measurements + m];
      predicted += design[i] * fit[i];
    }
    const float weight = expf(fminf(fmaxf(2.0f * predicted, -40.0f), 40.0f)), residual = log_signal(m) - predicted;
#pragma unroll
    for (int i = 0; i < UNKNOWNS; ++i) {
      change[i] += weight * design[i] * residual;
#pragma unroll
      for (int j = 0; j <= i; ++j) matrix[packed(i, j)] += weight * design[i] * design[j];
    }
  }
  solve<UNKNOWNS>(matrix, change);
#pragma unroll
  for (int i = 0; i < UNKNOWNS; ++i) fit[i] += change[i];

  float cost = 0.0f;
  for (int m = 0; m < measurements; ++m) {
    float predicted = 0.0f;
#pragma unroll
    for (int i = 0; i < UNKNOWNS; ++i) predicted += table[i * measurements + m] * fit[i];
    const float residual = signal(m) * gain - expf(fminf(predicted, HIGHEST_LOG));
    cost += residual * residual;
  }
  store(ROWS - 1, cost);

  float axes[9] = {1.0f, 0.0f, 0.0f, 0.0f, 1.0f, 0.0f, 0.0f, 0.0f, 1.0f};
  for (int sweep = 0; sweep < SWEEPS; ++sweep) {
    rotate<0, 1, 2>(fit, axes);
    rotate<0, 2, 1>(fit, axes);
    rotate<1, 2, 0>(fit, axes);
  }

  store(0, peak);
  store(1, fit[UNKNOWNS - 1]);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const float value = fit[packed(i, i)];
    int rank = 0;
#pragma unroll
    for (int j = 0; j < 3; ++j) rank += fit[packed(j, j)] > value || (fit[packed(j, j)] == value && j < i);
    store(2 + rank, value);
#pragma unroll
    for (int j = 0; j < 3; ++j) store(5 + 3 * rank + j, axes[3 * i + j]);
  }
}
