"""Tells whoever listens what is compiled and what runs. Listening changes neither."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from executors.events.progress import PROGRESS, on_a_terminal
from executors.program import Fallback, Program
from executors.torch_hooks import profiler_span

log = logging.getLogger("nvprims")


class Listener:
    """It ignores whatever a subclass does not take up."""

    def ran(self, program: Program) -> None:
        """A program is about to run."""

    def fell_back(self, fallback: Fallback) -> None:
        """PyTorch ran something outside any program."""

    def traced(self) -> None:
        """A call was traced."""

    def built(self) -> None:
        """A kernel that no cache had was given to a compiler."""

    def spent(self, stage: str, seconds: float) -> None:
        """A call waited this long for a stage of the compiler."""


listeners: list[Listener] = []  # hot paths test it before they call anything here


def ran(program: Program) -> None:
    for listener in tuple(listeners):
        listener.ran(program)


def fell_back(fallback: Fallback) -> None:
    for listener in tuple(listeners):
        listener.fell_back(fallback)


def built() -> None:
    PROGRESS.kernels += 1
    for listener in tuple(listeners):
        listener.built()


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Surrounds "trace", "plan" or "build". Stages do not nest.

    Each is a span in `torch.profiler`, and a long run of them shows progress on a terminal.
    """
    began, shown = time.perf_counter(), on_a_terminal()
    if shown:
        PROGRESS.begin(name)
    try:
        with profiler_span(f"nvprims: {name}"):
            yield
    finally:
        if shown:
            PROGRESS.end(name)
        seconds = time.perf_counter() - began
        log.debug("%s took %.3f s", name, seconds)
        for listener in tuple(listeners):
            listener.spent(name, seconds)
            if name == "trace":
                listener.traced()
