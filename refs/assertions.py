"""Operators that check something and return nothing.

No kernel of ours can raise with the caller's message. So a graph leaves a check of data to PyTorch, and always runs it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from refs.core.eager import Eager
from refs.core.registry import implements
from refs.core.value import NoRef, Value, context


@implements("_assert_async")
def _assert_async(input: Value, assert_msg: str = "") -> None:
    if not isinstance(context(), Eager):
        raise NoRef("it only checks data, and PyTorch raises the error")
    if input.numel() != 1:
        amount = "more than one value" if input.numel() else "no values"
        raise RuntimeError(f"Boolean value of Tensor with {amount} is ambiguous")
    if input.device.type != "meta" and not context().item(input):
        raise RuntimeError(assert_msg or "Expected Tensor with single nonzero value, but got zero")


@implements("_assert_scalar")
def _assert_scalar(condition: Any, assert_msg: str) -> None:
    if not (context().item(condition) if isinstance(condition, Value) else condition):
        raise RuntimeError(assert_msg or "Assertion is failed")


@implements("_assert_tensor_metadata")
def _assert_metadata(
    a: Value, size: Sequence[int] | None = None, stride: Sequence[int] | None = None, dtype: torch.dtype | None = None,
    *, device: torch.device | None = None, layout: torch.layout | None = None,
) -> None:  # fmt: skip
    """An exported program has one before each cast."""
    place = a.device if device is None or device.index is not None else torch.device(a.device.type)
    found = {"sizes": a.shape, "strides": a.strides, "dtype": a.dtype, "device": place, "layout": torch.strided}
    for (name, actual), expected in zip(found.items(), (size, stride, dtype, device, layout)):
        if expected is not None and actual != (tuple(expected) if isinstance(expected, Sequence) else expected):
            raise RuntimeError(f"Tensor {name} mismatch! Expected: {expected}, Got: {actual}")
