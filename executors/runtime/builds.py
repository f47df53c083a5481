"""Compiles in the background, and each source once: memory is asked first, then the disk, then the compiler."""

import hashlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from executors import events
from executors.cache import BoundedCache
from executors.runtime import disk_cache

MAX_IN_MEMORY = 512


class _Builds:
    def __init__(self) -> None:
        self.compiles = 0
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.recent = BoundedCache(MAX_IN_MEMORY)  # a future for each key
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
        pool, future = _builds.pool, _builds.recent.get(key)
        if future is None or (future.done() and future.exception()):
            future = _builds.recent.store(key, _fetch(key, compile_binary))

    def wait() -> bytes:
        forked = _builds.pool is not pool  # then no thread of this process would finish the future
        return start(key, compile_binary)() if forked else future.result()

    return wait


def _fetch(key: str, compile_binary: Callable[[], bytes]) -> Future[bytes]:
    def compile_and_keep() -> bytes:
        binary = compile_binary()
        disk_cache.write(key, binary)
        return binary

    if (binary := disk_cache.read(key)) is not None:
        return _finished(lambda: binary)
    _builds.compiles += 1
    events.built()
    try:
        return _builds.pool.submit(compile_and_keep)
    except RuntimeError:  # pools take no work once the main thread has ended
        return _finished(compile_and_keep)


def _finished(work: Callable[[], bytes]) -> Future[bytes]:
    future: Future[bytes] = Future()
    try:
        future.set_result(work())
    except Exception as failure:
        future.set_exception(failure)
    return future
