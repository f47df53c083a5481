"""A stage is one thing that a kernel produces, over axes of its own: a value, a reduction, a scan or a write."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

import prims
from executors.lowering.index import NO_AXES, ZERO, Axis, Index, Quotient, linear
from executors.lowering.terms import Op, Term, loaded_terms, reachable
from executors.lowering.values import Lowering, Point, address
from executors.passes.legalize import Legalized
from executors.passes.split_reductions import FINISH, PARTIAL, Finish
from prims.graph import Node
from prims.prim import Kind
from prims.sizes import common_factor, divides, hint, identical, is_symbolic

MAX_UNROLLED = 4  # the most parts of a cat, or points that share work, that one thread computes
_MANY_POINTS, _MUCH_WORK = 2**16, 32  # from which on it pays to look for work that points share
_SHARED_ENOUGH = 0.7  # the share of the work that may remain once such an axis is written out
_VECTOR = 8  # the most elements that a thread moves at once
Values = Mapping[Axis, Index]


class Access(NamedTuple):
    buffer: Node
    index: Index  # type: ignore[assignment]
    elements: int  # how many it touches at the present sizes; 0 for a seed or a host scalar, which move no bytes

    @property
    def nbytes(self) -> int:
        return self.elements * self.buffer.dtype.itemsize

    @property
    def is_random(self) -> bool:
        """Whether it stands for random numbers, drawn from a seed."""
        return not self.elements and bool(self.index.terms)


def points_now(axes: Iterable[Axis]) -> int:
    """How many points the axes have at the present sizes. Only heuristics may go by it."""
    return prod([hint(axis.extent) for axis in axes])


def access(buffer: Node, index: Index) -> Access:
    return Access(buffer, index, min(hint(buffer.numel) or 2**62, points_now(index.axes)))


class Role(Enum):
    """What a stage makes. Each comment names the tensor that the stage's `point` indexes."""

    VALUE = "value"  # the node itself
    REDUCE = "reduce"  # its operand
    PARTIAL = "partial"  # its operand; this is the first half of a split reduction
    SCAN = "scan"  # its operand
    SCATTER = "scatter"  # its source; a value stage has copied the base before
    UPDATE = "update"  # the target, which is an input


@dataclass(frozen=True)
class Stage:
    role: Role
    node: Node
    target: Node  # what is written: the node, or for an update a view of an input
    point: Point = ()
    reads: tuple[Access, ...] = ()
    operations: int = 0
    checks: bool = False  # whether it checks an index that comes from data

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return NO_AXES.union(*[index.axes for index in self.point])

    def __str__(self) -> str:
        """For example `reduce <sum #9> at (1*a0+0, 1*a1+0) over a1, reading <input #3>[64*a0+1*a1+0]`."""
        text = f"{self.role.value} {self.node!r} at {self.point}"
        if self.reduced:
            text += f" over {', '.join(sorted(map(str, self.reduced)))}"
        return f"{text}, reading {', '.join(f'{read.buffer!r}[{read.index}]' for read in self.reads) or 'nothing'}"

    @property
    def dims(self) -> tuple[int, ...]:
        """Those of its sources that it reduces."""
        if self.role not in (Role.REDUCE, Role.PARTIAL):
            return ()
        return (0,) if self.node.prim is FINISH else self.node.args[1]

    @cached_property
    def reduced(self) -> frozenset[Axis]:
        return NO_AXES.union(*[self.point[dim].axes for dim in self.dims])

    @property
    def sources(self) -> tuple[Node, ...]:
        """The tensors that `point` indexes."""
        if self.role in (Role.VALUE, Role.UPDATE):
            return (self.node,)
        if isinstance(self.node, Finish):
            return self.node.partials
        if self.role is Role.SCATTER:
            _base, _indices, source, _combine = self.node.args
            return (source,)
        return (self.node.args[0],)

    @cached_property
    def write(self) -> Access:
        """For a partial, within one row of its workspace. A scatter has none that is known."""
        kept = tuple(index for dim, index in enumerate(self.point) if dim not in self.dims)
        if self.role is Role.PARTIAL:
            return access(self.node, linear(kept, self.node.spec.strides[1:]))
        return access(self.target.root, address(self.target, kept))

    def renamed(self, values: Values) -> "Stage":
        if self.axes.isdisjoint(values):
            return self
        point = tuple([index.replace(values) for index in self.point])
        reads = tuple([Access(read.buffer, read.index.replace(values), read.elements) for read in self.reads])
        return Stage(self.role, self.node, self.target, point, reads, self.operations, self.checks)

    def terms(self, lowering: Lowering, values: Values) -> list[Term]:
        """What it stores or accumulates, with unrolled axes at these values."""
        point = tuple(index.replace(values) for index in self.point)
        if self.role is not Role.VALUE:
            return [lowering.value(source, point) for source in self.sources]
        if self.node.prim is prims.scatter:
            return [lowering.value(self.node.args[0], point)]
        return [lowering.compute(self.node, point)]


def assignments(axes: frozenset[Axis]) -> Iterator[dict[Axis, Index]]:
    """Each combination of values of the unrolled axes among these."""
    unrolled = sorted((axis for axis in axes if axis.unrolled), key=lambda axis: axis.key)
    for values in itertools.product(*(range(axis.extent) for axis in unrolled)):
        yield {axis: ZERO + value for axis, value in zip(unrolled, values)}


