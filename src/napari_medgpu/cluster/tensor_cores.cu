// Assignment on tensor cores; tensor_cores.py describes the passes. With x and c measured from the points' mean, a score
// is |c|^2 / 2 - x.c, less a bound on its error, which is the point's `length` times the centre's `weight`.
//
// A row's features are cut into chunks of 16 STEPS halves, and a chunk into four pieces, one for each lane of a quad.
// Pieces lie as (rows / 8, chunks, high and low, 8 rows, 4), so a warp reads its operands straight into registers.
// Each lane meets the centres of one slot, which are neighbours by number, so a word can say where the doubts lie.
#include "device.cuh"
#include "halves.cuh"
#include "warpgroups.cuh"

struct alignas(8 * STEPS) Piece { unsigned words[2 * STEPS]; };
struct alignas(8) Terms { float bias, weight; };
struct alignas(8) Doubt { int point; unsigned slots; };

constexpr int PER_PIECE = 4 * STEPS, PLANES = 1 + FINE, COLUMNS = 4, SLOTS = 4 * SHARING, POINTS = 16 * TILES * WARPS;
constexpr bool KEEPS = CHUNKS && CHUNKS * PLANES <= 4;  // whether the scores that are set aside fit in registers
constexpr int THREADS = WARP * WARPS * SHARING, AT_ONCE = 1 + STAGED;  // groups
constexpr float USUAL_LOW = 2.1e-4f;  // the low halves' length over the whole; any value here gives a true bound
constexpr float LARGEST_HALF = 6e4f, FARTHEST = 1e15f, NEVER = 2e30f;

__device__ inline size_t first_piece(unsigned row, unsigned chunks) { return size_t(row / 8) * (chunks * 2 * WARP) + row % 8 * 4; }

// Splits one piece of a row, and adds up the squares of its values and of their low halves.
template <class Value>
__device__ inline void pack(Value value_of, int first, Piece* out, double& squares, double& low_squares) {
  Piece high = {}, low = {};
#pragma unroll
  for (int i = 0; i < PER_PIECE; ++i) {
    const float value = value_of(first + i), rest = value - from_half(to_half(value));
    high.words[i / 2] |= unsigned(to_half(value)) << 16 * (i % 2);
    low.words[i / 2] |= unsigned(to_half(rest)) << 16 * (i % 2);
    squares += double(value) * value, low_squares += double(rest) * rest;
  }
  out[0] = high, out[WARP] = low;
}

// With a little more, which covers low halves that are too small for float16's full precision.
__device__ inline float length_of(double squares, int features) { return sqrt(squares) + sqrtf(features) / 8; }

// A quad of threads for each point. `lengths` is (coarse and fine, rows).
extern "C" __global__ void pack_points(const float* __restrict__ values, int count, int features,
                                       const float* __restrict__ mean, float scale, int chunks, int rows,
                                       Piece* __restrict__ pieces, float* __restrict__ lengths) {
  const int row = blockIdx.x * (blockDim.x / 4) + threadIdx.x / 4, part = threadIdx.x % 4;
  if (row >= rows) return;
  const auto value_of = [&](int f) {
    return row < count && f < features ? (values[(size_t)f * count + row] - mean[f]) * scale : 0.0f;
  };
  double squares = 0, low_squares = 0;
  for (int chunk = 0; chunk < chunks; ++chunk)
    pack(value_of, (4 * chunk + part) * PER_PIECE, pieces + first_piece(row, chunks) + chunk * 2 * WARP + part, squares,
         low_squares);
  for (int step = 1; step < 4; step *= 2) {
    squares += __shfl_xor_sync(ALL_LANES, squares, step);
    low_squares += __shfl_xor_sync(ALL_LANES, low_squares, step);
  }
  if (part) return;
  lengths[rows + row] = length_of(squares, features);
  lengths[row] = 1.001f * fmaxf(lengths[rows + row], sqrt(low_squares) / USUAL_LOW);
}

