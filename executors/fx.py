"""`execute` and `make_traced`, the ways in that primTorch had. They are `nvprims.jit` by other names."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from executors.calls.jitted import Jitted
from executors.names import parse_options
from executors.program import Options


def _run_graph(gm: torch.fx.GraphModule, *args: Any) -> Any:
    return gm(*args)


@functools.cache
def _graph_runner(options: Options) -> Jitted:
    """The graph is its argument, so its bounded cache keeps neither a graph nor a graph's tensors alive."""
    return Jitted(_run_graph, options)


def execute(
    gm: torch.fx.GraphModule, *args: Any, executor: str = "aten", executor_parameters: Mapping[str, Any] | None = None
) -> Any:
    """Runs a `make_fx` graph. `"nvprims"` (or `"nvfuser"`) fuses what it can; `"strictly_nvfuser"` refuses the rest.

    Of `executor_parameters`, `use_python_fusion_cache=False` traces anew. All others are accepted and ignored.
    """
    options = parse_options(executor)
    if not isinstance(gm, torch.fx.GraphModule):
        raise TypeError(f"execute takes a GraphModule, as make_fx returns, not a {type(gm).__name__}")
    cached = (executor_parameters or {}).get("use_python_fusion_cache", True)
    return (_graph_runner(options) if cached else Jitted(_run_graph, options))(gm, *args)


def make_traced(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `f(*args, executor="aten", **kwargs)`, which runs `fn` as a prims graph on that executor."""
    jitted = functools.cache(functools.partial(Jitted, fn))

    @functools.wraps(fn, updated=())
    def traced(*args: Any, executor: str = "aten", **kwargs: Any) -> Any:
        return jitted(parse_options(executor))(*args, **kwargs)

    return traced
