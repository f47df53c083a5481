// Moves N neighbouring elements, WIDTH at a time. The address is a multiple of WIDTH elements.

namespace nv {

template <class S, int N> struct alignas(sizeof(S) * N < 16 ? sizeof(S) * N : 16) Vector {
  S item[N];
  NV_DEVICE Register<S> operator[](int i) const { return unpack(item, i); }

  template <class T> static NV_DEVICE Register<T> unpack(const T* from, int i) { return Stored<T>::widen(from[i]); }
  static NV_DEVICE float unpack(const bf16* from, int i) {
    if constexpr (N == 1) return Stored<bf16>::widen(from[0]);
    else {  // one instruction for either half of a word
      unsigned pair;
      copy<4>(&pair, from + (i & ~1));
      return bit_cast<float>(i & 1 ? pair & 0xffff0000u : pair << 16);
    }
  }
};

// CONSTANT memory is not written while the kernel runs.
template <int N, int WIDTH, bool CONSTANT = true, class S> NV_DEVICE Vector<S, N> read(const S* from) {
  Vector<S, N> result;
#pragma unroll
  for (int i = 0; i < N; i += WIDTH) {
    if constexpr (CONSTANT) load_constant<WIDTH * sizeof(S)>(result.item + i, from + i);
    else copy<WIDTH * sizeof(S)>(result.item + i, from + i);
  }
  return result;
}

// A pointer that is not const is to memory which the kernel may write.
template <int N, int WIDTH, class S> NV_DEVICE Vector<S, N> read(S* from) { return read<N, WIDTH, false>((const S*)from); }

// Zeros, unless `wanted`. Choosing between whole words spares narrow elements being unpacked and packed again.
template <int N, int WIDTH, bool CONSTANT = true, class S> NV_DEVICE Vector<S, N> read_if(bool wanted, const S* from) {
  if constexpr (sizeof(S) >= 4 || WIDTH * sizeof(S) < 4) return wanted ? read<N, WIDTH, CONSTANT>(from) : Vector<S, N>{};
  else {
    constexpr int PER_WORD = 4 / sizeof(S);
    const auto words = read_if<N / PER_WORD, WIDTH / PER_WORD, CONSTANT>(wanted, (const unsigned*)from);
    Vector<S, N> result;
#pragma unroll
    for (int i = 0; i < N; i += WIDTH) copy<WIDTH * sizeof(S)>(result.item + i, words.item + i / PER_WORD);
    return result;
  }
}

template <int N, int WIDTH, class S> NV_DEVICE Vector<S, N> read_if(bool wanted, S* from) {
  return read_if<N, WIDTH, false>(wanted, (const S*)from);
}

template <int WIDTH, class S, int N> NV_DEVICE void read_async(Vector<S, N>& shared, const S* from) {
#pragma unroll
  for (int i = 0; i < N; i += WIDTH) copy_async<WIDTH * sizeof(S)>(shared.item + i, from + i);
}

template <class S, int N> NV_DEVICE Vector<S, N> read_shared(const Vector<S, N>& shared) {
  return read<N, alignof(Vector<S, N>) / sizeof(S), false>(shared.item);
}

template <class S> NV_DEVICE void pack_two(S* to, Register<S> a, Register<S> b) {
  to[0] = Stored<S>::narrow(a), to[1] = Stored<S>::narrow(b);
}
NV_DEVICE void pack_two(bf16* to, float a, float b) { const unsigned pair = floats_to_bfloats(a, b); copy<4>(to, &pair); }
NV_DEVICE void pack_two(f16* to, float a, float b) { const unsigned pair = floats_to_halves(a, b); copy<4>(to, &pair); }

template <int WIDTH, class S, int N> NV_DEVICE void write(S* to, const Register<S> (&values)[N]) {
  Vector<S, N> packed;
  if constexpr (N == 1) packed.item[0] = Stored<S>::narrow(values[0]);
#pragma unroll
  for (int i = 0; i + 1 < N; i += 2) pack_two(packed.item + i, values[i], values[i + 1]);
#pragma unroll
  for (int i = 0; i < N; i += WIDTH) store<WIDTH * sizeof(S)>(to + i, packed.item + i);
}

template <class S> NV_DEVICE void write_one(S* to, Register<S> value) {
  const S packed = Stored<S>::narrow(value);
  store<sizeof(S)>(to, &packed);
}

}  // namespace nv
