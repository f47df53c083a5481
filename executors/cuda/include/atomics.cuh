// A scatter's updates, for types of 4 or 8 bytes.

namespace nv {

template <int BYTES> struct Word { using type = unsigned; };
template <> struct Word<8> { using type = u64; };

template <class T, class F> NV_DEVICE void atomic_update(T* address, F update) {
  using W = typename Word<sizeof(T)>::type;
  for (W expected = 0;;) {
    const W found = compare_and_swap((W*)address, expected, bit_cast<W>(update(bit_cast<T>(expected))));
    if (found == expected) return;
    expected = found;
  }
}

template <class T> NV_DEVICE void atomic_sum(T* address, T x) { atomic_add(address, x); }
NV_DEVICE void atomic_sum(long long* address, long long x) { atomic_add((u64*)address, (u64)x); }
NV_DEVICE void atomic_sum(unsigned* address, unsigned x) { atomic_add((int*)address, (int)x); }
template <class T> NV_DEVICE void atomic_prod(T* address, T x) { atomic_update(address, [=](T old) { return old * x; }); }
template <class T> NV_DEVICE void atomic_amax(T* address, T x) { atomic_update(address, [=](T old) { return maximum(old, x); }); }
template <class T> NV_DEVICE void atomic_amin(T* address, T x) { atomic_update(address, [=](T old) { return minimum(old, x); }); }

template <int N> NV_DEVICE void atomic_sum(float* to, const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) atomic_add_four(to + i, values + i);
}

}  // namespace nv
