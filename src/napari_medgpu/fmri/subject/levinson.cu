// The recursions of noise.py for (lags, voxels) arrays, which as array code take hundreds of launches.
// One thread a voxel, walking the lags.
#include "device.cuh"

extern "C" __global__ void levinson(
    const float* covariances, int order, int voxels, float largest_reflection, int lowest_order, float least_error,
    float* predictors, float* correlations, float* errors) {
  const int voxel = blockIdx.x * blockDim.x + threadIdx.x;
  if (voxel >= voxels) return;
  const auto at = [&](int row) { return size_t(row) * voxels + voxel; };
  const float variance = fmaxf(covariances[voxel], 1e-30f);
  float error = 1;
  correlations[voxel] = 1;
  for (int lag = 1; lag <= order; ++lag) {
    float predicted = 0;
    for (int i = 1; i < lag; ++i) predicted += predictors[at(lag - 1 - i)] * correlations[at(i)];
    float reflection = (covariances[at(lag)] / variance - predicted) / error;
    reflection = fminf(fmaxf(reflection, -largest_reflection), largest_reflection);
    if (lag > lowest_order && error * (1 - reflection * reflection) <= least_error) reflection = 0;
    correlations[at(lag)] = predicted + reflection * error;
    for (int low = 0, high = lag - 2; low <= high; ++low, --high) {
      const float early = predictors[at(low)], late = predictors[at(high)];
      predictors[at(low)] = early - reflection * late;
      predictors[at(high)] = late - reflection * early;
    }
    predictors[at(lag - 1)] = reflection;
    error = fmaxf(error * (1 - reflection * reflection), 1e-30f);
  }
  errors[voxel] = error;
}

// Fills in the correlations from the lag `order` + 1 to `longest`.
extern "C" __global__ void extend(const float* predictors, int order, int voxels, int longest, float* correlations) {
  const int voxel = blockIdx.x * blockDim.x + threadIdx.x;
  if (voxel >= voxels) return;
  const auto at = [&](int row) { return size_t(row) * voxels + voxel; };
  for (int lag = order + 1; lag <= longest; ++lag) {
    float predicted = 0;
    for (int i = order; i > 0; --i) predicted += predictors[at(i - 1)] * correlations[at(lag - i)];
    correlations[at(lag)] = predicted;
  }
}
