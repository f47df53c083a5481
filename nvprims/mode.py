"""`TorchRefsNvfuserMode`: unmodified eager code, fused by deferring it. Whatever is read has been computed."""

from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from executors.names import parse_options
from nvprims.compat import lower
from nvprims.deferred import barriers
from nvprims.deferred.interceptor import Interceptor, as_fallback
from nvprims.deferred.replay import Plan
from nvprims.deferred.torch_hooks import count_modes, mode_at
from nvprims.report import Report
from nvprims.skipping import Skips

MIN_BYTES = 8 << 20  # an H100 moves this in 3 µs, which is less than a launch costs, fused or not
MAX_LOG = 100_000


class TorchRefsNvfuserMode:
    """Fuses the eager code inside the block, `backward()` and optimizer steps included.

    Operations return ordinary tensors at once, and fused kernels fill them before anything reads them. A call that
    reads and writes fewer than `min_bytes` in all runs eagerly, unless it uses a deferred result. `skip_ops` names
    calls to leave to PyTorch, such as `"torch.sin"`, `"aten.sin.default"` or `"prims.sin.default"`. With `strict`,
    any other call that kernels cannot compute raises `Unsupported`. `numerics="eager"` rounds after every operation.

    Around `make_fx`, it records fusible operations as `torch.ops.nvprims` ones.
    """

    def __init__(
        self,
        strict: bool = False,
        skip_ops: Iterable[str] = (),
        executor: str = "nvprims",
        min_bytes: int = MIN_BYTES,
        numerics: Literal["default", "eager"] = "default",
    ) -> None:
        if isinstance(min_bytes, bool) or not isinstance(min_bytes, (int, float)) or not min_bytes >= 0:
            raise ValueError(f"min_bytes must be a number of at least 0, not {min_bytes!r}")
        self._options, self._min_bytes = parse_options(executor, strict, numerics), min_bytes
        self._skips = Skips(skip_ops)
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
