"""Replaces attributes of modules, classes and functions, for the whole process, while some block needs that."""

import os
import threading
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from executors.cache import BoundedCache

Target = tuple[Any, str, Callable[[Any], Any]]  # an owner, its attribute, and what makes the replacement from that
_INHERITED = object()


def _own(owner: Any, name: str) -> Any:
    return getattr(owner, name) if isinstance(owner, FunctionType) else vars(owner).get(name, _INHERITED)


class Patches:
    """They are in place while `holders` has anyone in it. Holding twice is as holding once."""

    def __init__(self, targets: Callable[[], Iterable[Target]]) -> None:
        self.holders: tuple[Any, ...] = ()
        self._targets = targets
        self._applied: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the original and the replacement
        self._made = BoundedCache(256)  # replacements, each with its original, by how they were made
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def hold(self, holder: Any) -> None:
        with self._lock:
            if holder not in self.holders:
                self.holders += (holder,)
            self.apply()

    def apply(self) -> None:
        """Applies those that are not in place yet, if anyone holds them."""
        with self._lock:
            for owner, name, wrap in self._targets() if self.holders else ():
                if (owner, name) not in self._applied:
                    original = getattr(owner, name)
                    key = (wrap, id(original))
                    _, replacement = self._made.get(key) or self._made.store(key, (original, wrap(original)))
                    self._applied[owner, name] = _own(owner, name), replacement
                    setattr(owner, name, replacement)

    def release(self, holder: Any) -> None:
        with self._lock:
            self.holders = tuple([other for other in self.holders if other is not holder])
            if self.holders:
                return
            for (owner, name), (original, replacement) in self._applied.items():
                if _own(owner, name) is not replacement:  # someone else has replaced it since
                    continue
                if original is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
            self._applied = {}
