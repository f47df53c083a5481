"""`jit` and `explain`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import torch

from executors.options import ExecutorName, Numerics, Options, Strictness, parse_options
from nvprims import torch_hooks
from nvprims.backend.entry_points import aten_backend, backend_options, nvprims_backend
from nvprims.function.jitted import Jitted
from nvprims.function.module import JittedModule, wrap_module
from nvprims.function.rehearsal import rehearse
from nvprims.reporting.report import Report

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=torch.nn.Module)


class Decorator(Protocol):
    @overload
    def __call__(self, module: M, /) -> M: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, fn: Callable[P, R], /) -> Jitted[P, R]: ...


@overload
def jit(  # type: ignore[overload-overlap]
    fn_or_module: M,
    executor: ExecutorName = ...,
    strict: Strictness = ...,
    numerics: Numerics = ...,
    autotune: int | None = ...,
    dynamic: bool | None = ...,
    cuda_graphs: bool | None = ...,
) -> M: ...


@overload
def jit(
    fn_or_module: Callable[P, R],
    executor: ExecutorName = ...,
    strict: Strictness = ...,
    numerics: Numerics = ...,
    autotune: int | None = ...,
    dynamic: bool | None = ...,
    cuda_graphs: bool | None = ...,
) -> Jitted[P, R]: ...


@overload
def jit(
    fn_or_module: None = None,
    executor: ExecutorName = ...,
    strict: Strictness = ...,
    numerics: Numerics = ...,
    autotune: int | None = ...,
    dynamic: bool | None = ...,
    cuda_graphs: bool | None = ...,
) -> Decorator: ...


def jit(
    fn_or_module: Any = None,
    executor: ExecutorName = "nvprims",
    strict: Strictness = False,
    numerics: Numerics = "default",
    autotune: int | None = None,
    dynamic: bool | None = None,
    cuda_graphs: bool | None = None,
) -> Any:
    """Runs a function or a module as fused kernels, forward and backward. It is also a decorator.

    What cannot be fused runs in PyTorch. With `strict` it raises `Unsupported`; `strict="fusible"` lets library calls
    such as matmul pass. `numerics="eager"` rounds after every operation. `autotune` is how many schedules to time for
    each kernel, with 0 for all and True for 10. `dynamic` makes sizes symbolic: from the first call, never, or with
    None once they have changed. `cuda_graphs` replays calls: wherever that is safe, never, or with None where it pays.
    """
    options = parse_options(executor, strict, numerics, autotune, dynamic, cuda_graphs)
    return functools.partial(_jit, options=options) if fn_or_module is None else _jit(fn_or_module, options)


jit.__module__ = "nvprims"  # pickles name it, and only this path is public


def _jit(fn_or_module: Any, options: Options) -> Any:
    target, _ = unwrap(fn_or_module)
    if isinstance(target, torch.nn.Module):
        return wrap_module(target, options)
    if not callable(target):
        raise TypeError(f"jit takes a function or a module, not a {type(target).__name__}")
    return Jitted(target, options)


def unwrap(fn: Any) -> tuple[Any, Options]:
    """What `jit` or `torch.compile` was given, with the settings; anything else with the default ones."""
    if isinstance(fn, JittedModule):
        return fn._original, fn._forward._options
    if isinstance(fn, Jitted):
        return fn.__wrapped__, fn._options
    original, backend, keywords = torch_hooks.unwrap_compiled(fn)
    options = backend_options(**keywords) if backend in (nvprims_backend, aten_backend) else Options()
    return original, replace(options, executor="aten") if backend is aten_backend else options


def explain(fn: Any, /, *args: Any, executor: ExecutorName | None = None, **kwargs: Any) -> Report:
    """Reports what `jit(fn)(*args, **kwargs)` would run, forward and backward, and changes no tensor.

    A function that is already jitted or compiled keeps its settings. Otherwise the executor is "nvprims" by default.
    """
    fn, options = unwrap(fn)
    if executor:
        options = replace(options, executor=parse_options(executor).executor)
    return rehearse(fn, args, kwargs, options).report
