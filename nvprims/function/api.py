"""`jit` and `explain`."""

import functools
from typing import Any, Literal

import torch

from executors.options import Options, parse_options
from nvprims.calls.jitted import Jitted, report_call
from nvprims.function.module import JittedModule, wrap_module
from nvprims.reporting.report import Report


def jit(
    fn_or_module: Any = None,
    executor: str = "nvprims",
    strict: bool = False,
    numerics: Literal["default", "eager"] = "default",
    autotune: int | None = None,
) -> Any:
    """Runs a function or a module as fused kernels, forward and backward. It is also a decorator.

    It traces once for each signature. What cannot be fused runs in PyTorch, or with `strict` raises `Unsupported`.
    `numerics="eager"` rounds after every operation. `autotune` is how many schedules to time for each kernel, with
    0 for all and True for 10.
    """
    options = parse_options(executor, strict, numerics, autotune)
    if fn_or_module is None:
        return functools.partial(jit, executor=executor, strict=strict, numerics=numerics, autotune=autotune)
    target, _ = unwrap(fn_or_module)
    if isinstance(target, torch.nn.Module):
        return wrap_module(target, Jitted, options)
    if not callable(target):
        raise TypeError(f"jit takes a function or a module, not a {type(target).__name__}")
    return Jitted(target, options)


def unwrap(fn: Any) -> tuple[Any, Options]:
    """The function or module that `jit` was given, with the settings; anything else with the default ones."""
    if isinstance(fn, JittedModule):
        return fn._original, fn._forward._options
    return (fn.__wrapped__, fn._options) if isinstance(fn, Jitted) else (fn, Options())


def explain(fn: Any, /, *args: Any, executor: str | None = None, **kwargs: Any) -> Report:
    """Reports what `jit(fn)(*args, **kwargs)` would run, forward and backward, without running it.

    A function that is already jitted keeps its settings. Otherwise the executor is "nvprims" unless one is given.
    """
    fn, settings = unwrap(fn)
    options = parse_options(executor or settings.executor, False, settings.numerics, settings.autotune)
    return report_call(fn, args, kwargs, options)
