"""`TorchRefsNvfuserMode`: unmodified eager code, fused by deferring it. Whatever is read has been computed."""

import sys
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from executors.options import parse_options
from executors.program import Fallback
from nvprims.deferred import barriers
from nvprims.deferred.interceptor import Interceptor, as_fallback
from nvprims.deferred.payoff import Round
from nvprims.deferred.replay import Plan
from nvprims.primtorch.modes import lower
from nvprims.primtorch.skipping import Skips
from nvprims.reporting.report import Report
from nvprims.torch_hooks import count_modes, mode_at

MIN_BYTES = 8 << 20  # an H100 moves this in 3 µs, which is less than a launch costs, fused or not
MAX_LOG = 100_000
_LEFT_ALONE = Fallback("the whole block", "fusing it saved less than intercepting it cost; give min_bytes to insist")


class TorchRefsNvfuserMode:
    """Fuses the eager code inside the block, `backward()` and optimizer steps included.

    Operations return ordinary tensors at once, and fused kernels fill them before anything reads them. A call that
    reads and writes fewer than `min_bytes` in all runs eagerly, unless it uses a deferred result. If it is not given,
    it is 8 MiB, and a long block whose fusion does not pay runs eagerly from its third run on. `skip_ops` names
    calls to leave to PyTorch, such as `"torch.sin"`, `"aten.sin.default"` or `"prims.sin.default"`. With `strict`,
    any other call that kernels cannot compute raises `Unsupported`. `numerics="eager"` rounds after every operation.

    Around `make_fx`, it records fusible operations as `torch.ops.nvprims` ones.
    """

    def __init__(
        self,
        strict: bool = False,
        skip_ops: Iterable[str] = (),
        executor: str = "nvprims",
        min_bytes: int | None = None,
        numerics: Literal["default", "eager"] = "default",
    ) -> None:
        self._options = parse_options(executor, strict, numerics)
        self._judges = min_bytes is None and self._options.executor == "nvprims" and not self._options.strict
        min_bytes = MIN_BYTES if min_bytes is None else min_bytes
        if isinstance(min_bytes, bool) or not isinstance(min_bytes, (int, float)) or not min_bytes >= 0:
            raise ValueError(f"min_bytes must be a number of at least 0, not {min_bytes!r}")
        self._min_bytes, self._skips = min_bytes, Skips(skip_ops)
        self._log: deque[tuple[int, Any]] = deque(maxlen=MAX_LOG)
        self._blocks: list[tuple[Interceptor, ExitStack]] = []

    @property
    def report(self) -> Report:
        """The kernels launched and the calls left to PyTorch so far, up to the last 100,000 steps."""
        self.flush()
        report = Report()
        for task, event in list(self._log):
            half = report.forward if task < 0 else report.backward
            if isinstance(event, Plan):
                half.add(event.graph, event.program)
            else:
                half.fallbacks.append(as_fallback(event))
        return report

    def flush(self) -> None:
        """Launches all deferred work, as is needed before C++ code or another thread reads a result's memory."""
        for interceptor, _ in self._blocks:
            interceptor.queue.flush()

    def __enter__(self) -> "TorchRefsNvfuserMode":
        skips = self._skips
        interceptor = Interceptor(self._options, self._min_bytes, skips, self._log.append, partial(lower, skips))
        with ExitStack() as stack:
            if self._judges and not count_modes():
                caller = sys._getframe(1)
                this = Round((caller.f_code, caller.f_lasti))
                stack.callback(lambda: this.finish(interceptor.calls, interceptor.queue.saved_bytes))
                if this.left_alone:
                    self._log.append((-1, _LEFT_ALONE))
                    self._blocks.append((interceptor, stack.pop_all()))
                    return self
            for outer in map(mode_at, range(count_modes())):
                if isinstance(outer, Interceptor):
                    outer.queue.flush()
                    outer.paused += 1
                    stack.callback(_resume, outer)
            barriers.watch(interceptor.queue)
            stack.callback(barriers.unwatch, interceptor.queue)
            if skips.names:
                stack.enter_context(skips)
            stack.enter_context(interceptor)
            self._blocks.append((interceptor, stack.pop_all()))
        return self

    def __exit__(self, *exception: Any) -> None:
        interceptor, stack = self._blocks.pop()
        with stack, interceptor.queue.lock:
            interceptor.paused += 1
            interceptor.queue.flush()


TorchRefsNvfuserCapabilityMode = TorchRefsNvfuserMode  # the name under which PyTorch released it


def _resume(interceptor: Interceptor) -> None:
    interceptor.paused -= 1
