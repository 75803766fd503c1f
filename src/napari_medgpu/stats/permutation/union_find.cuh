// Disjoint sets that many threads join at once. A set's root is its lowest number.

__device__ inline int root_of(volatile int* parent, int node) {
  for (int above = parent[node]; above != node;) {
    const int next = parent[above];
    if (next != above) parent[node] = next;  // any ancestor is a valid parent, so this needs no lock
    node = above;
    above = next;
  }
  return node;
}

// Joins the sets of two nodes. Returns the root that this put under another, or -1 if they were one set already.
__device__ inline int unite(int* parent, int one, int other) {
  while (true) {
    one = root_of(parent, one);
    other = root_of(parent, other);
    if (one == other) return -1;
    const int low = min(one, other), high = max(one, other);
    if (atomicCAS(parent + high, high, low) == high) return high;  // or else another thread was first
  }
}
