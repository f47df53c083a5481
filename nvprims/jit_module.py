"""Pickles of format 1 rebuild a jitted module by this name."""

from collections.abc import Callable
from typing import Any

import torch

from executors.options import Options


def wrap_module(module: torch.nn.Module, jit: Callable[..., Any], options: Options) -> torch.nn.Module:
    """`jit` is `executors.calls.jitted.Jitted`, which takes a module too."""
    return jit(module, options)
