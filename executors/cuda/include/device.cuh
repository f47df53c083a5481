// All that generated kernels need from the GPU. The emulator replaces this one file with `host.h`.
// No header is included, as that would cost more than compiling a kernel.

#define NV_DEVICE __device__ __forceinline__
#define NV_KERNEL(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident)
#define NV_CLUSTER(blocks) __cluster_dims__(blocks, 1, 1)
#define NV_PARAMS const __grid_constant__
// The block's shared memory, all of it dynamic, as `unsigned char name[]`.
#define NV_SHARED(name) extern __shared__ __align__(16) unsigned char name[]

namespace nv {

template <int BYTES> struct Chunk;
template <> struct Chunk<1> { using type = unsigned char; };
template <> struct Chunk<2> { using type = unsigned short; };
template <> struct Chunk<4> { using type = unsigned; };
template <> struct Chunk<8> { using type = uint2; };
template <> struct Chunk<16> { using type = uint4; };

template <class To, class From> NV_DEVICE To bit_cast(From x) { To y; memcpy(&y, &x, sizeof y); return y; }

// Accesses of 1, 2, 4, 8 or 16 bytes. Both addresses are multiples of the size.
template <int BYTES> NV_DEVICE void copy(void* to, const void* from) {
  using C = typename Chunk<BYTES>::type;
  *(C*)to = *(const C*)from;
}
// From global memory that nothing writes while the kernel runs.
template <int BYTES> NV_DEVICE void load_constant(void* to, const void* from) {
  using C = typename Chunk<BYTES>::type;
  *(C*)to = __ldg((const C*)from);
}
// To global memory.
template <int BYTES> NV_DEVICE void store(void* to, const void* from) {
  using C = typename Chunk<BYTES>::type;
  __stwb((C*)to, *(const C*)from);
}

// Starts a copy of 4, 8 or 16 bytes from global to shared memory. `commit` closes a group of copies, and
// after `wait<N>` the calling thread sees all its groups but the latest N.
template <int BYTES> NV_DEVICE void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  unsigned to = (unsigned)__cvta_generic_to_shared(shared);
  if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(BYTES) : "memory");
#else
  copy<BYTES>(shared, global);
#endif
}
NV_DEVICE void commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
template <int PENDING> NV_DEVICE void wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Every thread of the warp, block or cluster must make these calls.
NV_DEVICE unsigned shuffle_xor(unsigned x, int mask) { return __shfl_xor_sync(0xffffffffu, x, mask); }
NV_DEVICE void sync_block() { __syncthreads(); }
#if __CUDA_ARCH__ >= 900
NV_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory"); }
NV_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory"); }
// Reads the word at this shared address in another block of the cluster, which must still be running.
NV_DEVICE unsigned load_peer(const unsigned* shared, unsigned rank) {
  unsigned address = (unsigned)__cvta_generic_to_shared(shared), word;
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}
#endif

// For float, double, int and unsigned long long.
template <class T> NV_DEVICE void atomic_add(T* address, T x) { atomicAdd(address, x); }
// Four neighbours in global memory, from a multiple of 16 bytes on.
NV_DEVICE void atomic_add_four(float* address, const float* x) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory");
#else
  for (int i = 0; i < 4; ++i) atomicAdd(address + i, x[i]);
#endif
}
// For unsigned short, unsigned and unsigned long long. Returns what was there.
template <class T> NV_DEVICE T compare_and_swap(T* address, T expected, T x) { return atomicCAS(address, expected, x); }

// Ends the kernel with the error that eager gives for an index out of range.
NV_DEVICE void fail_index() { __assertfail("index out of range", "nvprims kernel", 0, "", 1); }

// Conversions round to the nearest, ties to even.
NV_DEVICE float half_to_float(unsigned short h) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
NV_DEVICE unsigned short float_to_half(float x) { unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
// Two at once: `low` goes to the low 16 bits.
NV_DEVICE unsigned floats_to_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); return pair;
#else
  return float_to_half(low) | (unsigned)float_to_half(high) << 16;
#endif
}
NV_DEVICE unsigned floats_to_bfloats(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); return pair;
#else
  unsigned a = __float_as_uint(low), b = __float_as_uint(high);
  a = low != low ? 0x7fff0000u : a + 0x7fff + (a >> 16 & 1);
  b = high != high ? 0x7fff0000u : b + 0x7fff + (b >> 16 & 1);
  return a >> 16 | (b & 0xffff0000u);
#endif
}
#if __CUDA_ARCH__ >= 890
#define NV_HAS_FLOAT8
// Out of range, these give the largest finite value.
NV_DEVICE unsigned short floats_to_e4m3(float low, float high) {
  unsigned short pair; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low)); return pair;
}
#endif

// The special function unit: errors of about 2^-22, and subnormal numbers count as zero.
NV_DEVICE float quick_exp2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
NV_DEVICE float quick_reciprocal(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
// The same error, but subnormal numbers are kept.
NV_DEVICE float near_quotient(float a, float b) { float y; asm("div.full.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }

// NaN wins, as in torch.maximum.
NV_DEVICE float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y;
#else
  return a != a || b != b ? a + b : fmaxf(a, b);
#endif
}
NV_DEVICE float minimum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float y; asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y;
#else
  return a != a || b != b ? a + b : fminf(a, b);
#endif
}

}  // namespace nv