class Axes:
    """Makes axes with names that sort in the order of their making."""

    def __init__(self) -> None:
        self._count = itertools.count()

    def new(self, extent: int, unrolled: bool = False) -> Axis:
        return Axis(f"a{next(self._count):06}", extent, unrolled)

    def split(self, axis: Axis, inner: int, unroll_outer: bool = False) -> dict[Axis, Index]:
        outer = self.new(axis.extent // inner, axis.unrolled or unroll_outer)
        return {axis: Index({outer: inner, self.new(inner, axis.unrolled): 1})}


def _division_split(indices: list[Index], axes: Axes) -> Values | None:
    """A split of one axis that takes it out of a division."""
    for index in indices:
        for atom in () if index.is_affine else index.atoms():
            if type(atom) is Quotient:
                for axis, factor in atom.inner.terms.items():
                    inner = atom.divisor // common_factor(atom.divisor, factor)
                    if type(axis) is Axis and 1 < hint(inner) < hint(axis.extent) and divides(inner, axis.extent):
                        return axes.split(axis, inner)
    return None


def _selection_split(stage: Stage, terms: list[Term], axes: Axes) -> Values | None:
    """A split that writes out the equal parts of a cat, so that one thread computes them all from shared loads."""
    if stage.role is Role.SCAN or any(axis.unrolled for axis in stage.axes):
        return None
    grain: dict[Axis, int] = {}
    for term in terms:
        if term.op == Op.INSIDE and identical(tuple(term.index.terms.values()), (1,)) and term.index.is_affine:
            (axis,) = term.index.axes
            grain[axis] = common_factor(grain.get(axis, axis.extent), term.index.constant, term.detail)
    for axis, inner in grain.items():
        parts = axis.extent // inner
        if hint(inner) >= _VECTOR and not is_symbolic(parts) and 1 < parts <= MAX_UNROLLED:
            return axes.split(axis, inner, unroll_outer=True)
    return None


def _sharing_split(
    stage: Stage, terms: list[Term], terms_of: Callable[[Stage], list[Term]], axes: Axes
) -> Values | None:
    """Writes out a short axis along which much of the work is the same, as it is within a pooling window."""
    points = points_now(stage.axes)
    if stage.role not in (Role.VALUE, Role.PARTIAL) or len(terms) < _MUCH_WORK or points < _MANY_POINTS:
        return None
    accesses = [stage.write, *(access(term.detail, term.index) for term in terms if term.op == Op.LOAD)]
    large = [a.index for a in accesses if 16 * a.elements >= points]
    in_vectors = {axis for index in large for axis, factor in index.terms.items() if abs(hint(factor)) < _VECTOR}

    def work(terms: list[Term]) -> int:
        return sum(not term.axes.isdisjoint(in_vectors) for term in terms)

    room = MAX_UNROLLED // prod(axis.extent for axis in stage.axes if axis.unrolled)
    for axis in sorted(stage.axes - in_vectors, key=str):
        last_reduced = {a for a in stage.reduced if not a.unrolled} == {axis}
        is_short = not is_symbolic(axis.extent) and axis.extent <= room
        if not axis.unrolled and is_short and not last_reduced and work(terms) >= _MUCH_WORK:
            values = {axis: axes.new(axis.extent, unrolled=True).index}
            if work(terms_of(stage.renamed(values))) <= _SHARED_ENOUGH * work(terms) * axis.extent:
                return values
    return None


def _reads(terms: list[Term]) -> tuple[Access, ...]:
    """Each distinct access among the terms: loads first, then host scalars and seeds."""
    reads = [access(term.detail, term.index) for term in terms if term.op == Op.LOAD]
    for term in terms:
        if term.op == Op.HOST:
            buffer, _offset = term.detail
            reads.append(Access(buffer, ZERO, 0))
        elif term.op == Op.RANDOM:
            reads.append(Access(term.detail.seed, term.index, 0))
    return tuple(dict.fromkeys(reads))


def _first_point(stage: Stage, axes: Axes) -> Point:
    """A new axis for each dim that has more than one element. A workspace of even a single row is reduced."""
    reduces_workspace = stage.node.prim is FINISH and stage.role is Role.REDUCE
    return tuple(
        axes.new(size).index if (reduces_workspace and dim == 0) or size > 1 else ZERO
        for dim, size in enumerate(stage.sources[0].shape)
    )


def analyse(stage: Stage, in_memory: Callable[[Node], bool], device: torch.device, axes: Axes) -> Stage:
    """Gives a stage its axes, split until its reads need as few divisions and selections as they can."""

    def terms_of(stage: Stage) -> list[Term]:
        lowering, ends = Lowering(in_memory, device), []
        for values in assignments(stage.axes):
            ends += stage.terms(lowering, values)
            if stage.role is Role.SCATTER:
                point = tuple(index.replace(values) for index in stage.point)
                ends += loaded_terms(lowering.scatter_address(stage.node, point))
        return reachable(ends)

    stage = replace(stage, point=_first_point(stage, axes))
    while True:
        terms = terms_of(stage)
        split = (
            _division_split([term.index for term in terms if term.index], axes)
            or _selection_split(stage, terms, axes)
            or _sharing_split(stage, terms, terms_of, axes)
        )
        if split is None:
            checks = any(term.op == Op.CHECKED for term in terms)
            return replace(stage, reads=_reads(terms), operations=len(terms), checks=checks)
        stage = stage.renamed(split)


def stages_of(node: Node, legalized: Legalized) -> list[Stage]:
    """The stages that compute a materialized node. A scatter first copies its base, unless it works in place."""
    if node in legalized.aliases:
        roles = [Role.SCATTER]
    elif node.prim is prims.scatter:
        roles = [Role.VALUE, Role.SCATTER]
    elif node.prim.kind is Kind.REDUCTION and node not in legalized.unrolled:
        roles = [Role.PARTIAL if node.prim is PARTIAL else Role.REDUCE]
    else:
        roles = [Role.SCAN if node.prim is prims.scan else Role.VALUE]
    return [Stage(role, node, node) for role in roles]
