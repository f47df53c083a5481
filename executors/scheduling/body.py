"""Lowers a scheduled group to the stores that its kernel makes, with the reductions among their terms."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import torch

from executors.fusion.domain import extent
from executors.fusion.stage import Stage, Values, assignments
from executors.lowering.index import ZERO, Axis, Index, linear
from executors.lowering.terms import Store, Term
from executors.lowering.values import Lowering, flat_position
from executors.passes.legalize import FINISH, Partial, accumulator_for, sibling_key
from executors.passes.precision import HALF
from executors.scheduling.problem import Problem
from executors.scheduling.schedule import Schedule
from prims.graph import Node
from prims.layout import contiguous_strides

_SCANS = {"sum": "Sum", "prod": "Product", "amax": "Max", "amin": "Min", "logsumexp": "LogSumExp"}


class Accumulator(NamedTuple):
    """The detail of a reduce term."""

    type: str
    form: str  # row, column, segment or scan
    arity: int  # how many of the term's args make one input
    merging: bool = False  # whether an input is the fields of another accumulator


@dataclass(frozen=True)
class Body:
    stores: list[Store]
    part: Axis  # which of a row's blocks this is
    row_block: Axis
    segment_lanes: int  # threads that a segment sum combines
    slots: dict[Partial, int]


def _is_half_load(term: Term) -> bool:
    while term.op == "convert_element_type":
        term = term.args[0]
    return term.op == "load" and term.dtype in HALF


class _Builder:
    def __init__(self, problem: Problem, schedule: Schedule, lowering: Lowering) -> None:
        self.problem, self.schedule, self.lowering = problem, schedule, lowering
        self.siblings = {sibling_key(s.node.prim, s.node) for s in problem.stages if s.kind == "reduce"}
        # A row on chip is cheap to visit twice, and two plain sums cost less than Welford's or an online softmax.
        self.two_pass = problem.rereads and schedule.hold != "stream"
        spaces = problem.spaces
        sums = [s for s in problem.stages if s.kind == "partial" and spaces.partial_form(s) == "segment"]
        lanes = gcd(32, schedule.lanes, *(extent(spaces.segment(stage)) // schedule.vector for stage in sums))
        part, row_block = Axis("part", schedule.parts), Axis("row_block", schedule.row_blocks)
        self.body = Body([], part, row_block, lanes, {})

    def reduce(self, accumulator: Accumulator, inputs: list[Term]) -> Term:
        dtype = inputs[0].dtype if inputs[0].dtype not in HALF else torch.float32
        term = self.lowering.term("reduce", dtype, *inputs, detail=accumulator)
        if accumulator.form == "row":
            term.axes = frozenset(self.problem.spaces.batch + self.problem.spaces.rows)
            term.phase = max(value.phase for value in inputs) + 1
        else:  # each thread has its own, even if all hold the same
            term.axes |= frozenset(self.problem.spaces.inner)
        return term

    def field(self, accumulator: Term, name: str, dtype: torch.dtype | None = None) -> Term:
        return self.lowering.term("field", dtype or accumulator.dtype, accumulator, detail=name)

    def inputs(self, stage: Stage, kept: Values, positions: bool) -> list[Term]:
        terms = []
        for values in assignments(stage.reduced):
            terms += stage.terms(self.lowering, {**kept, **values})
            if positions:
                index = flat_position(stage.point, stage.sources[0].shape, stage.dims).replace(values)
                terms.append(self.lowering.position(index))
        return terms

    def row_result(self, stage: Stage, kept: Values) -> Term:
        node, make = stage.node, self.lowering.term
        if node.prim is FINISH:
            accumulator = Accumulator(node.args[0], "row", len(node.args[2]), merging=True)
            return self.field(self.reduce(accumulator, self.inputs(stage, kept, False)), node.args[1], node.dtype)
        name = node.prim.name
        kind, result = accumulator_for(node, set() if self.two_pass else self.siblings)
        inputs = self.inputs(stage, kept, kind.startswith("Arg"))
        wide = torch.float32 if inputs[0].dtype in HALF else inputs[0].dtype

        def plain(kind: str, terms: list[Term]) -> Term:
            return self.field(self.reduce(Accumulator(kind, "row", 1), terms), "value")

        def mean(terms: list[Term]) -> Term:
            return make("div", wide, plain("Sum", terms), self.lowering.number(extent(stage.reduced), wide))

        if self.two_pass and accumulator_for(node, self.siblings)[0] == "Welford":
            total = mean(inputs)
            distances = [make("sub", wide, x, total) for x in inputs]
            total = total if name == "mean" else mean([make("mul", wide, d, d) for d in distances])
            # The distances' own mean is the first pass's rounding error, which would be all of a constant row's
            # variance. Sums of half-precision numbers have bits to spare.
            if not all(map(_is_half_load, inputs)):
                error = mean(distances)
                largest = self.lowering.number(torch.finfo(wide).max, wide)
                excess = make("minimum", wide, make("minimum", wide, make("mul", wide, error, error), total), largest)
                total = make("add", wide, total, error) if name == "mean" else make("sub", wide, total, excess)
        elif name == "mean" and kind == "Sum":
            total = mean(inputs)
        elif name == "sum_exp" and self.two_pass:
            # The numerator's function, so that one term serves both.
            exp = "quick_exp" if "quick_exp" in self.problem.prims and wide is torch.float32 else "exp"
            total = plain("Sum", [make(exp, wide, make("sub", wide, x, plain("Max", inputs))) for x in inputs])
        else:
            accumulator = Accumulator(kind, "row", 2 if kind.startswith("Arg") else 1)
            total = self.field(self.reduce(accumulator, inputs), result, node.dtype if result == "position" else None)
        return total if total.dtype is node.dtype else make("convert_element_type", node.dtype, total)

    def partial(self, stage: Stage, kept: Values) -> Store:
        node, spaces, body = stage.node, self.problem.spaces, self.body
        assert isinstance(node, Partial)
        kind, name = node.args[2:]
        form = spaces.partial_form(stage)
        covered = {"column": spaces.rows, "tile": spaces.inner, "segment": spaces.segment(stage)}[form]
        left = [
            axis for axis in spaces.batch + spaces.rows + spaces.inner if axis in stage.reduced and axis not in covered
        ]
        if form == "segment":
            length = body.segment_lanes * self.schedule.vector
            along = linear([axis.index for axis in covered], contiguous_strides(tuple(a.extent for a in covered)))
            own, count = along // length, extent(covered) // length
        elif form == "column":
            own, count = body.row_block.index, body.row_block.extent
        else:
            own, count = (body.part.index if self.schedule.tiles > 1 else ZERO), self.schedule.tiles
        sizes = (count, *(axis.extent for axis in left))
        slot = linear([own, *(axis.index for axis in left)], contiguous_strides(sizes))
        body.slots[node] = count * extent(left)
        accumulator = Accumulator(kind, "row" if form == "tile" else form, 2 if kind.startswith("Arg") else 1)
        total = self.reduce(accumulator, self.inputs(stage, kept, kind.startswith("Arg")))
        index = slot * node.spec.strides[0] + stage.write.index.replace(kept)
        return Store(node, index, self.field(total, name, node.dtype), frozenset() if form == "tile" else stage.axes)

    def add(self, stage: Stage) -> None:
        stores, lowering = self.body.stores, self.lowering
        for kept in assignments(stage.axes - stage.reduced):
            if stage.kind == "partial":
                stores.append(self.partial(stage, kept))
            elif stage.kind == "scan":
                total = self.reduce(Accumulator(_SCANS[stage.node.args[2]], "scan", 1), stage.terms(lowering, kept))
                stores.append(Store(stage.node, stage.write.index, self.field(total, "value"), stage.axes))
            elif stage.kind == "scatter":
                index = lowering.scatter_address(stage.node, tuple(index.replace(kept) for index in stage.point))
                stores.append(Store(stage.node, index, stage.terms(lowering, kept)[0], stage.axes, stage.node.args[3]))
            elif stage.kind != "value" or stage.node in self.problem.stored:
                write: Index = stage.write.index.replace(kept)
                if stage.kind == "reduce":
                    value = lowering.reductions[stage.node, write] = self.row_result(stage, kept)
                else:
                    value = stage.terms(lowering, kept)[0]
                if stage.kind == "update" or stage.node in self.problem.stored:
                    stores.append(Store(stage.target.root, write, value, stage.axes - stage.reduced))


def lower(problem: Problem, schedule: Schedule, in_memory: Callable[[Node], bool], device: torch.device) -> Body:
    produced = {stage.node for stage in problem.stages if stage.kind != "update"}
    builder = _Builder(problem, schedule, Lowering(lambda node: node not in produced and in_memory(node), device))
    for stage in sorted(problem.stages, key=lambda stage: stage.kind == "update"):
        builder.add(stage)
    return builder.body
