"""The gamma function's relatives. A recurrence moves the argument up to where an asymptotic series is exact."""

import math

import torch

import prims
from refs.core.mutation import store_in_place
from refs.core.promotion import Promotion, to_dtype
from refs.core.registry import in_place, ref
from refs.core.shapes import with_format
from refs.core.value import Value
from refs.pointwise.operands import binary, constant, require
from refs.pointwise.unary import to_float
from refs.special.approximation import polynomial

# B2, B4, ... With an argument of at least _SHIFT, the series below are within 1e-16 after these terms.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)
_SHIFT = 10


def _is_whole(x: Value) -> Value:
    return x == prims.floor(x)


def _is_odd(x: Value) -> Value:
    return abs(prims.fmod(x, 2)) == 1


@ref("digamma", out=True)
@to_float
def digamma(input: Value) -> Value:
    """The derivative of `lgamma`."""
    require("digamma", "f", input)
    negative = input < 0
    x = prims.where(negative, 1 - input, input)
    far = x + _SHIFT
    inverse_square = 1 / (far * far)
    series = inverse_square * polynomial(inverse_square, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    steps = 0.5 / far + series
    for k in reversed(range(1, _SHIFT)):
        steps = steps + 1 / (x + k)
    result = far.log() - steps - 1 / x
    reflected = result - math.pi / prims.tan(math.pi * (input - input.round()))
    return prims.where(negative, prims.where(_is_whole(input), math.nan, reflected), result)


def _zeta_of_positive(s: Value, q: Value, terms: int) -> Value:
    """The first terms one by one, and the rest by the Euler-Maclaurin formula."""
    far = q + terms
    power = prims.pow(far, -s)
    term = power * s / far
    rest = power * (far / (s - 1) + 0.5)
    for k, b in enumerate(_BERNOULLI, 1):
        rest = rest + term * (b / math.factorial(2 * k))
        term = term * ((s + (2 * k - 1)) / far) * ((s + 2 * k) / far)
    total = prims.where((power == 0) & far.isfinite(), 0, rest)
    for k in reversed(range(terms)):
        total = total + prims.pow(q + k, -s)
    return total


def _zeta(s: Value, q: Value) -> Value:
    """In float64, where the powers of a float32 argument neither overflow early nor lose digits."""
    terms = _SHIFT if q.dtype is torch.float64 else 4
    s, q = to_dtype(s, torch.float64), to_dtype(q, torch.float64)
    negative = q <= 0
    start = prims.where(negative, q - prims.floor(q), q)
    # The terms with a negative base mirror those from ceil(q) - q up to -q.
    mirrored = _zeta_of_positive(s, prims.ceil(q) - q, terms) - _zeta_of_positive(s, 1 - q, terms)
    result = _zeta_of_positive(s, start, terms) + prims.where(negative, prims.where(_is_odd(s), -mirrored, mirrored), 0)
    result = prims.where(negative & ~_is_whole(s), math.nan, result)
    result = prims.where(negative & _is_whole(q), math.inf, result)
    return prims.where(s == 1, math.inf, prims.where(s < 1, math.nan, result))


@ref("special_zeta", out=True, method=False)
@binary(Promotion.INT_TO_FLOAT)
def zeta(input: Value, other: Value) -> Value:
    """Hurwitz's zeta function: the sum of `(other + k) ** -input` over k = 0, 1, ..."""
    require("zeta", "f", input)
    return to_dtype(_zeta(input, other), input.dtype)


def _trigamma(input: Value) -> Value:
    reflects = input < 0.5
    x = prims.where(reflects, 1 - input, input)
    inverse = 1 / (x + _SHIFT)
    square = inverse * inverse
    result = inverse + square * (0.5 + inverse * polynomial(square, _BERNOULLI))
    for k in reversed(range(_SHIFT)):
        result = result + (x + k) ** -2
    return prims.where(reflects, (math.pi / prims.sin(math.pi * input)) ** 2 - result, result)


@ref("polygamma", out=True, method=False)
@to_float
def polygamma(n: int, input: Value) -> Value:
    """The `n`th derivative of `digamma`."""
    require("polygamma", "f", input)
    if n < 0:
        raise RuntimeError("polygamma(n, x) does not support negative n.")
    if n < 2:
        return _trigamma(input) if n else digamma(input)
    factorial = float(math.factorial(n)) if n <= 170 else math.inf
    return to_dtype(_zeta(constant(n + 1, input), input) * (factorial if n % 2 else -factorial), input.dtype)


@ref("polygamma_")
def polygamma_(input: Value, n: int) -> Value:
    """As `polygamma`, but writes the result into its first argument and returns that."""
    return store_in_place(input, polygamma(n, input))


@to_float
def _multivariate_lgamma(input: Value, p: int) -> Value:
    if p < 1:
        raise RuntimeError("p has to be greater than or equal to 1")
    result = constant(p * (p - 1) / 4 * math.log(math.pi), input)
    for i in range(p):
        result = result + prims.lgamma(input - i / 2)
    return result


@ref("mvlgamma", out=True)
def mvlgamma(input: Value, p: int) -> Value:
    """The logarithm of the multivariate gamma function of dimension `p`."""
    return with_format(_multivariate_lgamma(input, p))


@ref("igamma", out=True)
@binary()
def igamma(input: Value, other: Value) -> Value:
    """The regularised lower incomplete gamma function."""
    return prims.igamma(input, other, 0)


@ref("igammac", out=True)
@binary()
def igammac(input: Value, other: Value) -> Value:
    """`1 - igamma(input, other)`, accurate in the tail."""
    return prims.igamma(input, other, 1)


def _stirling_correction(x: Value) -> Value:
    return polynomial(1 / (x * x), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / x


def _log_beta(large: Value, small: Value) -> Value:
    """Where `large` is, `lgamma(large) - lgamma(total)` would cancel, so Stirling's series gives that difference."""
    far = (large >= _SHIFT) & (large + small >= _SHIFT)
    # This ref has no derivative but that of its prims, and a NaN in the branch that is not taken would reach it.
    a, b = prims.where(far, large, _SHIFT), prims.where(far, small, 1)
    series = b * (1 - (a + b).log()) - (a - 0.5) * (b / a).log1p()
    series = series + (_stirling_correction(a) - _stirling_correction(a + b))
    return small.lgamma() + prims.where(far, series, large.lgamma() - (large + small).lgamma())


@ref(out=True, method=False)
@binary(Promotion.INT_TO_FLOAT)
def beta(input: Value, other: Value) -> Value:
    """`gamma(input) * gamma(other) / gamma(input + other)`, with SciPy's values at the poles."""
    require("beta", "f", input)
    a, b = to_dtype(input, torch.float64), to_dtype(other, torch.float64)
    small, large = prims.minimum(a, b), prims.maximum(a, b)

    def is_pole(x: Value) -> Value:
        return (x <= 0) & _is_whole(x)

    def is_negative(x: Value) -> Value:
        """Whether `gamma(x)` is."""
        return (x < 0) & _is_odd(prims.floor(x))

    # A pole above and a pole below cancel: beta(-m, n) is (-1) ** n * beta(1 + m - n, n).
    cancels = is_pole(small) & is_pole(small + large) & (large > 0)
    x = prims.where(cancels, 1 - small - large, small)
    size = _log_beta(prims.maximum(x, large), prims.minimum(x, large)).exp()
    flips = prims.where(cancels, _is_odd(large), is_negative(a) ^ is_negative(b) ^ is_negative(a + b))
    limit = prims.where(small > 0, 0, constant(math.inf, small))
    size = prims.where((large == math.inf) & (small < math.inf), limit, size)
    infinite = ~cancels & (is_pole(a) | is_pole(b))
    flips = prims.where(infinite, is_pole(a) & is_pole(b) & _is_odd(b), flips)
    size = prims.where(infinite, math.inf, size)
    return to_dtype(prims.where(flips, -size, size), input.dtype)


digamma_ = in_place(digamma)
igamma_ = in_place(igamma)
igammac_ = in_place(igammac)
mvlgamma_ = in_place(mvlgamma)
