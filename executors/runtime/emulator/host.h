// What `device.cuh` and CUDA itself give a kernel, for the emulator. `scheduler.cpp` and `host_math.cpp` define
// what is only declared here. No header is included, as that would cost more than compiling a kernel.

#pragma once

#define NV_DEVICE inline
#define NV_KERNEL(threads, resident) static void
#define NV_CLUSTER(blocks)
#define NV_PARAMS const
#define NV_SHARED(name) unsigned char* const name = nv::host::shared_memory
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __device__
#define __forceinline__ inline
#define __noinline__

struct __align__(8) uint2 { unsigned x, y; };
struct __align__(16) uint4 { unsigned x, y, z, w; };

namespace nv {
namespace host {

struct Index { unsigned x, y, z; };
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* shared_memory;

// The memories that an address may be in. EARLY allows a global access before the wait for the previous kernel.
enum Space { LOCAL = 1, SHARED = 2, GLOBAL = 4, ANY = 7, EARLY = 8 };
void check(const void* address, int bytes, int spaces);
void copy(void* to, int to_spaces, const void* from, int from_spaces, int bytes);
void copy_async(void* shared, const void* global, int bytes);
void wait(int pending);

template <class Params> Params parameter_of(void (*kernel)(Params));

}  // namespace host

template <class To, class From> NV_DEVICE To bit_cast(From x) {
  static_assert(sizeof(To) <= sizeof(From));
  To y; __builtin_memcpy(&y, &x, sizeof y); return y;
}

template <int BYTES> constexpr bool is_chunk = BYTES == 1 || BYTES == 2 || BYTES == 4 || BYTES == 8 || BYTES == 16;
template <int BYTES> NV_DEVICE void copy(void* to, const void* from) {
  static_assert(is_chunk<BYTES>);
  host::copy(to, host::ANY, from, host::ANY, BYTES);
}
template <int BYTES> NV_DEVICE void load_constant(void* to, const void* from) {
  static_assert(is_chunk<BYTES>);
  host::copy(to, host::ANY, from, host::GLOBAL, BYTES);
}
template <int BYTES> NV_DEVICE void store(void* to, const void* from) {
  static_assert(is_chunk<BYTES>);
  host::copy(to, host::GLOBAL, from, host::ANY, BYTES);
}

template <int BYTES> NV_DEVICE void copy_async(void* shared, const void* global) {
  static_assert(is_chunk<BYTES> && BYTES >= 4);
  host::copy_async(shared, global, BYTES);
}
void commit();
template <int PENDING> NV_DEVICE void wait() { host::wait(PENDING); }

unsigned shuffle_xor(unsigned x, int mask);
void sync_block();
void cluster_arrive();
void cluster_wait();
unsigned load_peer(const unsigned* shared, unsigned rank);

// What `fragments.cuh` needs. Kernels run one after another, and a prefetch must stay inside its tensor.
void let_next_kernel_start();
void wait_for_previous_kernel();
NV_DEVICE void prefetch(const void* global) { host::check(global, 1, host::GLOBAL | host::EARLY); }
template <int BYTES> NV_DEVICE void load_early(void* to, const void* from) {
  static_assert(is_chunk<BYTES>);
  host::copy(to, host::ANY, from, host::GLOBAL | host::EARLY, BYTES);
}
NV_DEVICE void load_once(unsigned* words, const void* from) { load_early<16>(words, from); }
bool any_lane(bool condition);
unsigned permute_bytes(unsigned low, unsigned high, unsigned selector);
NV_DEVICE unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flip) { return (word & mask) ^ flip; }
void multiply_tiles(bool bfloat, float* c, const unsigned* a, const unsigned* b);

// One thread runs at a time, so these are atomic as they stand.
template <class T> NV_DEVICE void atomic_add(T* address, T x) {
  host::check(address, sizeof x, host::GLOBAL | host::SHARED);
  *address += x;
}
NV_DEVICE void atomic_add_four(float* address, const float* x) {
  host::check(address, 16, host::GLOBAL);
  for (int i = 0; i < 4; ++i) address[i] += x[i];
}
template <class T> NV_DEVICE T compare_and_swap(T* address, T expected, T x) {
  host::check(address, sizeof x, host::GLOBAL | host::SHARED);
  T found = *address;
  if (found == expected) *address = x;
  return found;
}

void fail_index();

