"""Makes one graph of a recorded call: its results, and the gradients that autograd derives from them."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

import prims
from nvprims import torch_hooks
from prims.graph import Graph, Node
from prims.layout import contiguous_strides, is_dense, is_nested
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
    assigned: list[tuple[int, int]] = field(default_factory=list)  # (input, output): updates that autograd must see
    differentiable: list[int] = field(default_factory=list)  # the outputs that have a cotangent
    with_gradient: list[int] = field(default_factory=list)  # the inputs that get one
    hides_gradients: bool = False  # whether the graph's own derivative may differ from autograd's
    random: bool = False
    sees_leaves: bool = False  # whether it holds only while the same inputs are leaves


def graph_of(recorder: Recorder, returned_proxies: list[Proxy], lines: list[str]) -> Trace:
    sees_leaves = recorder.sees_leaves
    with recorder.recording():  # a view whose base was written since gets its history anew, by calling operators
        _ = [proxy.grad_fn for proxy in returned_proxies]
    outputs: list[Proxy] = []
    results = [_classify(proxy, recorder, outputs) for proxy in returned_proxies]
    _check_opaque_views(outputs)
    assigned = _updated_with_gradient(recorder, outputs)
    forward = recorder.graph([proxy.value for proxy in outputs])
    for i, k in assigned:
        node = list(recorder.given.values())[i].node
        final = Node(prims.clone, (recorder.node(outputs[k].value), node.spec.strides))
        updates = [update for update in forward.updates if update.target.root is not node]
        forward = replace(forward, outputs=[*forward.outputs[:k], final, *forward.outputs[k + 1 :]], updates=updates)

    differentiable = [k for k, proxy in enumerate(outputs) if proxy.grad_fn is not None]
    cotangents, gradients = _differentiate(recorder, [outputs[k] for k in differentiable])
    if not gradients and differentiable:
        raise Untraceable("a result requires a gradient, but no input gets one from it")
    given = list(recorder.given.values())
    backward = recorder.graph([gradient.value for gradient in gradients.values()])
    inputs = [*(each.node for each in given), *(recorder.inputs[i] for i in recorder.constants), *cotangents]
    if len(backward.effects) > len(forward.effects):
        raise Untraceable("backward calls an operator for its side effect")
    graph = replace(forward, inputs=inputs, outputs=[*forward.outputs, *backward.outputs])
    written = {recorder.inputs[i] for i in recorder.mutated}
    mutated = [i for i, each in enumerate(given) if each.node in written]
    return Trace(
        graph,
        tensors=[each.tensor for each in given],
        constants=[recorder.tensors[i] for i in recorder.constants],
        results=results,
        lines=lines,
        outputs=len(outputs),
        pinned=recorder.pinned,
        mutated=mutated,
        bumped=[i for i in mutated if torch_hooks.version(given[i].proxy)],
        read=[i for i, each in enumerate(given) if each.node in recorder.read],
        assigned=assigned,
        differentiable=differentiable,
        with_gradient=list(gradients),
        hides_gradients=recorder.hides_gradients,
        random=bool(recorder.draws),
        sees_leaves=sees_leaves,
    )


def _classify(proxy: Proxy, recorder: Recorder, outputs: list[Proxy]) -> tuple[str, Any]:
    value = proxy.value
    sharing = [(i, each) for i, each in enumerate(recorder.given.values()) if each.node in value.storage.inputs]
    for i, each in sharing:
        if each.proxy is proxy:
            return "input", i
    if proxy.requires_grad and proxy.is_leaf and proxy._base is None:
        raise Untraceable("a result is a new leaf that requires a gradient")
    for i, each in sharing:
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


def _differentiate(recorder: Recorder, outputs: list[Proxy]) -> tuple[list[Node], dict[int, Proxy]]:
    """The graph's inputs for the cotangents, and each given tensor's gradient by its position."""
    if not outputs:
        return [], {}
    targets = [(i, each.leaf) for i, each in enumerate(recorder.given.values()) if each.tensor.requires_grad]
    targets += _reached_directly(recorder, outputs)
    if not targets:
        return [], {}
    values = []
    for output in outputs:
        shape, dtype, device, strides, _ = output.value.spec
        strides = strides if is_dense(shape, strides) else contiguous_strides(shape)
        values.append(recorder.placeholder(Spec(shape, dtype, device, strides)))
    cotangents = [value.storage.content for value in values]
    contents = {each.proxy.value.storage: each.proxy.value.storage.content for each in recorder.given.values()}
    contents |= {value.storage: node for value, node in zip(values, cotangents)}
    recorder.in_backward = True
    total: dict[int, Any] = {}
    try:
        with recorder.recording(), torch_hooks.without_autocast():
            found = torch_hooks.gradients(outputs, [t for _, t in targets], [recorder.wrap(v) for v in values])
            for (i, _), gradient in zip(targets, found):
                if gradient is not None:
                    total[i] = total[i] + gradient if i in total else recorder.proxy(gradient)
    except Untraceable:
        raise
    except Exception as failure:
        raise Untraceable(f"backward cannot be traced: {str(failure).partition(chr(10))[0]}") from failure
    if any(storage.content is not content for storage, content in contents.items()):
        raise Untraceable("backward updates one of its inputs in place")
    return cotangents, dict(sorted(total.items()))


def _reached_directly(recorder: Recorder, outputs: list[Proxy]) -> list[tuple[int, Any]]:
    """Real tensors that are in autograd's graph beside their proxies, as a custom Function's arguments are."""
    stack = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen, reached = set(stack), []
    histories = {each.tensor.grad_fn for each in recorder.given.values()} - {None}
    while stack:
        node = stack.pop()
        if node in histories:
            raise Untraceable("a custom autograd Function is given a captured tensor that is not a leaf")
        leaf = getattr(node, "variable", None) if not node.next_functions else None
        if leaf is not None and type(leaf) is not Proxy:
            recorder.proxy(leaf)
            reached.append((list(recorder.given).index(id(leaf)), leaf))
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)
    return reached
