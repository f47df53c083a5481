"""Compiles in the background, and each source once: memory is asked first, then the disk, then the compiler."""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from executors.runtime import disk_cache

MAX_IN_MEMORY = 512


class _Builds:
    def __init__(self) -> None:
        self.compiles = 0
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.recent: OrderedDict[str, Future[bytes]] = OrderedDict()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.pool = ThreadPoolExecutor(min(cores, 16), thread_name_prefix="nvprims-build")


_builds = _Builds()
os.register_at_fork(after_in_child=_builds.reset)  # the child has none of the pool's threads


def compile_count() -> int:
    """How many times this process has run a compiler, because no cache had the result."""
    return _builds.compiles


def forget_binaries() -> None:
    """Empties the cache in memory."""
    with _builds.lock:
        _builds.recent.clear()


def digest(*parts: str) -> str:
    """A cache key. The parts must cover the compiler, its options and all of the source."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def start(key: str, compile_binary: Callable[[], bytes]) -> Callable[[], bytes]:
    """Returns at once, with a function that waits for the binary or raises what the compiler raised."""
    with _builds.lock:
        future = _builds.recent.pop(key, None)
        if future is None or (future.done() and future.exception()):
            try:
                future = _builds.pool.submit(_fetch, key, compile_binary)
            except RuntimeError:  # pools take no work once the main thread has ended
                return lambda: _fetch(key, compile_binary)
        _builds.recent[key] = future
        while len(_builds.recent) > MAX_IN_MEMORY:
            _builds.recent.popitem(last=False)
    return future.result


def _fetch(key: str, compile_binary: Callable[[], bytes]) -> bytes:
    binary = disk_cache.read(key)
    if binary is None:
        with _builds.lock:
            _builds.compiles += 1
        binary = compile_binary()
        disk_cache.write(key, binary)
    return binary
