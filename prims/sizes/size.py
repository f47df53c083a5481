"""Numbers that stand for any value of their symbols, and carry the present one.

Arithmetic stays symbolic. A comparison answers by the present value, and records a guard unless the answer holds for
all values. `int()`, `float()` and `range()` guard on the value itself. So code that knows nothing of symbols stays
right, and at worst holds for fewer sizes.
"""

import math
import operator
from collections.abc import Callable
from math import gcd, inf
from typing import Any

from prims.sizes import polynomial
from prims.sizes.polynomial import Atom, Polynomial

_COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq}
_REAL_FUNCTIONS: dict[str, Callable[..., float]] = {
    "({} + {})": operator.add, "({} - {})": operator.sub, "({} * {})": operator.mul, "({} / {})": operator.truediv,
    "pow({}, {})": math.pow, "float({})": float, "sqrt({})": math.sqrt, "(-{})": operator.neg,
}  # fmt: skip
NAMESPACE = {"pow": math.pow, "sqrt": math.sqrt, "inf": inf, "nan": math.nan}  # all that their Python text needs


def _real_operator(form: str, reflected: bool = False) -> Callable[["Symbolic", Any], Any]:
    def method(self: "Symbolic", other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        return real(form, other, self) if reflected else real(form, self, other)

    return method


class Symbolic:
    """`text` is Python for it in the symbols `s0`, `s1`, ..., and `value` is its present value."""

    __slots__ = ("symbols", "value", "text")
    symbols: Any  # the `Symbols` that it is made of, which keep its guards
    value: Any
    text: str
    imag = 0

    @property
    def real(self) -> "Symbolic":
        return self

    def compare(self, relation: str, a: Any, b: Any) -> bool:
        """Whether `a relation b` holds, where one of them is `self`."""
        if not all(isinstance(x, (int, float)) for x in (a, b)):
            return NotImplemented
        holds = _COMPARISONS[relation](*(x.value if isinstance(x, Symbolic) else x for x in (a, b)))
        if repr(a) != repr(b):
            self.symbols.require(f"{'' if holds else 'not '}{a!r} {relation} {b!r}")
        return holds

    def specialize(self) -> Any:
        """The present value, for which alone the result then holds."""
        self.symbols.fix(self)
        return self.value

    def __eq__(self, other: object) -> bool:
        return self.compare("==", self, other)

    def __lt__(self, other: Any) -> bool:
        return self.compare("<", self, other)

    def __le__(self, other: Any) -> bool:
        return self.compare("<=", self, other)

    def __gt__(self, other: Any) -> bool:
        return self.compare("<", other, self)

    def __ge__(self, other: Any) -> bool:
        return self.compare("<=", other, self)

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201 (`!=` is defined by this)

    def __abs__(self) -> Any:
        return -self if self < 0 else self  # type: ignore[operator]

    def __float__(self) -> float:
        return float(self.specialize())

    def __int__(self) -> int:
        return int(self.specialize())

    def __hash__(self) -> int:
        """Of its form, so that a cache never answers for one set of symbols with what it guarded for another."""
        return hash((self.text, id(self.symbols)))

    def __repr__(self) -> str:
        return self.text

    __truediv__, __rtruediv__ = _real_operator("({} / {})"), _real_operator("({} / {})", True)


class Real(Symbolic):
    """A float that is computed from sizes, such as the `1 / n` of a mean."""

    __slots__ = ("form", "operands")
    form: str
    operands: tuple

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    __add__, __radd__ = _real_operator("({} + {})"), _real_operator("({} + {})", True)
    __sub__, __rsub__ = _real_operator("({} - {})"), _real_operator("({} - {})", True)
    __mul__, __rmul__ = _real_operator("({} * {})"), _real_operator("({} * {})", True)
    __pow__, __rpow__ = _real_operator("pow({}, {})"), _real_operator("pow({}, {})", True)

    def __neg__(self) -> Any:
        return real("(-{})", self)


def real(form: str, *operands: Any) -> Any:
    """One of `_REAL_FUNCTIONS`, as a plain float if no operand is symbolic."""
    value = _REAL_FUNCTIONS[form](*(x.value if isinstance(x, Symbolic) else x for x in operands))
    symbols = next((x.symbols for x in operands if isinstance(x, Symbolic)), None)
    if symbols is None:
        return value
    result = Real()
    result.symbols, result.value, result.form, result.operands = symbols, value, form, operands
    result.text = form.format(*(f"({x!r})" if type(x) is Size else repr(x) for x in operands))
    return result


def terms_of(n: Any) -> Polynomial:
    return n.terms if type(n) is Size else {(): int(n)} if n else {}


class Size(Symbolic):
    """A polynomial in the symbols that is not constant. A constant one is a plain `int`."""

    __slots__ = ("terms",)

    def __init__(self, symbols: Any, terms: Polynomial) -> None:
        self.symbols, self.terms = symbols, terms
        self.value, self.text = polynomial.evaluate(terms), polynomial.as_python(terms)

    def like(self, terms: Polynomial) -> Any:
        """The polynomial as a size in the same symbols."""
        return Size(self.symbols, terms) if any(terms) else terms.get((), 0)

    def compare(self, relation: str, a: Any, b: Any) -> bool:
        if isinstance(a, int) and isinstance(b, int):
            if relation == "==":
                return self.symbols.is_zero(a - b)
            return self.symbols.is_positive(b - a if relation == "<" else b - a + 1)
        return super().compare(relation, a, b)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(n, int)` sends it down the branch that its value would take."""
        return int

    def __index__(self) -> int:
        return self.specialize()

    def __trunc__(self) -> "Size":
        return self

    __ceil__ = __floor__ = __trunc__

    def _remembered(self, function: Callable[..., Polynomial], other: Any) -> Any:
        """`function` of the two polynomials. A compile works with few distinct sizes, over and over."""
        known, key = self.symbols.results, (function, self.text, other.text if type(other) is Size else other)
        if key not in known:
            known[key] = self.like(function(self.terms, terms_of(other)))
        return known[key]

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int):
            return self._remembered(polynomial.add, other)
        return real("({} + {})", self, other) if isinstance(other, float) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, int):
            return self._remembered(polynomial.multiply, other)
        return real("({} * {})", self, other) if isinstance(other, float) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, int):
            return self._remembered(polynomial.subtract, other)
        return real("({} - {})", self, other) if isinstance(other, float) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return floor_divide(self, other) if isinstance(other, int) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return floor_divide(other, self) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other if isinstance(other, int) else NotImplemented

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self if isinstance(other, int) else NotImplemented

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, int) and exponent >= 0:
            return math.prod([self] * int(exponent))
        return real("pow({}, {})", self, exponent)

    def __rpow__(self, base: Any) -> Any:
        return base ** self.specialize() if isinstance(base, int) else real("pow({}, {})", base, self)


def guarded(n: Any) -> int:
    """The present value of a size. Unlike `int()`, it lets the symbols change in ways that keep that value."""
    if type(n) is not Size:
        return n
    n.symbols.is_zero(n - n.value)
    return n.value


def bounds(n: Any) -> tuple[float, float]:
    """The least and the most that a size can be, as far as its form shows."""
    if type(n) is not Size:
        return n, n
    known = n.symbols.bounds
    if n.text not in known:
        known[n.text] = _least(n.terms), -_least(polynomial.subtract({}, n.terms))
    return known[n.text]


def _least(terms: Polynomial) -> float:
    """Also tries `a - remainder` for `d * (a // d)`, which shows that `s0 - 8*(s0 // 8)` is from 0 to 7."""
    least = polynomial.lower_bound(terms)
    quotients = [m[0] for m in terms if len(m) == 1 and m[0].function is floor_divide and type(m[0].operands[1]) is int]
    if not quotients:
        return least
    outermost = max(quotients, key=lambda atom: len(atom.name))
    (dividend, divisor), factor = outermost.operands, terms[outermost,]
    multiple = {m: c * divisor for m, c in terms.items() if m != (outermost,)}
    bound = _least(polynomial.add(multiple, terms_of(dividend), factor)) - max(factor, 0) * (divisor - 1)
    return least if bound == -inf else max(least, -(-bound // divisor))


def floor_divide(a: Any, b: Any) -> Any:
    """`a // b`, with as little as possible left inside the division."""
    if type(a) is not Size and type(b) is not Size:
        return a // b
    known, key = (a if type(a) is Size else b).symbols.results, (floor_divide, repr(a), repr(b))
    if key not in known:
        known[key] = _floor_divide(a, b)
    return known[key]


def _floor_divide(a: Any, b: Any) -> Any:
    like = a.like if type(a) is Size else b.like
    if b == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if b < 0:
        return floor_divide(-a, -b)
    dividend, divisor = terms_of(a), terms_of(b)
    if (exact := polynomial.exact_quotient(dividend, divisor)) is not None:
        return like(exact)
    if bounds(a)[0] >= 0 and bounds(b - a)[0] > 0:
        return 0
    whole = {m: c for m, c in dividend.items() if polynomial.exact_quotient({m: c}, divisor) is not None}
    if whole:
        return floor_divide(like(whole), b) + floor_divide(a - like(whole), b)
    if bounds(a)[1] < 0:  # as a ceiling, it has a dividend that can be seen not to be negative
        return -floor_divide(b - 1 - a, b)
    if (common := gcd(*divisor.values(), *(c for m, c in dividend.items() if m))) > 1:
        return floor_divide(like({m: c // common for m, c in dividend.items() if c // common}), b // common)
    if type(b) is int and (carry := dividend.get((), 0) // b):  # so a convolution's `(n - 1) // 2 + 1` is one atom
        return floor_divide(a - carry * b, b) + carry
    return _quotient_atom(a, b)


def _quotient_atom(a: Any, b: Any) -> Size:
    (least, most), (smallest, largest) = bounds(a), bounds(b)
    low = least // (largest if least >= 0 else max(smallest, 1)) if least > -inf else -inf
    high = inf if most == inf else max(most, 0) // max(smallest, 1)
    values = [n.value if type(n) is Size else n for n in (a, b)]
    atom = Atom(f"(({a!r})//({b!r}))", values[0] // values[1], low, high, floor_divide, (a, b))
    return (a if type(a) is Size else b).symbols.intern(atom)
