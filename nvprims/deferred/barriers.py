"""Closes the routes to an unfinished tensor that pass no dispatch mode.

While a queue holds `BARRIERS`, the functions that read memory or order streams are wrapped so that they flush first.
Unlike a function mode, this costs other calls nothing, and it holds inside backward and on every thread.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from nvprims import torch_hooks
from nvprims.deferred.calls import Probe
from nvprims.deferred.interceptor import Interceptor, interceptors
from nvprims.deferred.interrupts import uninterrupted
from nvprims.deferred.patches import Patches, Target
from nvprims.torch_hooks import pop_mode, push_mode
from prims.prim import interpreter

# How a thread hands a tensor to another. Queues, events, semaphores, barriers and futures all notify a condition.
_HANDOVERS = [(threading.Thread, "start"), (threading.Condition, "notify"), (ThreadPoolExecutor, "submit")]


def flush_all() -> None:
    """Launches everything that any mode has deferred."""
    for queue in BARRIERS.holders:
        if queue.record:
            queue.flush()


def _after_own_flush(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for queue in BARRIERS.holders:
            if queue.record and queue.thread == threading.get_ident() and interpreter.get() is None:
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
        with torch_hooks.without_modes():
            return function(*args, **kwargs)

    return wrapper


def _after_finishing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        for queue in BARRIERS.holders:
            # Whoever has the memory may write it too.
            if queue.record and queue.blocks([tensor], True) and not isinstance(interpreter.get(), Probe):
                queue.flush()
        return method(tensor, *args, **kwargs)

    return wrapper


class Lifted:
    """Inside, nothing is pending and this thread defers nothing. With `unpatched`, torch is also as it was.

    It does nothing while a dispatch mode of another kind was entered later than ours.
    """

    def __init__(self, unpatched: bool) -> None:
        self._unpatched = unpatched
        self._lifted: list[Interceptor] = []

    def __enter__(self) -> None:
        try:
            self._lift()
        except BaseException:
            self.__exit__()
            raise

    @uninterrupted
    def _lift(self) -> None:
        for interceptor in interceptors():
            interceptor.queue.flush()
            self._lifted.append(pop_mode(None))
            if self._unpatched:
                BARRIERS.release(interceptor.queue)

    @uninterrupted
    def __exit__(self, *exception: Any) -> None:
        while self._lifted:
            interceptor = self._lifted.pop()
            if self._unpatched:
                BARRIERS.hold(interceptor.queue)
            push_mode(interceptor)


def _with_dynamo_at_work(context: Callable[[], Any]) -> Callable[[], Any]:
    """Without Dynamo, a higher-order operator gives no gradient to the tensors that its functions close over."""

    @contextmanager
    def lifted() -> Iterator[None]:
        with Lifted(unpatched=True), context():
            yield

    return lifted


class _Stance:
    """Compiled functions run eagerly on a thread that defers. Left to itself, Dynamo would give them up for good."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return "force_eager" if name == "stance" and interceptors() else getattr(self._inner, name)


def _importing_dynamo(compile: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        compiled = compile(*args, **kwargs)
        BARRIERS.apply()
        return compiled

    return wrapper


_TARGETS: list[Target] = [
    (owner, name, wrap)
    for groups, wrap in (
        ([torch_hooks.TENSOR_READERS], _after_finishing),
        (torch_hooks.SYNCHRONISERS, _after_flush),
        (torch_hooks.UNDEFERRABLE, _undeferred),
        (_HANDOVERS, _after_own_flush),
        ([torch_hooks.HIGHER_ORDER_CONTEXT], _with_dynamo_at_work),
    )
    for owner, names in groups
    for name in names.split()
    if hasattr(owner, name)
]


def _targets() -> list[Target]:
    stance = torch_hooks.dynamo_stance()
    return [*_TARGETS, (*stance, _Stance) if stance else (torch, "compile", _importing_dynamo)]


BARRIERS = Patches(_targets)


def _abandon_queues() -> None:
    for queue in BARRIERS.holders:
        queue.abandon()
        BARRIERS.release(queue)


# A child, such as a data loader's worker, can launch nothing, and runs eagerly.
os.register_at_fork(before=flush_all, after_in_child=_abandon_queues)
