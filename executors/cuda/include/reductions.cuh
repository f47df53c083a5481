// Accumulators, and how threads combine theirs. The order of merging is fixed, so every run gives the same bits,
// and after a combine every thread of the row has the same result.

namespace nv {

template <class T> NV_DEVICE T highest() {
  if constexpr ((T)0.5 == (T)1) return true;
  else if constexpr ((T)0.5 != (T)0) return (T)bit_cast<float>(0x7f800000u);
  else return (T)((T)-1 > (T)0 ? ~0ull : ~0ull >> (65 - 8 * sizeof(T)));
}
template <class T> NV_DEVICE T lowest() {
  if constexpr ((T)-1 > (T)0) return 0;
  else return (T)(-highest<T>() - 1);
}

// `add` takes one input and `add_all` a vector of them. ORDERED says that `merge` is not exactly commutative.
#define NV_SIMPLE_ACCUMULATOR(Name, start, merged)                                    \
  template <class T> struct alignas(sizeof(T) < 4 ? 4 : sizeof(T)) Name {             \
    static constexpr bool ORDERED = false;                                            \
    T value = start;                                                                  \
    static NV_DEVICE T join(T a, T b) { return merged; }                              \
    NV_DEVICE void add(T x) { value = join(value, x); }                               \
    NV_DEVICE void merge(const Name& other) { add(other.value); }                     \
    template <int N> static NV_DEVICE T tree(const T* x) {                            \
      if constexpr (N == 1) return x[0];                                              \
      else return join(tree<N / 2>(x), tree<N / 2>(x + N / 2));                       \
    }                                                                                 \
    template <int N> NV_DEVICE void add_all(const T (&x)[N]) { add(tree<N>(x)); }     \
  };
NV_SIMPLE_ACCUMULATOR(Sum, 0, a + b)
NV_SIMPLE_ACCUMULATOR(Product, 1, a * b)
NV_SIMPLE_ACCUMULATOR(Max, lowest<T>(), maximum(a, b))
NV_SIMPLE_ACCUMULATOR(Min, highest<T>(), minimum(a, b))

// NaN beats every number, and of equals the first wins.
template <class T, bool LARGEST> struct alignas(sizeof(T) < sizeof(Index) ? sizeof(Index) : sizeof(T)) Extreme {
  static constexpr bool ORDERED = false;
  T value = LARGEST ? lowest<T>() : highest<T>();
  Index position = highest<Index>();
  NV_DEVICE void add(T x, Index at) {
    const bool tie = x == value || (x != x && value != value);
    if (tie ? at < position : x != x || (LARGEST ? x > value : x < value)) value = x, position = at;
  }
  NV_DEVICE void merge(const Extreme& other) { add(other.value, other.position); }
  template <int N> NV_DEVICE void add_all(const T (&x)[N], const long long (&at)[N]) {
    if (LARGEST ? Max<T>::template tree<N>(x) < value : Min<T>::template tree<N>(x) > value) return;
#pragma unroll
    for (int i = 0; i < N; ++i) add(x[i], at[i]);
  }
};
template <class T> using ArgMax = Extreme<T, true>;
template <class T> using ArgMin = Extreme<T, false>;

NV_DEVICE float share(float part, float whole) { return part * quick_reciprocal(whole); }
NV_DEVICE double share(double part, double whole) { return part / whole; }

// `spread` is the sum of squared distances from the mean.
template <class T> struct Welford {
  static constexpr bool ORDERED = true;
  T count = 0, mean = 0, spread = 0;
  NV_DEVICE T variance() const { return spread / count; }
  NV_DEVICE void add(T x) {
    const T gap = x - mean;
    count += 1;
    mean = fused(gap, share((T)1, count), mean);
    spread = fused(gap, x - mean, spread);
  }
  NV_DEVICE void merge(const Welford& other) {
    if (other.count == 0) return;
    const T gap = other.mean - mean, weight = count == 0 ? 1 : share(other.count, count + other.count);
    mean = fused(gap, weight, mean);
    spread += fused(gap * (count * weight), gap, other.spread);
    count += other.count;
  }
  template <int N> NV_DEVICE void add_all(const T (&x)[N]) {
    T scaled[N];  // scaled before they are added, so that large values do not overflow
#pragma unroll
    for (int i = 0; i < N; ++i) scaled[i] = x[i] * ((T)1 / N);
    Welford local{N, Sum<T>::template tree<N>(scaled), 0};
#pragma unroll
    for (int i = 0; i < N; ++i) local.spread = fused(x[i] - local.mean, x[i] - local.mean, local.spread);
    merge(local);
  }
  static NV_DEVICE T fused(T a, T b, T c) {
    if constexpr (sizeof(T) == 4) return fmaf(a, b, c);
    else return fma(a, b, c);
  }
};

// For x <= 0. Its error is largest where its value, and so its weight in a sum, is smallest.
NV_DEVICE float decay(float x) { return quick_exp2(x * 1.44269504f); }
NV_DEVICE double decay(double x) { return exp(x); }

// The online softmax: `sum` is that of exp(x - peak).
template <class T> struct SumExp {
  static constexpr bool ORDERED = false;
  T peak = lowest<T>(), sum = 0;
  NV_DEVICE T total() const { return sum + (peak - peak); }
  NV_DEVICE T scaled_to(T top) const { return peak == top ? sum : sum * decay(peak - top); }
  NV_DEVICE void merge(const SumExp& other) {
    const T top = maximum(peak, other.peak);
    sum = scaled_to(top) + other.scaled_to(top), peak = top;
  }
  NV_DEVICE void add(T x) { merge({x, 1}); }
  template <int N> NV_DEVICE void add_all(const T (&x)[N]) {
    const T top = maximum(peak, Max<T>::template tree<N>(x)), shift = top == lowest<T>() ? 0 : top;
    T terms[N];
#pragma unroll
    for (int i = 0; i < N; ++i) terms[i] = decay(x[i] - shift);
    sum = scaled_to(top) + Sum<T>::template tree<N>(terms), peak = top;
  }
};

template <class A> struct Words { unsigned word[sizeof(A) / 4]; };

template <class A> NV_DEVICE A exchange(const A& mine, int distance) {
  Words<A> words = bit_cast<Words<A>>(mine);
#pragma unroll
  for (int i = 0; i < sizeof(A) / 4; ++i) words.word[i] = shuffle_xor(words.word[i], distance);
  return bit_cast<A>(words);
}

// Combines each aligned group of LANES threads of a warp.
template <int LANES, class A> NV_DEVICE void combine_lanes(A& mine) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    A other = exchange(mine, distance);
    if (A::ORDERED && (threadIdx.x & distance)) { const A upper = mine; mine = other, other = upper; }
    mine.merge(other);
  }
}

