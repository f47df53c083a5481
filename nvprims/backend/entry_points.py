"""The `torch.compile` backends."""

from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from executors.options import Options, parse_options
from executors.program import Fallback
from nvprims import torch_hooks
from nvprims.backend.captured import simplify
from nvprims.backend.region import Region
from nvprims.backend.session import session
from nvprims.reporting.report import Report

_OPTIONS = ("executor", "strict", "numerics", "autotune", "dynamic", "cuda_graphs")
_MODES: dict[str | None, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True, "autotune": True},
    "max-autotune-no-cudagraphs": {"cuda_graphs": False, "autotune": True},
}


def backend_options(mode: str | None = None, options: dict[str, Any] | None = None, **others: Any) -> Options:
    """From the keywords that `torch.compile` passes on."""
    if (mode or "default") not in _MODES:
        raise ValueError(f"the nvprims backend has no mode {mode!r}; it has {', '.join(map(str, _MODES))}")
    if unknown := sorted((options or {}).keys() - set(_OPTIONS)):
        raise ValueError(f"the nvprims backend has no option {unknown[0]!r}; it has {', '.join(_OPTIONS)}")
    given: dict[str, Any] = _MODES[mode or "default"] | (options or {})
    return parse_options(**given)


class CompiledGraph:
    """What Dynamo calls in place of a graph."""

    def __init__(self, graph: GraphModule, options: Options) -> None:
        simplify(graph)
        self._graph, self._options = graph, replace(options, persistent=True)
        self._region: Region | None = None  # made by the first call, as Dynamo would wrap what making it raises
        cause = torch_hooks.graph_break_after(graph)
        self.graph_break = cause and Fallback("the Python after a graph", *cause)

    @torch_hooks.hidden_from_dynamo
    def __call__(self, *args: Any) -> Any:
        if self._region is None:
            with torch_hooks.without_mode(session.watcher):
                self._region = Region(self._graph, self._options)
        if session.ran is not None:
            session.ran.append(self)
        return self._region(*args)

    @property
    def jitted(self) -> "CompiledGraph":
        return self

    @property
    def report(self) -> Report:
        """What the latest call ran."""
        return self._region.report if self._region else Report()


def nvprims_backend(graph: GraphModule, example_inputs: Any, **kwargs: Any) -> CompiledGraph:
    """`torch.compile(model, backend="nvprims", options=...)`. The options are the keywords of `jit`."""
    return CompiledGraph(graph, backend_options(**kwargs))


def aten_backend(graph: GraphModule, example_inputs: Any, **kwargs: Any) -> CompiledGraph:
    """As `nvprims_backend`, but runs the prims one by one."""
    return CompiledGraph(graph, replace(backend_options(**kwargs), executor="aten"))
