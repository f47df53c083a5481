"""What replay asks about the tensors of a call."""

import weakref
from collections.abc import Callable, Sequence
from operator import itemgetter

import torch

from executors.target import Target
from executors.torch_hooks import address_of, reinterpret
from prims.layout import span

LENT: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()  # saved tensors in a graph's memory, which stay put


def extent_of(tensor: torch.Tensor) -> int:
    return span(tensor.shape, tensor.stride()) * tensor.element_size()


def picker(positions: Sequence[int]) -> Callable[[Sequence], Sequence]:
    """`itemgetter`, but it returns a sequence for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def forms_of(tensors: Sequence[torch.Tensor]) -> tuple:
    return tuple([(tensor.shape, tensor.stride(), tensor.device) for tensor in tensors])


def stand_in(tensor: torch.Tensor, target: Target) -> torch.Tensor:
    """New memory with the tensor's layout and alignment."""
    shift = address_of(tensor) % 16 // tensor.element_size()
    memory = target.empty((shift + span(tensor.shape, tensor.stride()),), (1,), tensor.dtype)
    return reinterpret(memory, tuple(tensor.shape), tensor.stride(), shift)
