"""Traces one call, forward and backward. Whether that succeeds or not, the caller's tensors are as they were.

If it does not, the Python objects that the function changed are put back too, so it can then be run eagerly.
"""

import gc
import itertools
import threading
import traceback
import weakref
from typing import Any

import torch

from executors.driver.aten import evaluate
from executors.options import Options
from nvprims import torch_hooks
from nvprims.capture.graph import Trace, graph_of
from nvprims.capture.guards import Source
from nvprims.capture.results import Result
from nvprims.capture.state import State
from prims.graph import INPUT, Graph, ancestors
from refs.core.value import Untraceable
from refs.torch_hooks import become
from refs.tracing.proxy import Proxy
from refs.tracing.recorder import Input, Recorder

_current = threading.local()


class SideEffect(Untraceable):
    """The function changes Python state. It may do so only once, to fill a cache."""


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
    if any(proxy.attributes() for proxy in returned_proxies if not recorder.is_given(proxy)) or any(
        not each.proxy.has_attributes_of(each.tensor) for each in recorder.given.values()
    ):
        raise Untraceable("the function puts an attribute on a tensor")
    traced = graph_of(recorder, returned_proxies, result.lines)
    _check(recorder, list(recorder.given.values()), state)
    if state.names & {"manual_seed", "set_rng_state"} and recorder.draws:
        raise Untraceable("the function sets the state of the random generator that it draws from")
    return traced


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