// A warp for each row of the table, which is (groups, SHARING, COLUMNS, 8). `terms` is (coarse and fine, rows).
extern "C" __global__ void pack_centres(const double* __restrict__ centres, int k, int features,
                                        const double* __restrict__ mean, double scale, int chunks, int groups,
                                        float coarse_error, float fine_error, Piece* __restrict__ pieces,
                                        Terms* __restrict__ terms) {
  const int row = blockIdx.x, slot = row / WARP % SHARING * 4 + row % 8 / 2;
  const int centre = (slot * groups + row / (WARP * SHARING)) * 8 + row / 8 % COLUMNS * 2 + row % 2;
  const auto exactly = [&](int f) {
    return centre < k && f < features ? (mean[f] - centres[(size_t)centre * features + f]) * scale : 0.0;
  };
  double squares = 0, unused = 0, low_squares = 0;
  for (int f = threadIdx.x; f < features; f += WARP) squares += exactly(f) * exactly(f);
  squares = fmin(warp_sum(squares), double(FARTHEST) * FARTHEST);
  const bool fits = squares < double(LARGEST_HALF) * LARGEST_HALF;  // if not, its whole product counts as error
  for (int piece = threadIdx.x; piece < 4 * chunks; piece += WARP)
    pack([&](int f) { return fits ? float(exactly(f)) : 0.0f; }, piece * PER_PIECE,
         pieces + first_piece(row, chunks) + piece / 4 * 2 * WARP + piece % 4, unused, low_squares);
  const float low = sqrt(warp_sum(low_squares)), length = length_of(squares, features);
  if (threadIdx.x >= 2) return;
  const float error = threadIdx.x ? fine_error : coarse_error;
  const float weight = (error + !fits) * length + (threadIdx.x ? 0.0f : low + USUAL_LOW * length);
  terms[threadIdx.x * gridDim.x + row] = {centre < k ? float(squares / 2 * (1 - double(error))) : NEVER, weight};
}

using Rows = unsigned[TILES][PLANES][4 * STEPS];
using Scores = float[TILES][AT_ONCE * COLUMNS][4];

// Adds one chunk's products. The small ones go first, so that they are not truncated beside the large.
__device__ __forceinline__ void multiply(const Rows& x, const Piece* centres, int chunks, Scores& scores) {
  Piece c[COLUMNS][PLANES];
#pragma unroll
  for (int n = 0; n < COLUMNS; ++n)
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) c[n][plane] = centres[(2 * n * chunks + plane) * WARP];
#pragma unroll
  for (int n = 0; n < COLUMNS; ++n)
#pragma unroll
    for (int m = 0; m < TILES; ++m) {
      constexpr bool IS_APART = FINE && !CHUNKS;
      float apart[4] = {};
#pragma unroll
      for (int term = 2 * FINE; term >= 0; --term)
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
          multiply_add(x[m][term / 2] + 4 * step, c[n][term % 2].words + 2 * step, IS_APART ? apart : scores[m][n]);
#pragma unroll
      for (int i = 0; i < 4 * IS_APART; ++i) scores[m][n][i] += apart[i];
    }
}

#if STAGED
// Two groups of centres' high halves in shared memory, where all of a block's warps multiply them.
struct alignas(128) Stage {
  unsigned words[AT_ONCE * COLUMNS * CHUNKS][2 * STEPS][WARP];
  Terms terms[AT_ONCE * WARP];

  __device__ __forceinline__ void multiply(const Rows* x, Scores& scores) const {
    begin_products(scores[0][0], sizeof scores / sizeof(float));
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk)
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
#pragma unroll
        for (int m = 0; m < TILES; ++m)
          multiply_add_64(x[chunk][m][0] + 4 * step, words[chunk][2 * step], CHUNKS * 2 * STEPS * WARP, scores[m][0]);
    await_products(scores[0][0], sizeof scores / sizeof(float));
  }
};

// A thread's share of the next stage, which is on its way while the present one is multiplied.
struct Delivery {
  static constexpr int OWN = AT_ONCE * COLUMNS * CHUNKS / WARPS;
  Piece pieces[OWN];
  Terms terms;

  __device__ __forceinline__ void fetch(const Piece* centres, const Terms* all_terms, int group) {
    const Piece* first = centres + first_piece(group * WARP, CHUNKS) + threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < OWN; ++i) pieces[i] = first[(i * WARPS + threadIdx.x / WARP) * 2 * WARP];
    terms = all_terms[group * WARP + threadIdx.x % (AT_ONCE * WARP)];
  }

  __device__ __forceinline__ void put(Stage& stage) const {
#pragma unroll
    for (int i = 0; i < OWN; ++i)
#pragma unroll
      for (int word = 0; word < 2 * STEPS; ++word)
        stage.words[i * WARPS + threadIdx.x / WARP][word][threadIdx.x % WARP] = pieces[i].words[word];
    if (threadIdx.x < AT_ONCE * WARP) stage.terms[threadIdx.x] = terms;
    publish_columns();
    __syncthreads();
  }
};
#else
struct Stage {};
#endif

