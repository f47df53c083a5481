"""Traces one call, forward and backward. Whether that succeeds or not, the caller's tensors are as they were.

If it does not, the Python objects that the function changed are put back too, so it can then be run eagerly.
"""

import gc
import itertools
import threading
import traceback
import weakref
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

import prims
from executors.driver.aten import evaluate
from executors.options import Options
from nvprims import torch_hooks
from nvprims.capture.guards import Source
from nvprims.capture.results import Result
from nvprims.capture.state import State
from prims.graph import INPUT, Graph, Node, ancestors
from prims.layout import contiguous_strides, is_dense, is_nested
from prims.prim import Spec
from refs.core.value import Untraceable
from refs.torch_hooks import become
from refs.tracing.proxy import Proxy
from refs.tracing.recorder import Input, Recorder

_current = threading.local()


class SideEffect(Untraceable):
    """The function changes Python state. It may do so only once, to fill a cache."""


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


def current_recorder() -> Recorder | None:
    return getattr(_current, "recorder", None)


def trace(
    fn: Any, args: tuple, kwargs: dict, state: State, source: Source, options: Options, read_scalars: bool = False
) -> Trace:
    """With `read_scalars`, the function may read its 0-dim CPU arguments."""
    _refuse_obstacles(fn, state)
    recorder = _current.recorder = Recorder(like_eager=options.numerics == "eager")
    try:
        with torch_hooks.without_saving_hooks():
            traced = _record(recorder, fn, args, kwargs, state, source, read_scalars)
    except BaseException as failure:
        cause: BaseException | None = failure
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        state.restore()
        _finish(recorder, state)
        raise
    finally:
        _current.recorder = None
    if _finish(recorder, state):
        raise SideEffect("the function keeps a tensor in a Python object that outlives the call")
    for place, name, _ in state.stores:  # the entry makes these, once it has checked the old values
        state.put_back(place, name)
    return traced


def _refuse_obstacles(fn: Any, state: State) -> None:
    """DDP and FSDP do their work in Python and C++ that must run on every call. Inside them, `jit` is at home."""
    if obstacle := state.obstacle():
        raise Untraceable(obstacle)
    for place in state.found.values():
        if type(place.value).__module__ == "torch.cuda.jiterator":  # it would read memory that a trace does not have
            raise Untraceable("it reaches a jiterator function; nvprims.elementwise takes the same code, and fuses")
        if isinstance(module := place.value, torch.nn.Module):
            hooks_are_outside = module is getattr(fn, "__self__", None)
            for kind in type(module).__mro__:
                wraps = kind.__module__.startswith(("torch.nn.parallel", "torch.distributed.fsdp"))
                if wraps and not (hooks_are_outside and kind.__name__ == "FSDPModule"):
                    raise Untraceable(f"it reaches a {kind.__name__}; jit the modules inside that instead")
            if isinstance(module, torch.jit.ScriptModule):
                raise Untraceable("it reaches a TorchScript module, whose state cannot be watched")
            if not hooks_are_outside and torch.is_grad_enabled() and torch_hooks.has_backward_hooks(module):
                raise Untraceable(f"a {type(module).__name__} in it has a backward hook")


def _finish(recorder: Recorder, state: State) -> bool:
    """Whether the function kept a proxy. If so its changes are undone, and what cannot be undone is made real."""
    tensors = recorder.tensors
    recorder.release()
    if not _survivors(recorder.proxies):
        return False
    state.restore()
    inputs = set(recorder.inputs)
    kept = [
        proxy
        for proxy in _survivors(recorder.proxies)  # one that depends on a cotangent has no value to be given
        if all(node in inputs for node in ancestors([recorder.node(proxy.value)]) if node.prim is INPUT)
    ]
    if kept:
        graph = Graph(recorder.inputs, [recorder.node(proxy.value) for proxy in kept])
        with torch.no_grad(), torch_hooks.without_autocast():
            for proxy, value in zip(kept, evaluate(graph, list(tensors))):
                become(proxy, value.clone())
    return True


def _survivors(proxies: list[weakref.ref[Proxy]]) -> list[Proxy]:
    for generation in (1, 2, None):  # a full collection is slow, so it comes last
        if all(ref() is None for ref in proxies):
            return []
        if generation:
            gc.collect(generation)
    return [proxy for ref in proxies if (proxy := ref()) is not None]


