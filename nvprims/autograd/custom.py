"""Tells which custom Function a traced operator belongs to, and what that Function was given.

`Function.apply` is C++ and may have been bound long before, so neither a patch on it nor the stack shows its calls. But
it looks up `forward` each time. So while any thread traces, that lookup gives the tracing threads a wrapper.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd.function import FunctionMeta

from nvprims import torch_hooks
from prims.graph import Node


class Application(NamedTuple):
    """`function(*args, **kwargs)` applies the Function again."""

    kind: type
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    autocast: list[tuple[str, torch.dtype]]  # the devices on which it is on


class RealTensors:
    """Those that a trace's custom Functions have used. In the replay of any call, they reach the same ones."""

    def __init__(self) -> None:
        self._inputs: dict[int, tuple[weakref.ref[torch.Tensor], Node]] = {}
        self._given: set[int] = set()

    def note_use(self, tensor: torch.Tensor, node: Node) -> None:
        self._inputs[id(tensor)] = weakref.ref(tensor), node

    def note_arguments(self, tensors: list[torch.Tensor]) -> None:
        self._given.update(map(id, tensors))

    def input_for(self, tensor: torch.Tensor) -> Node | None:
        reference, node = self._inputs.get(id(tensor), (None, None))
        return node if reference and reference() is tensor else None

    @property
    def are_all_arguments(self) -> bool:
        """False if one was reached otherwise, as a global or a module's buffer is."""
        return self._given.issuperset(self._inputs)


class _Thread(threading.local):
    watcher: Callable[[Application], Any] | None = None
    depth = 0
    latest: Application | None = None


_thread = _Thread()
_lock = threading.Lock()
_watchers: set[object] = set()


def running_function() -> Application | None:
    """The outermost one. It lasts beyond its `forward`, for `setup_context`: as long as forward mode is off."""
    if not _thread.depth and torch_hooks.forward_mode_is_on():
        _thread.latest = None
    return _thread.latest


@contextmanager
def watching_functions(after_forward: Callable[[Application], Any]) -> Iterator[None]:
    """`after_forward` is told of each outermost one, as there may be no operator to ask for it."""
    outer, watcher = (_thread.watcher, _thread.depth, _thread.latest), object()
    try:
        with _lock:
            _watchers.add(watcher)
            FunctionMeta.__getattribute__ = _look_up  # type: ignore[assignment]
        _thread.watcher, _thread.depth, _thread.latest = after_forward, 0, None
        with torch_hooks.forward_mode(True):  # it is off if a Function calls the traced code
            yield
    finally:
        _thread.watcher, _thread.depth, _thread.latest = outer
        with _lock:
            _watchers.discard(watcher)
            if not _watchers and "__getattribute__" in vars(FunctionMeta):
                del FunctionMeta.__getattribute__


def _look_up(kind: type, name: str) -> Any:
    found = type.__getattribute__(kind, name)
    if name != "forward" or (watcher := _thread.watcher) is None or torch_hooks.forward_mode_is_on():
        return found

    @functools.wraps(found)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not _thread.depth:
            _thread.latest = _application(kind, args, kwargs)
        _thread.depth += 1
        try:
            result = found(*args, **kwargs)
        finally:
            _thread.depth -= 1
        if not _thread.depth and _thread.latest:
            watcher(_thread.latest)
        return result

    return forward


def _application(kind: type, args: tuple, kwargs: dict[str, Any]) -> Application | None:
    if torch_hooks.is_implicit(kind) or torch.is_inference_mode_enabled():
        return None
    if args and isinstance(args[0], torch.autograd.function.BackwardCFunction):
        args = args[1:]
    autocast = [(name, torch.get_autocast_dtype(name)) for name in ("cpu", "cuda") if torch.is_autocast_enabled(name)]
    return Application(kind, *torch_hooks.call_of_function(kind, args, kwargs), autocast)