// One pass over all the points, or over those that are `listed`. Each of a block's WARPS has points of its own, and
// SHARING warps divide the centres. Comparing costs more than multiplying, so of its eight scores for a point in each
// group a lane follows only the least, and sets all eight aside when that is its best so far. A thread for each point
// then compares the slots, and looks into the winner's eight.
extern "C" __global__ void __launch_bounds__(THREADS, OCCUPANCY) screen(
    const Piece* __restrict__ pieces, const float* __restrict__ lengths, int count, int any_chunks,
    const Doubt* __restrict__ listed, const int* __restrict__ listed_count, const Piece* __restrict__ centres,
    const Terms* __restrict__ terms, int groups, float error, int* __restrict__ choices, Doubt* __restrict__ doubts,
    int* __restrict__ tally) {
  __shared__ float bests[SLOTS][POINTS + 8], seconds[SLOTS][POINTS + 8];
  __shared__ float own_lengths[POINTS];
  __shared__ short winners[SLOTS][POINTS + 16];
  union Room {  // with stages, nothing is set aside there until they are over
    float2 aside[SLOTS][COLUMNS][POINTS + 1];
    Stage stages[2];
  };
  static_assert(KEEPS || !STAGED, "the two would overlap");
  __shared__ Room room;
  auto& aside = room.aside;
  const unsigned one = blockDim.y, slot = threadIdx.x / WARP % SHARING * 4 + threadIdx.x % 4;
  const int chunks = CHUNKS ? CHUNKS : any_chunks, lane = threadIdx.x % WARP, share = threadIdx.x / WARP % SHARING;
  const int first_own = threadIdx.x / (WARP * SHARING) * 16 * TILES, own = first_own + lane / 4;
  const int total = listed ? *listed_count : count;
  const auto wait_for_sharers = [] { SHARING > 1 || STAGED ? __syncthreads() : __syncwarp(); };

  for (int start = blockIdx.x * POINTS; start < total; start += gridDim.x * POINTS) {
    const auto point_at = [&](int i) { return listed ? listed[min(start + i, total - 1)].point : min(start + i, total - 1); };
    const Piece* rows[2 * TILES];
    float length[2 * TILES], best[2 * TILES], second[2 * TILES];
    int winner[2 * TILES] = {};
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) {
      const int point = point_at(own + 8 * r);
      rows[r] = pieces + first_piece(point, chunks) + lane % 4;
      length[r] = lengths[point];
      best[r] = second[r] = infinity();
    }
    Rows x[CHUNKS ? CHUNKS : 1];
    const auto read = [&](int chunk, Rows& into) {
#pragma unroll
      for (int r = 0; r < 2 * TILES; ++r)
#pragma unroll
        for (int plane = 0; plane < PLANES; ++plane) {
          // A product wants two rows' words by turns, and the compiler would shuffle them anew before each one. So
          // words that stay are read singly, and the others are read as a whole and moved by a product with 1.
          const Piece* piece = rows[r] + (2 * chunk + plane) * WARP;
          const Piece whole = CHUNKS ? Piece{} : *piece;
#pragma unroll
          for (int word = 0; word < 2 * STEPS; ++word)
            into[r / 2][plane][2 * word + r % 2] = CHUNKS ? piece->words[word * one] : whole.words[word] * one;
        }
    };
#pragma unroll
    for (int chunk = 0; chunk != CHUNKS; ++chunk) read(chunk, x[chunk]);
    float2 kept[2 * TILES][COLUMNS] = {};
#if STAGED
    Delivery delivery;
    delivery.fetch(centres, terms, 0);
#endif

    for (int group = 0; group < groups; group += AT_ONCE) {
#if STAGED
      Stage& stage = room.stages[group / AT_ONCE % 2];
      delivery.put(stage);
      delivery.fetch(centres, terms, min(group + AT_ONCE, groups - AT_ONCE));
      const Terms* own_terms = stage.terms;
#else
      const int first = (group * SHARING + share) * WARP;
      const Terms* own_terms = terms + first;
#endif
      Scores scores;
#pragma unroll
      for (int n = 0; n < AT_ONCE * COLUMNS; ++n) {
        const float4 two = reinterpret_cast<const float4*>(own_terms + 8 * n)[lane % 4];
#pragma unroll
        for (int r = 0; r < 2 * TILES; ++r) {
          scores[r / 2][n][r % 2 * 2] = two.x - length[r] * two.y;
          scores[r / 2][n][r % 2 * 2 + 1] = two.z - length[r] * two.w;
        }
      }
#if STAGED
      stage.multiply(x, scores);
#else
      const Piece* table = centres + first_piece(first, chunks) + lane;
#pragma unroll (CHUNKS ? CHUNKS : 2 - FINE)
      for (int chunk = 0; chunk < chunks; ++chunk) {
        if (!CHUNKS) read(chunk, x[0]);
        multiply(x[CHUNKS ? chunk : 0], table + chunk * 2 * WARP, chunks, scores);
      }
#endif
#pragma unroll
      for (int item = 0; item < AT_ONCE * 2 * TILES; ++item) {
        const int later = item / (2 * TILES), r = item % (2 * TILES);
        const auto pair = [&](int n) {
          const float* four = scores[r / 2][later * COLUMNS + n];
          return make_float2(four[r % 2 * 2], four[r % 2 * 2 + 1]);
        };
        float least = fminf(pair(0).x, pair(0).y);
#pragma unroll
        for (int n = 1; n < COLUMNS; ++n) least = fminf(least, fminf(pair(n).x, pair(n).y));
        const bool is_best = least < best[r];
#pragma unroll
        for (int n = 0; n < COLUMNS; ++n)
          if (is_best) (KEEPS ? kept[r][n] : aside[slot][n][own + 8 * r]) = pair(n);
        winner[r] = is_best ? group + later : winner[r];
        second[r] = fminf(second[r], fmaxf(best[r], least));
        best[r] = fminf(best[r], least);
      }
    }

    if (STAGED) __syncthreads();
#pragma unroll
    for (int r = 0; r < 2 * TILES; ++r) {
      bests[slot][own + 8 * r] = best[r], seconds[slot][own + 8 * r] = second[r], winners[slot][own + 8 * r] = winner[r];
      if (slot == 0) own_lengths[own + 8 * r] = length[r];
#pragma unroll
      for (int n = 0; n != COLUMNS * KEEPS; ++n) aside[slot][n][own + 8 * r] = kept[r][n];
    }
    wait_for_sharers();
    for (int i = first_own + share * WARP + lane; i < first_own + 16 * TILES && start + i < total; i += SHARING * WARP) {
      unsigned leader = 0;
      float least = bests[0][i];
#pragma unroll
      for (int s = 1; s < SLOTS; ++s)
        if (bests[s][i] < least) least = bests[s][i], leader = s;
      const unsigned point = point_at(i), group = winners[leader][i];
      unsigned place = 0;
      float eight[2 * COLUMNS];
#pragma unroll
      for (int n = 0; n < COLUMNS; ++n) eight[2 * n] = aside[leader][n][i].x, eight[2 * n + 1] = aside[leader][n][i].y;
#pragma unroll
      for (int j = 1; j < 2 * COLUMNS; ++j) place = eight[j] == least ? j : place;
      const Terms its = terms[(group * SHARING + leader / 4) * WARP + place / 2 * 8 + leader % 4 * 2 + place % 2];
      const float most = least + 2.01f * (own_lengths[i] * its.weight + error * its.bias);
      unsigned slots = 0, near = seconds[leader][i] <= most;
#pragma unroll
      for (int j = 0; j < 2 * COLUMNS; ++j) near += eight[j] <= most;
#pragma unroll
      for (int s = 0; s < SLOTS; ++s) slots |= unsigned(bests[s][i] <= most) << s;
      if (slots == 1u << leader && near == 1) choices[point] = (leader * groups + group) * 8 + place;
      else doubts[atomicAdd(tally, 1)] = {int(point), slots};
    }
    wait_for_sharers();
  }
}

