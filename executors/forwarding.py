"""primTorch's two ways in, under the package that its users look for them in. They import `nvprims` when called."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import torch

from executors.options import ExecutorName


def execute(
    gm: torch.fx.GraphModule,
    *args: Any,
    executor: ExecutorName = "aten",
    executor_parameters: Mapping[str, Any] | None = None,
) -> Any:
    """Runs a `make_fx` graph. `"nvprims"` (or `"nvfuser"`) fuses what it can; `"strictly_nvfuser"` refuses the rest.

    Of `executor_parameters`, `use_python_fusion_cache=False` traces anew. All others are accepted and ignored.
    """
    return import_module("nvprims.primtorch.execute").execute(gm, args, executor, executor_parameters or {})


def make_traced(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `f(*args, executor="aten", **kwargs)`, which runs `fn` as a prims graph on that executor."""
    return import_module("nvprims.primtorch.execute").make_traced(fn)
