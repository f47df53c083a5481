// Storage types, and arithmetic with eager's meaning where C++ has another or none.

namespace nv {

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

// `Stored<S>` converts between a type in memory and the one that kernels compute it in.
template <class S> struct Stored {
  using Register = S;
  static NV_DEVICE S widen(S x) { return x; }
  static NV_DEVICE S narrow(S x) { return x; }
};
template <> struct Stored<f16> {
  using Register = float;
  static NV_DEVICE float widen(f16 x) { return half_to_float(x.bits); }
  static NV_DEVICE f16 narrow(float x) { return {float_to_half(x)}; }
};
template <> struct Stored<bf16> {
  using Register = float;
  static NV_DEVICE float widen(bf16 x) { return bit_cast<float>((unsigned)x.bits << 16); }
  static NV_DEVICE bf16 narrow(float x) { return {(unsigned short)floats_to_bfloats(x, 0)}; }
};
template <class S> using Register = typename Stored<S>::Register;

template <class S> NV_DEVICE float round_to(float x) { return Stored<S>::widen(Stored<S>::narrow(x)); }
template <> NV_DEVICE float round_to<bf16>(float x) { return bit_cast<float>(floats_to_bfloats(0, x)); }
template <class To, class From> NV_DEVICE Register<To> reinterpret(Register<From> x) {
  return Stored<To>::widen(bit_cast<To>(Stored<From>::narrow(x)));
}

NV_DEVICE int quotient(int a, int b) { return (unsigned)a / (unsigned)b; }
NV_DEVICE long long quotient(long long a, long long b) { return (unsigned long long)a / (unsigned long long)b; }
template <class T> NV_DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> NV_DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
NV_DEVICE bool signbit(float x) { return bit_cast<int>(x) < 0; }
NV_DEVICE bool signbit(double x) { return bit_cast<long long>(x) < 0; }
NV_DEVICE float sigmoid(float x) {  // a division with no branch; a quarter of the divisor has a normal reciprocal
  const float quarter = fmaf(expf(-x), 0.25f, 0.25f), guess = quick_reciprocal(quarter);
  return 0.25f * (guess > 0 ? fmaf(guess, fmaf(-quarter, guess, 1), guess) : guess);
}
NV_DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// For results that end in half precision.
NV_DEVICE float quick_exp(float x) {
  const float root = quick_exp2(x * 0.72134752f);  // squaring it reaches the subnormal numbers
  return root * root;
}
NV_DEVICE float quick_sigmoid(float x) { return quick_reciprocal(1 + quick_exp2(x * -1.44269504f)); }
NV_DEVICE float quick_div(float a, float b) { return near_quotient(a, b); }
NV_DEVICE float quick_tanh(float x) {
  const float far = fmaf(quick_reciprocal(1 + quick_exp2(x * 2.88539008f)), -2, 1);
  return fabsf(x) < 0.0625f ? x * fmaf(x * x, -0.33333334f, 1) : far;  // `far` cancels near zero
}
NV_DEVICE float quick_erf(float x) {  // Abramowitz and Stegun's formula 7.1.26, and the series near zero
  const float t = quick_reciprocal(fmaf(fabsf(x), 0.3275911f, 1)), square = x * x;
  const float tail = t * fmaf(t, fmaf(t, fmaf(t, fmaf(t, 1.061405429f, -1.453152027f), 1.421413741f), -0.284496736f), 0.254829592f);
  const float far = copysignf(fmaf(-tail, quick_exp2(square * -1.44269504f), 1), x);
  return fabsf(x) < 0.0625f ? x * fmaf(square, -0.37612639f, 1.12837917f) : far;
}

// Many numbers over one divisor: its reciprocal is found once, and one correction rounds each quotient as a true
// division does, with no branch. Both sides are first scaled so that the reciprocal is a normal number.
NV_DEVICE float divisor_scale(float b) { return fabsf(b) < 0x1p-100f ? 0x1p32f : fabsf(b) > 0x1p100f ? 0x1p-32f : 1; }
NV_DEVICE float divide_by(float a, float b, float reciprocal) {
  const float guess = a * reciprocal, rest = fmaf(-guess, b, a);
  return fabsf(rest) > 0 && fabsf(guess) < 0x1p127f ? fmaf(rest, reciprocal, guess) : guess;
}

template <class S> NV_DEVICE Register<S> next_after(Register<S> a, Register<S> b) {
  if constexpr (sizeof(S) == 8) return nextafter(a, b);
  else if constexpr (sizeof(S) == 4) return nextafterf(a, b);
  else {
    if (a != a || b != b) return a + b;
    if (a == b) return b;
    S next = Stored<S>::narrow(a == 0 ? copysignf(0, b) : a);
    next.bits += a == 0 || (a < b) == (a > 0) ? 1 : -1;
    return Stored<S>::widen(next);
  }
}

// Integers wrap, and a shift by the width or more, or by less than nothing, moves every bit out.
using u64 = unsigned long long;
template <class T> NV_DEVICE T integer_add(T a, T b) { return (T)((u64)a + (u64)b); }
template <class T> NV_DEVICE T integer_sub(T a, T b) { return (T)((u64)a - (u64)b); }
template <class T> NV_DEVICE T integer_mul(T a, T b) { return (T)((u64)a * (u64)b); }
template <class T> NV_DEVICE T integer_neg(T a) { return (T)(0 - (u64)a); }
template <class T> NV_DEVICE T integer_abs(T a) { return a < (T)1 ? integer_neg(a) : a; }
template <class T> NV_DEVICE bool is_minus_one(T a) { return a < (T)1 && a == (T)-1; }
template <class T> NV_DEVICE T integer_div(T a, T b) { return b == 0 ? (T)-1 : is_minus_one(b) ? integer_neg(a) : (T)(a / b); }
template <class T> NV_DEVICE T integer_fmod(T a, T b) { return b == 0 ? (T)-1 : is_minus_one(b) ? (T)0 : (T)(a % b); }
template <class T> NV_DEVICE T integer_pow(T a, T b) {
  if (b < (T)1 && b != 0) return a == 1 || (is_minus_one(a) && b % 2 == 0) ? (T)1 : is_minus_one(a) ? a : (T)0;
  T result = 1;
  for (; b; b /= 2, a = integer_mul(a, a)) result = b & 1 ? integer_mul(result, a) : result;
  return result;
}
template <class T> NV_DEVICE T shift_left(T a, T b) { return (u64)b < 8 * sizeof(T) ? (T)((u64)a << b) : (T)0; }
template <class T> NV_DEVICE T shift_right(T a, T b) {
  return (u64)b < 8 * sizeof(T) ? (T)(a >> b) : (T)(a < (T)1 && a != 0 ? -1 : 0);
}

// An index from data. After a failure, the access that follows stays inside its tensor.
NV_DEVICE long long checked(long long index, long long size, bool applies) {
  if ((u64)index < (u64)size) return index;
  if (applies) fail_index();
  return 0;
}

}  // namespace nv
