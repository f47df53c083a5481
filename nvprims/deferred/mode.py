"""`TorchRefsNvfuserMode`: unmodified eager code, fused by deferring it. Whatever is read has been computed."""

import sys
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from executors.options import ExecutorName, Numerics, Strictness, parse_options
from executors.program import Program
from nvprims.deferred.block import Block
from nvprims.deferred.interrupts import uninterrupted
from nvprims.deferred.payoff import payoff_at
from nvprims.primtorch.skipping import Skips
from nvprims.reporting.report import Report
from nvprims.torch_hooks import count_modes

MIN_BYTES = 8 << 20  # an H100 moves this in 3 µs, which is less than a launch costs, fused or not
MAX_LOG = 100_000


class TorchRefsNvfuserMode:
    """Fuses the eager code inside the block, `backward()` and optimizer steps included.

    A module's call is compiled as by `jit`. Other operations return ordinary tensors at once, and fused kernels fill
    them before anything reads them. One that reads and writes fewer than `min_bytes` in all runs eagerly, unless it
    uses a deferred result. If that is not given, it is 8 MiB, and where deferring does not pay only modules are fused.

    `skip_ops` names calls to leave to PyTorch, such as `"torch.sin"`, `"aten.sin.default"` or `"prims.sin.default"`.
    With `strict`, any other call that kernels cannot compute raises `Unsupported`. Under either, a module's operations
    are deferred like the rest. `numerics` and `cuda_graphs` are as for `jit`.

    Around `make_fx`, it records fusible operations as `torch.ops.nvprims` ones.
    """

    def __init__(
        self,
        strict: Strictness = False,
        skip_ops: Iterable[str] = (),
        executor: ExecutorName = "nvprims",
        min_bytes: int | None = None,
        numerics: Numerics = "default",
        cuda_graphs: bool | None = None,
    ) -> None:
        # A checkpoint may be computed again outside the block, where eager draws the masks.
        self._options = replace(parse_options(executor, strict, numerics, cuda_graphs=cuda_graphs), eager_masks=True)
        self._judges = min_bytes is None and not self._options.strict
        min_bytes = MIN_BYTES if min_bytes is None else min_bytes
        if isinstance(min_bytes, bool) or not isinstance(min_bytes, (int, float)) or not min_bytes >= 0:
            raise ValueError(f"min_bytes must be a number of at least 0, not {min_bytes!r}")
        self._min_bytes, self._skips = min_bytes, Skips(skip_ops)
        self._log: deque[tuple[int, Any]] = deque(maxlen=MAX_LOG)
        self._blocks: list[Block] = []

    @property
    def report(self) -> Report:
        """The kernels launched and the calls left to PyTorch so far, up to the last 100,000 steps."""
        self.flush()
        report = Report()
        for task, event in list(self._log):
            half = report.forward if task < 0 else report.backward
            if isinstance(event, Program):
                half.add(event.graph, event)
            else:
                half.fallbacks.append(event)
        return report

    def flush(self) -> None:
        """Launches all deferred work, as is needed before C++ code or another thread reads a result's memory."""
        for block in tuple(self._blocks):
            block.queue.flush()

    def __enter__(self) -> "TorchRefsNvfuserMode":
        caller = sys._getframe(1)
        payoff = payoff_at((caller.f_code, caller.f_lasti)) if self._judges and not count_modes() else None
        block = Block(self._options, self._min_bytes, self._skips, payoff, self._log.append)
        try:
            block.open()
            self._blocks.append(block)
        except BaseException:
            if block in self._blocks:
                self._blocks.remove(block)
            block.close()
            raise
        return self

    @uninterrupted
    def __exit__(self, *exception: Any) -> None:
        own = [block for block in self._blocks if block.queue.thread == threading.get_ident()]
        block = (own or self._blocks)[-1]  # threads may share a mode
        self._blocks.remove(block)
        block.close()


TorchRefsNvfuserCapabilityMode = TorchRefsNvfuserMode  # the name under which PyTorch released it
