// Multiplies an (outer, length, inner) array along its middle axis by a matrix, which is given as (length, new_length).
// One thread an output value. A warp reads neighbouring values of one of the two arrays, and one value of the other.

extern "C" __global__ void along_axis(const float* __restrict__ values, const float* __restrict__ matrix, int length,
                                      int new_length, int inner, float* __restrict__ out, int count) {
  const int place = blockIdx.x * blockDim.x + threadIdx.x;
  if (place >= count) return;
  const int line = place / inner;
  values += line / new_length * length * inner + place % inner;
  matrix += line % new_length;
  float sum = 0;
#pragma unroll 8
  for (int i = 0; i < length; ++i) sum += matrix[i * new_length] * values[i * inner];
  out[place] = sum;
}
