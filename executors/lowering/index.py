"""The integer algebra of indices: sums of multiples of atoms, always in one normal form.

A remainder is written `e - m * (e // m)`, so that splitting an index and putting it together again cancels by
plain addition. Bounds are inclusive, and a dividend is never negative where its result is used.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import gcd
from typing import Any

NO_AXES: frozenset["Axis"] = frozenset()


class Keyed:
    """Equal keys mean equal values."""

    __slots__ = ("key", "low", "high", "axes")
    key: str
    low: int
    high: int
    axes: frozenset["Axis"]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.key == other.key  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key


class Axis(Keyed):
    """A variable that runs from 0 up to its extent. An `unrolled` one is written out, value by value."""

    __slots__ = ("extent", "unrolled")

    def __init__(self, name: str, extent: int, unrolled: bool = False) -> None:
        self.key, self.low, self.high, self.extent, self.unrolled = name, 0, extent - 1, extent, unrolled
        self.axes = frozenset([self])

    @property
    def index(self) -> "Index":
        return Index({self: 1})


class Quotient(Keyed):
    __slots__ = ("inner", "divisor")

    def __init__(self, inner: "Index", divisor: int) -> None:
        self.inner, self.divisor, self.axes = inner, divisor, inner.axes
        self.key, self.low, self.high = f"({inner.key})/{divisor}", inner.low // divisor, inner.high // divisor


class Bounded(Keyed):
    """An index known to lie below `size` wherever it matters, though its own bounds do not show that."""

    __slots__ = ("inner",)

    def __init__(self, inner: "Index", size: int) -> None:
        self.inner, self.axes = inner, inner.axes
        self.key, self.low, self.high = f"({inner.key})<{size}", 0, size - 1


class Loaded(Keyed):
    """An index that the kernel computes from data, and has checked."""

    __slots__ = ("term",)

    def __init__(self, term: Any, size: int) -> None:
        self.term, self.axes, self.key, self.low, self.high = term, term.axes, f"@{term.number}", 0, size - 1


class Index(Keyed):
    __slots__ = ("terms", "constant")

    def __init__(self, terms: Mapping[Any, int], constant: int = 0) -> None:
        kept = [pair for pair in terms.items() if pair[1]]
        if len(kept) > 1:
            kept.sort(key=lambda pair: (-abs(pair[1]), pair[0].key))
        self.terms: dict[Any, int] = dict(kept)
        self.constant = low = high = constant
        axes, key = NO_AXES, ""
        for atom, factor in kept:
            low += factor * (atom.low if factor > 0 else atom.high)
            high += factor * (atom.high if factor > 0 else atom.low)
            axes = axes | atom.axes
            key += f"{factor}*{atom.key}+"
        self.low, self.high, self.axes, self.key = low, high, axes, f"{key}{constant}"

    def __add__(self, other: "Index | int") -> "Index":
        return Index(self.terms, self.constant + other) if isinstance(other, int) else linear((self, other), (1, 1))

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        return linear((self,), (factor,))

    def __floordiv__(self, divisor: int) -> "Index":
        if divisor == 1:
            return self
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        rest = Index({atom: factor for atom, factor in self.terms.items() if factor % divisor}, self.constant)
        carry = rest.low // divisor
        rest += -carry * divisor
        return Index(whole, carry) if rest.high < divisor else Index(whole, carry) + _quotient(rest, divisor)

    def __mod__(self, modulus: int) -> "Index":
        return (self - self // modulus * modulus).below(modulus)

    def below(self, size: int) -> "Index":
        """The same value, given that it lies in `range(size)`."""
        if size == 1:
            return ZERO
        return self if self.low >= 0 and self.high < size else Index({Bounded(self, size): 1})

    @property
    def is_affine(self) -> bool:
        return all(type(atom) is Axis for atom in self.terms)

    @property
    def alignment(self) -> int:
        """A number that divides every value; 0 if the value is always 0."""
        return gcd(self.constant, *self.terms.values())

    def atoms(self) -> Iterable[Any]:
        """Its atoms and, before each, those inside it."""
        for atom in self.terms:
            if isinstance(atom, (Quotient, Bounded)):
                yield from atom.inner.atoms()
            yield atom

    def replace(self, values: Mapping[Axis, "Index"], keep_bounds: bool = False) -> "Index":
        """Substitutes axes and simplifies. Bounds that were only promised are dropped, unless kept."""
        if self.is_affine and not any(axis in values for axis in self.axes):
            return self

        def replaced(atom: Any) -> Index:
            if type(atom) is Quotient:
                return atom.inner.replace(values, keep_bounds) // atom.divisor
            if type(atom) is Bounded:
                inner = atom.inner.replace(values, keep_bounds)
                return inner.below(atom.high + 1) if keep_bounds else inner
            return values[atom] if atom in values else Index({atom: 1})

        return linear([replaced(atom) for atom in self.terms], list(self.terms.values()), self.constant)


ZERO = Index({})


def _quotient(dividend: Index, divisor: int) -> Index:
    factors = list(dividend.terms.items())
    for count in range(len(factors), 0, -1):  # low terms that cannot carry into the high ones drop out
        common = gcd(divisor, *(factor for _, factor in factors[:count]))
        low = Index(dict(factors[count:]), dividend.constant % common)
        if common > 1 and low.low >= 0 and low.high < common:
            high = Index({atom: factor // common for atom, factor in factors[:count]}, dividend.constant // common)
            return high // (divisor // common)
    if len(factors) == 1 and type(inner := factors[0][0]) is Quotient and factors[0][1] == 1:
        return (inner.inner + dividend.constant * inner.divisor) // (inner.divisor * divisor)
    return Index({Quotient(dividend, divisor): 1})


def linear(indices: Sequence[Index], factors: Sequence[int], constant: int = 0) -> Index:
    """The sum of products. With strides for factors, an address."""
    terms: dict[Any, int] = {}
    for index, factor in zip(indices, factors):
        constant += index.constant * factor
        for atom, own in index.terms.items():
            terms[atom] = terms.get(atom, 0) + own * factor
    return Index(terms, constant)


def coordinates(address: Index, shape: Sequence[int], strides: Sequence[int]) -> tuple[Index, ...]:
    """The index of the element at `address`, in a layout that is nested."""
    result = [ZERO] * len(shape)
    for dim in sorted((dim for dim in range(len(shape)) if shape[dim] > 1), key=lambda dim: -strides[dim]):
        quotient = address // strides[dim]
        result[dim] = quotient.below(shape[dim])
        address = (address - quotient * strides[dim]).below(strides[dim])
    return tuple(result)
