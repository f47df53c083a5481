// Running totals along a row, with the simple accumulators of `reductions.cuh`.

namespace nv {

// Stands for value + log(1 + rest). The two are added once, at the end: each such sum rounds at the size of `value`.
template <class T> struct LogSumExp {
  T value = lowest<T>(), rest = 0;
  NV_DEVICE void merge(const LogSumExp& other) {
    const bool mine = value > other.value;
    const T top = maximum(value, other.value), gap = value == other.value ? 0 : minimum(value, other.value) - top;
    T scale;
    if constexpr (sizeof(T) == 4) scale = expf(gap);
    else scale = exp(gap);
    rest = (mine ? rest : other.rest) + (1 + (mine ? other.rest : rest)) * scale, value = top;
  }
};

template <class A> NV_DEVICE auto scanned(const A& total) { return total.value; }
NV_DEVICE float scanned(const LogSumExp<float>& total) { return total.value + log1pf(total.rest); }
NV_DEVICE double scanned(const LogSumExp<double>& total) { return total.value + log1p(total.rest); }

template <class A> NV_DEVICE A merged(A first, const A& second) {
  first.merge(second);
  return first;
}

// A row's LANES threads, a power of two, hand their vectors to `next` in the row's order.
template <class A, int LANES> struct Scan {
  unsigned char* scratch;
  A carry;

  template <class T, int N> NV_DEVICE void next(T (&x)[N], bool present) {
    A running[N] = {A{x[0]}}, total, before;
#pragma unroll
    for (int i = 1; i < N; ++i) running[i] = merged(running[i - 1], A{x[i]});
    if (present) total = running[N - 1];
#pragma unroll
    for (int distance = 1; distance < (LANES < 32 ? LANES : 32); distance *= 2) {
      const A other = exchange(total, distance);
      if (threadIdx.x & distance) before.merge(other);
      total.merge(other);
    }
    if constexpr (LANES > 32) {
      A* warps = (A*)scratch + threadIdx.x / LANES * (LANES / 32);
      const int warp = threadIdx.x % LANES / 32;
      if (threadIdx.x % 32 == 0) warps[warp] = total;
      sync_block();
      total = A{};
#pragma unroll
      for (int w = 0; w < LANES / 32; ++w) {
        if (w == warp) before.merge(total);
        total.merge(warps[w]);
      }
      sync_block();
    }
    before.merge(carry);
    carry.merge(total);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = scanned(merged(before, running[i]));
  }
};

}  // namespace nv
