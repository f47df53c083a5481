"""`record`: a report of all that runs in a block, by any way in."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from executors import events
from executors.program import Fallback, Program
from nvprims.reporting.report import Pass, Report
from nvprims.torch_hooks import backward_task


class _Recording(events.Listener):
    """A listener that fills a report. Autograd's threads and the kernels' builders call it too."""

    def __init__(self) -> None:
        self.report, self._lock = Report(), threading.Lock()

    def _half(self) -> Pass:
        return self.report.forward if backward_task() < 0 else self.report.backward

    def ran(self, program: Program) -> None:
        with self._lock:
            self._half().add(program.graph, program)

    def fell_back(self, fallback: Fallback) -> None:
        with self._lock:
            self._half().fallbacks.append(fallback)

    def traced(self) -> None:
        with self._lock:
            self.report.traces += 1

    def built(self) -> None:
        with self._lock:
            self.report.builds += 1

    def spent(self, stage: str, seconds: float) -> None:
        with self._lock:
            self.report.compile_seconds += seconds


@contextmanager
def record() -> Iterator[Report]:
    """Reports what runs inside the block, on any thread, through `jit`, the backend or the mode. It changes nothing.

    A kernel is listed each time that it is launched. `traces`, `builds` and `compile_seconds` say what was compiled.
    """
    recording = _Recording()
    events.listeners.append(recording)
    try:
        yield recording.report
    finally:
        events.listeners.remove(recording)
