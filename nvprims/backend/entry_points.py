"""The `torch.compile` backends. Each is `jit` on the graph that Dynamo captured, so they share its every step.

Symbolic sizes arrive as plain ints, and a new one traces again: kernels are reused by their source.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from executors.options import parse_options
from nvprims.backend.graph import Captured
from nvprims.calls.jitted import Jitted

_SETTINGS: dict[str, Any] = {"executor": "nvprims", "strict": False, "numerics": "default", "autotune": None}


def nvprims_backend(graph: GraphModule, example_inputs: Any, **kwargs: Any) -> Callable[..., Any]:
    """`torch.compile(model, backend="nvprims", options=...)`. The options are the keywords of `jit`."""
    given = dict(kwargs.get("options") or {})
    if unknown := sorted(given.keys() - _SETTINGS.keys()):
        raise ValueError(f"the nvprims backend has no option {unknown[0]!r}; it has {', '.join(_SETTINGS)}")
    if str(kwargs.get("mode")).startswith("max-autotune"):
        given.setdefault("autotune", True)
    captured = Captured(graph)
    jitted, attributes = Jitted(captured, parse_options(**_SETTINGS | given), from_dynamo=True), captured.attributes

    def run(*args: Any) -> Any:
        return jitted(*args, *attributes)

    run.jitted = jitted  # type: ignore[attr-defined]
    return run


def aten_backend(graph: GraphModule, example_inputs: Any, **kwargs: Any) -> Callable[..., Any]:
    """As `nvprims_backend`, but runs the prims one by one."""
    return nvprims_backend(graph, example_inputs, options={**(kwargs.get("options") or {}), "executor": "aten"})
