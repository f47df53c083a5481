"""The few rows of a product, as the runs that meet a lane's patch of the weight.

Rows that are in memory are loaded where they are used. Rows that take work, such as a norm, are made once by each
block and staged in shared memory, in the order in which lanes read them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

import prims
from executors.lowering.index import Index, coordinates
from executors.lowering.terms import Op, Term
from executors.products.fetches import Unpacker, pairs
from executors.products.templates import WARP, Declined, Draft, variable
from executors.products.tiling import LANES_DEEP, TUNING, Tiling
from executors.scheduling.heuristics import ceil_power
from prims.graph import Node, ancestors
from prims.layout import contiguous_strides
from prims.prim import Kind
from prims.sizes import ceil_div

ROW_REDUCTIONS = (prims.sum, prims.mean, prims.var, prims.amax)


def matrix_point(matrix: Node, batch: Index, down: Index, across: Index, flipped: bool) -> tuple[Index, ...]:
    return (batch, *((across, down) if flipped else (down, across)))[-len(matrix.shape) :]


def or_else(draft: Draft, node: Node, at: Callable[..., tuple], limits: Sequence[tuple[Index, int]], fill: Any) -> Term:
    """The node's element at `at(*indices)`, or `fill` where one of the indices reaches its limit."""
    lowering, mask = draft.lowering, None
    for index, limit in limits:
        if index.high >= limit:
            inside = lowering.term(Op.INSIDE, torch.bool, detail=limit, index=index)
            mask = lowering.term("bitwise_and", torch.bool, mask, inside) if mask else inside
    term = lowering.value(node, at(*(index.below(limit) for index, limit in limits)), mask)
    if mask is None or (term.op == Op.LOAD and fill == 0):
        return term
    return lowering.term("where", node.dtype, mask, term, lowering.number(fill, node.dtype))


def as_float(draft: Draft, term: Term) -> Term:
    """With the rounding that the precision pass left out, since eager's product reads rounded operands."""
    if term.op == "demote":
        return draft.lowering.term("convert_element_type", term.dtype, *term.args)
    return term


def needs_work(rows: Node) -> bool:
    """Whether the rows are more than a view or a cast of what is in memory."""
    work = (node for node in ancestors([rows]) if node.prim.kind not in (Kind.VIEW, Kind.GRAPH))
    return any(node.prim is not prims.convert_element_type for node in work)


class Rows:
    """Reads a run of one row, as words: pairs of halves for the tensor cores, or else floats.

    The C++ variables `batch` and `run` say which run. `names` are the variables for the rows that a lane needs at once.
    """

    def __init__(self, draft: Draft, tiling: Tiling, names: Sequence[str], packed: bool) -> None:
        self.draft, self.tiling, self.matmul, self.packed = draft, tiling, tiling.matmul, packed
        self.positions = tiling.positions(variable("run", tiling.runs))
        self.names = names

    def run_of(self, name: str) -> list[Term]:
        matmul = self.matmul
        batch, row = variable("batch", matmul.batch), variable(name, matmul.count)

        def at(position: Index) -> tuple[Index, ...]:
            return matrix_point(matmul.rows, batch, row, position, matmul.flipped)

        return [or_else(self.draft, matmul.rows, at, [(position, matmul.depth)], 0) for position in self.positions]

    def as_words(self, scope: Unpacker, run: list[Term]) -> list[str]:
        if self.packed:
            return pairs(scope, run, self.matmul.rows.dtype)
        return [scope.name(as_float(self.draft, term)) for term in run]


class LoadedRows(Rows):
    def __init__(self, draft: Draft, tiling: Tiling, names: Sequence[str], packed: bool) -> None:
        super().__init__(draft, tiling, names, packed)
        self.runs = {name: self.run_of(name) for name in names}
        self.fetches = draft.fetches([term for run in self.runs.values() for term in run])

    def words(self, scope: Unpacker, name: str) -> list[str]:
        """`scope` is one in which the fetches have arrived."""
        return self.as_words(scope, self.runs[name])


class _Pass(NamedTuple):
    """One visit to a row, which gives the sum or the maximum of `inputs` over all its runs."""

    result: Term
    inputs: list[Term]
    is_maximum: bool


