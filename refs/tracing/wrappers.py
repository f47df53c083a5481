"""Tensors that hold others. A trace lets them do their work, and records what that does to the proxies inside."""

from collections.abc import Callable
from typing import Any

import torch

from refs.torch_hooks import is_transformed


def is_wrapper(value: Any) -> bool:
    """Whether it is of a subclass that can be taken apart into plain tensors, as DTensor and torchao's are."""
    return isinstance(value, torch.Tensor) and hasattr(type(value), "__tensor_flatten__")


def holds_others(tensor: torch.Tensor) -> bool:
    """Also true of what `torch.func`'s transforms wrap their arguments in."""
    return is_transformed(tensor) or is_wrapper(tensor)


def plain_parts(tensor: Any, prepare: Callable[[Any], Any] = lambda tensor: tensor) -> list[torch.Tensor]:
    """The plain tensors in a wrapper, or else the tensor itself. At each depth it goes on with `prepare(tensor)`."""
    tensor = prepare(tensor)
    if not is_wrapper(tensor):
        return [tensor] if isinstance(tensor, torch.Tensor) else []
    return [part for name in tensor.__tensor_flatten__()[0] for part in plain_parts(getattr(tensor, name), prepare)]
