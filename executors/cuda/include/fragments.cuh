// What products and attention need beyond the common headers: loads kept as raw words, and the tensor cores.

namespace nv {

// Up to 16 bytes as they lay in memory. Fewer than four are the low bytes of one word.
template <int BYTES> struct alignas(BYTES < 4 ? 4 : BYTES) Words { unsigned word[(BYTES + 3) / 4]; };

// How a fetch loads. Only the emulator tells PLAIN from EARLY, which may come before the wait for the previous kernel.
enum Loading { PLAIN, EARLY, ONCE };

#ifdef __CUDA_ARCH__  // the emulator has its own versions of these in `host.h`

// A kernel that is launched to overlap may start while the one before it runs. Until it has waited, it may only load
// what no kernel in flight writes. It never uses `load_constant`, which the assembler may move above the wait.
// The next kernel may start only after this wait, so whatever ran before the previous kernel has always finished.
NV_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
NV_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
// Safe before the wait, whoever writes there: all multiprocessors see one L2 cache.
NV_DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

template <int BYTES> NV_DEVICE void load_early(void* to, const void* from) { copy<BYTES>(to, from); }
// 16 bytes that are read once, and so should not displace anything from the L1 cache.
NV_DEVICE void load_once(unsigned* words, const void* from) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from) : "memory");
}

NV_DEVICE bool any_lane(bool condition) { return __any_sync(0xffffffffu, condition); }
// Byte i of the result is byte (selector >> 4 * i & 7) of the eight in `low` and `high`.
NV_DEVICE unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) { return __byte_perm(low, high, selector); }
// (word & mask) ^ flip. The compiler would spend an instruction on each constant.
NV_DEVICE unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flip) {
  unsigned y; asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(y) : "r"(word), "r"(mask), "r"(flip)); return y;
}

// The warp adds a 16 x 16 matrix times a 16 x 8 one to a 16 x 8 one. With g = lane / 4 and t = lane % 4, a lane has
//   a: rows g, g + 8, g, g + 8, at the pairs of depths 2t, 2t, 2t + 8, 2t + 8
//   b: column g, at the pairs of depths 2t and 2t + 8
//   c: columns 2t and 2t + 1 of row g, then of row g + 8
#define NV_MMA(type)                                                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "     \
      "{%0, %1, %2, %3};" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
NV_DEVICE void multiply_tiles(bool bfloat, float* c, const unsigned* a, const unsigned* b) {
#if __CUDA_ARCH__ >= 800
  if (bfloat) NV_MMA("bf16");
  else NV_MMA("f16");
#elif __CUDA_ARCH__ >= 750  // only float16, and half as deep
#pragma unroll
  for (int i = 0; i < 2; ++i)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
#endif
}

#endif

template <int BYTES, Loading HOW> NV_DEVICE Words<BYTES> fetch(const void* from) {
  const auto load = [from](auto result) {
    if constexpr (HOW == ONCE) load_once(result.word, from);
    else if constexpr (HOW == EARLY) load_early<BYTES>(&result, from);
    else copy<BYTES>(&result, from);
    return result;
  };
  if constexpr (BYTES == 1) return {{load((unsigned char)0)}};
  else if constexpr (BYTES == 2) return {{load((unsigned short)0)}};
  else return load(Words<BYTES>{});
}

// Zeros unless `wanted`. If ptxas saw the address, it would widen a neighbour's load over it, past the tensor's end.
template <int BYTES, Loading HOW> NV_DEVICE Words<BYTES> fetch_if(bool wanted, const void* from) {
  if constexpr (BYTES == 4 || BYTES == 8) {
    from = wanted ? from : nullptr;
#ifdef __CUDA_ARCH__
    asm("" : "+l"(from));
#endif
  }
  return wanted ? fetch<BYTES, HOW>(from) : Words<BYTES>{};
}

template <class S, int BYTES> NV_DEVICE Register<S> element(const Words<BYTES>& words, int i) {
  if constexpr (sizeof(S) == 8) return bit_cast<S>(words.word[2 * i] | (u64)words.word[2 * i + 1] << 32);
  else return Stored<S>::widen(bit_cast<S>(words.word[i * sizeof(S) / 4] >> i * sizeof(S) % 4 * 8));
}