float half_to_float(unsigned short h);
unsigned short float_to_half(float x);
unsigned floats_to_halves(float low, float high);
unsigned floats_to_bfloats(float low, float high);

float quick_exp2(float x);
float quick_reciprocal(float x);
float near_quotient(float a, float b);
float maximum(float a, float b);
float minimum(float a, float b);

}  // namespace nv

using nv::host::blockDim;
using nv::host::blockIdx;
using nv::host::gridDim;
using nv::host::threadIdx;

// CUDA's math library: `namef`, and `name` for both types. The second set is what the C library lacks.
#define NV_MATH(name, FLOATS, DOUBLES, prefix)          \
  extern "C" float name##f FLOATS __asm__(prefix #name "f"); \
  extern "C" double name DOUBLES __asm__(prefix #name);      \
  float name FLOATS __asm__(prefix #name "f");
#define NV_UNARY(name) NV_MATH(name, (float), (double), "")
#define NV_BINARY(name) NV_MATH(name, (float, float), (double, double), "")
#define NV_OURS(name) NV_MATH(name, (float), (double), "nvprims_")
#ifndef NV_HOST_LIBRARY
NV_UNARY(sin) NV_UNARY(cos) NV_UNARY(tan) NV_UNARY(asin) NV_UNARY(acos) NV_UNARY(atan)
NV_UNARY(sinh) NV_UNARY(cosh) NV_UNARY(tanh) NV_UNARY(asinh) NV_UNARY(acosh) NV_UNARY(atanh)
NV_UNARY(exp) NV_UNARY(exp2) NV_UNARY(exp10) NV_UNARY(expm1) NV_UNARY(log) NV_UNARY(log2) NV_UNARY(log10)
NV_UNARY(log1p) NV_UNARY(logb) NV_UNARY(sqrt) NV_UNARY(cbrt) NV_UNARY(erf) NV_UNARY(erfc) NV_UNARY(lgamma)
NV_UNARY(tgamma) NV_UNARY(j0) NV_UNARY(j1) NV_UNARY(y0) NV_UNARY(y1) NV_UNARY(fabs) NV_UNARY(floor) NV_UNARY(ceil)
NV_UNARY(trunc) NV_UNARY(round) NV_UNARY(rint) NV_UNARY(nearbyint)
NV_BINARY(pow) NV_BINARY(atan2) NV_BINARY(hypot) NV_BINARY(fmod) NV_BINARY(remainder) NV_BINARY(fmax) NV_BINARY(fmin)
NV_BINARY(copysign) NV_BINARY(nextafter)
NV_MATH(fma, (float, float, float), (double, double, double), "")
NV_MATH(ldexp, (float, int), (double, int), "")
NV_MATH(frexp, (float, int*), (double, int*), "")
NV_OURS(rsqrt) NV_OURS(erfinv) NV_OURS(erfcinv) NV_OURS(erfcx) NV_OURS(normcdf) NV_OURS(normcdfinv)
NV_OURS(sinpi) NV_OURS(cospi) NV_OURS(cyl_bessel_i0) NV_OURS(cyl_bessel_i1)

extern "C" void* memcpy(void*, const void*, __SIZE_TYPE__);
template <class T> NV_DEVICE bool isnan(T x) { return __builtin_isnan(x); }
template <class T> NV_DEVICE bool isinf(T x) { return __builtin_isinf(x); }
template <class T> NV_DEVICE bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> NV_DEVICE bool signbit(T x) { return __builtin_signbit(x); }
template <class T> NV_DEVICE T abs(T x) { return x < 0 ? -x : x == 0 ? 0 : x; }
// Of a NaN and a number, these give the number.
template <class A, class B> NV_DEVICE auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B> NV_DEVICE auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }
#endif

unsigned __umulhi(unsigned a, unsigned b);
unsigned long long __umul64hi(unsigned long long a, unsigned long long b);
#define __float_as_uint(x) nv::bit_cast<unsigned, float>(x)
#define __float_as_int(x) nv::bit_cast<int, float>(x)
#define __uint_as_float(x) nv::bit_cast<float, unsigned>(x)
#define __int_as_float(x) nv::bit_cast<float, int>(x)
#define __double_as_longlong(x) nv::bit_cast<long long, double>(x)
#define __longlong_as_double(x) nv::bit_cast<double, long long>(x)
