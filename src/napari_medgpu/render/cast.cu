// Casts parallel rays through the lit volume. One thread a pixel, in tiles, so that a warp's rays stay together.
// A ray strides through the grid, collecting the light in its way, and takes finer steps in blocks near a surface.
// Places and directions are (z, y, x) in voxels. A pixel gets white, warm and cool light, and how much is covered.

struct Vector { float z, y, x; };
__device__ inline Vector operator+(Vector a, Vector b) { return {a.z + b.z, a.y + b.y, a.x + b.x}; }
__device__ inline Vector operator*(float scale, Vector a) { return {scale * a.z, scale * a.y, scale * a.x}; }
__device__ inline float dot(Vector a, Vector b) { return a.z * b.z + a.y * b.y + a.x * b.x; }
__device__ inline float clamped(float value) { return fminf(fmaxf(value, 0.0f), 1.0f); }

// As SHOT in cast.py.
struct Shot {
  Vector corner, across, down, forward, lamp, halfway, low, high;
  float cut_axis, level, opacity, haze, stride, fill, key, gloss, shininess, rim, face_glow;
};

struct Grid {
  int height, width;

  // Trilinear, in one of CHANNELS interleaved volumes.
  template <int CHANNELS = 1> __device__ float read(const float* __restrict__ values, Vector at) const {
    const int z = int(at.z), y = int(at.y), x = int(at.x), row = CHANNELS * width, plane = row * height;
    const float* first = values + (z * plane + y * row + x * CHANNELS);
    const auto mix = [](float a, float b, float share) { return a + share * (b - a); };
    const auto in_row = [&](int start) { return mix(first[start], first[start + CHANNELS], at.x - x); };
    return mix(mix(in_row(0), in_row(row), at.y - y), mix(in_row(plane), in_row(plane + row), at.y - y), at.z - z);
  }

  __device__ int block(Vector at) const {
    return (int(at.z) / BLOCK * (height / BLOCK) + int(at.y) / BLOCK) * (width / BLOCK) + int(at.x) / BLOCK;
  }
};

// Narrows [enter, leave] to where a ray is between two planes. True if it enters through one of them.
__device__ inline bool clip(float start, float forward, float low, float high, float& enter, float& leave) {
  if (fabsf(forward) < 1e-6f) {
    if (start < low || start > high) leave = -1e9f;
    return false;
  }
  const float a = (low - start) / forward, b = (high - start) / forward;
  leave = fminf(leave, fmaxf(a, b));
  if (fminf(a, b) <= enter) return false;
  enter = fminf(a, b);
  return true;
}

extern "C" __global__ void cast(const float* __restrict__ anatomy, const float* __restrict__ ambient,
                                const float* __restrict__ light, const bool* __restrict__ near_surface,
                                const bool* __restrict__ lit, int height, int width, Shot shot, int rows, int columns,
                                float* __restrict__ out) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
  if (column >= columns || row >= rows) return;
  const Grid grid{height, width};
  const Vector start = shot.corner + float(column) * shot.across + float(row) * shot.down, forward = shot.forward;
  float enter = -1e9f, leave = 1e9f, white = 0, warm = 0, cool = 0, clear = 1;
  int face = -1;
  if (clip(start.z, forward.z, shot.low.z, shot.high.z, enter, leave)) face = 0;
  if (clip(start.y, forward.y, shot.low.y, shot.high.y, enter, leave)) face = 1;
  if (clip(start.x, forward.x, shot.low.x, shot.high.x, enter, leave)) face = 2;
  const auto collect = [&](Vector at, float weight) {
    warm += weight * grid.read<2>(light, at);
    cool += weight * grid.read<2>(light + 1, at);
  };

  if (enter < leave && face == shot.cut_axis) {
    const Vector at = start + enter * forward;
    const float value = grid.read(anatomy, at), cover = shot.opacity * clamped(4 * value / shot.level - 2);
    const float grey = fminf(value, 1.2f);
    white = cover * shot.key * grey * grey * grey;
    collect(at, cover * shot.face_glow);  // not by the tissue's brightness, which would favour white matter
    clear -= cover;
  }
  const int strides = enter < leave ? int((leave - enter) / shot.stride) : 0;
  const float step = shot.stride / FINE_STEPS;
  for (int stride = 0; stride < strides && clear > 0.004f; ++stride) {
    const Vector from = start + (enter + stride * shot.stride) * forward, middle = from + 0.5f * shot.stride * forward;
    const int block = grid.block(middle);
    float seen = clear;  // the mean over this stride
    if (near_surface[block]) {
      float before = grid.read(anatomy, from);
      for (int fine = 0; fine < FINE_STEPS; ++fine) {
        const float value = grid.read(anatomy, from + (fine + 1) * step * forward);
        if (before < shot.level && value >= shot.level) {
          const float steps = fine + (shot.level - before) / (value - before), cover = clear * shot.opacity;
          const Vector at = from + steps * step * forward;
          const auto fall = [&](Vector by) { return grid.read(anatomy, at + -1 * by) - grid.read(anatomy, at + by); };
          Vector normal = {fall({1, 0, 0}), fall({0, 1, 0}), fall({0, 0, 1})};
          normal = rsqrtf(dot(normal, normal) + 1e-12f) * normal;
          const float open = clamped(2 * grid.read(ambient, at + normal)), facing = clamped(-dot(normal, forward));
          const float edge = (1 - facing) * (1 - facing) * (1 - facing), diffuse = clamped(dot(normal, shot.lamp));
          const float shine = powf(clamped(dot(normal, shot.halfway)), shot.shininess);
          white += cover * open * (shot.fill + open * (shot.key * diffuse + shot.gloss * shine + shot.rim * edge));
          collect(at, cover * (0.06f + open * open * (0.15f + diffuse * diffuse + 2 * shine)));
          seen -= cover * (1 - steps / FINE_STEPS);
          clear -= cover;
        }
        before = value;
      }
    }
    if (lit[block]) collect(middle, seen * shot.haze * shot.stride);
  }
  const int pixel = row * columns + column, pixels = rows * columns;
  out[pixel] = white;
  out[pixels + pixel] = warm;
  out[2 * pixels + pixel] = cool;
  out[3 * pixels + pixel] = 1 - clear;
}
