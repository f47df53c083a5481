"""Questions about sizes that record no guard, but where they say so. For plain ints they are exact."""

from collections.abc import Iterable
from math import gcd
from typing import Any

from prims.sizes import polynomial
from prims.sizes.polynomial import Atom
from prims.sizes.size import Size, Symbolic, bounds, terms_of

_PLAIN = frozenset([int])


def hint(n: Any) -> Any:
    """The present value, for a choice that is right whatever the size is, and at worst slower."""
    return n if type(n) is int or not isinstance(n, Symbolic) else n.value


def hints(sizes: Iterable[Any]) -> tuple:
    sizes = tuple(sizes)
    return sizes if _PLAIN.issuperset(map(type, sizes)) else tuple(map(hint, sizes))


def is_symbolic(value: Any) -> bool:
    """Whether it is symbolic, or a nested tuple or list has something that is."""
    return any(map(is_symbolic, value)) if isinstance(value, (tuple, list)) else isinstance(value, Symbolic)


def identical(a: Any, b: Any) -> bool:
    """Whether two sizes, or nested tuples of them and other things, are equal for all values of the symbols."""
    if type(a) is int and type(b) is int:
        return a == b
    if isinstance(a, tuple) and isinstance(b, tuple):
        is_plain = _PLAIN.issuperset(map(type, a + b))
        return a == b if is_plain else len(a) == len(b) and all(map(identical, a, b))
    if isinstance(a, Symbolic) or isinstance(b, Symbolic):
        symbols = (a if isinstance(a, Symbolic) else b).symbols
        return repr(symbols.simplified(a)) == repr(symbols.simplified(b))
    return a == b


def equal(a: tuple, b: tuple) -> bool:
    """`a == b` for tuples of sizes. Where their lengths or any two items surely differ, it needs no guard."""
    if len(a) != len(b):
        return False
    if Size in map(type, a + b) and any(surely_lt(x, y) or surely_lt(y, x) for x, y in zip(a, b)):
        return False
    return a == b


def surely_le(a: Any, b: Any) -> bool:
    """Whether `a <= b` for all values of the symbols, as far as their form shows."""
    gap = b - a
    return gap >= 0 if type(gap) is int else bounds(gap)[0] >= 0


def surely_lt(a: Any, b: Any) -> bool:
    return surely_le(a + 1, b)


def assume_le(a: Any, b: Any) -> bool:
    """Whether `a <= b` now. Only then does it guard, so the caller's other course must be right for all sizes."""
    return hint(a) <= hint(b) and a <= b


def divides(divisor: Any, n: Any) -> bool:
    """Whether `n` is a multiple of `divisor` for all values of the symbols."""
    if type(divisor) is int and type(n) is int:
        return n % divisor == 0
    return polynomial.exact_quotient(terms_of(n), terms_of(divisor)) is not None


def constant_factor(*sizes: Any) -> int:
    """The greatest int that divides them all, whatever the symbols are; 0 if all are 0."""
    if Size not in map(type, sizes):
        return gcd(*sizes)
    return gcd(*(coefficient for n in sizes for coefficient in terms_of(n).values()))


def common_factor(*sizes: Any) -> Any:
    """A size that divides them all, whatever the symbols are. For ints it is the greatest, and 0 if all are 0."""
    if Size not in map(type, sizes):
        return gcd(*sizes)
    for candidate in sorted((n for n in sizes if type(n) is Size), key=hint):
        if candidate.value > 0 and all(divides(candidate, n) for n in sizes):
            return candidate
    terms = [term for n in sizes for term in terms_of(n).items()]
    shared: tuple[Atom, ...] = ()
    for atom in terms[0][0]:
        if atom.low > 0 and all(polynomial.without(monomial, (*shared, atom)) is not None for monomial, _ in terms):
            shared += (atom,)
    return candidate.like({shared: constant_factor(*sizes)})


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def at_most(n: Any) -> Any:
    """The greatest int that `n` can be, if its form shows a small one; else `n`. For room that may be too ample."""
    most = bounds(n)[1]
    return int(most) if most <= 1024 else n


def smaller(a: Any, b: Any) -> Any:
    """`min`, which stays symbolic where either may be the smaller."""
    if surely_le(a, b) or surely_le(b, a):
        return a if surely_le(a, b) else b
    return _extreme(min, smaller, a, b)


def larger(a: Any, b: Any) -> Any:
    """`max`, which stays symbolic where either may be the larger."""
    if surely_le(a, b) or surely_le(b, a):
        return b if surely_le(a, b) else a
    return _extreme(max, larger, a, b)


def _extreme(choose: Any, function: Any, a: Any, b: Any) -> Size:
    low, high = map(choose, bounds(a), bounds(b))
    atom = Atom(f"{choose.__name__}({a!r}, {b!r})", choose(hint(a), hint(b)), low, high, function, (a, b))
    return (a if type(a) is Size else b).symbols.intern(atom)
