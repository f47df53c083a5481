"""The private torch names that launching relies on. Their public equivalents cost microseconds a call."""

from collections.abc import Callable
from functools import partial

import torch

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


def allocator(device_type: str) -> Allocator:
    """`torch.empty_strided` on the current device, without the dispatcher. It takes tuples only."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}")


def raw_stream_getter(index: int) -> Callable[[], int]:
    return partial(torch._C._cuda_getCurrentRawStream, index)
