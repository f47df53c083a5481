"""A cache that never outgrows its limit. A hit is a plain dict lookup, as it is made for every call."""

import threading
from typing import Any


class BoundedCache(dict):
    """When it is full, the oldest quarter of the entries goes."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit, self._lock = limit, threading.Lock()

    def store(self, key: Any, value: Any) -> Any:
        with self._lock:
            if len(self) >= self.limit:
                for old in list(self)[: self.limit // 4 + 1]:
                    del self[old]
            self[key] = value
        return value
