"""Pickles of format 1 rebuild a jitted function by this name."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from executors.options import Options


def Jitted(fn: Callable[..., Any], options: Options) -> Any:
    return import_module("nvprims").jit(fn, options.executor, options.strict, options.numerics, options.autotune)
