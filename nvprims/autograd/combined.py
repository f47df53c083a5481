"""Traces and compiles one backward for a call and its derivatives, of any orders.

The backward of a derivative goes through all the orders below it. Here autograd sees them in one graph, as it does in
eager. So it sums their gradients at the activations, and each product is differentiated once.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from executors import events
from executors.driver.compile import compile_graph
from executors.partition.split import is_call
from executors.program import Program
from nvprims import torch_hooks
from nvprims.autograd.double_backward import cut_at_inputs, retracing
from nvprims.autograd.replay import OnProxies, Retracer, play
from nvprims.autograd.replays import Derivative, Replays
from nvprims.autograd.symbolic import Sizes, further_guards, guard_of, with_values
from nvprims.autograd.tape import Call
from prims.graph import INPUT, PICK, Graph, Node, ancestors
from prims.prim import Kind, Spec, substitute
from refs.core.value import Untraceable

_MOST_COMBINATIONS = 16  # of one function


class Order(NamedTuple):
    """A call in a family. The first is the function's own, and each other is a derivative of an earlier one."""

    replays: Replays
    parent: int = 0
    derivative: Derivative | None = None


class Combination(NamedTuple):
    """What sets one combined backward apart from another."""

    orders: tuple[Order, ...]
    present: tuple[tuple[int, int], ...]  # the order and the result of each cotangent
    wanted: tuple[int, ...]  # inputs of the first order


class Combined(NamedTuple):
    """Its program takes the saved tensors that it `reads`, then the cotangents."""

    program: Program
    reads: dict[int, list[int]]  # for some orders, places among what each has saved
    gives: list[int]  # the input whose gradient each output is
    specs: Callable[[Sizes], Sequence[Spec]]  # of the program's inputs
    misaligned: list[int]  # among those
    holds: Callable[..., bool]  # for the sizes of a call


def combined_for(combination: Combination) -> Combined | None:
    """None if the orders are to go backward one by one."""
    first = combination.orders[0].replays
    if combination not in first.combined:
        with first.lock:
            if len(first.combined) >= _MOST_COMBINATIONS:
                return None
            try:
                first.combined[combination] = first.combined.get(combination) or _compile(combination)
            except Untraceable as refusal:
                events.log.info("derivatives go backward one by one: %s", refusal)
                first.combined[combination] = None
    return first.combined[combination]


def _compile(combination: Combination) -> Combined:
    orders, first = combination.orders, combination.orders[0].replays
    with further_guards(first.symbols) as guards:
        with events.stage("trace"):
            graph, reads, gives = _trace(combination)
        misaligned = [i for i, (number, k) in enumerate(reads) if k in orders[number].replays.misaligned]
        specs = with_values([node.spec for node in graph.inputs], first.symbols)
        program = compile_graph(graph, first.options, misaligned)
    first.report.backward.add(graph, program)
    places = {number: [k for owner, k in reads if owner == number] for number, _ in reads}
    return Combined(program, places, gives, specs, misaligned, guard_of(guards, first.symbols))


def _trace(combination: Combination) -> tuple[Graph, list[tuple[int, int]], list[int]]:
    with retracing():
        tracing = _Tracing(combination)
        try:
            gradients = tracing.differentiate()
        finally:
            tracing.recorder.release()
    outputs = list(gradients.values())
    reads = dict(sorted(tracing.saved_behind(outputs).items(), key=lambda item: item[1]))
    graph = cut_at_inputs(Graph([*reads, *tracing.cotangents], outputs))
    return graph, list(reads.values()), list(gradients)


