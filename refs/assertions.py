"""Operators that check a tensor's data and return nothing.

No kernel of ours can raise with the caller's message. So a graph leaves them to PyTorch, and always runs them.
"""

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
