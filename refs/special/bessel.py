"""Bessel functions of orders 0 and 1, and Airy's. Each is a fitted piece near zero and another in `1 / x` beyond.

A piece is what remains smooth once the logarithm, the power and the oscillation or exponential are taken out.
"""

import math
from collections.abc import Callable
from typing import Any

import prims
from refs.core.registry import in_place, ref
from refs.core.value import Value
from refs.pointwise.operands import require
from refs.pointwise.unary import to_float
from refs.special.approximation import fitted

_FAR = 8  # where J, Y and I change to their large-argument form
_K_FAR = 2


class _Order:
    """The pieces for one order `n`. Those near zero take `x * x`, and have the factor `x ** n` taken out."""

    def __init__(self, n: int) -> None:
        def near(function: Callable[[Any, Any], Any], reach: float) -> Callable[[Value], Value]:
            return fitted(lambda mp, square: function(mp, mp.sqrt(square)), 0, reach**2)

        def far(function: Callable[[Any, Any], Any], start: float) -> Callable[[Value], Value]:
            return fitted(lambda mp, inverse: function(mp, 1 / inverse), 0, 1 / start)

        def envelope(mp: Any, x: Any) -> Any:
            """`J + iY` over the wave `exp(ix) / sqrt(x)`."""
            return mp.hankel1(n, x) * mp.sqrt(x) * mp.expj(-x)

        self.n = n
        self.near_j = near(lambda mp, x: mp.besselj(n, x) / x**n, _FAR)
        self.near_y = near(lambda mp, x: (mp.bessely(n, x) - 2 / mp.pi * mp.log(x) * mp.besselj(n, x)) * x**n, _FAR)
        self.far_real = far(lambda mp, x: envelope(mp, x).real, _FAR)
        self.far_imag = far(lambda mp, x: envelope(mp, x).imag, _FAR)
        self.near_scaled_i = fitted(lambda mp, x: mp.besseli(n, x) * mp.exp(-x) / x**n, 0, _FAR)
        self.far_scaled_i = far(lambda mp, x: mp.besseli(n, x) * mp.exp(-x) * mp.sqrt(x), _FAR)
        self.near_i = near(lambda mp, x: mp.besseli(n, x) / x**n, _K_FAR)
        self.near_k = near(lambda mp, x: (mp.besselk(n, x) + (-1) ** n * mp.log(x) * mp.besseli(n, x)) * x**n, _K_FAR)
        self.far_scaled_k = far(lambda mp, x: mp.besselk(n, x) * mp.exp(x) * mp.sqrt(x), _K_FAR)

    def times_power(self, a: Value, x: Value) -> Value:
        return a * x if self.n else a

    def over_power(self, a: Value, x: Value) -> Value:
        return a / x if self.n else a

    def signed(self, a: Value, x: Value) -> Value:
        """Extends a function of `abs(x)` to one that is even or odd, as the order is."""
        return prims.where(prims.signbit(x), -a, a) if self.n else a

    def j(self, x: Value) -> Value:
        size = abs(x)
        far = (self.far_real(1 / size) * prims.cos(size) - self.far_imag(1 / size) * prims.sin(size)) / size.sqrt()
        return prims.where(size <= _FAR, self.times_power(self.near_j(x * x), x), self.signed(far, x))

    def y(self, x: Value) -> Value:
        near = 2 / math.pi * x.log() * self.times_power(self.near_j(x * x), x) + self.over_power(self.near_y(x * x), x)
        far = (self.far_real(1 / x) * prims.sin(x) + self.far_imag(1 / x) * prims.cos(x)) / x.sqrt()
        return prims.where(x == 0, -math.inf, prims.where(x <= _FAR, near, far))

    def scaled_i(self, x: Value) -> Value:
        size = abs(x)
        far = self.signed(self.far_scaled_i(1 / size) / size.sqrt(), x)
        return prims.where(size <= _FAR, self.times_power(self.near_scaled_i(size), x), far)

    def i(self, x: Value) -> Value:
        return self.scaled_i(x) * abs(x).exp()

    def k(self, x: Value, scaled: bool) -> Value:
        singular = x.log() * self.times_power(self.near_i(x * x), x)
        near = self.over_power(self.near_k(x * x), x) + (singular if self.n else -singular)
        far = self.far_scaled_k(1 / x) / x.sqrt()
        near, far = (near * x.exp(), far) if scaled else (near, far * (-x).exp())
        return prims.where(x == 0, math.inf, prims.where(x <= _K_FAR, near, far))


_ZERO, _ONE = _Order(0), _Order(1)


def _real(x: Value) -> Value:
    require("a Bessel function", "f", x)
    return x


@ref("special_bessel_j0", out=True, method=False)
@to_float
def bessel_j0(input: Value) -> Value:
    """The Bessel function of the first kind of order 0."""
    return _ZERO.j(_real(input))


@ref("special_bessel_j1", out=True, method=False)
@to_float
def bessel_j1(input: Value) -> Value:
    """The Bessel function of the first kind of order 1."""
    return _ONE.j(_real(input))


