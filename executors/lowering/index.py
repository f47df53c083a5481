"""The integer algebra of indices: sums of multiples of atoms, always in one normal form.

A remainder is written `e - m * (e // m)`, so that splitting an index and putting it together again cancels by
plain addition. Bounds are inclusive, and a dividend is never negative where its result is used. Factors and
bounds may be symbolic sizes. A simplification is then made only if it holds for all their values.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from prims.sizes import common_factor, constant_factor, divides, hint, identical, surely_le, surely_lt

NO_AXES: frozenset["Axis"] = frozenset()
_LONGEST = 20_000  # characters in a key

gives_up = ContextVar("gives_up", default=False)  # whether a longer one raises `TooInvolved`


class TooInvolved(Exception):
    """Divisions that do not cancel have nested, and each level doubles an index."""


class Keyed:
    """Equal keys mean equal values."""

    __slots__ = ("key", "low", "high", "axes")
    key: str
    low: int
    high: int
    axes: frozenset["Axis"]

    def __getattr__(self, name: str) -> int:
        """The bounds are worked out when first asked for, which for most indices is never."""
        if name not in ("low", "high"):
            raise AttributeError(name)
        self.find_bounds()
        return getattr(self, name)

    def find_bounds(self) -> None:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.key == other.key  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key


class Axis(str):
    """A variable that runs from 0 up to its extent. An `unrolled` one is written out, value by value.

    It is its own name, since planning does little but look axes up, and a string hashes without a call.
    """

    key: str
    low = 0
    high: int
    extent: int
    unrolled: bool
    axes: frozenset["Axis"]
    index: "Index"  # type: ignore[assignment]

    def __new__(cls, name: str, extent: int, unrolled: bool = False) -> "Axis":
        axis = super().__new__(cls, name)
        axis.key, axis.high, axis.extent, axis.unrolled = name, extent - 1, extent, unrolled
        axis.axes = frozenset([axis])
        axis.index = Index({axis: 1})
        return axis

    def __repr__(self) -> str:
        return self.key


class Quotient(Keyed):
    __slots__ = ("inner", "divisor")

    def __init__(self, inner: "Index", divisor: int) -> None:
        self.inner, self.divisor, self.axes = inner, divisor, inner.axes
        self.key = f"({inner.key})/{divisor}"
        if len(self.key) > _LONGEST and gives_up.get():
            raise TooInvolved

    def find_bounds(self) -> None:
        self.low, self.high = self.inner.low // self.divisor, self.inner.high // self.divisor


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


def _coarsest_first(term: tuple[Any, int]) -> tuple[int, str]:
    atom, factor = term
    return -abs(hint(factor)), atom.key


class Index(Keyed):
    __slots__ = ("terms", "constant", "is_affine")

    def __init__(self, terms: Mapping[Any, int], constant: int = 0) -> None:
        kept = [pair for pair in terms.items() if type(pair[1]) is not int or pair[1]]
        if len(kept) > 1:
            kept.sort(key=_coarsest_first)
        self.terms: dict[Any, int] = dict(kept)
        self.constant = constant
        axes, key, self.is_affine = NO_AXES, "", True
        for atom, factor in kept:
            axes = axes | atom.axes
            key += f"{factor}*{atom.key}+"
            if type(atom) is not Axis:
                self.is_affine = False
        self.axes, self.key = axes, f"{key}{constant}"

    def find_bounds(self) -> None:
        self.low = self.high = self.constant
        for atom, factor in self.terms.items():
            least, most = (atom.low, atom.high) if factor >= 0 else (atom.high, atom.low)
            self.low, self.high = self.low + factor * least, self.high + factor * most

    def __add__(self, other: "Index | int") -> "Index":
        return Index(self.terms, self.constant + other) if isinstance(other, int) else linear((self, other), (1, 1))

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        return linear((self,), (factor,))

    def __floordiv__(self, divisor: int) -> "Index":
        if identical(divisor, 1):
            return self
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if divides(divisor, factor)}
        rest = Index({atom: factor for atom, factor in self.terms.items() if atom not in whole}, self.constant)
        carry = rest.low // divisor
        if not identical(carry, 0):
            rest += -carry * divisor
        return Index(whole, carry) if surely_lt(rest.high, divisor) else Index(whole, carry) + _quotient(rest, divisor)

    def __mod__(self, modulus: int) -> "Index":
        return (self - self // modulus * modulus).below(modulus)

    def below(self, size: int) -> "Index":
        """The same value, given that it lies in `range(size)`."""
        if identical(size, 1):
            return ZERO
        return self if self.lies_below(size) else Index({Bounded(self, size): 1})

    def lies_below(self, size: int) -> bool:
        """Whether its bounds show that it lies in `range(size)`."""
        return surely_le(0, self.low) and surely_lt(self.high, size)

    @property
    def alignment(self) -> int:
        """A number that divides every value; 0 if the value is always 0."""
        return constant_factor(self.constant, *self.terms.values())

    def atoms(self) -> Iterable[Any]:
        """Its atoms and, before each, those inside it."""
        for atom in self.terms:
            if isinstance(atom, (Quotient, Bounded)):
                yield from atom.inner.atoms()
            yield atom

    def replace(self, values: Mapping[Axis, "Index"], keep_bounds: bool = False) -> "Index":
        """Substitutes axes and simplifies. Bounds that were only promised are dropped, unless kept."""
        if self.is_affine and self.axes.isdisjoint(values):
            return self
        if self.is_affine:
            return linear([values.get(axis, axis.index) for axis in self.terms], self.terms.values(), self.constant)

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
        common = common_factor(divisor, *(factor for _, factor in factors[:count]))
        if not identical(common, 1) and Index(dict(factors[count:]), dividend.constant % common).lies_below(common):
            high = Index({atom: factor // common for atom, factor in factors[:count]}, dividend.constant // common)
            return high // (divisor // common)
    if len(factors) == 1 and type(inner := factors[0][0]) is Quotient and identical(factors[0][1], 1):
        return (inner.inner + dividend.constant * inner.divisor) // (inner.divisor * divisor)
    return Index({Quotient(dividend, divisor): 1})


def linear(indices: Sequence[Index], factors: Iterable[int], constant: int = 0) -> Index:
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
