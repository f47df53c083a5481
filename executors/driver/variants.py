"""Runs a graph of symbolic sizes by the best of a few programs.

The first holds for all sizes that meet its guards, and another is planned only for sizes that meet none's. Beyond that,
planning has to earn its time: a shape that keeps coming back gets a program with constant sizes, and sizes that keep
being far from those which the heuristics saw get a general program of their own. Only counts decide, never a clock.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import log2
from typing import NamedTuple

import torch

from executors.cache import BoundedCache
from executors.program import Program
from prims.graph import Graph
from prims.prim import Spec
from prims.sizes import Symbols, hint, is_symbolic
from prims.sizes.symbols import evaluator

WINDOW = 256  # the latest calls, which are counted
RECURRENCES = 32  # among those, that earn a program
MOST_EARNED = 16  # programs, for one graph
MOST_GENERAL = 64  # programs, for one graph. Only guards that hold for few sizes lead to so many
_FAR = 4  # powers of two in the size of the largest tensor

Sizes = tuple[int, ...]


class _General(NamedTuple):
    program: Program
    holds: Callable[..., bool]
    scale: float


class Variants:
    """`compile` makes a program of a graph. Unless `adapts`, a shape keeps the program that it first ran by."""

    def __init__(self, graph: Graph, compile: Callable[[Graph], Program], adapts: bool) -> None:
        assert graph.symbols is not None
        self._graph, self._compile, self._earnable = graph, compile, MOST_EARNED if adapts else 0
        self._count = len(graph.symbols.sizes)
        counts = [node.numel for node in graph.nodes if isinstance(node.spec, Spec)]
        largest = max(filter(is_symbolic, counts), key=hint, default=1)
        self._volume = evaluator(self._count, repr(largest))
        self._lock = threading.Lock()
        self._general: list[_General] = []
        self._fixed: dict[Sizes, Program] = {}
        self._chosen = BoundedCache(4096)  # by sizes: the general program, and whether its scale is far off
        self._recent: deque[Sizes | None] = deque()  # with None for all that were far off
        self._counts: Counter[Sizes | None] = Counter()
        self.first = self._add_general(graph.symbols.values).program

    def run(
        self, inputs: list[torch.Tensor], out: Sequence[torch.Tensor | None] | None = None, sizes: Sizes = ()
    ) -> list:
        return (self._fixed.get(sizes) or self._program_for(sizes)).run(inputs, out, sizes)

    def as_program(self) -> Program:
        """It reports what the first variant does."""
        return replace(self.first, run=self.run, executable=None)

    def _program_for(self, sizes: Sizes) -> Program:
        with self._lock:
            program, is_far = self._chosen.get(sizes) or self._chosen.store(sizes, self._choose(sizes))
            if not self._earnable or _is_capturing():
                return program
            if self._recurs(sizes):
                program = self._fixed[sizes] = self._compile(self._graph.with_sizes(sizes))
            elif is_far and self._recurs(None):
                program = self._add_general(sizes).program
                self._chosen.clear()
            return program

    def _choose(self, sizes: Sizes) -> tuple[Program, bool]:
        """The oldest that holds and is near, so that a new one changes no shape's program but those that were far."""
        scale = self._scale(sizes)
        valid = [variant for variant in self._general if variant.holds(*sizes)] or [self._add_general(sizes)]
        near = [variant for variant in valid if abs(variant.scale - scale) <= _FAR] if self._earnable else valid
        return (near or valid)[0].program, not near

    def _recurs(self, key: Sizes | None) -> bool:
        """Counts a call, and says whether it has earned a program."""
        self._recent.append(key)
        self._counts[key] += 1
        if len(self._recent) > WINDOW:
            oldest = self._recent.popleft()
            self._counts[oldest] -= 1
            if self._counts[oldest] <= 0:
                del self._counts[oldest]
        if self._counts[key] < RECURRENCES:
            return False
        del self._counts[key]
        self._earnable -= 1
        return True

    def _scale(self, sizes: Sizes) -> float:
        return log2(max(self._volume(*sizes), 1))

    def _add_general(self, sizes: Sizes) -> _General:
        program = self._compile(self._graph.with_sizes(Symbols(sizes).sizes))
        guards = program.executable.guards if program.executable else ()
        if len(self._general) == MOST_GENERAL:
            del self._general[MOST_GENERAL // 2 :]
            self._chosen.clear()
        self._general.append(
            _General(program, evaluator(self._count, " and ".join(guards) or "True"), self._scale(sizes))
        )
        return self._general[-1]


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
