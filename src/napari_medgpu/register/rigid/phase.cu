// One iteration of motion correction, after `sample` of affine.cu has moved each volume to its pose. The poses stay on
// the device, since a single volume would otherwise spend most of its time waiting for transfers.
#include "device.cuh"

// The upper triangle of A and the h of the normal equations A step = h, the total certainty, and the total strength.
constexpr int RIGHT = 21, CERTAINTY = 27, STRENGTH = 28, SUMS = 29;

struct Search {
  double pose[4][4], agreement, last_step, moving;
};

struct Scale {
  double to_index[4][4], to_mm[4][4], freedom[6][6], reach[3], voxel_mm, tolerance, longest_step, damping;
};

// Filters moved volumes where the reference responds strongly, compares the phases, and gives each block's sums.
// One row of blocks a volume. Responses are in voxel order, so a warp reads runs of floats. `reference` and `taps` hold
// real parts, then imaginary parts. A response counts for nothing where a voxel is out of view (NaN).
extern "C" __global__ void __launch_bounds__(THREADS)
    compare_phases(const Search* __restrict__ searches, const float* __restrict__ moved, int voxels,
                   const int* __restrict__ places, const int* __restrict__ strides, const float* __restrict__ reference,
                   const float* __restrict__ taps, const float* __restrict__ slopes, int responses,
                   float* __restrict__ parts) {
  if (!searches[blockIdx.y].moving) return;
  constexpr int TAPS = 2 * RADIUS + 1;
  float sums[SUMS] = {};
  for (int response = blockIdx.x * THREADS + threadIdx.x; response < responses; response += gridDim.x * THREADS) {
    const float* middle = moved + (long long)blockIdx.y * voxels + places[response];
    const int stride = strides[response];
    float even = 0, odd = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const float value = middle[(tap - RADIUS) * stride];
      even += taps[tap] * value;
      odd += taps[TAPS + tap] * value;
    }
    const float their_even = reference[response], their_odd = reference[responses + response];
    const float real = their_even * even + their_odd * odd, imaginary = their_odd * even - their_even * odd;
    const float strength = sqrtf(real * real + imaginary * imaginary);
    if (!isfinite(strength)) continue;
    const float certainty = 0.5f * (strength + real);  // the strength times cos^2 of half the difference
    const float difference = atan2f(imaginary, real);
    float slope[6];
#pragma unroll
    for (int i = 0; i < 6; ++i) slope[i] = slopes[i * responses + response];
#pragma unroll
    for (int i = 0, pair = 0; i < 6; ++i) {
#pragma unroll
      for (int j = i; j < 6; ++j) sums[pair++] += certainty * slope[i] * slope[j];
      sums[RIGHT + i] += certainty * slope[i] * difference;
    }
    sums[CERTAINTY] += certainty;
    sums[STRENGTH] += strength;
  }

  __shared__ float of_warps[THREADS / WARP][SUMS];
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    const float sum = warp_sum(sums[i]);
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP][i] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= SUMS) return;
  float sum = 0;
  for (int warp = 0; warp < THREADS / WARP; ++warp) sum += of_warps[warp][threadIdx.x];
  parts[(blockIdx.y * gridDim.x + blockIdx.x) * SUMS + threadIdx.x] = sum;
}

// `out` may be `left`.
__device__ inline void multiply(const double (*left)[4], const double (*right)[4], double (*out)[4]) {
  for (int i = 0; i < 4; ++i) {
    double row[4] = {};
    for (int j = 0; j < 4; ++j)
      for (int k = 0; k < 4; ++k) row[j] += left[i][k] * right[k][j];
    for (int j = 0; j < 4; ++j) out[i][j] = row[j];
  }
}

// By elimination, which needs no pivots since the damped matrix is positive definite.
__device__ inline void solve(const double* sums, double damping, double* step) {
  double normal[6][6], trace = 0;
#pragma unroll
  for (int i = 0, pair = 0; i < 6; ++i) {
#pragma unroll
    for (int j = i; j < 6; ++j) normal[i][j] = sums[pair++];
    trace += normal[i][i];
    step[i] = sums[RIGHT + i];
  }
#pragma unroll
  for (int i = 0; i < 6; ++i) {
    normal[i][i] += damping * trace + 1e-100;
#pragma unroll
    for (int j = i + 1; j < 6; ++j) {
      const double share = normal[i][j] / normal[i][i];
#pragma unroll
      for (int k = j; k < 6; ++k) normal[j][k] -= share * normal[i][k];
      step[j] -= share * step[i];
    }
  }
#pragma unroll
  for (int i = 5; i >= 0; --i) {
#pragma unroll
    for (int j = i + 1; j < 6; ++j) step[i] -= normal[i][j] * step[j];
    step[i] /= normal[i][i];
  }
}

// As in motion.py, with the rotation of `small_movements` in closed form.
__device__ inline void advance(Search& search, const Scale& scale, const double* sums) {
  double step[6], squared = 0, change[6] = {};
  solve(sums, scale.damping, step);
  for (int i = 0; i < 6; ++i) squared += step[i] * step[i];
  search.last_step = sqrt(squared) / scale.voxel_mm;
  search.moving = search.last_step > scale.tolerance;
  search.agreement = sums[CERTAINTY] / fmax(sums[STRENGTH], 1e-300);
  const double share = 1 / fmax(search.last_step / scale.longest_step, 1.0);
  for (int i = 0; i < 6; ++i)
    for (int j = 0; j < 6; ++j) change[i] += scale.freedom[i][j] * step[j] * share;
  const double x = change[3] / 2, y = change[4] / 2, z = change[5] / 2, s = 2 / (1 + x * x + y * y + z * z);
  const double movement[4][4] = {{1 - s * (y * y + z * z), s * (x * y - z), s * (x * z + y), change[0]},
                                 {s * (x * y + z), 1 - s * (x * x + z * z), s * (y * z - x), change[1]},
                                 {s * (x * z - y), s * (y * z + x), 1 - s * (x * x + y * y), change[2]},
                                 {0, 0, 0, 1}};
  multiply(search.pose, movement, search.pose);
}

// Adds up the blocks' sums, takes the step, and writes the job of the next `sample`. Without `parts`, it starts a scale.
// One warp a volume: a lane for each sum, and then one lane for the few hundred operations that are left.
extern "C" __global__ void take_step(Search* searches, const Scale* __restrict__ scale, const float* __restrict__ parts,
                                     int count, float* __restrict__ jobs) {
  Search& search = searches[blockIdx.x];
  if (parts && !search.moving) return;
  __shared__ double sums[SUMS];
  if (parts && threadIdx.x < SUMS) {
    double sum = 0;
    for (int part = 0; part < count; ++part) sum += parts[(blockIdx.x * count + part) * SUMS + threadIdx.x];
    sums[threadIdx.x] = sum;
  }
  __syncthreads();
  if (threadIdx.x) return;
  if (parts) {
    advance(search, *scale, sums);
  } else {
    search.moving = 1;
  }
  double matrix[4][4];
  multiply(scale->to_index, search.pose, matrix);
  multiply(matrix, scale->to_mm, matrix);
  float* job = jobs + 16 * blockIdx.x;
  for (int i = 0; i < 12; ++i) job[i] = matrix[i / 4][i % 4];
  // Nothing is within reach for a volume that is done, so it is not interpolated again.
  for (int axis = 0; axis < 3; ++axis) job[12 + axis] = search.moving ? float(scale->reach[axis]) : -infinity();
  job[15] = blockIdx.x;
}
