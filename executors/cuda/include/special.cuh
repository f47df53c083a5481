// The prims that loop (prims/special.py). Every loop ends whatever its operands are, and they call only the
// math library, so the GPU and the emulator share this file.

namespace nv {

template <class T> __device__ __noinline__ T recurrence(T n, T current, T a, T a_step, T b, T b_step, T c_step) {
  if (!(n >= 1)) return 1;
  T previous = 1;
  for (long long step = 1; T(step + 1) <= n && step < 0x7fffffffffffffffLL && current == current; ++step) {
    T k = T(step), following = ((a + k * a_step) * current - (b + k * b_step) * previous) / (1 + k * c_step);
    previous = current;
    current = following;
  }
  return current;
}

// P(a, x), or Q(a, x) if `upper`. Each method finds the smaller of the two, so that no tail cancels.
// It is not inlined, as a kernel would hold a copy for each element of its unrolled loops.
static __device__ __noinline__ double incomplete_gamma(double a, double x, bool upper) {
  const double largest = 1.7976931348623157e308, epsilon = 1.2e-16, two_pi = 6.283185307179586;
  if (a < 0 || x < 0 || (a == 0 && !(x > 0)) || (a > largest && x > largest)) return sqrt(-1.0);
  if (x == 0 || a > largest) return upper;
  if (a == 0 || x > largest) return !upper;
  if (a != a || x != x) return a + x;  // only now, as eager lets a boundary win over NaN

  double d = (x - a) / a, deviance = d - (fabs(d) < 0.5 ? log1p(d) : log(x) - log(a));
  if (a > 1e5) {  // The loops below take about sqrt(a) steps. Temme's uniform expansion takes none.
    double eta = copysign(sqrt(2 * fmin(fmax(deviance, 0.0), 1.0)), d);
    double c0 = -1.0 / 3 + eta * (1.0 / 12 + eta * (-2.0 / 135 + eta * (1.0 / 864 + eta / 2835)));
    double rest = (c0 - (1.0 / 540 + eta / 288) / a) * exp(-a * eta * eta / 2) / sqrt(two_pi * a);
    return upper ? erfc(eta * sqrt(a / 2)) / 2 + rest : erfc(-eta * sqrt(a / 2)) / 2 - rest;
  }

  // x^a e^-x / gamma(a). For a large `a` the logarithms would cancel, and Stirling's series does not.
  double r = 1 / (a * a), stirling = (1.0 / 12 - r * (1.0 / 360 - r * (1.0 / 1260 - r / 1680))) / a;
  double front = a < 30 ? exp(a * log(x) - x - lgamma(a)) : sqrt(a / two_pi) * exp(-a * deviance - stirling);

  if (x >= a + 1) {  // Legendre's continued fraction for Q, as a sum of the differences of its convergents
    double b = x + 1 - a, ratio = 1 / b, change = ratio, sum = ratio;
    for (int n = 1; n < 10000 && fabs(change) > epsilon * sum; ++n) {
      b += 2;
      ratio = 1 / (b + n * (a - n) * ratio);
      change *= b * ratio - 1;
      sum += change;
    }
    return upper ? front * sum : 1 - front * sum;
  }
  if (upper && a < 1) {  // Here Q may be the small one. Take the series' first term from 1 exactly.
    double log_factorial = a > 1e-4 ? lgamma(1 + a)
                                    : a * (-0.5772156649015329 + a * (0.8224670334241132 - a * 0.4006856343865314));
    double exponent = a * log(x) - log_factorial, term = 1, sum = 0;
    for (int n = 1; n < 30; ++n) {
      term *= -x / n;
      sum += term / (a + n);
    }
    return -expm1(exponent) - a * exp(exponent) * sum;
  }
  double term = 1, sum = 1;
  for (int n = 1; n < 10000 && term > epsilon * sum; ++n) {
    term *= x / (a + n);
    sum += term;
  }
  return upper ? 1 - front * sum / a : front * sum / a;
}

template <class T> NV_DEVICE T igamma(T a, T x, T upper) { return T(incomplete_gamma(a, x, upper != 0)); }

}  // namespace nv
