// A scatter's updates, for types of 4 or 8 bytes, and sums of halves.

namespace nv {

template <int BYTES> struct Word { using type = unsigned; };
template <> struct Word<2> { using type = unsigned short; };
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
template <class S> NV_DEVICE void atomic_sum_narrow(S* address, float x) {
  atomic_update(address, [=](S old) { return Stored<S>::narrow(Stored<S>::widen(old) + round_to<S>(x)); });
}
#if __CUDA_ARCH__ >= 900
NV_DEVICE void atomic_sum(bf16* address, float x) {
  asm volatile("red.global.add.noftz.bf16 [%0], %1;" ::"l"(address), "h"(Stored<bf16>::narrow(x).bits) : "memory");
}
NV_DEVICE void atomic_sum(f16* address, float x) {
  asm volatile("red.global.add.noftz.f16 [%0], %1;" ::"l"(address), "h"(Stored<f16>::narrow(x).bits) : "memory");
}
#else
NV_DEVICE void atomic_sum(bf16* address, float x) { atomic_sum_narrow(address, x); }
NV_DEVICE void atomic_sum(f16* address, float x) { atomic_sum_narrow(address, x); }
#endif
template <class T> NV_DEVICE void atomic_prod(T* address, T x) { atomic_update(address, [=](T old) { return old * x; }); }
template <class T> NV_DEVICE void atomic_amax(T* address, T x) { atomic_update(address, [=](T old) { return maximum(old, x); }); }
template <class T> NV_DEVICE void atomic_amin(T* address, T x) { atomic_update(address, [=](T old) { return minimum(old, x); }); }

template <int N> NV_DEVICE void atomic_sum(float* to, const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) atomic_add_four(to + i, values + i);
}

}  // namespace nv
