"""Decides whether deferring pays in a block that runs again and again, such as a training step.

Each intercepted call costs the host tens of microseconds. Where fusion saves little beside that, the GPU waits, and
the block is slower than in eager. Only counts decide, and never a clock, so a program runs the same way every time.
A round is one run of the block, or a stretch of a long one. Modules are compiled whatever is decided here.
"""

from typing import Any

from executors import events
from executors.cache import BoundedCache
from executors.program import Fallback

RESTING = Fallback("the calls outside modules", "deferring them saved less than it cost; give min_bytes to insist")

LONGEST_ROUND = 4096  # calls, which is more than a training step makes outside its modules
FEW_CALLS = 16  # a round of fewer has little to lose
BYTES_PER_CALL = 24 << 20  # that fusion must save. An H100 moves them in 8 µs, which is all that resting can lose
CALLS_PER_COMPILE = 256  # that cost as much as tracing and planning a few new calls
POOR_ROUNDS = 3  # in a row. The first two of a training loop have to compile
REST = 200  # rounds, before deferring is tried again


class Payoff:
    """The record of one `with` statement."""

    def __init__(self) -> None:
        self._poor_rounds = self._rest = 0

    def rests(self) -> bool:
        """Whether the round that begins now should defer nothing."""
        resting, self._rest = self._rest > 0, max(0, self._rest - 1)
        return resting

    def pays(self, calls: int, compiles: int, saved_bytes: int) -> bool:
        """Takes the counts of a round that has ended, and says whether to go on deferring."""
        cost = calls + compiles * CALLS_PER_COMPILE
        poor = cost >= FEW_CALLS and saved_bytes < cost * BYTES_PER_CALL
        self._poor_rounds = self._poor_rounds + 1 if poor else 0
        if self._poor_rounds < POOR_ROUNDS:
            return True
        self._poor_rounds, self._rest = 0, REST
        events.log.info("the mode stops deferring in a block where that does not pay")
        return False


_PLACES = BoundedCache(1024)


def payoff_at(place: Any) -> Payoff:
    return _PLACES.get(place) or _PLACES.store(place, Payoff())
