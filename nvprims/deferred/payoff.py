"""Decides whether a block that runs again and again, such as a training step, is worth intercepting.

Each call in a block costs the host tens of microseconds. Where fusion saves little beside that, the GPU waits, and the
block is slower than in eager. Only counts decide, and never a clock, so a program runs the same way every time.
"""

from dataclasses import dataclass
from typing import Any

import torch

from executors.cache import BoundedCache

LONG_BLOCK = 256  # calls; a shorter block has little to lose
BYTES_PER_CALL = 24 << 20  # that fusion must save. An H100 moves them in 8 µs, which is all that leaving can lose
_ROUNDS = 200  # that a block is left alone before it is tried again


@dataclass
class _Verdict:
    allocated: int  # what the block allocated, which tells whether it still does the same work
    saved: int  # the traffic that fusion spared. Eager also allocates up to half of that, which it writes and reads
    rounds: int


_POOR = BoundedCache(1024)  # by the place of the `with` statement


def allocated_so_far() -> int:
    if not torch.cuda.is_initialized():
        return 0
    return torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["allocated"]


class Round:
    """One run of a block. It is `left_alone` after two runs that did not pay, while its work looks the same."""

    def __init__(self, place: Any) -> None:
        self._place, self._verdict = place, _POOR.get(place)
        self.left_alone = self._verdict is not None and self._verdict.rounds > 0
        self._start = allocated_so_far() if self._verdict else 0

    def finish(self, calls: int, saved_bytes: int) -> None:
        verdict = self._verdict
        allocated = allocated_so_far() - self._start if verdict else 0
        if verdict and self.left_alone:
            alike = verdict.allocated / 2 <= allocated <= verdict.allocated * 1.2 + verdict.saved / 2
            verdict.rounds = verdict.rounds - 1 if alike else 0
        elif calls >= LONG_BLOCK and saved_bytes < calls * BYTES_PER_CALL:
            _POOR.store(self._place, _Verdict(allocated, saved_bytes, _ROUNDS if verdict else 0))
        elif verdict:
            _POOR.pop(self._place, None)
