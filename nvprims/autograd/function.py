"""Compiles a joint graph into an autograd function: a forward program, and the backward programs as they are needed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import prims
from executors.driver.compile import compile_graph
from executors.options import Options
from executors.partition.cotangents import uses_by_cotangent
from executors.partition.logits import without_saved_logits
from executors.partition.split import Partition, owner, partition
from executors.passes.pipeline import optimize
from nvprims import torch_hooks
from nvprims.autograd.backward import Backward, of_result
from nvprims.autograd.double_backward import Replayer, cut_at_inputs
from nvprims.autograd.joint import Joint
from nvprims.autograd.layout import wiring_of
from nvprims.autograd.needs import Needs, costly_values, needs_of
from nvprims.autograd.nodes import Call
from nvprims.autograd.replays import Replays
from nvprims.autograd.saved import Keeping, Saved
from nvprims.autograd.symbolic import Sizes
from nvprims.reporting.report import Report
from nvprims.torch_hooks import bump_versions
from prims.graph import INPUT, Graph, Node
from prims.printing import describe
from prims.sizes import hint, identical
from refs.core.value import Untraceable

_FOR_ANY_REPLAY = (INPUT, prims.seed)  # the replay of one result may need these, though only another reads them


class AutogradFunction:
    """All that is the same for every call of one entry. It holds no tensor."""

    def __init__(
        self, joint: Joint, options: Options, misaligned: Sequence[int], expect_loss: bool, report: Report | None = None
    ) -> None:
        """With `expect_loss`, backward is first built for the case that only 0-dim results, if any, get cotangents.

        A `report` is that of the function whose backward this is.
        """
        halves, images = joint.partitioned = joint.partitioned or _partition(joint, options)
        needs = needs_of(joint, _saved_outputs(joint, halves))
        forward, kept, available = _with_needs(joint, halves, needs, images)
        self._outputs, self._bumped = joint.outputs, joint.bumped
        self._find_shared_outputs(forward)
        self._wiring = wiring_of(joint, needs)
        self._keeping = _keeping(joint, halves, forward, kept)
        odd = {k for k, i in enumerate(self._keeping.positions) if i in misaligned}

        # Neither half waits for its kernels, so they are built side by side.
        self._forward = compile_graph(forward, options, misaligned, saved_from=joint.outputs)
        gives = [*joint.with_gradient, *map(of_result, joint.totals)]
        shown = set(map(owner, (*forward.inputs, *forward.outputs[: joint.outputs])))
        visible = [k for k, node in enumerate(kept) if owner(node) in shown]
        self._backward = Backward(halves.backward, halves.saved, gives, odd, visible, options)
        expected = self._backward.expected(expect_loss)
        assert expected.program is not None

        owned = [node for node in kept if node.prim is not INPUT]
        self.report = report or Report(
            saved=[describe(node.spec) for node in owned], saved_bytes=sum(hint(node.nbytes) for node in owned)
        )
        (report.backward if report else self.report.forward).add(forward, self._forward)
        self.report.backward.add(expected.graph, expected.program)

        mutated = {joint.graph.inputs[i] for i in joint.mutated}
        lost = mutated.intersection(joint.graph.inputs[i] for i in needs.inputs) - available.keys()
        replayer = Replayer(joint.tape, self._backward.cotangents, available, needs.revisited, mutated, lost)
        report = self.report
        self._replays = Replays(
            replayer, joint.graph.symbols, odd, options, report, joint.is_backward,
            lambda joint, misaligned: AutogradFunction(joint, options, misaligned, False, report),
        )  # fmt: skip

    def _find_shared_outputs(self, forward: Graph) -> None:
        """Autograd forbids writing to a view that a Function returns. Only outputs that share memory need that."""
        outputs = forward.outputs[: self._outputs]
        users = Counter(node.root for node in outputs)
        self._alone = [k for k, node in enumerate(outputs) if node.root.prim is not INPUT and users[node.root] == 1]
        self._repeated = [k for k, node in enumerate(outputs) if node.prim is INPUT or users[node.root] > 1]

    def __call__(self, inputs: list[Any], sizes: Sizes = (), histories: list[Any] | None = None) -> list[Any]:
        """The outputs, with gradients on. They lead to `histories`, which by default are the inputs themselves."""
        torch_hooks.set_grad_enabled(False)
        try:
            outputs = self._forward.run(inputs[:], None, sizes)
            if self._bumped:
                bump_versions([inputs[i] for i in self._bumped])
            saved = Saved(self._keeping, inputs + outputs)
            del outputs[self._outputs :]
            for k in self._alone:
                if outputs[k]._is_view():
                    outputs[k] = outputs[k].detach()
            for k in self._repeated:  # each output needs a tensor object of its own, to have a history of its own
                outputs[k] = outputs[k].view_as(outputs[k]) if k in self._wiring.differentiable else outputs[k].detach()
        finally:
            torch_hooks.set_grad_enabled(True)
        Call(self._wiring, self._backward, self._replays, saved, sizes).attach(outputs, histories or inputs)
        return outputs


def _partition(joint: Joint, options: Options) -> tuple[Partition, dict[Node, Node]]:
    """Backward's last outputs are `joint.totals`.

    Also says what the passes have made of each random draw, and of each costly value that is saved.
    """
    draws = joint.draws()
    effects, followed = joint.graph.effects, [*joint.totals.values(), *draws]
    graph = replace(joint.graph, effects=[*effects, *followed])  # a pass keeps effects, in their order
    graph = replace(graph, lineage={node: node for node in costly_values(graph, joint.outputs)})
    graph = optimize(cut_at_inputs(graph) if joint.is_backward else graph, options)
    totals, first = graph.effects[len(effects) :][: len(joint.totals)], len(graph.inputs) - len(joint.differentiable)
    graph = replace(
        graph,
        inputs=[*graph.inputs[: first - joint.histories_only], *graph.inputs[first:]],
        outputs=[*graph.outputs, *totals],
        effects=[*graph.effects[: len(effects)], *graph.effects[len(effects) + len(totals) :]],
    )
    early: list[Node] = []
    if options.executor != "aten" and options.numerics != "eager":
        graph, early = without_saved_logits(graph, joint.outputs, len(joint.differentiable))
    drawn, lineage = dict(zip(draws, graph.effects[len(effects) :])), graph.lineage or {}
    graph = replace(graph, effects=graph.effects[: len(effects)], lineage=None)
    mutated = {graph.inputs[i] for i in joint.mutated}
    halves = partition(graph, joint.outputs, len(joint.differentiable), mutated, early)
    if joint.pinned and any(node.prim is prims.clone and node.operands[0] in mutated for node in halves.saved):
        raise Untraceable("backward needs the old value of an argument that overlaps another and is updated")
    saved = set(halves.saved)
    return halves, {old: new for old, new in lineage.items() if new in saved and identical(old.spec, new.spec)} | drawn


def _saved_outputs(joint: Joint, halves: Partition) -> dict[Node, Node]:
    """The roots of the joint graph's outputs that backward reads, each with what the passes have made of it."""
    saved = set(halves.saved)
    pairs = [(old.root, new.root) for old, new in zip(joint.graph.outputs[: joint.outputs], halves.forward.outputs)]
    return {old: new for old, new in pairs if new in saved and new.prim is not INPUT and identical(old.spec, new.spec)}


