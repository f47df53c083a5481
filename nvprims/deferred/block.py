"""One run of a `with` statement: what it puts in place, and how it takes that away again."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from executors import events
from executors.options import Options
from executors.program import Fallback
from nvprims.deferred.barriers import BARRIERS
from nvprims.deferred.interceptor import Interceptor, interceptors
from nvprims.deferred.interrupts import postpone_interrupts, uninterrupted
from nvprims.deferred.payoff import Payoff
from nvprims.primtorch.modes import run_as_nvprims
from nvprims.primtorch.skipping import Skips
from nvprims.torch_hooks import count_modes, mode_at, pop_mode, push_mode

_RESTING = Fallback("the calls outside modules", "deferring them saved less than it cost; give min_bytes to insist")


class Block:
    """With a `payoff`, it stops deferring where that does not pay. `log` is told of all that runs."""

    def __init__(
        self, options: Options, min_bytes: int, skips: Skips, payoff: Payoff | None, log: Callable[[Any], None]
    ) -> None:
        self.interceptor = Interceptor(options, min_bytes, skips, log, partial(run_as_nvprims, skips))
        self.queue, self.log = self.interceptor.queue, log
        self._skips, self._payoff = skips, payoff
        self._undo = ExitStack()

    @uninterrupted
    def open(self) -> None:
        """If it raises, `close` undoes what it has done."""
        undo = self._undo.callback
        postpone_interrupts(undo)
        if self._payoff is not None and self._payoff.rests():
            self._rest()
            return
        for outer in map(mode_at, range(count_modes())):
            if isinstance(outer, Interceptor):
                outer.queue.flush()
                outer.paused += 1
                undo(_resume, outer)
        if self._skips.names:
            self._undo.enter_context(self._skips)
        undo(self._stop_deferring)
        BARRIERS.hold(self.queue)
        # `with` would also set flags of the whole process, which make Dynamo give up the functions of other threads.
        push_mode(self.interceptor)

    @uninterrupted
    def close(self) -> None:
        with self._undo:
            self.queue.flush()
            self._end_round()

    def _end_round(self) -> None:
        interceptor, queue = self.interceptor, self.queue
        if self._payoff is None or queue.closed:
            return
        if not self._payoff.pays(interceptor.calls, queue.compiles, queue.saved_bytes):
            events.log.info("the mode stops deferring in a block where that does not pay")
        interceptor.calls = queue.compiles = queue.saved_bytes = 0

    def _rest(self) -> None:
        self.queue.closed = True
        self.log((-1, _RESTING))
        events.fell_back(_RESTING)

    def _stop_deferring(self) -> None:
        try:
            with self.queue.lock:
                self.queue.closed = True  # autograd's threads may keep the interceptor
                self.queue.flush()
        finally:
            if self.interceptor in interceptors()[:1]:
                pop_mode(None)
            BARRIERS.release(self.queue)


def _resume(interceptor: Interceptor) -> None:
    interceptor.paused -= 1