// Scratch memory gives each accumulator of a combine SLOT bytes for each of COUNT holders.
constexpr int SLOT = 24;
template <int COUNT, class A> NV_DEVICE A* next_array(unsigned char*& scratch) {
  scratch += COUNT * SLOT;
  return (A*)(scratch - COUNT * SLOT);
}

// Combines a row of LANES neighbouring threads, in a block of THREADS. Nothing else may use `scratch` until the
// block has passed another barrier.
template <int LANES, int THREADS, class... A> NV_DEVICE void combine_row(unsigned char* scratch, A&... mine) {
  (combine_lanes<(LANES < 32 ? LANES : 32)>(mine), ...);
  if constexpr (LANES > 32) {
    constexpr int WARPS = LANES / 32, SPAN = WARPS <= 2 ? 2 : WARPS <= 4 ? 4 : WARPS <= 8 ? 8 : WARPS <= 16 ? 16 : 32;
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, source = lane % SPAN;
    unsigned char* cursor = scratch;
    if (lane == 0) ((next_array<THREADS / 32, A>(cursor)[warp] = mine), ...);
    sync_block();
    cursor = scratch;
    if (source < WARPS) ((mine = next_array<THREADS / 32, A>(cursor)[warp / WARPS * WARPS + source]), ...);
    else ((mine = A{}), ...);
    (combine_lanes<SPAN>(mine), ...);
  }
}

