// The loops of bank.py. `planes` are (t, z, y, x), and `at_t` and `at_z` say which of them stand at each position.

struct Layout {
  int planes[4];          // their shape
  int taps[4];            // of a kernel, filled with zeros to whole chunks
  int out[4];             // the shape of one kernel's output
  int start[4], size[4];  // the box to fill in it

  __device__ size_t plane(int t, int z) const { return (size_t)t * planes[1] + z; }
  __device__ size_t place(int kernel, int t, int z, int y, int x) const {
    const size_t slice = ((size_t)kernel * out[0] + start[0] + t) * out[1] + start[1] + z;
    return (slice * out[2] + start[2] + y) * out[3] + start[3] + x;
  }
};
