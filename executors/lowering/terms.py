"""Scalar expressions: what one thread computes for one point of a kernel's axes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from executors.lowering.index import NO_AXES, Axis, Index
from prims.graph import Node, walk_back


class Draw(NamedTuple):
    seed: Node
    bits: int  # that each number takes


class Term:
    """`op` is the name of an elementwise prim, or one of these, with the `detail` that follows it:

    number: a Python number          index: no detail; the value of `index`     host: a CPU buffer
    load: a buffer, read at `index`  random: a `Draw`; the number at `index`    checked: a size that bounds args[0]
    inside: a size; whether `index` lies in its range                           custom: a user's prim
    reduce: an accumulator's type; args are its inputs, in pairs with their positions for an arg-reduction
    after: no detail; args[0], once the checks that are its other args are made
    field: the name of a member of the accumulator args[0]

    A random term with an arg is that word of the stream `index`.
    A load, or a check, happens only where its `mask` holds. `phase` counts the reductions that come before it.
    """

    __slots__ = ("op", "dtype", "args", "detail", "index", "mask", "needs", "axes", "phase", "number")

    def __init__(
        self,
        number: int,
        op: str,
        dtype: torch.dtype,
        args: tuple["Term", ...],
        detail: Any,
        index: Index | None,
        mask: "Term | None",
    ) -> None:
        self.number, self.op, self.dtype, self.args, self.detail = number, op, dtype, args, detail
        self.index: Any = index
        self.mask = mask
        self.needs = args + ((mask,) if mask else ()) + (loaded_terms(index) if index else ())
        self.axes: frozenset[Axis] = index.axes if index else NO_AXES
        self.phase = 0
        for term in self.needs:
            self.axes, self.phase = self.axes | term.axes, max(self.phase, term.phase)

    def __repr__(self) -> str:
        return f"<{self.op} {self.number}>"


def loaded_terms(index: Index) -> tuple[Term, ...]:
    return () if index.is_affine else tuple(atom.term for atom in index.atoms() if hasattr(atom, "term"))


@dataclass(frozen=True)
class Store:
    """`combine` is "set", or the reduction that a scatter applies atomically."""

    buffer: Node
    index: Index
    value: Term
    axes: frozenset[Axis]  # it happens once for each point of these
    combine: str = "set"

    @property
    def form(self) -> str:
        """That of the accumulator whose field it stores, if it does."""
        return self.value.args[0].detail.form if self.value.op == "field" else ""

    @property
    def needs(self) -> tuple[Term, ...]:
        return (self.value, *loaded_terms(self.index))


def reachable(ends: Iterable[Term], stop: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """`ends` and what they need, in an order to compute them. The search does not go beyond a `stop` term."""
    return walk_back(ends, stop, attrgetter("needs"))
