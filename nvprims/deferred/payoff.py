"""Decides whether deferring pays in a block that runs again and again, such as a training step.

Each intercepted call costs the host tens of microseconds. Where fusion saves little beside that, the GPU waits, and
the block is slower than in eager. Only counts decide, and never a clock, so a program runs the same way every time.
A round is one run of the block, or a stretch of a long one. Modules are compiled whatever is decided here.
"""

from dataclasses import dataclass
from typing import Any

import torch

from executors import events
from executors.cache import BoundedCache
from executors.program import Fallback

RESTING = Fallback("the calls outside modules", "deferring them saved less than it cost; give min_bytes to insist")

LONGEST_ROUND = 4096  # calls, which is more than a training step makes outside its modules
FEW_CALLS = 16  # a round of fewer has little to lose
BYTES_PER_CALL = 24 << 20  # that fusion must save. An H100 moves them in 8 µs, which is all that resting can lose
BYTES_PER_COMPUTING_CALL = 120 << 20  # that eager must move, for the GPU to hide the 40 µs that queueing one takes
CALLS_PER_COMPILE = 256  # that cost as much as tracing and planning a few new calls
CALLS_PER_UNPATCHING = 16  # that cost as much as taking the barriers away for a call, and putting them back
HEAVY_BYTES = 1 << 30  # saved in a round, or 0.4 ms. Less is not worth tracing a model a second time, in its caller
POOR_ROUNDS = 3  # in a row. The first two of a training loop have to compile
REST = 200  # rounds, before deferring is tried again
GROWTH = 2  # of what a run allocates, at which the work is taken to have changed and deferring is tried again at once


@dataclass(slots=True)
class Round:
    calls: int = 0  # that were intercepted, views included
    computing_calls: int = 0
    compiles: int = 0
    eager_bytes: int = 0  # of memory traffic, had the deferred calls run one by one
    saved_bytes: int = 0

    def is_poor(self) -> bool:
        cost = self.calls + self.compiles * CALLS_PER_COMPILE
        starves_gpu = self.eager_bytes < self.computing_calls * BYTES_PER_COMPUTING_CALL
        return cost >= FEW_CALLS and (starves_gpu or self.saved_bytes < cost * BYTES_PER_CALL)


class Payoff:
    """The record of one `with` statement."""

    def __init__(self) -> None:
        self._poor_rounds = self._rest = self._most_saved = 0
        self._allocated: int | None = None  # by the process, when the latest run began
        self._most_allocated = 0  # by one run in which deferring did not pay

    def rests_this_run(self) -> bool:
        self._follow_allocations()
        return self.rests()

    def _follow_allocations(self) -> None:
        """One `with` statement may serve many jobs, or one whose sizes grow."""
        before, self._allocated = self._allocated, allocated_so_far() if self._poor_rounds or self._rest else None
        if before is None or self._allocated is None:
            return
        if self._allocated - before > GROWTH * self._most_allocated > 0:
            self._rest = 0
        self._most_allocated = max(self._most_allocated, self._allocated - before)

    def rests(self) -> bool:
        """Whether the round that begins now should defer nothing."""
        resting, self._rest = self._rest > 0, max(0, self._rest - 1)
        return resting

    def is_heavy(self, present: Round) -> bool:
        """Whether much work lies between modules."""
        return max(self._most_saved, present.saved_bytes) >= HEAVY_BYTES

    def pays(self, ended: Round) -> bool:
        """Says whether to go on deferring."""
        self._most_saved = max(self._most_saved, ended.saved_bytes)
        self._poor_rounds = self._poor_rounds + 1 if ended.is_poor() else 0
        if self._poor_rounds < POOR_ROUNDS:
            return True
        self._poor_rounds, self._rest = 0, REST
        events.log.info("the mode stops deferring in a block where that does not pay")
        return False


def allocated_so_far() -> int:
    if not torch.cuda.is_initialized():
        return 0
    return torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["allocated"]


_PLACES = BoundedCache(1024)


def payoff_at(place: Any) -> Payoff:
    return _PLACES.get(place) or _PLACES.store(place, Payoff())
