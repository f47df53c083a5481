"""Scalar expressions: what one thread computes for one point of a kernel's axes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from executors.lowering.index import NO_AXES, Axis, Index
from prims.graph import Node, walk_back


class Sample(NamedTuple):
    """Where a random term's numbers come from."""

    seed: Node
    bits: int  # that each number takes


class Op(str, Enum):
    """The terms that are no elementwise prim. Each comment gives the `detail`, and then what the term means."""

    NUMBER = "number"  # a Python number
    INDEX = "index"  # none; the value of `index`
    HOST = "host"  # a CPU buffer and an offset; that element
    LOAD = "load"  # a buffer; its element at `index`
    RANDOM = "random"  # a `Sample`; the number at `index`, or with an arg, that word of the stream `index`
    CHECKED = "checked"  # a size; args[0], which is checked to be below it
    INSIDE = "inside"  # a size; whether `index` lies in its range
    CUSTOM = "custom"  # a user's prim; its result
    REDUCE = "reduce"  # an `Accumulator` of its args, which are in pairs with their positions for an arg-reduction
    AFTER = "after"  # none; args[0], once the checks that are its other args are made
    FIELD = "field"  # a name; that member of the accumulator args[0]


class Coverage(Enum):
    """Which elements of a kernel's iteration domain go into one accumulator."""

    ROW = "row"  # a row, over all the threads that share it
    TILE = "tile"  # a block's part of a row
    SUBROW = "subrow"  # a short stretch of a row, which a few neighbouring threads hold
    COLUMN = "column"  # one position in each of a thread's rows
    SCAN = "scan"  # a row up to the present element


class Accumulator(NamedTuple):
    """The detail of a reduce term."""

    type: str  # a struct of `reductions.cuh`
    coverage: Coverage
    arity: int  # how many of the term's args make one input
    merging: bool = False  # whether an input is the fields of another accumulator


class Term:
    """`op` is the name of an elementwise prim, or an `Op`.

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
        """For example `t7 = add(t5, t6)`, or `t5 = load(<input #3>, at 64*row+1*col+0)`."""
        parts = [f"t{arg.number}" for arg in self.args]
        if self.detail is not None:
            parts.append(repr(self.detail))
        if self.index is not None:
            parts.append(f"at {self.index}")
        if self.mask:
            parts.append(f"if t{self.mask.number}")
        return f"t{self.number} = {self.op.value if isinstance(self.op, Op) else self.op}({', '.join(parts)})"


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
    def coverage(self) -> Coverage | None:
        """That of the accumulator whose field it stores, if it does."""
        return self.value.args[0].detail.coverage if self.value.op == Op.FIELD else None

    @property
    def needs(self) -> tuple[Term, ...]:
        return (self.value, *loaded_terms(self.index))


def reachable(ends: Iterable[Term], stop: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """`ends` and what they need, in an order to compute them. The search does not go beyond a `stop` term."""
    return walk_back(ends, stop, attrgetter("needs"))
