"""One call of an autograd function: its nodes in autograd's graph, and what they do in a backward.

A result's node only takes note of its cotangents, and the first node that has inputs runs one fused backward on them
all. So a result that feeds another does not see the gradient which passes through it. If someone is watching such a
result, backward is *staged* instead: it stops there, and hands that gradient to autograd.
"""

import functools
import operator
import weakref
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch

from executors import events
from executors.program import Fallback
from nvprims import torch_hooks
from nvprims.autograd.backward import Backward, Gradients, Wanted, of_result
from nvprims.autograd.double_backward import Request
from nvprims.autograd.family import Arrival, Member, adopt
from nvprims.autograd.flow import bits
from nvprims.autograd.layout import NodeLayout, Wiring
from nvprims.autograd.replays import Replays
from nvprims.autograd.saved import Saved, readable
from nvprims.autograd.symbolic import Sizes
from nvprims.torch_hooks import (
    graph_is_retained,
    has_memory,
    hidden_from_dynamo,
    interception,
    raw_apply,
    without_autocast,
)
from refs.core.value import Untraceable
from refs.tracing.recorder import is_plain

_ALL = -1  # as a set of results


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: "Call", layout: NodeLayout, outputs: tuple, *edges: torch.Tensor) -> tuple:
        ctx.call, ctx.layout = call, layout
        ctx.materialize_grads = False
        call.nodes.append(weakref.ref(ctx))
        if call.keeps_edges:
            edge_of = {i: tensor for i, tensor in zip(layout.inputs, edges) if not tensor.is_leaf}
            for j in layout.revisited:
                edge_of[of_result(j)] = outputs[layout.results.index(j)]
            ctx.edges = list(edge_of)
            ctx.save_for_backward(*edge_of.values())
        return outputs

    @staticmethod
    @hidden_from_dynamo  # a compiled function may call `backward()`
    def backward(ctx: Any, *arrived: Any) -> tuple:
        if lifted := torch_hooks.own_mode_lifted(unpatched=False):
            with lifted:
                return Fused.backward(ctx, *arrived)
        call, layout = ctx.call, ctx.layout
        if len(call.nodes) == 1:
            gradients = call.differentiate_all(list(arrived), 0 if graph_is_retained() else _ALL, {})
        else:
            gradients = call.current_pass().visit(layout, arrived)
        keys = (*layout.inputs, *map(of_result, layout.feeders)) if layout.feeders else layout.inputs
        idle = [None] * len(layout.tokens + layout.neighbours)
        return None, None, None, *map(gradients.pop, keys, repeat(None)), *idle


def _note_hook(ctx: Any) -> None:
    ctx.call.is_hooked |= ctx.layout.feeds


torch_hooks.on_hooking(Fused, _note_hook)
_apply = raw_apply(Fused)
_is_leaf = operator.attrgetter("is_leaf")


def _without_data(_: int) -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32, device="cpu")


@functools.cache
def _empty(device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)


