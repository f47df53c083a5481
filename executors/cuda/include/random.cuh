// Philox-4x32-10. `prims/philox.py` computes the same bits, and says how the counter is laid out.

namespace nv {

// Inside a CUDA graph the seed lies in device memory, as each replay needs a new one.
struct Seed { u64 key, step; const u64* in_memory; };

NV_DEVICE Vector<unsigned, 4> philox(const Seed& seed, u64 stream) {
  const u64 key = seed.in_memory ? seed.in_memory[0] : seed.key, step = seed.in_memory ? seed.in_memory[1] : seed.step;
  unsigned k0 = key, k1 = key >> 32, a = step, b = step >> 32, c = stream, d = stream >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 first = (u64)a * 0xD2511F53u, second = (u64)c * 0xCD9E8D57u;
    a = (unsigned)(second >> 32) ^ b ^ k0, b = second, c = (unsigned)(first >> 32) ^ d ^ k1, d = first;
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

template <class T> NV_DEVICE T to_unit(const Vector<unsigned, 4>& words, int i) {
  if constexpr (sizeof(T) == 4) return ((i == 0 ? words[0] : i == 1 ? words[1] : i == 2 ? words[2] : words[3]) >> 8) * 0x1p-24f;
  else return (i ? (u64)words[2] << 21 | words[3] >> 11 : (u64)words[0] << 21 | words[1] >> 11) * 0x1p-53;
}

// The N numbers from position `first` on. If N is more than 1, they fill whole streams.
template <class T, int N> NV_DEVICE Vector<T, N> uniform(const Seed& seed, u64 first) {
  constexpr int each = 16 / sizeof(T);
  Vector<T, N> result;
  if constexpr (N == 1) result.item[0] = to_unit<T>(philox(seed, first / each), first % each);
#pragma unroll
  for (int stream = 0; stream < N / each; ++stream) {
    const Vector<unsigned, 4> words = philox(seed, first / each + stream);
#pragma unroll
    for (int i = 0; i < each; ++i) result.item[stream * each + i] = to_unit<T>(words, i);
  }
  return result;
}

}  // namespace nv
