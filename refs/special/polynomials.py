"""The orthogonal polynomials. The degree is a tensor too: it is truncated, and a negative one gives zero."""

import math
from collections.abc import Callable

import torch

import prims
from refs.core.promotion import Promotion, to_dtype
from refs.core.registry import ref
from refs.core.signatures import Public
from refs.core.value import Value
from refs.pointwise.operands import binary, require

Formula = Callable[[Value, Value], Value]
_FEW = 8  # the degree up to which a recurrence is cheaper and more accurate than trigonometry


def _polynomial(name: str, doc: str, formula: Formula) -> Public[Value]:
    def evaluate(x: Value, n: Value) -> Value:
        require(name, "f", x)
        n = prims.trunc(n)
        exists = (n >= 0) & (n < 2.0**63)  # eager's conversion makes any other degree negative
        return prims.where(exists, formula(x, prims.where(exists, n, 0)), 0)

    evaluate.__name__ = evaluate.__qualname__ = name
    evaluate.__doc__ = doc
    return ref(f"special_{name}", out=True, method=False)(binary(Promotion.INT_TO_FLOAT)(evaluate))


def _alternating(a: Value, n: Value) -> Value:
    return prims.where(prims.fmod(n, 2) != 0, -a, a)


def _chebyshev(kind: str, shifted: bool = False) -> Formula:
    def formula(x: Value, n: Value) -> Value:
        x = x + x - 1 if shifted else x
        # Inside [-1, 1] the values never overflow, so only a closed form bounds the work for a large degree.
        angle, one = prims.acos(x), n * 0 + 1
        if kind == "t":
            first, inside, right, left = x, (n * angle).cos(), one, one
        elif kind == "u":
            first, inside, right, left = 2 * x, ((n + 1) * angle).sin() / angle.sin(), n + 1, n + 1
        elif kind == "v":
            first, inside, right, left = 2 * x - 1, ((n + 0.5) * angle).cos() / (angle / 2).cos(), one, 2 * n + 1
        else:
            first, inside, right, left = 2 * x + 1, ((n + 0.5) * angle).sin() / (angle / 2).sin(), 2 * n + 1, one
        closed = prims.where(x == 1, right, prims.where(x == -1, _alternating(left, n), inside))
        is_closed = (abs(x) <= 1) & (n > _FEW)
        return prims.where(is_closed, closed, prims.recurrence(prims.where(is_closed, 0, n), first, 2 * x, 0, 1, 0, 0))

    return formula


def _hermite(scale: int) -> Formula:
    def formula(x: Value, n: Value) -> Value:
        too_high = n > (512 if x.dtype is torch.float64 else 128)  # where eager gives up
        # The terms cancel, and eager's fused multiply-adds lose less to that than float32 steps would.
        degree, first = to_dtype(prims.where(too_high, 0, n), torch.float64), to_dtype(scale * x, torch.float64)
        value = prims.recurrence(degree, first, first, 0, 0, scale, 0)
        return prims.where(too_high, math.nan, to_dtype(value, x.dtype))

    return formula


def _laguerre(x: Value, n: Value) -> Value:
    return prims.recurrence(prims.where(x == 0, 0, n), 1 - x, 1 - x, 2, 0, 1, 1)


def _legendre(x: Value, n: Value) -> Value:
    return prims.recurrence(prims.where(abs(x) == 1, prims.fmod(n, 2), n), x, x, 2 * x, 0, 1, 1)


chebyshev_polynomial_t = _polynomial(
    "chebyshev_polynomial_t", "Chebyshev's polynomial of the first kind.", _chebyshev("t")
)
chebyshev_polynomial_u = _polynomial(
    "chebyshev_polynomial_u", "Chebyshev's polynomial of the second kind.", _chebyshev("u")
)
chebyshev_polynomial_v = _polynomial(
    "chebyshev_polynomial_v", "Chebyshev's polynomial of the third kind.", _chebyshev("v")
)
chebyshev_polynomial_w = _polynomial(
    "chebyshev_polynomial_w", "Chebyshev's polynomial of the fourth kind.", _chebyshev("w")
)
shifted_chebyshev_polynomial_t = _polynomial(
    "shifted_chebyshev_polynomial_t", "`chebyshev_polynomial_t(2 * x - 1, n)`.", _chebyshev("t", shifted=True)
)
shifted_chebyshev_polynomial_u = _polynomial(
    "shifted_chebyshev_polynomial_u", "`chebyshev_polynomial_u(2 * x - 1, n)`.", _chebyshev("u", shifted=True)
)
shifted_chebyshev_polynomial_v = _polynomial(
    "shifted_chebyshev_polynomial_v", "`chebyshev_polynomial_v(2 * x - 1, n)`.", _chebyshev("v", shifted=True)
)
shifted_chebyshev_polynomial_w = _polynomial(
    "shifted_chebyshev_polynomial_w", "`chebyshev_polynomial_w(2 * x - 1, n)`.", _chebyshev("w", shifted=True)
)
hermite_polynomial_h = _polynomial("hermite_polynomial_h", "The physicists' Hermite polynomial.", _hermite(2))
hermite_polynomial_he = _polynomial("hermite_polynomial_he", "The probabilists' Hermite polynomial.", _hermite(1))
laguerre_polynomial_l = _polynomial("laguerre_polynomial_l", "Laguerre's polynomial.", _laguerre)
legendre_polynomial_p = _polynomial("legendre_polynomial_p", "Legendre's polynomial.", _legendre)
