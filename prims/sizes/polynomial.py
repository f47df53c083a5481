"""Arithmetic on polynomials with integer coefficients. One is a dict from monomials to coefficients, none of them 0.

A monomial is a tuple of atoms sorted by name, so `2*s0*s1 + 3` is `{(s0, s1): 2, (): 3}`.
"""

from dataclasses import dataclass
from math import inf, prod
from operator import attrgetter
from typing import Any


@dataclass(eq=False, slots=True)
class Atom:
    """A symbol, or a `function` of `operands` that is no polynomial. `name` is Python for it, and `value` its present
    value. Under the guards so far, it lies between `low` and `high`."""

    name: str
    value: int
    low: float
    high: float
    function: Any = None
    operands: tuple = ()


Monomial = tuple[Atom, ...]
Polynomial = dict[Monomial, int]

_name = attrgetter("name")


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """`a + factor * b`."""
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    return add(a, b, -1)


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, x in a.items():
        for right, y in b.items():
            monomial = tuple(sorted(left + right, key=_name)) if left and right else left or right
            total[monomial] = total.get(monomial, 0) + x * y
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def _rank(monomial: Monomial) -> tuple:
    return -len(monomial), [atom.name for atom in monomial]


def leading(a: Polynomial) -> Monomial:
    """The monomial of the highest degree; of several, the first by name."""
    return min(a, key=_rank)


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """The quotient of two monomials, or None if there is none."""
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def exact_quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """The polynomial whose product with `b` is `a`, by long division; None if there is none."""
    quotient, head = {}, leading(b)
    while a:
        top = leading(a)
        monomial = without(top, head)
        if monomial is None or a[top] % b[head]:
            return None
        quotient[monomial] = a[top] // b[head]
        a = add(a, multiply({monomial: quotient[monomial]}, b), -1)
    return quotient


def lower_bound(a: Polynomial) -> float:
    """Writes each atom as its least value plus an excess, so that `s0*s1 - s1` shows itself to be at least 2."""
    in_excesses: Polynomial = {}
    for monomial, coefficient in a.items():
        term: Polynomial = {(): coefficient}
        for atom in monomial:
            if atom.low == -inf:
                return -inf
            term = multiply(term, {(atom,): 1, (): int(atom.low)})
        in_excesses = add(in_excesses, term)
    bound: float = in_excesses.pop((), 0)
    for monomial, coefficient in in_excesses.items():
        if coefficient < 0:
            bound += coefficient * prod(atom.high - atom.low or 1 for atom in monomial)
    return bound


def evaluate(a: Polynomial) -> int:
    return sum(coefficient * prod([atom.value for atom in monomial]) for monomial, coefficient in a.items())


def as_python(a: Polynomial) -> str:
    """Equal polynomials give equal text."""
    text = ""
    for monomial in sorted(a, key=_rank):
        coefficient = a[monomial]
        factors = [atom.name for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
    return text[3:] if text[1] == "+" else f"-{text[3:]}"