// Merges COUNT accumulators that lie STEP apart, in pairs: a long chain would be slower, and round more often.
template <int COUNT, int STEP, class A> NV_DEVICE A merged_in_pairs(const A* first) {
  if constexpr (COUNT == 1) return *first;
  else {
    A total = merged_in_pairs<COUNT / 2, STEP>(first);
    total.merge(merged_in_pairs<COUNT - COUNT / 2, STEP>(first + COUNT / 2 * STEP));
    return total;
  }
}

// Combines the COUNT threads that lie STRIDE apart, and leaves `scratch` free.
template <int COUNT, int STRIDE, class A> NV_DEVICE void combine_strided(unsigned char* scratch, A& mine) {
  if constexpr (COUNT > 1) {
    A* all = (A*)scratch;
    all[threadIdx.x] = mine;
    sync_block();
    constexpr int FIRST = COUNT > 8 ? COUNT / 8 : 1;  // a long column is first folded to this many
    static_assert(COUNT % FIRST == 0);
    const unsigned column = threadIdx.x % STRIDE, rank = threadIdx.x / STRIDE;
    if constexpr (FIRST > 1) {
      if (rank < FIRST) all[threadIdx.x] = merged_in_pairs<COUNT / FIRST, FIRST * STRIDE>(all + threadIdx.x);
      sync_block();
    }
    mine = merged_in_pairs<(FIRST > 1 ? FIRST : COUNT), STRIDE>(all + column);
    sync_block();
  }
}

// Combines N columns of each of the HEIGHT rows of a block into its first row, and leaves `scratch` free.
template <int HEIGHT, int LANES, class A, int N> NV_DEVICE void combine_columns(unsigned char* scratch, A (&mine)[N]) {
  if constexpr (HEIGHT > 1) {
    A(*all)[HEIGHT * LANES] = (A(*)[HEIGHT * LANES])scratch;
#pragma unroll
    for (int i = 0; i < N; ++i) all[i][threadIdx.x] = mine[i];
    sync_block();
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < N * LANES; item += HEIGHT * LANES) {
      A* column = all[item / LANES] + item % LANES;
      A total = column[0];
#pragma unroll 4
      for (int row = 1; row < HEIGHT; ++row) total.merge(column[row * LANES]);
      column[0] = total;
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < N; ++i) mine[i] = all[i][threadIdx.x % LANES];
    sync_block();
  }
}

// As `combine_strided`, for several accumulators of one type, which share the barriers.
template <int COUNT, int STRIDE, class A, class... Rest>
NV_DEVICE void combine_packs(unsigned char* scratch, A& first, Rest&... rest) {
  A all[] = {first, rest...};
  combine_columns<COUNT, STRIDE>(scratch, all);
  int i = 0;
  first = all[0], ((rest = all[++i]), ...);
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
template <int BLOCKS, class A> NV_DEVICE void gather_cluster(const A* published, A& mine) {
  Words<A> words;
#pragma unroll
  for (int i = 0; i < sizeof(A) / 4; ++i) words.word[i] = load_peer((const unsigned*)published + i, threadIdx.x % BLOCKS);
  mine = bit_cast<A>(words);
  combine_lanes<BLOCKS>(mine);
}

// Combines the results of a cluster's blocks. No block may exit, or reuse `scratch`, before another cluster barrier.
template <int BLOCKS, class... A> NV_DEVICE void combine_cluster(unsigned char* scratch, A&... mine) {
  unsigned char* cursor = scratch;
  if (threadIdx.x == 0) ((*next_array<1, A>(cursor) = mine), ...);
  cluster_arrive();
  cluster_wait();
  cursor = scratch;
  (gather_cluster<BLOCKS>(next_array<1, A>(cursor), mine), ...);
}
#endif

}  // namespace nv
