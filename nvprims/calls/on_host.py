"""The default executor has no kernels for the CPU, so a call with no tensor on a GPU runs as the user wrote it."""

from typing import Any

import torch

from executors import events
from executors.driver.compile import NOT_ON_GPU, target_for
from executors.options import Options
from executors.program import Fallback
from nvprims import torch_hooks
from nvprims.capture import guards
from nvprims.capture.graph import Trace
from nvprims.capture.guards import Entry, Source
from nvprims.capture.state import State
from nvprims.reporting import fallbacks
from nvprims.reporting.report import Report


def needs_gpu(options: Options) -> bool:
    """Whether a call with no tensor on a GPU is left to PyTorch. A strict one goes on, to raise."""
    return options.executor == "nvprims" and not options.strict


def is_on_host(traced: Trace, options: Options) -> bool:
    return needs_gpu(options) and target_for(traced.graph, options.executor) is None


def entry_on_host(fn: Any, traced: Trace, state: State) -> tuple[Entry, Report]:
    """It serves any shape, for as long as the tensors and the default device stay where they are."""
    source, heard = Source(), set[str]()
    fallback = Fallback(f"all of {fallbacks.name_of(fn)}", NOT_ON_GPU)

    def run(fn: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not heard:
            fallbacks.warn(fallback, heard)
        if events.listeners:
            events.fell_back(fallback)
        return fn(*args, **kwargs)

    source.unchanged(torch_hooks.count_modes)
    if torch.cuda.is_available():
        guards.guard_settings(source, uses_attention=False)
        for name in guards.guard_state(source, state, traced.tensors):
            source.require(f"not {name}.is_cuda")
    source.body.append(f"return {source.constant(run)}(fn, args, kwargs)")
    report = fallbacks.report_of(fallback)
    report.forward.graphs.append(traced.graph)
    return source.build(), report
