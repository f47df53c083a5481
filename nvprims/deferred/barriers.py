"""Closes the routes to an unfinished tensor that pass no dispatch mode.

While any queue is open, the functions that read memory or order streams are wrapped so that they flush first. Unlike
a function mode, this costs other calls nothing, and it holds inside backward and on every thread.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nvprims.deferred.calls import Probe
from nvprims.deferred.queue import Queue
from nvprims.torch_hooks import SYNCHRONISERS, TENSOR_READERS, UNDEFERRABLE, without_modes
from prims.prim import interpreter

# How a thread hands a tensor to another. Queues, events, semaphores, barriers and futures all notify a condition.
_HANDOVERS = [(threading.Thread, "start"), (threading.Condition, "notify"), (ThreadPoolExecutor, "submit")]

_lock = threading.Lock()
_owners: dict[Queue, int] = {}  # the thread that opened each
_open: tuple[Queue, ...] = ()
_originals: list[tuple[Any, str, Any]] = []  # None for an attribute that the owner inherits


def flush_all() -> None:
    """Launches everything that any mode has deferred."""
    for queue in _open:
        if queue.record:
            queue.flush()


os.register_at_fork(before=flush_all)  # a child, such as a data loader's worker, can launch nothing


def _after_own_flush(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for queue in _open:
            if queue.record and _owners.get(queue) == threading.get_ident() and interpreter.get() is None:
                queue.flush()
        return function(*args, **kwargs)

    return wrapper


def _after_flush(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        flush_all()
        return function(*args, **kwargs)

    return wrapper


def _undeferred(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        flush_all()
        with without_modes():
            return function(*args, **kwargs)

    return wrapper


def _after_finishing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        for queue in _open:
            # Whoever has the memory may write it too.
            if queue.record and queue.blocks([tensor], True) and not isinstance(interpreter.get(), Probe):
                queue.flush()
        return method(tensor, *args, **kwargs)

    return wrapper


@functools.lru_cache(256)
def _wrapped(wrap: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    return wrap(function)


_TARGETS: list[tuple[Any, str, Callable[..., Any]]] = [
    (owner, name, wrap)
    for groups, wrap in (
        ([TENSOR_READERS], _after_finishing),
        (SYNCHRONISERS, _after_flush),
        (UNDEFERRABLE, _undeferred),
        (_HANDOVERS, _after_own_flush),
    )
    for owner, names in groups
    for name in names.split()
    if hasattr(owner, name)
]


def watch(queue: Queue) -> None:
    global _open
    with _lock:
        for owner, name, wrap in () if _open else _TARGETS:
            _originals.append((owner, name, vars(owner).get(name)))
            setattr(owner, name, _wrapped(wrap, getattr(owner, name)))
        _owners[queue] = threading.get_ident()
        _open += (queue,)


def unwatch(queue: Queue) -> None:
    global _open
    with _lock:
        _open = tuple(other for other in _open if other is not queue)
        del _owners[queue]
        while _originals and not _open:
            owner, name, original = _originals.pop()
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
