"""One thread compiles at a time, and a fork waits for it, so that a child inherits nothing half done."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nvprims import torch_hooks

_PATIENCE = 20.0  # seconds that a fork waits for a compile, which may itself be waiting for the forking thread
_MANY_OBJECTS = 20_000

_lock: Any = threading.RLock()
_paused_by: list[int] = []  # the thread that has switched the collector off, if any has
_held = threading.local()  # the locks that this thread took for its fork


@contextmanager
def compiling() -> Iterator[None]:
    """A compile makes many objects and little garbage, and one full collection can take longer than all of it."""
    with _lock:
        pauses = gc.isenabled()
        try:
            if pauses:
                _paused_by.append(threading.get_ident())
                gc.disable()
            yield
        finally:
            if pauses:
                young = gc.get_count()[0]
                gc.enable()
                _paused_by.clear()
                if young > _MANY_OBJECTS:
                    _collect_what_is_due()


def _collect_what_is_due() -> None:
    """Else the collections that a large compile has earned would stall later calls, each for several steps' time."""
    gc.collect(1)
    _ = [[] for _ in range(2 * gc.get_threshold()[0])]  # has Python decide now whether a full one is due


def _before_fork() -> None:
    _held.locks = [(lock, lock.acquire(timeout=_PATIENCE)) for lock in (_lock, *torch_hooks.dynamo_locks())]


def _in_parent() -> None:
    for lock, taken in _held.locks:
        if taken:
            lock.release()


def _in_child() -> None:
    _in_parent()
    for lock, taken in _held.locks:
        if not taken:  # its owner does not exist here
            torch_hooks.reset_lock(lock)
    if _paused_by and _paused_by != [threading.get_ident()]:
        gc.enable()
        _paused_by.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