def _with_needs(
    joint: Joint, halves: Partition, needs: Needs, followed: dict[Node, Node]
) -> tuple[Graph, list[Node], dict[Node, int]]:
    """Forward, all that it keeps, and the place among that of each node of the joint graph whose value is there."""
    forward, given = halves.forward, joint.graph.inputs
    mutated = {forward.inputs[i]: given[i] for i in joint.mutated}
    saved = set(halves.saved)
    images = {old: new for old, new in followed.items() if new in saved} | _saved_outputs(joint, halves)
    images |= {given[i]: node for i, node in enumerate(forward.inputs) if node in saved}
    images |= {given[i]: forward.inputs[i] for i in needs.inputs if i not in joint.mutated}
    images |= {value: forward.inputs[i] for value, i in needs.updates.items()}
    images |= {node: followed[node] for node in needs.draws}
    for node in halves.saved:
        if node.prim is prims.clone and node.operands[0] in mutated:
            images[mutated[node.operands[0]]] = node
    for i in _worth_copying(joint, needs):
        images.setdefault(given[i], Node(prims.clone, (forward.inputs[i], forward.inputs[i].spec.strides)))
    kept = list(dict.fromkeys([*halves.saved, *images.values()]))
    returned = {*forward.inputs, *forward.outputs}
    outputs = [*forward.outputs, *(node for node in kept if node not in returned)]
    place = {node: k for k, node in enumerate(kept)}
    return replace(forward, outputs=outputs), kept, {node: place[image] for node, image in images.items()}


def _worth_copying(joint: Joint, needs: Needs) -> list[int]:
    """The updated inputs whose old values are kept just for a replay.

    A buffer may be huge and change in a few places, so it is copied only if a first derivative may take a replay. An
    input whose update autograd sees is copied whole anyway.
    """
    needed = [] if joint.pinned else [i for i in needs.inputs if i in joint.mutated]
    return [i for i in needed if joint.nonlinearities or i in joint.assigned.values()]


def _keeping(joint: Joint, halves: Partition, forward: Graph, kept: list[Node]) -> Keeping:
    position = {node: i for i, node in reversed(list(enumerate([*forward.inputs, *forward.outputs])))}
    visible = len(forward.inputs) + joint.outputs
    shared = set(map(owner, (*forward.inputs, *forward.outputs[: joint.outputs])))
    shared.difference_update(forward.inputs[i] for i in joint.unversioned)
    totals = dict(zip(joint.totals, halves.backward.outputs[len(joint.with_gradient) :]))
    uses = uses_by_cotangent(halves.backward, len(halves.saved), totals) if len(joint.groups) > 1 else []
    until_all_are_spent = frozenset(1 << j for j in range(len(joint.differentiable)))
    return Keeping(
        positions=[position[node] for node in kept],
        aliased=[k for k, node in enumerate(kept) if position[node] < visible],
        versioned=[k for k, node in enumerate(kept) if owner(node) in shared],
        uses=[
            uses[k] if k < len(uses) and uses[k] and node.prim not in _FOR_ANY_REPLAY else until_all_are_spent
            for k, node in enumerate(kept)
        ],
        freed_by={},
    )
