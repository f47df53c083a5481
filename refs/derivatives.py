"""Gives a ref that is called on tensors the derivative of the torch function of its name.

Differentiating a ref's prims one by one would lose eager's conventions at kinks and ties, and give NaN where a branch
that is not taken overflows. So a call that needs a derivative enters through autograd, and meets the refs below it.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

import refs
from refs.core.registry import DIFFERENTIATED
from refs.mode import TorchRefsMode

_OWN_WAY = ("matmul",)  # torch's copies a batch where ours does not, and the derivatives of its parts are exact


def _below_autograd(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with TorchRefsMode():
        return function(*args, **kwargs)


def _adopt(namespace: ModuleType, *sources: Any) -> None:
    """Pairs each ref of a namespace with the function of its name in the first of torch's that has one."""
    for name, ref in inspect.getmembers(namespace, inspect.isfunction):
        twins = [twin for source in sources if callable(twin := getattr(source, name, None))]
        if twins and name not in _OWN_WAY:
            DIFFERENTIATED.setdefault(ref, functools.partial(_below_autograd, twins[0]))


_adopt(refs.nn.functional, torch.nn.functional)
_adopt(refs, torch, torch.Tensor)
_adopt(refs.special, torch.special)
_adopt(refs.linalg, torch.linalg)
_adopt(refs.fft, torch.fft)
