"""Lets autograd derive backward from a recorded forward, which gives the joint graph of both."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from nvprims import torch_hooks
from nvprims.autograd.flow import Flow, Group, flow_of
from nvprims.autograd.tape import Call, Tape
from nvprims.autograd.taping import TapeRecorder
from nvprims.torch_hooks import is_custom
from prims.graph import PICK, Graph, Node, ancestors
from prims.layout import contiguous_strides, is_dense
from prims.prim import Spec
from refs.core.value import Untraceable
from refs.tracing.proxy import Proxy
from refs.tracing.wrappers import plain_parts


class Nonlinearity(NamedTuple):
    """A place in backward where a missing cotangent does not act as a zero whose products are dropped.

    It is a gradient that ignores some cotangents, as `round`'s does, or a custom Function with several results.
    """

    reached_by: int
    depends_on: int

    def matters(self, present: int) -> bool:
        if not self.depends_on:
            return not self.reached_by & present
        return bool(self.reached_by & present) and not self.depends_on & present


@dataclass
class Joint:
    """`graph` takes the inputs, then a cotangent for each result. It has forward's outputs, then the gradients.

    A result is an output that has a gradient. Results are numbered by their place in `differentiable`.
    """

    graph: Graph
    outputs: int
    differentiable: list[int]
    with_gradient: list[int]  # the inputs that get one
    reached_by: dict[int, int]  # the set of results that reach each of those
    groups: list[Group]
    totals: dict[int, Node]  # the whole gradient of each result that feeds another
    nonlinearities: list[Nonlinearity]
    tape: Tape
    mutated: list[int] = field(default_factory=list)
    assigned: dict[int, int] = field(default_factory=dict)  # the input that a result is to be copied into
    bumped: list[int] = field(default_factory=list)  # the mutated inputs whose version eager moves
    unversioned: list[int] = field(default_factory=list)  # the inputs that are inference tensors
    pinned: bool = False
    is_backward: bool = False  # whether it is another function's backward, whose inputs are nodes of that one's trace
    histories_only: int = 0  # how many inputs, just before the cotangents, take a gradient and have no value
    arrive_together: bool = False  # whether the user sees no result, and all get a cotangent or none does
    partitioned: Any = None  # its halves, once they have been made

    def draws(self) -> list[Node]:
        """The seeds that forward takes from the generator, and the results of its library calls that draw."""
        calls = {node for step in self.tape.steps if isinstance(step, Call) and step.draws for node in step.unique}
        inputs = set(self.graph.inputs)
        return [
            node
            for node in ancestors(self.graph.outputs, inputs.__contains__)
            if node not in inputs
            and (node.args[0] if node.prim is PICK else node) in calls
            and isinstance(node.spec, Spec)
        ]


class Derivation:
    """Two steps, as the graph's inputs are known only once backward has been recorded."""

    def __init__(self, recorder: TapeRecorder, outputs: Sequence[Proxy]) -> None:
        self._recorder, self._outputs = recorder, outputs
        self._differentiable = [k for k, proxy in enumerate(outputs) if proxy.grad_fn is not None]
        self._results = [outputs[k] for k in self._differentiable]
        self._tape = recorder.finish(self._results)
        self.flow: Flow = flow_of(self._results)
        self.gradients: dict[int, Proxy] = {}
        self._reached_by: dict[int, int] = {}
        self._totals: dict[int, Node] = {}
        self._passed: list[tuple[int, Node]] = []  # each gradient that a node returned, and the results that reach it
        values = [recorder.placeholder(_dense(result.value.spec)) for result in self._results]
        self.cotangents = [value.storage.content for value in values]
        self._values = values

    def differentiate(self, targets: Sequence[tuple[int, torch.Tensor]], given: Sequence[Proxy]) -> None:
        """Records backward. `targets` has each leaf of autograd's graph, and the input whose gradient it takes."""
        recorder, feeders = self._recorder, self.flow.feeders
        if not targets:
            return
        visible = [*(proxy.value for proxy in (*given, *self._outputs)), *self._values]
        contents = {value.storage: value.storage.content for value in visible}
        if len(self._results) > 1:
            self._observe_nodes()
        recorder.in_backward = True
        try:
            with recorder.recording(), torch_hooks.without_autocast():
                wanted = [*(self._results[j] for j in feeders), *(leaf for _, leaf in targets)]
                found = torch_hooks.gradients(self._results, wanted, [recorder.wrap(v) for v in self._values])
                for (i, _), gradient in zip(targets, found[len(feeders) :]):
                    if gradient is not None:
                        earlier = self.gradients.get(i)
                        self.gradients[i] = recorder.proxy(gradient if earlier is None else earlier + gradient)
        except Untraceable:
            raise
        except Exception as failure:
            raise Untraceable(f"backward cannot be traced: {str(failure).partition(chr(10))[0]}") from failure
        if any(storage.content is not content for storage, content in contents.items()):
            raise Untraceable("backward updates an argument, a result or a cotangent in place")
        self._totals = {j: recorder.node(total.value) for j, total in zip(feeders, found)}
        self.gradients = dict(sorted(self.gradients.items()))
        reached = {id(node.variable): node for node in self.flow.arrivals if hasattr(node, "variable")}
        for i, leaf in targets:
            if i in self.gradients and id(leaf) in reached:
                self._reached_by[i] = self._reached_by.get(i, 0) | self.flow.reaching(reached[id(leaf)])
        if len(self._results) > 1:
            self._passed += [(by, recorder.node(self.gradients[i].value)) for i, by in self._reached_by.items()]

    def joint(self, forward: Graph, positions: dict[int, int] | None = None) -> Joint:
        """`positions` says where each target's number is among the inputs of `forward`, if not at that number."""
        backward = self._recorder.graph([gradient.value for gradient in self.gradients.values()])
        graph = replace(
            forward, inputs=[*forward.inputs, *self.cotangents], outputs=[*forward.outputs, *backward.outputs]
        )
        if not all(any(by >> j & 1 for by in self._reached_by.values()) for j in range(len(self._results))):
            raise Untraceable("a result requires a gradient, but no input gets one from it")
        nonlinearities = self._nonlinearities()
        if nonlinearities and self._tape.obstacle:
            raise Untraceable(f"backward could not start from only some of the results: {self._tape.obstacle}")
        reached_by = {i if positions is None else positions[i]: self._reached_by[i] for i in self.gradients}
        return Joint(
            graph,
            outputs=len(self._outputs),
            differentiable=self._differentiable,
            with_gradient=list(reached_by),
            reached_by=reached_by,
            groups=self.flow.groups,
            totals=self._totals,
            nonlinearities=nonlinearities,
            tape=self._tape,
        )

    def _observe_nodes(self) -> None:
        recorder, passed = self._recorder, self._passed

        def observer(reached_by: int, used: list[bool]) -> Any:
            def note(gradients: tuple, _: tuple) -> None:
                for gradient, is_used in zip(gradients, used):
                    if is_used and gradient is not None:
                        for part in plain_parts(gradient):
                            passed.append((reached_by, recorder.node(recorder.proxy(part).value)))

            return note

        for node in self.flow.arrivals:
            if used := [earlier is not None for earlier, _ in node.next_functions]:
                node.register_hook(observer(self.flow.reaching(node), used))

    def _nonlinearities(self) -> list[Nonlinearity]:
        depends_on = {node: 1 << j for j, node in enumerate(self.cotangents)}
        for node in ancestors([node for _, node in self._passed]):
            depends_on.setdefault(node, 0)
            for operand in node.operands:
                depends_on[node] |= depends_on[operand]
        found = {Nonlinearity(reached_by, depends_on[node]) for reached_by, node in self._passed}
        for node, arrivals in self.flow.arrivals.items():
            if is_custom(node):
                found |= {Nonlinearity(self.flow.reaching(node), reached_by) for reached_by in arrivals}
        return sorted(each for each in found if each.reached_by != each.depends_on)


def _dense(spec: Spec) -> Spec:
    shape, dtype, device, strides, _ = spec
    return Spec(shape, dtype, device, strides if is_dense(shape, strides) else contiguous_strides(shape))
