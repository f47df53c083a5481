"""Traces one call, forward and backward. It is only given calls that write no Python state, and it writes no tensor."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from executors import events
from executors.options import Options
from nvprims import torch_hooks
from nvprims.autograd.taping import TapeRecorder
from nvprims.capture.graph import Trace, graph_of
from nvprims.capture.guards import Source
from nvprims.capture.places import Unproven
from nvprims.capture.results import Result
from nvprims.capture.state import State
from nvprims.capture.varying import SymbolicSizes
from refs.core.value import Untraceable
from refs.tracing.recorder import Input, Recorder


class _Current(threading.local):
    recorder: Recorder | None = None


_current = _Current()


def current_recorder() -> Recorder | None:
    return _current.recorder


def trace(
    fn: Any,
    args: tuple,
    kwargs: dict,
    state: State,
    source: Source,
    options: Options,
    sizes: SymbolicSizes,
    read_scalars: bool,
) -> Trace:
    """With `read_scalars`, the function may read its 0-dim CPU arguments."""
    recorder = TapeRecorder(like_eager=options.numerics == "eager")
    recorder.eager_draws = options.eager_masks
    if sizes:
        recorder.use_symbols(sizes.symbols, sizes.specs)
        recorder.keeps_eager_masks = options.numerics == "eager" or options.eager_masks
    try:
        _current.recorder = recorder
        with events.stage("trace"), torch_hooks.without_saving_hooks(), _without_registration(recorder, state):
            return _record(recorder, fn, sizes.arguments(args), kwargs, state, source, read_scalars)
    finally:
        _current.recorder = None
        recorder.release()


@contextmanager
def _without_registration(recorder: Recorder, state: State) -> Iterator[None]:
    """Stops `layers[0] = other` before it writes, which bytecode cannot tell from a write to a tensor."""

    def refuse(module: torch.nn.Module, name: str, value: Any) -> None:
        if _current.recorder is recorder and id(module) in state.found:
            recorder.refuse(f"the function replaces a part of a {type(module).__name__}")

    with ExitStack() as stack:
        if state.has_modules:
            stack.enter_context(torch.nn.modules.module.register_module_module_registration_hook(refuse))
        yield


def _with_proxies(value: Any, recorder: Recorder, copies: dict[int, tuple[Any, Any]], captured: set[int]) -> Any:
    """A copy of plain containers with proxies for their tensors. Tensors elsewhere are swapped when used.

    So are those in `captured`, which the function also reaches otherwise, and may compare by identity.
    """
    if isinstance(value, torch.Tensor):
        proxy = recorder.proxy(value)
        return value if id(value) in captured else proxy
    if id(value) in copies:
        return copies[id(value)][1]
    named = isinstance(value, tuple) and hasattr(value, "_fields")
    if (type(value) not in (tuple, list, dict) and not named) or id(value) in captured:
        return value
    items = [_with_proxies(item, recorder, copies, captured) for item in _values(value)]
    if type(value) is dict:
        copy: Any = dict(zip(value, items))
    else:
        copy = items if type(value) is list else tuple.__new__(type(value), items)
    copies[id(value)] = value, copy
    return copy


def _values(container: Any) -> Any:
    return container.values() if type(container) is dict else container


def _contents(copies: dict[int, tuple[Any, Any]]) -> list[list]:
    return [[*copy, *_values(copy)] for _, copy in copies.values()]


def _record(
    recorder: TapeRecorder, fn: Any, args: tuple, kwargs: dict, state: State, source: Source, read_scalars: bool
) -> Trace:
    copies: dict[int, tuple[Any, Any]] = {}
    args, kwargs = (_with_proxies(part, recorder, copies, state.captured) for part in (args, kwargs))
    if read_scalars:
        recorder.readable = {node for node in recorder.inputs if not node.shape and node.spec.device.type == "cpu"}
    before = _contents(copies)
    tracking = torch.is_grad_enabled()
    with torch.set_grad_enabled(tracking), recorder.recording():
        returned = fn(*args, **kwargs)
        if torch.is_grad_enabled() != tracking:
            recorder.refuse("the function leaves gradients switched on or off")
    if recorder.took_length and not read_scalars:
        raise Unproven("it takes the len() of a tensor whose size varies, which only Dynamo can keep symbolic")
    if any(list(map(id, old)) != list(map(id, new)) for old, new in zip(before, _contents(copies))):
        raise Unproven("the function changes a list or a dict that it is given")
    result = Result(returned, source, state, {id(copy): original for original, copy in copies.values()})
    traced = graph_of(recorder, [recorder.proxy(tensor) for tensor in result.tensors], result.lines)
    given = list(recorder.given.values())
    _check(recorder, given, state)
    for nodes, test in recorder.assumptions.values():
        tensors = [next(each.tensor for each in given if each.node is node) for node in nodes]
        source.assumptions.append(([state.found[id(tensor)] for tensor in tensors], test))
    return traced


def _check(recorder: Recorder, given: list[Input], state: State) -> None:
    if recorder.mutated:
        storages = {id(memory): memory for each in given if (memory := each.tensor.untyped_storage()).nbytes()}
        spans = sorted((memory.data_ptr(), memory.nbytes()) for memory in storages.values() if memory.data_ptr())
        if any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans)):
            raise Untraceable("an argument is updated, and two tensors that are not views of each other share memory")
    for tensor, proxy, _, node in given:
        if id(tensor) not in state.found:
            raise Untraceable(f"a tensor of shape {list(node.shape)} is used that is neither given nor captured")
        if proxy.is_leaf and (proxy.requires_grad, True) != (tensor.requires_grad, tensor.is_leaf):
            raise Untraceable("the function changes whether an argument requires a gradient")
