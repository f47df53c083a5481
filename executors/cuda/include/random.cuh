// Philox-4x32-10. `prims/philox.py` computes the same bits, and says how the counter is laid out.

namespace nv {

// Inside a CUDA graph the seed lies in device memory, as each replay needs a new one.
struct Seed { u64 key, step; const u64* in_memory; };

NV_DEVICE Vector<unsigned, 4> philox(const Seed& seed, u64 stream, u64 later = 0) {
  const u64 key = seed.in_memory ? seed.in_memory[0] : seed.key;
  const u64 step = (seed.in_memory ? seed.in_memory[1] : seed.step) + later;
  unsigned k0 = key, k1 = key >> 32, a = step, b = step >> 32, c = stream, d = stream >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 first = (u64)a * 0xD2511F53u, second = (u64)c * 0xCD9E8D57u;
    a = (unsigned)(second >> 32) ^ b ^ k0, b = second, c = (unsigned)(first >> 32) ^ d ^ k1, d = first;
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

NV_DEVICE unsigned word(const Vector<unsigned, 4>& words, int i) {
  return i == 0 ? words[0] : i == 1 ? words[1] : i == 2 ? words[2] : words[3];
}

template <int BITS> NV_DEVICE auto to_unit(const Vector<unsigned, 4>& words, int i) {
  if constexpr (BITS == 64) return ((u64)word(words, 2 * i) << 21 | word(words, 2 * i + 1) >> 11) * 0x1p-53;
  else if constexpr (BITS == 32) return (word(words, i) >> 8) * 0x1p-24f;
  else {  // the last 16 bits of a float from 128 on count in steps of 2^-16
    const unsigned pair = word(words, i / 2);
    return bit_cast<float>(0x43000000u | (i % 2 ? pair >> 16 : pair & 0xffff)) - (128 - 0x1p-17f);
  }
}

// The N numbers from position `first` on, which fill whole streams or lie within one.
template <class T, int N, int BITS> NV_DEVICE Vector<T, N> uniform(const Seed& seed, u64 first) {
  constexpr int EACH = 128 / BITS, TAKEN = N < EACH ? N : EACH;
  Vector<T, N> result;
#pragma unroll
  for (int stream = 0; stream < N / TAKEN; ++stream) {
    const Vector<unsigned, 4> words = philox(seed, first / EACH + stream);
#pragma unroll
    for (int i = 0; i < TAKEN; ++i) result.item[stream * EACH + i] = to_unit<BITS>(words, N < EACH ? first % EACH + i : i);
  }
  return result;
}

NV_DEVICE Vector<float, 1> uniform_as_eager(const Seed& seed, u64 stream, u64 number) {
  return {{word(philox(seed, stream, number / 4), number % 4) * 0x1p-32f + 0x1p-33f}};
}

}  // namespace nv
