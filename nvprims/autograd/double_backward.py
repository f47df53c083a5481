"""Backward by the operators' own formulas: autograd differentiates a replay of the tape.

Under `create_graph=True` that backward is traced as a function of its own, whose backward is the second derivative
and whose tape gives the third. It also serves where dropping a missing cotangent from the usual backward is not exact.
A replay takes its values from what the call kept, and its histories from the edges of the call's nodes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from nvprims import torch_hooks
from nvprims.autograd.backward import of_result
from nvprims.autograd.joint import Derivation, Joint
from nvprims.autograd.replay import FIRST_ORDER, Diverged, Graft, OnProxies, OnTensors, Retracer, is_first_order, play
from nvprims.autograd.symbolic import Sizes
from nvprims.autograd.tape import Call, Tape
from prims.graph import INPUT, Graph, Node, ancestors
from prims.prim import Spec
from refs.core.value import Untraceable
from refs.tracing.proxy import Proxy


class Request(NamedTuple):
    """What sets one backward of a function apart from another."""

    present: tuple[int, ...]  # the results that have a cotangent
    cuts: tuple[int, ...]  # those at which it stops
    wanted: tuple[int, ...]  # the inputs whose gradients it gives
    create_graph: bool
    tracked: tuple[bool, ...]  # whether each cotangent has a history


class Source(NamedTuple):
    """Where an input of a traced backward comes from. It may need only a value, or only a history."""

    saved: int | None = None
    cotangent: int | None = None  # among those that are present
    history: int | None = None  # a gradient's key

    @property
    def has_value(self) -> bool:
        return self.saved is not None or self.cotangent is not None


class TracedBackward(NamedTuple):
    graph: Graph  # its inputs need not be of the prim INPUT: see `cut_at_inputs`
    joint: Joint | None  # if its outputs have gradients in their turn
    sources: list[Source]
    gives: dict[int, int]  # the output for each gradient's key


def cut_at_inputs(graph: Graph) -> Graph:
    """Turns the inputs of a traced backward, which may be any nodes of the first trace, into real inputs."""
    new = {node: Node(INPUT, (node.spec, number)) for number, node in enumerate(graph.inputs)}
    for node in ancestors([*graph.outputs, *graph.effects], new.__contains__):
        if node not in new:
            new[node] = node.copied(new)
    return graph.of(new)


@contextmanager
def retracing() -> Iterator[None]:
    """Surrounds a trace of a tape. If that fails, running it another way tells whether eager fails too."""
    try:
        with torch_hooks.without_saving_hooks(), torch_hooks.without_autocast(), torch.enable_grad():
            yield
    except (Untraceable, Diverged):
        raise
    except Exception as failure:
        raise Untraceable(f"tracing raised {type(failure).__name__}: {failure}") from failure


@dataclass(frozen=True)
class Replayer:
    tape: Tape
    cotangents: list[Spec]
    available: dict[Node, int]  # the tape's nodes whose values a call keeps, and where among the saved tensors
    revisited: list[int]  # the results that a second derivative goes through
    mutated: set[Node]
    lost: set[Node]  # what a derivative may read and a call cannot keep: the old values of updated inputs

    @property
    def obstacle_to_eager_run(self) -> str | None:
        if self.lost:
            return "it needs the old value of an argument that it updates"
        if any(isinstance(step, Call) and step.custom and step.draws for step in self.tape.steps):
            return "a custom Function draws random numbers"
        if self.tape.real_tensors and not self.tape.real_tensors.are_all_arguments:
            return "a custom Function uses a tensor that it is not given"
        return self.tape.obstacle

    def trace(self, request: Request) -> TracedBackward:
        if request.create_graph and any(map(is_first_order, self.tape.steps)):
            raise Untraceable(FIRST_ORDER)
        if self.tape.has_wrappers:
            raise Untraceable("it goes through the operators of a tensor subclass")
        with retracing():
            first = Retracer(self.tape)
            try:
                gradients, results, cotangents = self._first_pass(first, request)
                if not request.create_graph:
                    outputs = first.graph([gradient.value for gradient in gradients.values()]).outputs
                    inputs, sources = self._inputs(outputs, cotangents, {})
                    return TracedBackward(Graph(inputs, outputs), None, sources, _numbered(gradients))
                tape = first.finish([*gradients.values(), *results])
            finally:
                first.release()
            second = Retracer(tape)
            try:
                return self._second_pass(second, tape, list(gradients), cotangents)
            finally:
                second.release()

    def _first_pass(self, recorder: Retracer, request: Request) -> tuple[dict[int, Proxy], list[Proxy], list[Node]]:
        """Records the replay and its backward. Returns the gradients, the results and the cotangents' nodes."""
        starts = [recorder.begin(start.node, start.requires_grad, start.storage_bytes) for start in self.tape.starts]
        cotangents = [Node(INPUT, (self.cotangents[j], -1 - j)) for j in request.present]
        seeds = [recorder.begin(node, tracked)[0] for node, tracked in zip(cotangents, request.tracked)]
        leaves = [leaf for _, leaf in starts]
        with recorder.recording():
            stop = dict.fromkeys(request.cuts, lambda result: result.detach().requires_grad_())
            results = play(self.tape, OnProxies(recorder), [proxy for proxy, _ in starts], stop)
            recorder.in_backward = True
            gradients = self._differentiate(results, leaves, seeds, request)
        if recorder.inputs:
            raise Untraceable("it uses a tensor that is not on the tape, such as a custom Function's literal")
        return gradients, results, cotangents

    def _differentiate(
        self, results: list[Any], leaves: Sequence[Any], cotangents: Sequence[Any], request: Request
    ) -> dict[int, Any]:
        targets = {start.position: leaf for start, leaf in zip(self.tape.starts, leaves)}
        wanted = {i: targets[i] for i in request.wanted} | {of_result(j): results[j] for j in request.cuts}
        if not wanted:
            return {}
        outputs = [results[j] for j in request.present]
        found = torch_hooks.gradients(outputs, list(wanted.values()), cotangents, request.create_graph)
        return {key: gradient for key, gradient in zip(wanted, found) if gradient is not None}

    def _second_pass(self, recorder: Retracer, tape: Tape, keys: list[int], cotangents: list[Node]) -> TracedBackward:
        """Replays the first pass with each revisited result as an input, at which the second derivative arrives."""
        starts = [recorder.begin(start.node, start.requires_grad, start.storage_bytes) for start in tape.starts]
        handles = {j: Node(INPUT, (self.cotangents[j], -1 - len(self.cotangents) - j)) for j in self.revisited}
        histories = [recorder.begin(node, requires_grad=True) for node in handles.values()]
        grafts = {len(keys) + j: partial(_graft, history=proxy) for j, (proxy, _) in zip(handles, histories)}
        with recorder.recording():
            gradients = play(tape, OnProxies(recorder), [proxy for proxy, _ in starts], grafts)[: len(keys)]
            outputs = list({id(gradient): gradient for gradient in gradients}.values())
            _ = [gradient.grad_fn for gradient in outputs]  # a view may get its history anew, by calling operators
        gives = {key: list(map(id, outputs)).index(id(gradient)) for key, gradient in zip(keys, gradients)}
        forward = recorder.graph([gradient.value for gradient in outputs]).outputs
        if all(gradient.grad_fn is None for gradient in outputs):
            inputs, sources = self._inputs(forward, cotangents, {})
            return TracedBackward(Graph(inputs, forward), None, sources, gives)

        nodes = [*(start.node for start in tape.starts), *handles.values()]
        owners = [*(start.position for start in self.tape.starts), *[None] * len(cotangents), *map(of_result, handles)]
        leaves = [leaf for _, leaf in (*starts, *histories)]
        derivation = Derivation(recorder, outputs)
        targets = [(n, leaf) for n, leaf in enumerate(leaves) if leaf.requires_grad]
        derivation.differentiate(
            [(n, leaf) for n, leaf in targets if owners[n] is not None or nodes[n] in cotangents], []
        )
        ends = [*forward, *(recorder.node(gradient.value) for gradient in derivation.gradients.values())]
        inputs, sources = self._inputs(
            ends, cotangents, {nodes[n]: owners[n] for n in derivation.gradients}, derivation.cotangents
        )
        position = {node: i for i, node in enumerate(inputs)}
        joint = derivation.joint(Graph(inputs, forward), {n: position[nodes[n]] for n in derivation.gradients})
        placed = [start._replace(position=position.get(start.node)) for start in joint.tape.starts]
        joint.is_backward = True
        joint.tape = replace(joint.tape, starts=placed)
        return TracedBackward(joint.graph, joint, sources, gives)

    def _inputs(
        self, ends: Sequence[Node], cotangents: list[Node], histories: dict[Node, int | None], own: Sequence[Node] = ()
    ) -> tuple[list[Node], list[Source]]:
        """The inputs of the graph that computes `ends`, but for its `own` cotangents."""
        behind = ancestors(ends, self.available.__contains__)
        sources = {node: Source(cotangent=n) for n, node in enumerate(cotangents)}
        for node in behind:
            if node in self.available:
                sources[node] = Source(saved=self.available[node])
            elif node in self.lost or (node.prim is INPUT and node not in sources and node not in own):
                raise Untraceable("it needs a value that the call has overwritten or has not kept")
        for node, key in histories.items():
            sources[node] = sources.get(node, Source())._replace(history=key)
        return list(sources), list(sources.values())

    def run_eagerly(
        self,
        request: Request,
        saved: dict[int, Any],
        cotangents: Sequence[Any],
        history_of: Callable[[int], Any],
        sizes: Sizes,
    ) -> dict[int, Any]:
        """For what cannot be traced or has to be seen: a formula that reads data, `vmap`, a tensor subclass, a mode."""
        if obstacle := self.obstacle_to_eager_run:
            raise Untraceable(obstacle)
        player = OnTensors({node: saved[k] for node, k in self.available.items() if k in saved}, sizes)

        def history(key: int | None) -> Any:
            return history_of(key) if request.create_graph and key is not None else None

        def stop(j: int, result: Any) -> Any:
            edge = history(of_result(j)) if j in self.revisited else None
            return result.detach().requires_grad_() if edge is None else _graft(result, edge)

        with torch_hooks.without_saving_hooks(), torch_hooks.without_autocast(), torch.enable_grad():
            with torch_hooks.without_transforms():  # a `vmap` around backward is for the cotangents alone
                starts = self.tape.starts
                leaves = [player.begin(each, history(each.position) if each.requires_grad else None) for each in starts]
                inputs = [leaf.clone() if each.node in self.mutated else leaf for each, leaf in zip(starts, leaves)]
                results = play(self.tape, player, inputs, {j: partial(stop, j) for j in request.cuts})
            return self._differentiate(results, leaves, cotangents, request)


def _graft(value: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
    return Graft.apply(value.detach(), history)


def _numbered(gradients: dict[int, Any]) -> dict[int, int]:
    return {key: k for k, key in enumerate(gradients)}
