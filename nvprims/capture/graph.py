"""Makes one graph of a recorded call: its results, and the gradients that autograd derives from them."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

import prims
from nvprims import torch_hooks
from nvprims.autograd.flow import Flow, flow_of
from nvprims.autograd.joint import Derivation, Joint
from nvprims.autograd.taping import TapeRecorder
from prims.graph import Graph, Node
from prims.layout import is_nested
from prims.prim import Spec
from refs.core.value import Untraceable
from refs.tracing.proxy import Proxy
from refs.tracing.recorder import Input, Recorder


class View(NamedTuple):
    """A result that is a view of an input, and is made outside the program so that autograd knows it as one."""

    input: int
    spec: Spec  # its offset counts from the input's
    requires_grad: bool
    differentiable: bool  # a view made under `no_grad` still says that it requires a gradient


@dataclass
class Trace:
    """`graph` has the forward outputs, then the gradients. It takes the tensors, the constants, then cotangents."""

    graph: Graph
    tensors: list[torch.Tensor]  # the caller's
    constants: list[torch.Tensor]
    results: list[tuple[str, Any]]  # how each returned tensor is had: as an "input", a "view" or an "output"
    lines: list[str]  # the code that builds the result from those
    outputs: int  # how many of the graph's outputs belong to forward
    pinned: bool
    mutated: list[int]
    bumped: list[int]  # the mutated inputs whose version eager moves
    read: list[int]  # the inputs whose values the graph assumes
    assigned: list[tuple[int, int]]  # (input, output): updates that autograd must see
    untracked_views: list[int]  # the outputs that say that they require a gradient, and have no history
    sees_leaves: bool  # whether it holds only while the same inputs are leaves
    joint: Joint | None  # if an output has a gradient

    @property
    def differentiable(self) -> list[int]:
        """The outputs that have a cotangent."""
        return self.joint.differentiable if self.joint else []


def graph_of(recorder: TapeRecorder, returned_proxies: list[Proxy], lines: list[str]) -> Trace:
    sees_leaves = recorder.sees_leaves
    with recorder.recording():  # a view whose base was written since gets its history anew, by calling operators
        _ = [proxy.grad_fn for proxy in (*returned_proxies, *(each.proxy for each in recorder.given.values()))]
    outputs: list[Proxy] = []
    linked = _linked_views(recorder, returned_proxies)
    results = [_classify(proxy, recorder, outputs, id(proxy) in linked) for proxy in returned_proxies]
    _check_opaque_views(outputs)
    assigned = _updated_with_gradient(recorder, outputs)
    forward = _forward_graph(recorder, outputs, assigned)
    derivation = _differentiate(recorder, outputs)
    if len(recorder.effects) > len(forward.effects):
        raise Untraceable("backward calls an operator for its side effect")

    given = list(recorder.given.values())  # backward may have added to them
    graph = replace(forward, inputs=[*(each.node for each in given), *(recorder.inputs[i] for i in recorder.constants)])
    written = {recorder.inputs[i] for i in recorder.mutated}
    mutated = [i for i, each in enumerate(given) if each.node in written]
    bumped = [i for i in mutated if torch_hooks.version(given[i].proxy)]
    tensors, constants = [each.tensor for each in given], [recorder.tensors[i] for i in recorder.constants]
    joint = None
    if derivation is not None:
        joint = derivation.joint(graph)
        joint.mutated, joint.bumped, joint.pinned = mutated, bumped, recorder.pinned
        joint.unversioned = [i for i, tensor in enumerate([*tensors, *constants]) if tensor.is_inference()]
        result_of = {k: j for j, k in enumerate(joint.differentiable)}
        joint.assigned = {result_of[k]: i for i, k in assigned}
        graph, bumped, assigned = joint.graph, [], [(i, k) for i, k in assigned if result_of[k] not in joint.totals]
    return Trace(
        graph,
        tensors=tensors,
        constants=constants,
        results=results,
        lines=lines,
        outputs=len(outputs),
        pinned=recorder.pinned,
        mutated=mutated,
        bumped=bumped,
        read=[i for i, each in enumerate(given) if each.node in recorder.read],
        assigned=assigned,
        untracked_views=[k for k, proxy in enumerate(outputs) if proxy.requires_grad and proxy.grad_fn is None],
        sees_leaves=sees_leaves,
        joint=joint,
    )


def _forward_graph(recorder: Recorder, outputs: list[Proxy], assigned: list[tuple[int, int]]) -> Graph:
    """An update that autograd must see is not made by the graph: its value is an output, to be copied in."""
    forward = recorder.graph([proxy.value for proxy in outputs])
    if recorder.draws and (recorder.eager_draws or recorder.like_eager):  # one that is not used moves the generator too
        needed = set(forward.nodes)
        recorder.effects += [draw for draw in recorder.draws.values() if draw not in needed]
        forward = replace(forward, effects=list(recorder.effects))
    for i, k in assigned:
        node = list(recorder.given.values())[i].node
        final = Node(prims.clone, (recorder.node(outputs[k].value), node.spec.strides))
        updates = [update for update in forward.updates if update.target.root is not node]
        forward = replace(forward, outputs=[*forward.outputs[:k], final, *forward.outputs[k + 1 :]], updates=updates)
    return forward


def _linked_views(recorder: Recorder, returned: list[Proxy]) -> set[int]:
    """The ids of the results that feed, or are fed by, another. A view that is made apart would miss that edge."""
    results = [proxy for proxy in returned if proxy.grad_fn is not None and not recorder.is_given(proxy)]
    if len(results) < 2 or not any(proxy.value.storage.inputs for proxy in results):
        return set()
    groups = [group for group in flow_of(results).groups if group.feeders]
    return {id(results[j]) for group in groups for j in (*group.results, *group.feeders)}


def _classify(proxy: Proxy, recorder: Recorder, outputs: list[Proxy], is_linked: bool) -> tuple[str, Any]:
    value = proxy.value
    sharing = [(i, each) for i, each in enumerate(recorder.given.values()) if each.node in value.storage.inputs]
    for i, each in sharing:
        if each.proxy is proxy:
            return "input", i
    if proxy.requires_grad and proxy.is_leaf and proxy._base is None:
        raise Untraceable("a result is a new leaf that requires a gradient")
    for i, each in () if is_linked else sharing:
        if each.node.dtype is value.dtype and (proxy.grad_fn is None or _is_plain_view(proxy, each)):
            recorder.pinned |= len(sharing) > 1
            offset = value.spec.offset - each.node.spec.offset
            return "view", View(i, value.spec._replace(offset=offset), proxy.requires_grad, proxy.grad_fn is not None)
    outputs.append(proxy)
    return "output", len(outputs) - 1


def _check_opaque_views(outputs: list[Proxy]) -> None:
    """If the caller wrote to a view that strides do not describe, autograd would not learn what else had changed."""
    storages = {proxy.value.storage for proxy in outputs}
    users = Counter(storage.owner or storage for storage in storages)
    for storage in (proxy.value.storage for proxy in outputs if proxy.requires_grad):
        if (storage.owner and storage.owner.inputs) or users[storage.owner or storage] > 1:
            raise Untraceable("a result needs a gradient, and is an argument or another result viewed as another dtype")


def _is_plain_view(proxy: Proxy, of: Input) -> bool:
    """Whether `as_strided` has the same derivative as the calls that made this view."""
    if proxy._base is not of.proxy or not is_nested(of.node.shape, of.node.spec.strides):
        return False
    node = proxy.grad_fn
    while node is not None and node is not of.proxy.grad_fn and node.next_functions:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return False
        node = node.next_functions[0][0]
    return True


def _updated_with_gradient(recorder: Recorder, outputs: list[Proxy]) -> list[tuple[int, int]]:
    """Makes an output of each input whose history an in-place operation has rewritten."""
    assigned = []
    for i, (_, proxy, leaf, _) in enumerate(recorder.given.values()):
        history = proxy.grad_fn
        if history is not None and (proxy is leaf or type(history).__name__ != "_ComputedBackward"):
            if len(proxy.value.storage.inputs) > 1:
                raise Untraceable("an argument that needs a gradient is updated in place, and another overlaps it")
            outputs.append(proxy)
            assigned.append((i, len(outputs) - 1))
    return assigned


def _differentiate(recorder: TapeRecorder, outputs: list[Proxy]) -> Derivation | None:
    if all(proxy.grad_fn is None for proxy in outputs):
        return None
    derivation = Derivation(recorder, outputs)
    reached = _reached_directly(recorder, derivation.flow)
    given = list(recorder.given.values())
    targets = [(i, each.leaf) for i, each in enumerate(given) if each.tensor.requires_grad]
    derivation.differentiate([*targets, *reached], [each.proxy for each in given])
    return derivation


def _reached_directly(recorder: Recorder, flow: Flow) -> list[tuple[int, Any]]:
    """Real tensors that are in autograd's graph beside their proxies, as a custom Function's arguments are."""
    if any(each.tensor.grad_fn in flow.arrivals for each in recorder.given.values()):
        raise Untraceable("a custom autograd Function is given a captured tensor that is not a leaf")
    leaves = [getattr(node, "variable", None) for node in flow.arrivals if not node.next_functions]
    real = [leaf for leaf in leaves if leaf is not None and type(leaf) is not Proxy]
    for leaf in real:
        recorder.proxy(leaf)
    position = {key: i for i, key in enumerate(recorder.given)}
    return [(position[id(leaf)], leaf) for leaf in real]