#ifdef NV_HAS_FLOAT8
NV_DEVICE float e4m3_in(unsigned word, int byte) {
  unsigned pair; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(word >> byte / 2 * 16)));
  return half_to_float(pair >> byte % 2 * 16);
}
#else
NV_DEVICE float e4m3_in(unsigned word, int byte) {
  const unsigned bits = word >> 8 * byte, magnitude = bits & 0x7f;
  return half_to_float((bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7)) * 256;
}
#endif

// The integer in BITS bits of a word, plus ADDEND. The bits become the mantissa of a large power of two, which is
// then subtracted: two full-speed instructions, where a conversion runs at a quarter of the speed or less.
template <int START, int BITS, bool SIGNED, int ADDEND> NV_DEVICE float field_to_float(unsigned word) {
  constexpr int moved = START + BITS <= 23 ? 0 : START >= 16 ? 16 : START, at = START - moved;
  constexpr unsigned sign = SIGNED ? 1u << (BITS - 1) : 0, power = (150u - at) << 23;
  const float large = bit_cast<float>(mask_and_flip(word >> moved, ((1u << BITS) - 1) << at, power | sign << at));
  return large - (float)((1 << (23 - at)) + (int)sign - ADDEND);
}

template <class S> constexpr bool is_bfloat = false;
template <> constexpr bool is_bfloat<bf16> = true;

// Two numbers as the tensor cores take them. Two floats are each the sum of three bfloat16s, the largest first.
struct Thirds { unsigned pair[3]; };
template <class S> NV_DEVICE auto pair_of(float low, float high) {
  if constexpr (sizeof(S) == 2) return is_bfloat<S> ? floats_to_bfloats(low, high) : floats_to_halves(low, high);
  else {
    Thirds thirds;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      thirds.pair[i] = permute_bytes(bit_cast<unsigned>(low), bit_cast<unsigned>(high), 0x7632);
      low -= bit_cast<float>(thirds.pair[i] << 16), high -= bit_cast<float>(thirds.pair[i] & 0xffff0000u);
    }
    return thirds;
  }
}
template <class S> using Pair = decltype(pair_of<S>(0, 0));

// a * b + c in both halves of the words, rounded once.
template <class S> NV_DEVICE unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
#if __CUDA_ARCH__ >= 800
  unsigned y;
  if constexpr (is_bfloat<S>) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(y) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(y) : "r"(a), "r"(b), "r"(c));
  return y;
#else
  const Words<4> x = {{a}}, y = {{b}}, z = {{c}};
  return pair_of<S>(fmaf(element<S>(x, 0), element<S>(y, 0), element<S>(z, 0)),
                    fmaf(element<S>(x, 1), element<S>(y, 1), element<S>(z, 1)));
#endif
}
template <class S> constexpr unsigned ONES = is_bfloat<S> ? 0x3f803f80u : 0x3c003c00u;
constexpr unsigned SIGNS = 0x80008000u;
template <class S> NV_DEVICE unsigned mul_pairs(unsigned a, unsigned b) { return fma_pairs<S>(a, b, SIGNS); }
template <class S> NV_DEVICE unsigned add_pairs(unsigned a, unsigned b) { return fma_pairs<S>(a, ONES<S>, b); }
template <class S> NV_DEVICE unsigned sub_pairs(unsigned a, unsigned b) { return fma_pairs<S>(b, ONES<S> | SIGNS, a); }

// As `field_to_float`, for the low BITS bits of both halves of a word. A bfloat16's mantissa is one bit short of a
// byte, so there the top bit goes into what is subtracted, and the values must run from -128 to 127.
template <class S, int BITS, bool SIGNED, int ADDEND> NV_DEVICE unsigned fields_to_pair(unsigned word) {
  constexpr unsigned both = 0x10001, mantissa = is_bfloat<S> ? 7 : 10, power = is_bfloat<S> ? 0x4300 : 0x6400;
  if constexpr (BITS > mantissa) {
    const unsigned top = mask_and_flip(word, 0x80 * both, (power | (SIGNED ? 0 : 0x80)) * both);
    return sub_pairs<S>(mask_and_flip(word, 0x7f * both, power * both), top);
  } else {
    constexpr unsigned sign = SIGNED ? 1u << (BITS - 1) : 0;
    const unsigned large = mask_and_flip(word, ((1u << BITS) - 1) * both, (power | sign) * both);
    return sub_pairs<S>(large, (power + sign - ADDEND) * both);
  }
}

