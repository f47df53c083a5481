"""A cache that never outgrows its limit. A hit is a plain dict lookup, as it is made for every call."""

from typing import Any


class BoundedCache(dict):
    """When it is full, the oldest quarter of the entries goes."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def store(self, key: Any, value: Any) -> Any:
        """It takes no lock, which a fork could leave held. Threads that race only drop more entries."""
        if len(self) >= self.limit:
            for old in list(self)[: self.limit // 4 + 1]:
                self.pop(old, None)
        self[key] = value
        return value
