"""Bounds the memory that the graphs of one device hold, and gives back that of graphs which are no longer used.

Nothing in a graph's memory outlives its replay, unless it lends tensors. So graphs that lend none share a pool with
the others of their stream and of about their size. A pool goes back to torch's allocator with its last graph.
"""

import threading
import weakref
from typing import Protocol

from executors.replay.device import GraphDevice

# The most that all graphs may hold, as shares of the device's memory and of what is free on it.
_SHARES_BY_DEFAULT, _SHARES_WHEN_ASKED = (1 / 16, 1 / 4), (1 / 2, 3 / 4)
_LEAST_POOL_BYTES = 2**24  # torch's allocator takes about this much at a time
IDLE = 4096  # calls of other parts, after which a graph is dropped
IDLE_WHEN_SHORT = 256  # the same, when another needs its room


class Pool:
    """A replay holds `lock` from its first copy to its last."""

    def __init__(self, device: GraphDevice) -> None:
        self.memory, self.lock = device.new_pool(), threading.Lock()


class Holder(Protocol):
    def drop_unused_since(self, call: int) -> None: ...


class Memory:
    def __init__(self, device: GraphDevice) -> None:
        self.device = device
        self.calls = 0  # of all parts, which is the only clock
        self._lock = threading.RLock()
        self._holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self._pools: weakref.WeakValueDictionary[object, Pool] = weakref.WeakValueDictionary()

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(pool.memory.nbytes for pool in self._pools.values())

    def register(self, holder: Holder) -> None:
        with self._lock:
            self._holders.add(holder)

    def count_call(self) -> int:
        self.calls += 1
        if self.calls % IDLE_WHEN_SHORT == 0:
            self.drop_idle(IDLE)
        return self.calls

    def drop_idle(self, calls: int) -> None:
        """Drops the graphs that have not run in the last `calls` calls: all of them, for 0."""
        with self._lock:
            for holder in list(self._holders):
                holder.drop_unused_since(self.calls + 1 - calls)

    def pool_for(self, nbytes: int, stream: int, lends: bool, asked: bool) -> Pool | None:
        """For a graph that needs `nbytes`. None if there is no room. `asked` says that the user asked for graphs."""
        key = object() if lends else (stream, max(nbytes, _LEAST_POOL_BYTES).bit_length() // 2)
        with self._lock:
            pool = self._pools.get(key)
            growth = nbytes - (pool.memory.nbytes if pool else 0)
            if not self._has_room(growth, asked):
                self.drop_idle(IDLE_WHEN_SHORT)
                if not self._has_room(growth, asked):
                    return None
            pool = self._pools[key] = pool or Pool(self.device)
            return pool

    def _has_room(self, growth: int, asked: bool) -> bool:
        of_all, of_free = _SHARES_WHEN_ASKED if asked else _SHARES_BY_DEFAULT
        fits = self.held_bytes + max(growth, 0) <= of_all * self.device.total_bytes
        return fits and growth <= of_free * self.device.free_bytes()