class Call:
    __slots__ = (
        "wiring",
        "_backward",
        "replays",
        "saved",
        "sizes",
        "nodes",
        "keeps_edges",
        "is_hooked",
        "member",
        "_feeders",
        "_passes",
        "_updated",
        "_unlinked",
    )

    def __init__(self, wiring: Wiring, backward: Backward, replays: Replays, saved: Saved, sizes: Sizes) -> None:
        self.wiring, self._backward, self.replays, self.saved, self.sizes = wiring, backward, replays, saved, sizes
        self.nodes: list[weakref.ref[Any]] = []  # they own the call
        self.is_hooked = False  # whether a result that feeds another has a hook
        self.member: Member | None = None  # once it has a derivative, or if it is one

    def attach(self, outputs: list[Any], histories: list[Any]) -> None:
        """Gives the outputs their history.

        A second derivative needs tensors that lead to the call's edges, but not their memory. Autograd makes just
        such tensors of those that are saved under hooks which drop the data.
        """
        wiring = self.wiring
        if wiring.unlinked:
            self._unlinked = {i: histories[i] for i in wiring.unlinked}
        self.keeps_edges = wiring.revisits or not all(map(_is_leaf, map(histories.__getitem__, wiring.reached_by)))
        if not self.keeps_edges:
            return self._make_nodes(outputs, histories)
        if not torch_hooks.may_hook_saving():
            with torch_hooks.saving_hooks_allowed():
                return self.attach(outputs, histories)
        if wiring.assigned:  # with the version that each will have once its result is copied in
            self._updated = {
                j: (weakref.ref(histories[i]), torch_hooks.version_of(histories[i]) + 1)
                for j, i in wiring.assigned.items()
            }
        torch_hooks.push_saving_hooks(id, _without_data)
        try:
            self._make_nodes(outputs, histories)
        finally:
            torch_hooks.pop_saving_hooks()

    def _make_nodes(self, outputs: list[Any], histories: list[Any]) -> None:
        wiring, places = self.wiring, self.wiring.differentiable
        if len(wiring.nodes) == 1:
            (layout,) = wiring.nodes
            _apply(self, layout, tuple([outputs[k] for k in places]), *[histories[i] for i in layout.inputs])
            return
        self._feeders: list[weakref.ref[torch.Tensor]] = []
        self._passes: dict[int, Pass] = {}
        tokens: list[torch.Tensor] = []
        for layout in wiring.nodes:
            edges = [histories[i] for i in layout.inputs]
            if not layout.results:
                tokens += _apply(self, layout, (_empty(outputs[places[0]].device).data,), *edges)
                continue
            edges += [outputs[places[j]] for j in layout.feeders]
            edges += [tokens[number] for number in layout.tokens]
            edges += [outputs[places[j]] for j in layout.neighbours]
            results = _apply(self, layout, tuple([outputs[places[j]] for j in layout.results]), *edges)
            if layout.feeds:
                self._feeders += map(weakref.ref, results)
                for j in wiring.assigned_feeders.keys() & layout.results if wiring.assigned else ():
                    outputs[places[j]] = histories[wiring.assigned[j]].copy_(outputs[places[j]])

    def current_pass(self) -> "Pass":
        task = torch_hooks.backward_task()
        if task not in self._passes:
            self._passes[task] = Pass(self, self._is_watched())
            torch_hooks.after_backward(lambda: self._passes.pop(task).finish())
        return self._passes[task]

    def _is_watched(self) -> bool:
        """Whether someone wants the gradient of a result that feeds another."""
        if not self._feeders:
            return False
        if self.is_hooked or self.wiring.assigned_feeders:  # hooks on an updated argument are not ours to see
            return True
        if any((feeder := ref()) is not None and feeder.retains_grad for ref in self._feeders):
            return True
        if torch_hooks.runs_whole_graph():
            return False
        return torch_hooks.may_be_requested(lambda node: getattr(node, "call", None) is self and node.layout.feeds)

    def differentiate_all(self, cotangents: list[Any], spent: int, unpacked: dict[int, Any]) -> Gradients:
        """For all the cotangents that the call gets in a backward. Another of its family may give their gradients."""
        if self.member is None or torch.is_grad_enabled():
            return self.differentiate(cotangents, (), spent, unpacked)
        return self.member.arrive(Arrival(self, cotangents, spent, unpacked))

    def differentiate(
        self, cotangents: list[Any], cuts: tuple[int, ...], spent: int, unpacked: dict[int, Any], only: Wanted = None
    ) -> Gradients:
        """Runs backward as far as the results in `cuts`. It empties `cotangents`, which has None for missing ones.

        What only the results in `spent` need is freed as backward goes. With `only`, other gradients may be left out.
        """
        wiring = self.wiring
        present = [cotangent for cotangent in cotangents if cotangent is not None]
        if not present:
            self.saved.spend(spent)
            return {}
        is_batched = not all(map(has_memory, present))  # only the operators' own formulas are sure to take those
        is_fused = not is_batched and not interception() and all(map(is_plain, present))
        if (
            torch.is_grad_enabled()
            or (is_batched and not self.replays.replayer.obstacle_to_eager_run and not self.saved.has_changed())
            or (wiring.cuts_by_replay and self._needs_replay(cotangents, cuts))
        ):
            gradients = self._replay(cotangents, cuts, is_fused, unpacked)
            self.saved.spend(spent)
            return gradients

        wanted = only or (None if torch_hooks.runs_whole_graph() else self.wanted(_ALL))
        if wanted is not None and len(wanted) == len(wiring.reached_by):
            wanted = None
        variant = (self._backward.fused if is_fused else self._backward.unfused)(cotangents, self.sizes, cuts, wanted)
        inputs = self.saved.take(variant.reads, unpacked, variant.hides_inputs)
        inputs += [cotangent for cotangent in cotangents if cotangent is not None]
        if spent and variant.is_apart:
            self.saved.free(variant.reads)
        elif spent:
            self.saved.spend(spent)
            unpacked.clear()
        del cotangents[:], present
        if is_fused:
            return variant.run(inputs, self.sizes)
        with without_autocast():
            return variant.run(inputs, self.sizes)

    def _needs_replay(self, cotangents: list[Any], cuts: tuple[int, ...]) -> bool:
        present = bits(j for j, cotangent in enumerate(cotangents) if cotangent is not None)
        return bool(cuts) or any(place.matters(present) for place in self.wiring.nonlinearities)

    def _replay(
        self, cotangents: list[Any], cuts: tuple[int, ...], is_fused: bool, unpacked: dict[int, Any]
    ) -> Gradients:
        create_graph = torch.is_grad_enabled()
        present = tuple([j for j, cotangent in enumerate(cotangents) if cotangent is not None])
        given = [cotangents[j] for j in present]
        tracked = tuple([create_graph and cotangent.requires_grad for cotangent in given])
        request = Request(present, cuts, self.wanted(bits(present)), create_graph, tracked)
        replay = self.replays.get(request) if is_fused else None
        if replay is None or not replay.holds(*self.sizes):
            return self._replay_eagerly(request, given, unpacked)

        reads = [source.saved for source in replay.sources if source.saved is not None]
        saved = dict(zip(reads, self.saved.take(reads, unpacked)))
        values, histories = [], []
        for source, spec in zip(replay.sources, replay.specs(self.sizes)):
            tensor = saved[source.saved] if source.saved is not None else given[source.cotangent]  # type: ignore[index]
            values.append(readable(tensor, spec, source.saved in self.replays.misaligned))
        edges: dict[int, dict[int, torch.Tensor]] = {}
        for i, source in enumerate(replay.sources):
            histories.append(values[i] if source.history is None else self._history(source.history, edges))
        outputs = replay.run(values, self.sizes, histories)
        if (derivative := replay.derivative) and (node := outputs[replay.gives[derivative.gradients[0]]].grad_fn):
            adopt(self, node.call, derivative)
        return {key: outputs[k] for key, k in replay.gives.items()}

    def _replay_eagerly(self, request: Request, cotangents: list[Any], unpacked: dict[int, Any]) -> Gradients:
        wiring, present = self.wiring, bits(request.present)
        places = sorted(k for k in set(self.replays.replayer.available.values()) if not self.saved.is_freed(k))
        with torch_hooks.without_transforms():
            saved = dict(zip(places, self.saved.take(places, unpacked)))
        edges: dict[int, dict[int, torch.Tensor]] = {}

        def history_of(key: int) -> torch.Tensor | None:
            is_needed = key < 0 or key in wiring.unlinked or wiring.reached_by.get(key, 0) & present
            return self._history(key, edges) if is_needed else None

        if events.listeners:
            events.fell_back(Fallback("all of a backward", "its formulas cannot be traced, or have to be seen"))
        try:
            return self.replays.replayer.run_eagerly(request, saved, cotangents, history_of, self.sizes)
        except Untraceable as refusal:
            what = "with create_graph=True" if request.create_graph else "from only some of its results"
            raise RuntimeError(f"a compiled function cannot go backward {what}: {refusal}. Call it eagerly.") from None

    def wanted(self, results: int) -> tuple[int, ...]:
        """The inputs that these results reach, and whose gradients this backward has a use for."""
        reached = [i for i, by in self.wiring.reached_by.items() if by & results]
        if torch_hooks.runs_whole_graph():
            return tuple(reached)
        edge_of = self.edges()
        asked = set(map(id, torch_hooks.requested_inputs() or ()))  # about these, the engine is slow to answer

        def is_wanted(node: Any) -> bool:
            return id(getattr(node, "variable", None)) in asked or torch_hooks.will_run(node)

        return tuple([i for i in reached if i in edge_of and is_wanted(edge_of[i][0])])

    def edges(self) -> dict[int, tuple[Any, int]]:
        """By input, for the nodes that are alive."""
        edge_of: dict[int, Any] = {}
        for layout, ref in zip(self.wiring.nodes, self.nodes):
            if (node := ref()) is not None:
                edge_of.update(zip(layout.inputs, node.next_functions))
        return edge_of

    def _history(self, key: int, unpacked: dict[int, dict[int, torch.Tensor]]) -> torch.Tensor:
        """A tensor that has the history of an input or a result, and maybe not its value."""
        if key in self.wiring.unlinked:
            return self._unlinked[key]
        if (j := of_result(key)) in self.wiring.assigned:  # the user sees that result only as the updated argument
            reference, version = self._updated[j]
            if (argument := reference()) is not None and torch_hooks.version_of(argument) == version:
                return argument
        layout = self.wiring.node_of[key]
        node: Any = self.nodes[layout.number]()
        if not self.keeps_edges or key not in node.edges:
            return node.next_functions[layout.inputs.index(key)][0].variable
        if layout.number not in unpacked:
            heirs = (getattr(ref(), "inherited", {}) for ref in self.nodes[layout.number + 1 :])
            found = next((edges[layout.number] for edges in heirs if layout.number in edges), None)
            unpacked[layout.number] = found or dict(zip(node.edges, node.saved_tensors))
        return unpacked[layout.number][key]

    def bequeath(self, layout: NodeLayout, visited: int) -> None:
        """Autograd is about to free what this node saved. Results that have not gone backward may need its edges.

        Their nodes take them. Those were made later, so that makes no cycle.
        """
        later = zip(self.wiring.nodes[layout.number + 1 :], self.nodes[layout.number + 1 :])
        heirs = [heir for own, ref in later if bits(own.results) & ~visited and (heir := ref()) is not None]
        node: Any = self.nodes[layout.number]()
        if heirs and node.edges and not hasattr(node, "has_heirs"):
            try:
                node.has_heirs, edges = True, dict(zip(node.edges, node.saved_tensors))
            except RuntimeError:  # an earlier backward has freed them, and has been through all results
                return
            for heir in heirs:
                vars(heir).setdefault("inherited", {})[layout.number] = edges


