// The conversions and math functions that CUDA has and the C library lacks, each at least as accurate as CUDA's.

#include <float.h>
#include <math.h>

#define NV_HOST_LIBRARY
#include "host.h"

unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }

namespace nv {

float half_to_float(unsigned short h) {
  int exponent = h >> 10 & 31, fraction = h & 1023;
  float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent == 0  ? fraction * 0x1p-24f
                                   : __uint_as_float((exponent + 112) << 23 | fraction << 13);
  return h >> 15 ? -magnitude : magnitude;
}

unsigned short float_to_half(float x) {
  if (x != x) return 0x7fff;
  unsigned sign = __float_as_uint(x) >> 16 & 0x8000, bits = __float_as_uint(x) & 0x7fffffff;
  if (fabsf(x) >= 65520.f) return sign | 0x7c00;
  if (fabsf(x) < 0x1p-14f) return sign | (unsigned)rintf(fabsf(x) * 0x1p24f);
  return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

static unsigned float_to_bfloat(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

unsigned floats_to_halves(float low, float high) { return float_to_half(low) | (unsigned)float_to_half(high) << 16; }
unsigned floats_to_bfloats(float low, float high) { return float_to_bfloat(low) | float_to_bfloat(high) << 16; }

static float flushed(float x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }
float quick_exp2(float x) { return flushed(exp2f(x)); }
float quick_reciprocal(float x) { return flushed(1 / flushed(x)); }
float near_quotient(float a, float b) { return a / b; }

// The instructions put -0 below +0.
float maximum(float a, float b) { return a != a || b != b ? NAN : a > b || (a == b && signbit(b)) ? a : b; }
float minimum(float a, float b) { return a != a || b != b ? NAN : a < b || (a == b && signbit(a)) ? a : b; }

}  // namespace nv

namespace wide {

using Real = long double;
const Real PI = 3.141592653589793238462643383279502884L;

static Real rsqrt(Real x) { return 1 / sqrtl(x); }

static Real erfcx(Real x) {
  if (!(x > 25)) return expl(x * x) * erfcl(x);
  Real sum = 1, term = 1;
  for (int k = 1; k < 12; ++k) sum += term *= -(2 * k - 1) / (2 * x * x);
  return sum / (x * sqrtl(PI));
}

static Real erfinv(Real y);

// Newton's method on log(erfc), which is concave, so that it converges from any start.
static Real erfcinv(Real y) {
  if (!(y > 0 && y < 2)) return y == 0 ? INFINITY : y == 2 ? -INFINITY : NAN;
  if (fabsl(1 - y) < 0.5) return erfinv(1 - y);
  if (y > 1) return -erfcinv(2 - y);
  Real x = sqrtl(-logl(y));
  for (int step = 0; step < 8; ++step) x += (logl(erfcx(x) / y) - x * x) * erfcx(x) * sqrtl(PI) / 2;
  return x;
}

static Real erfinv(Real y) {
  if (!(fabsl(y) < 0.5)) return copysignl(erfcinv(1 - fabsl(y)), y);
  Real x = y * sqrtl(PI) / 2;
  for (int step = 0; step < 5; ++step) x -= (erfl(x) - y) * expl(x * x) * sqrtl(PI) / 2;
  return x;
}

static Real normcdf(Real x) { return erfcl(-x / sqrtl(2)) / 2; }
static Real normcdfinv(Real p) { return sqrtl(2) * (p < 0.25 ? -erfcinv(2 * p) : erfinv(2 * p - 1)); }

static Real sinpi(Real x) {
  Real r = remainderl(x, 2);
  return sinl(PI * (fabsl(r) > 0.5 ? copysignl(1 - fabsl(r), r) : r));
}
static Real cospi(Real x) { return sinl(PI * (0.5 - fabsl(remainderl(x, 2)))); }

// The power series, whose terms all have one sign. Beyond 720 a double overflows.
static Real bessel_i(int order, Real x) {
  Real term = order ? x / 2 : 1, sum = term;
  if (!(fabsl(x) < 720)) return x != x ? x : term * INFINITY;
  for (int k = 1; fabsl(term) > 1e-22L * fabsl(sum); ++k) sum += term *= x * x / (4 * k * (k + order));
  return sum;
}
static Real cyl_bessel_i0(Real x) { return bessel_i(0, x); }
static Real cyl_bessel_i1(Real x) { return bessel_i(1, x); }

}  // namespace wide

#define EXPORT(name)                                                  \
  extern "C" double nvprims_##name(double x) { return wide::name(x); } \
  extern "C" float nvprims_##name##f(float x) { return wide::name(x); }
EXPORT(rsqrt) EXPORT(erfinv) EXPORT(erfcinv) EXPORT(erfcx) EXPORT(normcdf) EXPORT(normcdfinv)
EXPORT(sinpi) EXPORT(cospi) EXPORT(cyl_bessel_i0) EXPORT(cyl_bessel_i1)
