"""Walks the arguments of an ATen call, quickly enough to do so for every call."""

from typing import Any

import torch
from torch import Tensor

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
