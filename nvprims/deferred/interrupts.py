"""Makes Ctrl-C wait while the mode owes results or is changing what it has patched. A second one does not wait."""

import functools
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_postponed: list[Callable[[], Any]] = []  # at most one call of the program's own handler


def uninterrupted(function: F) -> F:
    """While `postpone_interrupts` is in force, Ctrl-C takes effect only once this function has returned."""

    @functools.wraps(function)
    def critical(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            if _postponed and _is_main_thread() and not _is_critical(sys._getframe(1)):
                _postponed.pop()()

    return cast(F, critical)


_CRITICAL = uninterrupted(print).__code__


def _is_critical(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not _CRITICAL:
        frame = frame.f_back
    return frame is not None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _Handler:
    def __init__(self, inner: Callable[..., Any]) -> None:
        self.inner = inner

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _postponed or not _is_critical(frame):
            _postponed.clear()
            self.inner(number, frame)
        else:
            _postponed.append(functools.partial(self.inner, number, None))

    def remove(self) -> None:
        inner = self.inner
        if _is_main_thread() and signal.getsignal(signal.SIGINT) is self:
            signal.signal(signal.SIGINT, inner)


def postpone_interrupts(on_exit: Callable[[Callable[[], None]], Any]) -> None:
    """Wraps the program's handler, and gives `on_exit` the function that unwraps it. Only the main thread has one."""
    inner = signal.getsignal(signal.SIGINT)
    if callable(inner) and not isinstance(inner, _Handler) and _is_main_thread():
        handler = _Handler(inner)
        on_exit(handler.remove)
        signal.signal(signal.SIGINT, handler)
