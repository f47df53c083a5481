"""Walks the arguments of an ATen call, quickly enough to do so for every call."""

from typing import Any

import torch
from torch import Tensor

from nvprims.torch_hooks import is_zero_tensor
from refs.core.value import Untraceable

PLAIN = {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


def find_tensors(args: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    for a in args:
        kind = type(a)
        if kind is list or kind is tuple:
            if a and type(a[0]) is not int:
                find_tensors(a, tensors)
        elif kind not in PLAIN and isinstance(a, Tensor):
            tensors.append(a)
    return tensors


def key_arguments(args: Any, key: list, tensors: list[torch.Tensor], floats: list[float] | None = None) -> None:
    """Appends to `key` all that a trace of the call depends on, and its tensors to `tensors`.

    With `floats`, their values go there and not into the key.
    """
    for a in args:
        kind = type(a)
        if kind in PLAIN:
            key.append(a)
        elif kind is Tensor or isinstance(a, Tensor):
            tensors.append(a)
            key += (a.shape, a.stride(), a.dtype, a.device, a.is_neg() or is_zero_tensor(a))
        elif kind is float:
            if floats is None:
                key.append(a.hex())  # which tells 1.0 from 1 and -0.0 from 0.0, and equals itself for NaN
            else:
                key.append(float)
                floats.append(a)
        elif kind is bool:
            key += (bool, a)
        elif kind is list or kind is tuple:
            key += (list, len(a))
            key_arguments(a, key, tensors, floats)
        elif kind is complex:
            key.append(repr(a))
        else:
            raise Untraceable(f"it takes a {kind.__name__}")
