// Running totals along a row, with the simple accumulators of `reductions.cuh`.

namespace nv {

template <class T> NV_DEVICE T log_add_exp(T a, T b) {
  const T high = maximum(a, b), gap = a == b ? 0 : minimum(a, b) - high;
  if constexpr (sizeof(T) == 4) return high + log1pf(expf(gap));
  else return high + log1p(exp(gap));
}
NV_SIMPLE_ACCUMULATOR(LogSumExp, lowest<T>(), log_add_exp(a, b))

// A row's LANES threads, a power of two, hand their vectors to `next` in the row's order.
template <class A, int LANES> struct Scan {
  unsigned char* scratch;
  A carry;

  template <class T, int N> NV_DEVICE void next(T (&x)[N], bool present) {
#pragma unroll
    for (int i = 1; i < N; ++i) x[i] = A::join(x[i - 1], x[i]);
    A total, before;
    if (present) total.value = x[N - 1];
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
    for (int i = 0; i < N; ++i) x[i] = A::join(before.value, x[i]);
  }
};

}  // namespace nv