@ref("special_bessel_y0", out=True, method=False)
@to_float
def bessel_y0(input: Value) -> Value:
    """The Bessel function of the second kind of order 0."""
    return _ZERO.y(_real(input))


@ref("special_bessel_y1", out=True, method=False)
@to_float
def bessel_y1(input: Value) -> Value:
    """The Bessel function of the second kind of order 1."""
    return _ONE.y(_real(input))


@ref("i0", out=True)
@to_float
def i0(input: Value) -> Value:
    """The modified Bessel function of the first kind of order 0."""
    return _ZERO.i(_real(input))


@ref("special_i0e", out=True, method=False)
@to_float
def i0e(input: Value) -> Value:
    """`i0(input) * exp(-abs(input))`."""
    return _ZERO.scaled_i(_real(input))


@ref("special_i1", out=True, method=False)
@to_float
def i1(input: Value) -> Value:
    """The modified Bessel function of the first kind of order 1."""
    return _ONE.i(_real(input))


@ref("special_i1e", out=True, method=False)
@to_float
def i1e(input: Value) -> Value:
    """`i1(input) * exp(-abs(input))`."""
    return _ONE.scaled_i(_real(input))


@ref("special_modified_bessel_i0", out=True, method=False)
@to_float
def modified_bessel_i0(input: Value) -> Value:
    """As `i0`."""
    return _ZERO.i(_real(input))


@ref("special_modified_bessel_i1", out=True, method=False)
@to_float
def modified_bessel_i1(input: Value) -> Value:
    """As `i1`."""
    return _ONE.i(_real(input))


@ref("special_modified_bessel_k0", out=True, method=False)
@to_float
def modified_bessel_k0(input: Value) -> Value:
    """The modified Bessel function of the second kind of order 0."""
    return _ZERO.k(_real(input), scaled=False)


@ref("special_modified_bessel_k1", out=True, method=False)
@to_float
def modified_bessel_k1(input: Value) -> Value:
    """The modified Bessel function of the second kind of order 1."""
    return _ONE.k(_real(input), scaled=False)


@ref("special_scaled_modified_bessel_k0", out=True, method=False)
@to_float
def scaled_modified_bessel_k0(input: Value) -> Value:
    """`modified_bessel_k0(input) * exp(input)`."""
    return _ZERO.k(_real(input), scaled=True)


@ref("special_scaled_modified_bessel_k1", out=True, method=False)
@to_float
def scaled_modified_bessel_k1(input: Value) -> Value:
    """`modified_bessel_k1(input) * exp(input)`."""
    return _ONE.k(_real(input), scaled=True)


@ref("special_spherical_bessel_j0", out=True, method=False)
@to_float
def spherical_bessel_j0(input: Value) -> Value:
    """`sin(input) / input`, with its limits at zero and infinity."""
    return prims.where(_real(input).isinf(), 0, prims.where(input == 0, 1, input.sin() / input))


def _airy_argument(mp: Any, inverse_phase: Any) -> Any:
    """The `x` whose phase, `2 / 3 * x ** 1.5`, has this inverse."""
    return mp.cbrt(1.5 / inverse_phase) ** 2


def _airy_decay(mp: Any, inverse_phase: Any) -> Any:
    x = _airy_argument(mp, inverse_phase)
    return mp.airyai(x) * mp.root(x, 4) * mp.exp(1 / inverse_phase)


def _airy_envelope(mp: Any, inverse_phase: Any) -> Any:
    x = _airy_argument(mp, inverse_phase)
    return mp.mpc(mp.airyai(-x), -mp.airybi(-x)) * mp.root(x, 4) * mp.expj(-1 / inverse_phase)


_AIRY_LEFT, _AIRY_RIGHT = -4, 2
_airy_middle = fitted(lambda mp, x: mp.airyai(x), _AIRY_LEFT, _AIRY_RIGHT)
_airy_right = fitted(_airy_decay, 0, 1.5 / _AIRY_RIGHT**1.5)
_airy_left_real = fitted(lambda mp, t: _airy_envelope(mp, t).real, 0, 1.5 / (-_AIRY_LEFT) ** 1.5)
_airy_left_imag = fitted(lambda mp, t: _airy_envelope(mp, t).imag, 0, 1.5 / (-_AIRY_LEFT) ** 1.5)


@ref("special_airy_ai", out=True, method=False)
@to_float
def airy_ai(input: Value) -> Value:
    """Airy's function Ai. As in eager, it is NaN at both infinities."""
    root = abs(_real(input)).sqrt()
    phase = 2 / 3 * abs(input) * root
    left = _airy_left_real(1 / phase) * phase.cos() - _airy_left_imag(1 / phase) * phase.sin()
    outer = prims.where(input < 0, left, _airy_right(1 / phase) * (-phase).exp()) / root.sqrt()
    result = prims.where((input >= _AIRY_LEFT) & (input <= _AIRY_RIGHT), _airy_middle(input), outer)
    return prims.where(input.isinf(), math.nan, result)


i0_ = in_place(i0)
