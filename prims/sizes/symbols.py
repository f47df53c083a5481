"""The symbols of one trace or one plan, and the guards under which it holds."""

import sys
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from prims.sizes import polynomial
from prims.sizes.polynomial import Atom
from prims.sizes.size import NAMESPACE, Real, Size, Symbolic, bounds, real

LEAST = 2  # sizes 0 and 1 broadcast, and have strides of their own, so no symbol stands for them
MOST = 2**48


class Symbols:
    """`guards` has Python for each condition that was assumed, with the place that asked."""

    def __init__(self, values: Sequence[int] = ()) -> None:
        self.sizes: list[Size] = []
        self.guards: dict[str, str] = {}
        self.bounds: dict[str, tuple[float, float]] = {}  # by the text of a size
        self.results: dict[tuple, Any] = {}  # of arithmetic, by the function and the texts of its operands
        self.learns = True  # whether later answers may rely on a new guard, which must then be checked with the rest
        self.place: Callable[[], str] = _asking_line
        self._atoms: dict[str, Atom] = {}
        self._solved: dict[Atom, Any] = {}  # symbols that a guard has shown to equal a size in the others
        for value in values:
            self.new(value)

    @property
    def values(self) -> tuple[int, ...]:
        return tuple(size.value for size in self.sizes)

    def new(self, value: int) -> Size:
        self.sizes.append(self.intern(Atom(f"s{len(self.sizes)}", value, LEAST, MOST)))
        return self.sizes[-1]

    def intern(self, atom: Atom) -> Size:
        return Size(self, {(self._atoms.setdefault(atom.name, atom),): 1})

    def require(self, condition: str) -> None:
        if condition not in self.guards:
            self.guards[condition] = self.place()

    def knowledge(self) -> tuple[dict[str, str], list[Atom], dict[Atom, Any]]:
        """The guards, and what has been learnt from them: the bounds of atoms, and the symbols that are eliminated."""
        return self.guards, list(self._atoms.values()), self._solved

    def assume(self, guards: dict[str, str], atoms: list[Atom], solved: dict[Atom, Any]) -> None:
        """Takes on the `knowledge` of like symbols. Its atoms must be interned here, with their bounds."""
        self.guards |= guards
        self._solved |= solved
        self.bounds.clear()
        self.results.clear()

    def fix(self, n: Symbolic) -> None:
        """Guards on the present value of each symbol in `n`."""
        substituted(n, lambda atom: atom.value if self.is_zero(self.intern(atom) - atom.value) else None)

    def is_positive(self, n: Any) -> bool:
        n = self.simplified(n)
        low, high = bounds(n)
        if low > 0 or high <= 0:
            return low > 0
        self.require(f"{n} > 0" if n.value > 0 else f"{n} <= 0")
        self._narrow(n if n.value > 0 else 1 - n)
        return n.value > 0

    def is_zero(self, n: Any) -> bool:
        n = self.simplified(n)
        low, high = bounds(n)
        if low > 0 or high < 0 or low == high:
            return low == high == 0
        if n.text.startswith("-"):  # so that `a == b` and `b == a` are one guard
            n, low, high = -n, -high, -low
        if n.value:
            self.require(f"{n} != 0")
            if low == 0 or high == 0:
                self._narrow(n if low == 0 else -n)
            return False
        self.require(f"{n} == 0")
        if self.learns:
            self._solve(n)
        return True

    def _narrow(self, positive: Size) -> None:
        """Learns a bound from `positive > 0`, if that is a multiple of one atom plus a constant."""
        (monomial, factor), *others = [term for term in positive.terms.items() if term[0]]
        if self.learns and len(monomial) == 1 and not others:
            atom, room = monomial[0], positive.terms.get((), 0) - 1
            if factor > 0:
                atom.low = max(atom.low, -(room // factor))
            else:
                atom.high = min(atom.high, room // -factor)
            self.bounds.clear()

    def _solve(self, zero: Size) -> None:
        """Eliminates a symbol by the equation `zero == 0`, if it is linear in one. The newest goes first."""
        present = _symbols_in(zero)
        for size in reversed(self.sizes):
            ((monomial, _),) = size.terms.items()
            if factor := zero.terms.get(monomial):
                rest = zero - size * factor
                value = polynomial.exact_quotient(rest.terms if type(rest) is Size else {(): rest}, {(): -factor})
                if value is not None and present.count(monomial[0]) == 1 and bounds(zero.like(value))[0] > 0:
                    self._solved[monomial[0]] = zero.like(value)
                    return

    def simplified(self, n: Any) -> Any:
        """`n` without the symbols that have been eliminated."""
        if not self._solved or not isinstance(n, Symbolic):
            return n
        return substituted(n, lambda atom: self.simplified(self._solved[atom]) if atom in self._solved else None)

    def converter(self, sizes: Sequence[Any]) -> Callable[[Symbolic], Any]:
        """A function that puts `sizes`, which are ints or other symbols, in the place of these symbols."""
        by_name = {own.text: other for own, other in zip(self.sizes, sizes, strict=True)}
        known: dict[str, Any] = {}

        def convert(n: Symbolic) -> Any:
            if n.text not in known:
                known[n.text] = substituted(self.simplified(n), lambda atom: by_name[atom.name])
            return known[n.text]

        return convert


def substituted(n: Any, replace: Callable[[Atom], Any]) -> Any:
    """`n` with `replace(symbol)` for each symbol, unless that is None."""
    if type(n) is Real:
        return real(n.form, *(substituted(operand, replace) for operand in n.operands))
    if type(n) is not Size:
        return n

    def factor(atom: Atom) -> Any:
        if atom.function:
            return atom.function(*(substituted(operand, replace) for operand in atom.operands))
        new = replace(atom)
        return n.like({(atom,): 1}) if new is None else new

    return sum(coefficient * prod(map(factor, monomial)) for monomial, coefficient in n.terms.items())


def evaluator(count: int, expression: str) -> Callable[..., Any]:
    """The function of the values of `count` symbols that this Python computes."""
    return eval(f"lambda {', '.join(f's{i}' for i in range(count))}: {expression}", dict(NAMESPACE))


def _symbols_in(n: Any) -> list[Atom]:
    """Once for each occurrence."""
    atoms = [atom for monomial in n.terms for atom in monomial] if type(n) is Size else []
    inside = [symbol for atom in atoms for operand in atom.operands for symbol in _symbols_in(operand)]
    return [atom for atom in atoms if not atom.function] + inside


def _asking_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