// The nearest centre in float64, for each doubt. A block takes a point, and each of its warps a centre at a time.
extern "C" __global__ void decide(const float* __restrict__ values, int count, int features,
                                  const double* __restrict__ centres, int k, int groups,
                                  const Doubt* __restrict__ doubts, const int* __restrict__ tally,
                                  int* __restrict__ choices) {
  DYNAMIC_SHARED(float, point);
  __shared__ double leasts[WARP];
  __shared__ int nearest[WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
  for (int item = blockIdx.x; item < *tally; item += gridDim.x) {
    const Doubt doubt = doubts[item];
    for (int f = threadIdx.x; f < features; f += blockDim.x) point[f] = values[(size_t)f * count + doubt.point];
    __syncthreads();
    double least = infinity();
    int choice = k;
    for (int slot = 0; slot < SLOTS; ++slot)
      for (int c = 8 * groups * slot + warp; (doubt.slots >> slot & 1) && c < min(k, 8 * groups * (slot + 1)); c += warps) {
        double distance = 0;
#pragma unroll 4
        for (int f = lane; f < features; f += WARP) {
          const double difference = point[f] - centres[(size_t)c * features + f];
          distance += difference * difference;
        }
        distance = warp_sum(distance);
        if (distance < least) least = distance, choice = c;
      }
    if (lane == 0) leasts[warp] = least, nearest[warp] = choice;
    __syncthreads();
    if (warp) continue;
    least = lane < warps ? leasts[lane] : infinity(), choice = lane < warps ? nearest[lane] : k;
    warp_argmin(least, choice);
    if (lane == 0) choices[doubt.point] = choice;
  }
}
