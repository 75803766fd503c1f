// Copying between tiles and the planes that are convolved. A block takes ROWS rows of one slice, a warp one at a time.
#include "bank.cuh"

// `places` holds the positions to take along t, z, y and x, one list after another; -1 gives `outside`.
extern "C" __global__ void __launch_bounds__(256)
gather(const float* __restrict__ image, const int* __restrict__ places, float outside, float* __restrict__ planes,
       Layout l) {
  const int *ts = places, *zs = ts + l.planes[0], *ys = zs + l.planes[1], *xs = ys + l.planes[2];
  const int bands = (l.planes[2] + ROWS - 1) / ROWS, slice = blockIdx.x / bands, first = blockIdx.x % bands * ROWS;
  const int t = ts[slice / l.planes[1]], z = zs[slice % l.planes[1]];
  for (int y = first + threadIdx.y; y < min(first + ROWS, l.planes[2]); y += blockDim.y) {
    const bool inside = t >= 0 && z >= 0 && ys[y] >= 0;
    const float* from = image + (inside ? l.place(0, t, z, ys[y], 0) : 0);
    float* into = planes + ((size_t)slice * l.planes[2] + y) * l.planes[3];
#pragma unroll 4
    for (int x = threadIdx.x; x < l.planes[3]; x += blockDim.x) into[x] = inside && xs[x] >= 0 ? from[xs[x]] : outside;
  }
}

// Puts the leading corner of one plane for each slice of the box into the output of `kernel`.
extern "C" __global__ void __launch_bounds__(256)
crop(const float* __restrict__ planes, float* __restrict__ out, int kernel, Layout l) {
  const int bands = (l.size[2] + ROWS - 1) / ROWS, slice = blockIdx.x / bands, first = blockIdx.x % bands * ROWS;
  for (int y = first + threadIdx.y; y < min(first + ROWS, l.size[2]); y += blockDim.y) {
    const float* from = planes + ((size_t)slice * l.planes[2] + y) * l.planes[3];
    float* into = out + l.place(kernel, slice / l.size[1], slice % l.size[1], y, 0);
#pragma unroll 4
    for (int x = threadIdx.x; x < l.size[3]; x += blockDim.x) into[x] = from[x];
  }
}
