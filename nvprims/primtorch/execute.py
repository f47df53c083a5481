"""`executors.execute` and `make_traced`, primTorch's ways in. They are `nvprims.jit` by other names."""

import functools
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

from executors.options import Options, parse_options
from nvprims.function.jitted import Jitted


def _run_graph(gm: torch.fx.GraphModule, *args: Any) -> Any:
    return gm(*args)


# A runner takes its graph as an argument, so it keeps neither that nor its tensors alive.
_RUNNERS: WeakKeyDictionary[torch.fx.GraphModule, dict[Options, Jitted]] = WeakKeyDictionary()


def execute(gm: torch.fx.GraphModule, args: tuple, executor: str, parameters: Mapping[str, Any]) -> Any:
    options = parse_options(executor)
    if not isinstance(gm, torch.fx.GraphModule):
        raise TypeError(f"execute takes a GraphModule, as make_fx returns, not a {type(gm).__name__}")
    runners = _RUNNERS.setdefault(gm, {}) if parameters.get("use_python_fusion_cache", True) else {}
    if options not in runners:
        runners[options] = Jitted(_run_graph, options)
    return runners[options](gm, *args)


def make_traced(fn: Callable[..., Any]) -> Callable[..., Any]:
    jitted = functools.cache(functools.partial(Jitted, fn))

    @functools.wraps(fn, updated=())
    def traced(*args: Any, executor: str = "aten", **kwargs: Any) -> Any:
        return jitted(parse_options(executor))(*args, **kwargs)

    return traced
