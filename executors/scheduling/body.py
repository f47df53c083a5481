"""Lowers a scheduled group to the stores that its kernel makes, with the reductions among their terms."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import prims
from executors.fusion.domain import extent
from executors.fusion.stage import Role, Stage, Values, assignments
from executors.lowering.index import NO_AXES, ZERO, Axis, Index, linear
from executors.lowering.terms import Accumulator, Coverage, Op, Store, Term
from executors.lowering.values import Lowering, flat_position
from executors.passes.accumulators import accumulator_for, sibling_key, tracks_position
from executors.passes.precision import HALF
from executors.passes.split_reductions import Finish, Partial
from executors.scheduling.problem import Problem
from executors.scheduling.schedule import Hold, Schedule
from prims.graph import Node
from prims.layout import contiguous_strides
from prims.sizes import constant_factor

_SCANS = {"sum": "Sum", "prod": "Product", "amax": "Max", "amin": "Min", "logsumexp": "LogSumExp"}


@dataclass(frozen=True)
class Body:
    stores: list[Store]
    part: Axis  # which of a row's blocks this is
    row_block: Axis
    subrow_threads: int  # threads that the sum of a subrow combines
    workspace_rows: dict[Partial, int]


def _is_half_load(term: Term) -> bool:
    while term.op == "convert_element_type":
        term = term.args[0]
    return term.op == Op.LOAD and term.dtype in HALF


def _accumulator(name: str, coverage: Coverage) -> Accumulator:
    return Accumulator(name, coverage, 2 if tracks_position(name) else 1)


def _row_major(indices: list[Index], sizes: list[int]) -> Index:
    return linear(indices, contiguous_strides(tuple(sizes)))


class _Builder:
    def __init__(self, problem: Problem, schedule: Schedule, lowering: Lowering) -> None:
        self.problem, self.schedule, self.lowering = problem, schedule, lowering
        self.siblings = {sibling_key(s.node.prim, s.node) for s in problem.stages if s.role is Role.REDUCE}
        # A row on chip is cheap to visit twice, and two plain sums cost less than Welford's or an online softmax.
        self.two_pass = problem.rereads and schedule.hold is not Hold.STREAM
        domain = problem.domain
        sums = [s for s in problem.stages if s.role is Role.PARTIAL and domain.coverage(s) == Coverage.SUBROW]
        subrow_threads = constant_factor(
            32, schedule.threads_x, *(extent(domain.subrow(stage)) // schedule.vector for stage in sums)
        )
        part, row_block = Axis("part", schedule.parts), Axis("row_block", schedule.row_blocks)
        self.body = Body([], part, row_block, subrow_threads, {})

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
        """What a reduction takes in at one point: a term for each unrolled value, with its position if asked."""
        terms = []
        for values in assignments(stage.reduced):
            terms += stage.terms(self.lowering, {**kept, **values})
            if positions:
                index = flat_position(stage.point, stage.sources[0].shape, stage.dims).replace(values)
                terms.append(self.lowering.position(index))
        return terms

    def plain(self, accumulator: str, terms: list[Term]) -> Term:
        """The result of a row reduction whose accumulator is one value."""
        return self.field(self.reduce(Accumulator(accumulator, Coverage.ROW, 1), terms), "value")

    def mean(self, terms: list[Term], count: int) -> Term:
        total = self.plain("Sum", terms)
        return self.lowering.term("div", total.dtype, total, self.lowering.number(count, total.dtype))

    def two_pass_moment(self, inputs: list[Term], count: int, is_mean: bool) -> Term:
        """The mean, or else the variance, of a row that is visited twice."""
        make, mean = self.lowering.term, self.mean(inputs, count)
        wide = mean.dtype
        distances = [make("sub", wide, x, mean) for x in inputs]
        moment = mean if is_mean else self.mean([make("mul", wide, d, d) for d in distances], count)
        if all(map(_is_half_load, inputs)):  # sums of half-precision numbers have bits to spare
            return moment
        # The distances' own mean is the first pass's rounding error, which would be all of a constant row's variance.
        error = self.mean(distances, count)
        largest = self.lowering.number(torch.finfo(wide).max, wide)
        excess = make("minimum", wide, make("minimum", wide, make("mul", wide, error, error), moment), largest)
        return make("add", wide, moment, error) if is_mean else make("sub", wide, moment, excess)

    def two_pass_sum_exp(self, inputs: list[Term]) -> Term:
        """It takes the same exponential as a softmax's numerator does, so that one term serves both."""
        make, peak = self.lowering.term, self.plain("Max", inputs)
        wide = peak.dtype
        exp = "quick_exp" if "quick_exp" in self.problem.prims and wide is torch.float32 else "exp"
        return self.plain("Sum", [make(exp, wide, make("sub", wide, x, peak)) for x in inputs])

    def row_result(self, stage: Stage, kept: Values) -> Term:
        """The value of a row reduction, where its unrolled axes that remain have the values `kept`."""
        node, count = stage.node, extent(stage.reduced)
        if isinstance(node, Finish):
            merging = Accumulator(node.accumulator, Coverage.ROW, len(node.partials), merging=True)
            return self.field(self.reduce(merging, self.inputs(stage, kept, False)), node.result, node.dtype)
        name, result = accumulator_for(node, set() if self.two_pass else self.siblings)
        inputs = self.inputs(stage, kept, tracks_position(name))
        if self.two_pass and accumulator_for(node, self.siblings)[0] == "Welford":
            total = self.two_pass_moment(inputs, count, node.prim is prims.mean)
        elif self.two_pass and node.prim is prims.sum_exp:
            total = self.two_pass_sum_exp(inputs)
        elif node.prim is prims.mean and name == "Sum":
            total = self.mean(inputs, count)
        else:
            accumulator = self.reduce(_accumulator(name, Coverage.ROW), inputs)
            total = self.field(accumulator, result, node.dtype if result == "position" else None)
        return total if total.dtype is node.dtype else self.lowering.term("convert_element_type", node.dtype, total)

    def workspace_row(self, stage: Stage, coverage: Coverage) -> tuple[Index, int]:
        """The row of its workspace that an accumulator of a partial stage goes to, and how many rows there are."""
        domain, body = self.problem.domain, self.body
        if coverage is Coverage.SUBROW:
            covered, length = domain.subrow(stage), body.subrow_threads * self.schedule.vector
            own, count = _row_major([a.index for a in covered], [a.extent for a in covered]), extent(covered) // length
            own //= length
        elif coverage is Coverage.COLUMN:
            covered, own, count = domain.rows, body.row_block.index, body.row_block.extent
        else:
            covered, count = domain.inner, self.schedule.tiles
            own = body.part.index if count > 1 else ZERO
        left = [a for a in domain.batch + domain.rows + domain.inner if a in stage.reduced and a not in covered]
        return _row_major([own, *(a.index for a in left)], [count, *(a.extent for a in left)]), count * extent(left)

    def partial(self, stage: Stage, kept: Values) -> Store:
        node, coverage = stage.node, self.problem.domain.coverage(stage)
        assert isinstance(node, Partial)
        row, self.body.workspace_rows[node] = self.workspace_row(stage, coverage)
        # A tile is combined as a row is, and stored once.
        combined, axes = (Coverage.ROW, NO_AXES) if coverage is Coverage.TILE else (coverage, stage.axes)
        inputs = self.inputs(stage, kept, tracks_position(node.accumulator))
        total = self.reduce(_accumulator(node.accumulator, combined), inputs)
        index = row * node.spec.strides[0] + stage.write.index.replace(kept)
        return Store(node, index, self.field(total, node.field, node.dtype), axes)

    def scan(self, stage: Stage, kept: Values) -> Store:
        *_, combine = stage.node.args
        total = self.reduce(Accumulator(_SCANS[combine], Coverage.SCAN, 1), stage.terms(self.lowering, kept))
        return Store(stage.node, stage.write.index, self.field(total, "value"), stage.axes)

    def scatter(self, stage: Stage, kept: Values) -> Store:
        *_, combine = stage.node.args
        index = self.lowering.scatter_address(stage.node, tuple(index.replace(kept) for index in stage.point))
        return Store(stage.node, index, stage.terms(self.lowering, kept)[0], stage.axes, combine)

    def store(self, stage: Stage, kept: Values) -> Store | None:
        """What a stage writes for one value of its unrolled axes. None if its result stays in the kernel."""
        if stage.role is Role.PARTIAL:
            return self.partial(stage, kept)
        if stage.role is Role.SCAN:
            return self.scan(stage, kept)
        if stage.role is Role.SCATTER:
            return self.scatter(stage, kept)
        leaves = stage.role is Role.UPDATE or stage.node in self.problem.stored
        if stage.role is Role.VALUE and not leaves:
            return None
        index = stage.write.index.replace(kept)
        if stage.role is Role.REDUCE:
            value = self.lowering.reductions[stage.node, index] = self.row_result(stage, kept)
        else:
            value = stage.terms(self.lowering, kept)[0]
        return Store(stage.target.root, index, value, stage.axes - stage.reduced) if leaves else None


def lower_group(problem: Problem, schedule: Schedule, in_memory: Callable[[Node], bool], device: torch.device) -> Body:
    produced = {stage.node for stage in problem.stages if stage.role is not Role.UPDATE}
    builder = _Builder(problem, schedule, Lowering(lambda node: node not in produced and in_memory(node), device))
    for stage in sorted(problem.stages, key=lambda stage: stage.role is Role.UPDATE):
        for kept in assignments(stage.axes - stage.reduced):
            if store := builder.store(stage, kept):
                builder.body.stores.append(store)
    return builder.body