template <class S>
NV_DEVICE void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  const unsigned a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
  multiply_tiles(is_bfloat<S>, c, a, b);
}
// The tensor cores truncate their sums. So the small products come first, and `c` is added to by plain rounding.
template <class S> NV_DEVICE void mma(float (&c)[4], Thirds a0, Thirds a1, Thirds a2, Thirds a3, Thirds b0, Thirds b1) {
  float sums[4] = {};
#pragma unroll
  for (int order = 3; order >= 0; --order)
#pragma unroll
    for (int i = 0; i < 3; ++i)
      if (const int j = order - i; 0 <= j && j < 3)
        mma<bf16>(sums, a0.pair[i], a1.pair[i], a2.pair[i], a3.pair[i], b0.pair[j], b1.pair[j]);
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] += sums[i];
}

NV_DEVICE float from_lane(float x, int lane) {
  return bit_cast<float>(shuffle_xor(bit_cast<unsigned>(x), lane ^ threadIdx.x % 32));
}

// The sum, or the maximum, over each THREADS neighbouring threads. Beyond a warp, all the block must call it, and
// `scratch` has a float for each warp that no other call uses.
template <int THREADS, bool MAXIMUM = false> NV_DEVICE float across(float x, float* scratch = nullptr) {
#pragma unroll
  for (int mask = 1; mask < THREADS && mask < 32; mask *= 2) {
    const float other = bit_cast<float>(shuffle_xor(bit_cast<unsigned>(x), mask));
    x = MAXIMUM ? maximum(x, other) : x + other;
  }
  if constexpr (THREADS > 32) {
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = x;
    sync_block();
    scratch += threadIdx.x / THREADS * (THREADS / 32);
    x = scratch[0];
#pragma unroll
    for (int warp = 1; warp < THREADS / 32; ++warp) x = MAXIMUM ? maximum(x, scratch[warp]) : x + scratch[warp];
  }
  return x;
}

// A cluster of one block needs no hardware for clusters.
template <int BLOCKS> NV_DEVICE void sync_cluster() {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
  if constexpr (BLOCKS > 1) return cluster_arrive(), cluster_wait();
#endif
  sync_block();
}
template <int BLOCKS> NV_DEVICE float shared_in(const float* shared, int block) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
  if constexpr (BLOCKS > 1) return bit_cast<float>(load_peer((const unsigned*)shared, block));
#endif
  return *shared;
}

// The sum of COUNT numbers, STRIDE apart, in each of BLOCKS blocks of the cluster. The order is fixed.
template <int BLOCKS, int COUNT, int STRIDE> NV_DEVICE float sum_partials(const float* first) {
  float total = 0;
#pragma unroll
  for (int i = 0; i < BLOCKS * COUNT; ++i) total += shared_in<BLOCKS>(first + i % COUNT * STRIDE, i / COUNT);
  return total;
}

NV_DEVICE float minus_infinity() { return bit_cast<float>(0xff800000u); }
// exp(score - peak). Where all scores are masked, each gets no weight.
NV_DEVICE float softmax_weight(float score, float peak) {
  return quick_exp2((score - (peak == minus_infinity() ? 0 : peak)) * 1.44269504f);
}

// One element of attention over some of the keys: `value / total`, both scaled by exp(-peak).
struct Attended { float peak, total, value; };

// Merges COUNT of them, STRIDE floats apart, in each block of the cluster. `scales` points at a peak and its total.
template <int BLOCKS, int COUNT, int STRIDE> NV_DEVICE Attended merge_attended(const float* scales, const float* value) {
  Attended parts[BLOCKS * COUNT], all = {minus_infinity(), 0, 0};
#pragma unroll
  for (int i = 0; i < BLOCKS * COUNT; ++i) {
    const int at = i % COUNT * STRIDE, block = i / COUNT;
    parts[i] = {shared_in<BLOCKS>(scales + at, block), shared_in<BLOCKS>(scales + at + 1, block),
                shared_in<BLOCKS>(value + at, block)};
  }
#pragma unroll
  for (int i = 0; i < BLOCKS * COUNT; ++i) all.peak = maximum(all.peak, parts[i].peak);
#pragma unroll
  for (int i = 0; i < BLOCKS * COUNT; ++i) {
    const float weight = softmax_weight(parts[i].peak, all.peak);
    all.total = fmaf(weight, parts[i].total, all.total), all.value = fmaf(weight, parts[i].value, all.value);
  }
  return all;
}

}  // namespace nv