class Pass:
    """What the nodes of one call share during one run of autograd's engine."""

    __slots__ = ("_call", "_staged", "_retains", "_pending", "_gradients", "_visited", "_unpacked", "_goes_on")

    def __init__(self, call: Call, staged: bool) -> None:
        self._call, self._staged, self._retains = call, staged, graph_is_retained()
        self._pending: dict[int, Any] = {}  # the cotangents that have arrived, and have not gone backward
        self._gradients: Gradients = {}  # those that no node has handed on yet
        self._visited = 0  # the results whose nodes have run
        self._unpacked: dict[int, Any] = {}
        self._goes_on = False  # to an input; else it only takes the gradients of results

    def visit(self, layout: NodeLayout, arrived: Sequence[Any]) -> Gradients:
        for j in layout.results:
            self._visited |= 1 << j
        if self._call.keeps_edges and not self._retains and not self._has_visited_all():
            self._call.bequeath(layout, self._visited)
        if self._staged and layout.feeders:
            self._differentiate(dict(zip(layout.results, arrived)), layout.feeders, 0, False)
            return self._gradients
        self._pending.update(zip(layout.results, arrived))
        self._goes_on |= bool(layout.inputs)
        if layout.inputs and self._pending:
            pending, self._pending = self._pending, {}
            is_all = not self._more_will_arrive()
            self._differentiate(pending, (), self._visited if is_all and not self._retains else 0, is_all)
        return self._gradients

    def finish(self) -> None:
        if self._goes_on and not self._retains:
            self._call.saved.spend(self._visited)

    def _has_visited_all(self) -> bool:
        return self._visited + 1 == 1 << len(self._call.wiring.differentiable)

    def _more_will_arrive(self) -> bool:
        """Nodes on other devices run on other threads, so the order in which nodes were made may not hold."""
        call = self._call
        if self._has_visited_all():
            return False
        waiting = [
            ref()
            for layout, ref in zip(call.wiring.nodes, call.nodes)
            if layout.results and not self._visited >> layout.results[0] & 1
        ]
        return any(node is not None and torch_hooks.will_run(node) for node in waiting)

    def _differentiate(self, arrived: dict[int, Any], cuts: tuple[int, ...], spent: int, is_all: bool) -> None:
        cotangents = [arrived.pop(j, None) for j in range(len(self._call.wiring.differentiable))]
        if is_all and not self._staged:
            found = self._call.differentiate_all(cotangents, spent, self._unpacked)
        else:
            found = self._call.differentiate(cotangents, cuts, spent, self._unpacked)
        if not self._gradients:
            self._gradients = found
            return
        for key, gradient in found.items():
            self._gradients[key] = self._gradients[key] + gradient if key in self._gradients else gradient