def _with_proxies(value: Any, recorder: Recorder, copies: dict[int, tuple[Any, Any]], captured: set[int]) -> Any:
    """A copy of plain containers with proxies for their tensors. Tensors elsewhere are swapped when used.

    So are those in `captured`, which the function also reaches otherwise, and may compare or look up by identity.
    """
    if isinstance(value, torch.Tensor):
        proxy = recorder.proxy(value)
        return value if id(value) in captured else proxy
    if id(value) in copies:
        return copies[id(value)][1]
    if type(value) not in (tuple, list, dict) and not (isinstance(value, tuple) and hasattr(value, "_make")):
        return value
    old = list(value.values() if type(value) is dict else value)
    new = [_with_proxies(item, recorder, copies, captured) for item in old]
    if all(a is b for a, b in zip(old, new)):
        return value
    copy = dict(zip(value, new)) if type(value) is dict else getattr(value, "_make", type(value))(new)
    copies[id(value)] = value, copy
    return copy


def _contents(copies: dict[int, tuple[Any, Any]]) -> list[list]:
    return [[*copy, *(copy.values() if type(copy) is dict else ())] for _, copy in copies.values()]


def _record(
    recorder: Recorder, fn: Any, args: tuple, kwargs: dict, state: State, source: Source, read_scalars: bool
) -> Trace:
    copies: dict[int, tuple[Any, Any]] = {}
    captured = {id(place.value) for place in state.places if not place.argument}
    args, kwargs = (_with_proxies(part, recorder, copies, captured) for part in (args, kwargs))
    if read_scalars:
        recorder.readable = {node for node in recorder.inputs if not node.shape and node.spec.device.type == "cpu"}
    before = _contents(copies)
    tracking = torch.is_grad_enabled()
    with torch.set_grad_enabled(tracking), recorder.recording():
        returned = fn(*args, **kwargs)
        if torch.is_grad_enabled() != tracking:
            recorder.refuse("the function leaves gradients switched on or off")
    if any(list(map(id, old)) != list(map(id, new)) for old, new in zip(before, _contents(copies))):
        raise SideEffect("the function changes a list or a dict that it is given")
    if change := state.side_effect(recorder.given):
        raise SideEffect(change)
    result = Result(returned, source, state, {id(copy): original for original, copy in copies.values()})
    returned_proxies = [recorder.proxy(tensor) for tensor in result.tensors]
    sees_leaves = recorder.sees_leaves
    if any(proxy.attributes() for proxy in returned_proxies if not recorder.is_given(proxy)) or any(
        not each.proxy.has_attributes_of(each.tensor) for each in recorder.given.values()
    ):
        raise Untraceable("the function puts an attribute on a tensor")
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
    _check(recorder, given, state)
    backward = recorder.graph([gradient.value for gradient in gradients.values()])
    inputs = [*(each.node for each in given), *(recorder.inputs[i] for i in recorder.constants), *cotangents]
    if len(backward.effects) > len(forward.effects):
        raise Untraceable("backward calls an operator for its side effect")
    graph = replace(forward, inputs=inputs, outputs=[*forward.outputs, *backward.outputs])
    if state.names & {"manual_seed", "set_rng_state"} and recorder.draws:
        raise Untraceable("the function sets the state of the random generator that it draws from")
    written = {recorder.inputs[i] for i in recorder.mutated}
    mutated = [i for i, each in enumerate(given) if each.node in written]
    return Trace(
        graph,
        tensors=[each.tensor for each in given],
        constants=[recorder.tensors[i] for i in recorder.constants],
        results=results,
        lines=result.lines,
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


def _check(recorder: Recorder, given: list[Input], state: State) -> None:
    if recorder.mutated:
        storages = {id(memory): memory for each in given if (memory := each.tensor.untyped_storage()).nbytes()}
        spans = sorted((memory.data_ptr(), memory.nbytes()) for memory in storages.values() if memory.data_ptr())
        if any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans)):
            raise Untraceable("an argument is updated, and two tensors that are not views of each other share memory")
    for tensor, proxy, _, node in given:
        if state.place_of(tensor) is None:
            raise Untraceable(
                f"the function uses a tensor of shape {list(node.shape)} that is not an argument, and that cannot "
                "be reached through its closure, globals and attributes"
            )
        if proxy.is_leaf and (proxy.requires_grad, True) != (tensor.requires_grad, tensor.is_leaf):
            raise Untraceable("the function changes whether an argument requires a gradient")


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
