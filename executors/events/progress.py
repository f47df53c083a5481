"""One line on the terminal that says what a long compile is doing. It is gone whenever the program could print."""

import os
import sys
import threading
import time

PATIENCE = 3.0  # seconds of compiling before anything is shown
_PAUSE = 2.0  # seconds without compiling, after which the next stage begins another compile
_TICK = 0.25
_VERBS = {"trace": "tracing", "plan": "planning kernels", "build": "building kernels"}


class Progress:
    """Stages on several threads share the line, and the latest names it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._stages: list[str] = []
        self._began, self._ended = 0.0, -_PAUSE
        self._width = 0  # of what is shown
        self._ticking = False
        self.kernels = 0

    def begin(self, stage: str) -> None:
        with self._lock:
            now = time.monotonic()
            if not self._stages and now - self._ended >= _PAUSE:
                self._began, self.kernels = now, 0
            self._stages.append(stage)
            ticking, self._ticking = self._ticking, True
        if not ticking:
            threading.Thread(target=self._tick, name="nvprims-progress", daemon=True).start()

    def end(self, stage: str) -> None:
        with self._lock:
            if stage in self._stages:  # unless the process has forked since
                self._stages.remove(stage)
            self._ended = time.monotonic()
            self._show("")

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._lock:
                now = time.monotonic()
                if not self._stages and now - self._ended >= _PAUSE:
                    self._ticking = False
                    return
                if self._stages and now - self._began >= PATIENCE:
                    doing = _VERBS.get(self._stages[-1], self._stages[-1])
                    self._show(f"nvprims: {doing}, {now - self._began:.0f} s, {self.kernels} new kernels")

    def _show(self, text: str) -> None:
        if text or self._width:
            print(f"\r{text:{self._width}}\r", end="", file=sys.stderr, flush=True)
            self._width = len(text)


def on_a_terminal() -> bool:
    return sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()


PROGRESS = Progress()
os.register_at_fork(after_in_child=PROGRESS.reset)  # its thread is gone there, and may have held the lock
