// t or F of one shuffle in one voxel, from its products with the basis vectors (see glm.py and welch.py).
struct Statistic {
  float a, tested, explained;

  __device__ __forceinline__ void start(float product, float sign) {
    a = product;
    tested = explained = sign * a * a;
  }

  // With the vector of number `k`. `f_rank` is 0 for t.
  __device__ __forceinline__ void add(float product, float sign, int k, int f_rank) {
    explained += sign * product * product;
    if (k < f_rank) tested = explained;
  }

  __device__ __forceinline__ float value(float total, int f_rank, float df, float least_rss) const {
    const float rss = fmaxf(total - explained, least_rss);
    return f_rank ? __fdividef(tested * df, rss * f_rank) : a * sqrtf(df) * rsqrtf(rss);
  }
};
