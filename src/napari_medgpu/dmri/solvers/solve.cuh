// A small symmetric system, solved by one thread in its registers.
#ifndef MEDGPU_SOLVE_CUH
#define MEDGPU_SOLVE_CUH

constexpr float SMALLEST_PIVOT = 1e-6f;  // as a share of the diagonal; below this a float32 pivot is rounding error

// The place of an element of a lower triangle that is stored row by row.
__device__ constexpr int packed(int row, int column) { return row * (row + 1) / 2 + column; }

// Solves in place by LDL'. An unknown that the system does not determine comes out as 0.
template <int SIZE> __device__ __forceinline__ void solve(float* matrix, float* vector) {
#pragma unroll
  for (int i = 0; i < SIZE; ++i) {
    const float diagonal = matrix[packed(i, i)];
    float pivot = diagonal;
#pragma unroll
    for (int j = 0; j < i; ++j)
#pragma unroll
      for (int k = 0; k < j; ++k) matrix[packed(i, j)] -= matrix[packed(i, k)] * matrix[packed(j, k)];
#pragma unroll
    for (int j = 0; j < i; ++j) {
      const float factor = matrix[packed(i, j)] * matrix[packed(j, j)];  // finished rows hold 1 / pivot there
      pivot -= factor * matrix[packed(i, j)];
      vector[i] -= factor * vector[j];
      matrix[packed(i, j)] = factor;
    }
    matrix[packed(i, i)] = pivot > SMALLEST_PIVOT * diagonal + 1e-30f ? 1.0f / pivot : 0.0f;
  }
#pragma unroll
  for (int i = SIZE - 1; i >= 0; --i) {
    vector[i] *= matrix[packed(i, i)];
#pragma unroll
    for (int j = i + 1; j < SIZE; ++j) vector[i] -= matrix[packed(j, i)] * vector[j];
  }
}

#endif