class _Tracing:
    def __init__(self, combination: Combination) -> None:
        self._orders, self._present, self._wanted = combination
        self._tape = self._orders[0].replays.replayer.tape
        self.recorder = Retracer(self._tape)
        self.cotangents: list[Node] = []
        self._results: dict[int, list[Any]] = {}  # by order
        self._leaves: dict[int, dict[Any, Any]] = {}  # by order, then by the position of an input
        self._seeds: dict[int, dict[Node, Node]] = {0: {}}  # ours for those in the traces of an order and its parents

    def differentiate(self) -> dict[int, Node]:
        recorder, starts = self.recorder, self._tape.starts
        begun = [recorder.begin(start.node, start.requires_grad, start.storage_bytes) for start in starts]
        self._leaves[0] = {start.position: leaf for start, (_, leaf) in zip(starts, begun)}
        with recorder.recording():
            self._results[0] = play(self._tape, OnProxies(recorder), [proxy for proxy, _ in begun], {})
        recorder.in_backward = True
        for number in range(1, len(self._orders)):
            self._derive(number)
        self.cotangents = [self._new_input(number, j) for number, j in self._present]
        ends = [self._results[number][j] for number, j in self._present]
        found = self._gradients(ends, self.cotangents, 0, self._wanted, False)
        gradients = {i: gradient.value for i, gradient in found.items() if gradient is not None}
        graph = recorder.graph(list(gradients.values()))
        if recorder.inputs or graph.effects:
            raise Untraceable("it uses a tensor that is not on the tape, or has an effect")
        return dict(zip(gradients, graph.outputs))

    def saved_behind(self, ends: Sequence[Node]) -> dict[Node, tuple[int, int]]:
        """The nodes at which to start computing `ends`, each with the order and the place that has its value."""
        numbering = _Numbering({node for step in self._tape.steps if isinstance(step, Call) for node in step.unique})
        places: dict[int, tuple[int, int]] = {}
        for number in dict.fromkeys(number for number, _ in self._present):
            available = self._orders[number].replays.replayer.available
            values = numbering.of(list(available), self._seeds[number])
            places |= {values[node]: (number, k) for node, k in available.items()}
        values = numbering.of(ends, {})
        behind = ancestors(ends, lambda node: values[node] in places)
        for node in behind:
            if values[node] not in places and node not in self.cotangents and not self._may_compute(node, numbering):
                raise Untraceable(f"it needs a value of {node.prim.name} that no call has kept")
        return {node: places[values[node]] for node in behind if values[node] in places}

    def _may_compute(self, node: Node, numbering: "_Numbering") -> bool:
        """What the orders have drawn, or paid a library for, is not done again."""
        is_of_an_order = node.number < self.cotangents[0].number  # the last backward's nodes are younger than those
        return node.prim is not INPUT and not (is_of_an_order and (is_call(node) or node in numbering.unique))

    def _new_input(self, number: int, result: int) -> Node:
        return Node(INPUT, (self._orders[number].replays.replayer.cotangents[result], -1))

    def _derive(self, number: int) -> None:
        """Takes the derivative again, with new inputs for the cotangents that it was taken with."""
        _, parent, derivative = self._orders[number]
        assert derivative is not None
        present, wanted = derivative.request.present, derivative.request.wanted
        seeds = [self._new_input(parent, j) for j in present]
        found = self._gradients([self._results[parent][j] for j in present], seeds, parent, wanted, True)
        self._seeds[number] = self._seeds[parent] | dict(zip(derivative.seeds, seeds))
        self._results[number] = [found[i] for i in derivative.gradients]
        self._leaves[number] = {position: self._leaves[parent][i] for position, i in derivative.to_function.items()}

    def _gradients(
        self, ends: list[Any], cotangents: list[Node], number: int, wanted: Sequence[int], create_graph: bool
    ) -> dict[int, Any]:
        """By the `wanted` inputs of an order."""
        leaves = [self._leaves[number][i] for i in wanted]
        given = [self.recorder.begin(node, False)[0] for node in cotangents]
        with self.recorder.recording():
            return dict(zip(wanted, torch_hooks.gradients(ends, leaves, given, create_graph)))


class _Numbering:
    """Gives one number to nodes of separate traces that compute the same. Each of the `unique` ones has its own."""

    def __init__(self, unique: set[Node]) -> None:
        self.unique = unique
        self._numbers: dict[Any, int] = {}

    def of(self, ends: Sequence[Node], renamed: dict[Node, Node]) -> dict[Node, int]:
        """For `ends` and all behind them."""
        found: dict[Node, int] = {}
        for node in ancestors(ends):
            if node in self.unique or (node.prim.kind is Kind.GRAPH and node.prim is not PICK):
                key: Any = renamed.get(node, node)
            else:  # the text tells 1 from 1.0 and True, and 0.0 from -0.0
                key = node.prim, repr(substitute(node.args, Node, lambda operand: f"#{found[operand]}"))
            found[node] = self._numbers.setdefault(key, len(self._numbers))
        return found
