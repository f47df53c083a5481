"""Lowers a scheduled group to the stores that its kernel makes, with the reductions among their terms."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

import torch

from executors.fusion.domain import extent
from executors.fusion.stage import Role, Stage, Values, assignments
from executors.lowering.index import ZERO, Axis, Index, linear
from executors.lowering.terms import Accumulator, Coverage, Op, Store, Term
from executors.lowering.values import Lowering, flat_position
from executors.passes.accumulators import accumulator_for, sibling_key
from executors.passes.precision import HALF
from executors.passes.split_reductions import FINISH, Partial
from executors.scheduling.problem import Problem
from executors.scheduling.schedule import Hold, Schedule
from prims.graph import Node
from prims.layout import contiguous_strides

_SCANS = {"sum": "Sum", "prod": "Product", "amax": "Max", "amin": "Min", "logsumexp": "LogSumExp"}


@dataclass(frozen=True)
class Body:
    stores: list[Store]
    part: Axis  # which of a row's blocks this is
    row_block: Axis
    subrow_threads: int  # threads that a segment sum combines
    workspace_rows: dict[Partial, int]


def _is_half_load(term: Term) -> bool:
    while term.op == "convert_element_type":
        term = term.args[0]
    return term.op == Op.LOAD and term.dtype in HALF


class _Builder:
    def __init__(self, problem: Problem, schedule: Schedule, lowering: Lowering) -> None:
        self.problem, self.schedule, self.lowering = problem, schedule, lowering
        self.siblings = {sibling_key(s.node.prim, s.node) for s in problem.stages if s.role is Role.REDUCE}
        # A row on chip is cheap to visit twice, and two plain sums cost less than Welford's or an online softmax.
        self.two_pass = problem.rereads and schedule.hold is not Hold.STREAM
        domain = problem.domain
        sums = [s for s in problem.stages if s.role is Role.PARTIAL and domain.coverage(s) == Coverage.SUBROW]
        lanes = gcd(32, schedule.threads_x, *(extent(domain.subrow(stage)) // schedule.vector for stage in sums))
        part, row_block = Axis("part", schedule.parts), Axis("row_block", schedule.row_blocks)
        self.body = Body([], part, row_block, lanes, {})

    def reduce(self, accumulator: Accumulator, inputs: list[Term]) -> Term:
        dtype = inputs[0].dtype if inputs[0].dtype not in HALF else torch.float32
        term = self.lowering.term(Op.REDUCE, dtype, *inputs, detail=accumulator)
        if accumulator.coverage is Coverage.ROW:
            term.axes = frozenset(self.problem.domain.batch + self.problem.domain.rows)
            term.phase = max(value.phase for value in inputs) + 1
        else:  # each thread has its own, even if all hold the same
            term.axes |= frozenset(self.problem.domain.inner)
        return term

    def field(self, accumulator: Term, name: str, dtype: torch.dtype | None = None) -> Term:
        return self.lowering.term(Op.FIELD, dtype or accumulator.dtype, accumulator, detail=name)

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
            accumulator = Accumulator(node.args[0], Coverage.ROW, len(node.args[2]), merging=True)
            return self.field(self.reduce(accumulator, self.inputs(stage, kept, False)), node.args[1], node.dtype)
        name = node.prim.name
        kind, result = accumulator_for(node, set() if self.two_pass else self.siblings)
        inputs = self.inputs(stage, kept, kind.startswith("Arg"))
        wide = torch.float32 if inputs[0].dtype in HALF else inputs[0].dtype

        def plain(kind: str, terms: list[Term]) -> Term:
            return self.field(self.reduce(Accumulator(kind, Coverage.ROW, 1), terms), "value")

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
            accumulator = Accumulator(kind, Coverage.ROW, 2 if kind.startswith("Arg") else 1)
            total = self.field(self.reduce(accumulator, inputs), result, node.dtype if result == "position" else None)
        return total if total.dtype is node.dtype else make("convert_element_type", node.dtype, total)

    def partial(self, stage: Stage, kept: Values) -> Store:
        node, domain, body = stage.node, self.problem.domain, self.body
        assert isinstance(node, Partial)
        kind, name = node.args[2:]
        form = domain.coverage(stage)
        covered = {Coverage.COLUMN: domain.rows, Coverage.TILE: domain.inner, Coverage.SUBROW: domain.subrow(stage)}[
            form
        ]
        left = [
            axis for axis in domain.batch + domain.rows + domain.inner if axis in stage.reduced and axis not in covered
        ]
        if form is Coverage.SUBROW:
            length = body.subrow_threads * self.schedule.vector
            along = linear([axis.index for axis in covered], contiguous_strides(tuple(a.extent for a in covered)))
            own, count = along // length, extent(covered) // length
        elif form is Coverage.COLUMN:
            own, count = body.row_block.index, body.row_block.extent
        else:
            own, count = (body.part.index if self.schedule.tiles > 1 else ZERO), self.schedule.tiles
        sizes = (count, *(axis.extent for axis in left))
        slot = linear([own, *(axis.index for axis in left)], contiguous_strides(sizes))
        body.workspace_rows[node] = count * extent(left)
        accumulator = Accumulator(
            kind, Coverage.ROW if form is Coverage.TILE else form, 2 if kind.startswith("Arg") else 1
        )
        total = self.reduce(accumulator, self.inputs(stage, kept, kind.startswith("Arg")))
        index = slot * node.spec.strides[0] + stage.write.index.replace(kept)
        return Store(
            node, index, self.field(total, name, node.dtype), frozenset() if form is Coverage.TILE else stage.axes
        )

    def add(self, stage: Stage) -> None:
        stores, lowering = self.body.stores, self.lowering
        for kept in assignments(stage.axes - stage.reduced):
            if stage.role is Role.PARTIAL:
                stores.append(self.partial(stage, kept))
            elif stage.role is Role.SCAN:
                total = self.reduce(
                    Accumulator(_SCANS[stage.node.args[2]], Coverage.SCAN, 1), stage.terms(lowering, kept)
                )
                stores.append(Store(stage.node, stage.write.index, self.field(total, "value"), stage.axes))
            elif stage.role is Role.SCATTER:
                index = lowering.scatter_address(stage.node, tuple(index.replace(kept) for index in stage.point))
                stores.append(Store(stage.node, index, stage.terms(lowering, kept)[0], stage.axes, stage.node.args[3]))
            elif stage.role is not Role.VALUE or stage.node in self.problem.stored:
                write: Index = stage.write.index.replace(kept)
                if stage.role is Role.REDUCE:
                    value = lowering.reductions[stage.node, write] = self.row_result(stage, kept)
                else:
                    value = stage.terms(lowering, kept)[0]
                if stage.role is Role.UPDATE or stage.node in self.problem.stored:
                    stores.append(Store(stage.target.root, write, value, stage.axes - stage.reduced))


def lower_group(problem: Problem, schedule: Schedule, in_memory: Callable[[Node], bool], device: torch.device) -> Body:
    produced = {stage.node for stage in problem.stages if stage.role is not Role.UPDATE}
    builder = _Builder(problem, schedule, Lowering(lambda node: node not in produced and in_memory(node), device))
    for stage in sorted(problem.stages, key=lambda stage: stage.role is Role.UPDATE):
        builder.add(stage)
    return builder.body
