"""The errors that eager raises for a number that is too large, and for bad data."""

from typing import Any

import torch

import prims
from refs.core.promotion import fitted, opmath, to_dtype
from refs.core.value import Value


def check_fits(dtype: torch.dtype, *numbers: Any) -> None:
    """Raises if a scalar parameter would overflow the dtype. Tensors and None pass."""
    for number in numbers:
        if number is not None:
            fitted(number, dtype)


def parameter_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype of a bound or an `alpha`: the tensor's own on the CPU, and the computing one on a GPU."""
    return dtype if device.type == "cpu" else opmath(dtype)


def checked(a: Value, holds: Value, message: str) -> Value:
    """`a`, unless `holds` is false somewhere. That makes an index out of range: how a prim refuses data."""
    try:
        return prims.mul(a, prims.gather(prims.full((1,), 1, a.dtype, a.device), (to_dtype(~holds, torch.int64),)))
    except IndexError:
        raise RuntimeError(message) from None