class StagedRows(Rows):
    """Each row is made by `threads` neighbouring threads, which take `turns` runs each."""

    def __init__(self, draft: Draft, tiling: Tiling, names: Sequence[str], packed: bool, warps: int) -> None:
        super().__init__(draft, tiling, names, packed)
        self.warps, self.threads = warps, WARP * warps // ceil_power(self.matmul.count)
        self.turns = ceil_div(tiling.runs, self.threads)
        self.passes: list[_Pass] = []
        reductions = [node for node in ancestors([self.matmul.rows]) if node.prim.kind is Kind.REDUCTION]
        for node in reductions:
            self._hold(node, reductions)
        self.run = self.run_of("made_row")
        inputs = [term for each in self.passes for term in each.inputs]
        self.fetches = draft.fetches([*inputs, *self.run], self.turns)
        if self.fetches.registers * self.turns > TUNING.prologue_registers:
            raise Declined("making the rows again in every block would not pay")
        words = tiling.depth // 2 if packed else tiling.depth
        self.piece = min(words, 4)  # words that move at once
        self.pieces = words // self.piece

    def _hold(self, node: Node, reductions: list[Node]) -> None:
        """Plans the passes over a row that give this reduction, and lets terms use its result."""
        matmul = self.matmul
        row = variable("batch", matmul.batch) * matmul.count + variable("made_row", matmul.count)
        start = coordinates(row, node.shape, contiguous_strides(node.shape))
        elements = [
            or_else(self.draft, node.args[0], lambda at: (*start, at), [(position, matmul.depth)], 0)
            for position in self.positions
        ]
        if node.prim in (prims.sum, prims.amax):
            result = self._reduced(elements, is_maximum=node.prim is prims.amax)
        elif node.prim is prims.var:
            deviations = self._minus(elements, self._corrected_mean(elements))
            result = self._mean([self._term("mul", x, x) for x in deviations])
        elif any(_is_variance_with(node, other) for other in reductions):
            result = self._corrected_mean(elements)
        else:
            result = self._mean(elements)
        self.draft.lowering.reductions[node, row] = result

    def _term(self, op: str, *args: Term) -> Term:
        return self.draft.lowering.term(op, torch.float32, *args)

    def _minus(self, elements: list[Term], centre: Term) -> list[Term]:
        return [self._term("sub", x, centre) for x in elements]

    def _mean(self, elements: list[Term]) -> Term:
        return self._term("div", self._reduced(elements), self.draft.lowering.number(self.matmul.depth, torch.float32))

    def _corrected_mean(self, elements: list[Term]) -> Term:
        """Corrected once, so that a constant row has no variance."""
        rough = self._mean(elements)
        return self._term("add", rough, self._mean(self._minus(elements, rough)))

    def _reduced(self, elements: list[Term], is_maximum: bool = False) -> Term:
        """The sum or the maximum of a row, given the elements of one run. Equal ones share a pass."""
        lowering, depth = self.draft.lowering, self.matmul.depth
        nothing = lowering.number(float("-inf") if is_maximum else 0, torch.float32)
        inputs = []
        for position, element in zip(self.positions, elements):
            if position.high >= depth:
                inside = lowering.term(Op.INSIDE, torch.bool, detail=depth, index=position)
                element = self._term("where", inside, element, nothing)
            inputs.append(element)
        for known in self.passes:
            if (known.inputs, known.is_maximum) == (inputs, is_maximum):
                return known.result
        self.passes.append(_Pass(self.draft.given(f"reduced{len(self.passes)}"), inputs, is_maximum))
        return self.passes[-1].result

    def _place(self, row: str, piece: int) -> str:
        within = f"(run / {LANES_DEEP} * {self.pieces} + {piece}) * {self.matmul.count} + {row}"
        return f"staged + ({within}) * {LANES_DEEP} + run % {LANES_DEEP}"

    @contextmanager
    def _own_runs(self) -> Iterator[None]:
        draft, runs = self.draft, self.tiling.runs
        with draft.loop("turn", self.turns):
            draft.define(run=f"turn * {self.threads} + threadIdx.x % {self.threads}")
            with draft.only_if(f"run < {runs}" if runs % self.threads else None):
                yield

    def declare(self) -> None:
        draft, count, type = self.draft, self.matmul.count, f"nv::Words<{4 * self.piece}>"
        draft.shared(type, "staged", self.tiling.steps * LANES_DEEP * count * self.pieces * self.piece * 4)
        if self.passes:
            draft.shared("float", "scratch", 4 * self.warps * len(self.passes))
        draft.define(made_row=f"min((int)threadIdx.x / {self.threads}, {count - 1})")
        self.fetches.declare()

    def issue(self, scope: Unpacker, early: bool) -> None:
        if self.fetches.due(early):
            with self._own_runs():
                self.fetches.issue(scope, "turn", early)

    def stage(self, scope: Unpacker) -> None:
        draft, scope = self.draft, scope.inner()
        for number, (result, inputs, is_maximum) in enumerate(self.passes):
            name = scope.names[result] = result.detail
            draft.line(f"float {name} = {'nv::minus_infinity()' if is_maximum else 0};")
            with self._own_runs():
                inner = self.fetches.arrived(scope, "turn")
                draft.line(f"{name} = {_tree([name, *map(inner.name, inputs)], is_maximum)};")
            form = f"<{self.threads}, {str(is_maximum).lower()}>"
            draft.line(f"{name} = nv::across{form}({name}, scratch + {number * self.warps});")
        has_spare_threads = ceil_power(self.matmul.count) > self.matmul.count
        owns_a_row = f"threadIdx.x < {self.threads * self.matmul.count}" if has_spare_threads else None
        with draft.only_if(owns_a_row), self._own_runs():
            words = self.as_words(self.fetches.arrived(scope, "turn"), self.run)
            words = words if self.packed else [f"nv::bit_cast<unsigned>({word})" for word in words]
            for piece in range(self.pieces):
                listed = ", ".join(words[piece * self.piece : (piece + 1) * self.piece])
                draft.line(f"*({self._place('made_row', piece)}) = {{{{{listed}}}}};")
        draft.line("nv::sync_block();")

    def words(self, scope: Unpacker, name: str) -> list[str]:
        pieces = [scope.define("auto", "row", f"*({self._place(name, piece)})") for piece in range(self.pieces)]
        words = [f"{piece}.word[{i}]" for piece in pieces for i in range(self.piece)]
        return words if self.packed else [f"nv::bit_cast<float>({word})" for word in words]


def _is_variance_with(mean: Node, other: Node) -> bool:
    """Whether one torch call asks for both, as a layer norm does."""
    return other.prim is prims.var and (other.args, other.origin) == (mean.args, mean.origin)


def _tree(names: list[str], is_maximum: bool) -> str:
    if len(names) == 1:
        return names[0]
    left, right = _tree(names[: len(names) // 2], is_maximum), _tree(names[len(names) // 2 :], is_maximum)
    return f"nv::maximum({left}, {right})" if is_maximum else f"({left} + {right})"
