"""How a public ref takes a call on tensors. Mostly it just runs; two kinds of call enter through torch instead.

One needs a derivative. Differentiating a ref's prims would lose eager's conventions at kinks and ties, and give NaN
where a branch that is not taken overflows. The other is spelled as only torch's parser reads it (`axis=`, a tensor for
a size), or is one that the parser refuses. Both go to the torch function of the ref's name, and meet the refs below it.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from numbers import Number
from types import ModuleType
from typing import Any

import torch

from refs.core.eager import EAGER
from refs.core.registry import DIRECT, Ref
from refs.core.value import NoRef, convert_leaves, leaves_of
from refs.mode import TorchRefsMode
from refs.torch_hooks import in_forward_mode


def _needs_derivative(arguments: Any) -> bool:
    tensors = leaves_of(arguments, torch.Tensor)
    return in_forward_mode() or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _plain(number: Any) -> Any:
    """A NumPy scalar as Python's."""
    return number.item() if hasattr(number, "item") else number


def _call(twin: Callable[..., Any], body: Ref, args: tuple, kwargs: dict[str, Any]) -> Any:
    # Torch's matmul copies a batch where ours does not, and the derivatives of its parts are exact.
    if twin is not torch.matmul and _needs_derivative((args, kwargs)):
        with suppress(TypeError), TorchRefsMode():  # some refs take more than torch does, such as a number
            return twin(*args, **kwargs)
    with suppress(TypeError, AttributeError, NoRef):
        return EAGER.call(body, *convert_leaves((args, kwargs), Number, _plain))
    with TorchRefsMode():
        return twin(*args, **kwargs)


def _pair(namespace: ModuleType, *sources: Any) -> None:
    """Pairs each ref of a namespace with the function of its name in the first of torch's that has one."""
    for name, ref in inspect.getmembers(namespace, inspect.isfunction):
        if twins := [twin for source in sources if callable(twin := getattr(source, name, None))]:
            DIRECT.setdefault(ref, functools.partial(_call, twins[0]))


def pair_with_torch(package: str) -> None:
    """Runs once the package of refs has all its names."""
    refs = sys.modules[package]
    _pair(refs.nn.functional, torch.nn.functional)
    _pair(refs, torch, torch.Tensor)
    _pair(refs.special, torch.special)
    _pair(refs.linalg, torch.linalg)
    _pair(refs.fft, torch.fft)
