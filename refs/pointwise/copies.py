"""Copies, conversions and fills. A cast that the user wrote always rounds."""

from typing import Any

import torch

import prims
from refs.core.destinations import check_overlap
from refs.core.mutation import assign, to_device
from refs.core.promotion import fitted, is_host_scalar, to_dtype
from refs.core.registry import implements, ref
from refs.core.shapes import broadcast, format_strides, suggested_format, with_strides
from refs.core.value import NoRef, Number, Operand, Value, context


@ref("clone")
def clone(input: Value, *, memory_format: torch.memory_format | None = torch.preserve_format) -> Value:
    """A copy."""
    return prims.clone(input, format_strides(input, memory_format))


def _indexed(device: Any) -> torch.device:
    """The device as a tensor on it would report it."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device


@implements("_to_copy")
def _to_copy(
    input: Value,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Value:
    if pin_memory or layout not in (None, torch.strided):
        raise NoRef("the copy is to pinned memory or to another layout")
    strides = format_strides(input, memory_format)
    result = to_dtype(input, dtype or input.dtype)
    device = input.device if device is None else _indexed(device)
    if non_blocking and device != input.device and not is_host_scalar(input):
        keywords = (("dtype", dtype), ("device", device), ("non_blocking", True), ("memory_format", memory_format))
        return prims.transfer(torch.ops.aten._to_copy.default, (input,), keywords)[0]
    result = to_device(result, device)
    return prims.clone(input, strides) if result is input else with_strides(result, strides)


@ref()
def to(input: Value, *args: Any, **kwargs: Any) -> Value:
    """As `Tensor.to`: takes a dtype, a device and a dtype, or another tensor. Returns `input` if nothing changes."""
    if "other" in kwargs:
        args = (kwargs.pop("other"), *args)
    if args and isinstance(args[0], Value):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and isinstance(args[0], torch.dtype):
        args = (kwargs.pop("device", None), *args)
    names = ("device", "dtype", "non_blocking", "copy", "memory_format")
    if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]):
        raise TypeError(f"to() takes {', '.join(names)}, each once, but got {args} and {kwargs}")
    options = dict(zip(names, args), **kwargs)
    unchanged = (
        not options.pop("copy", False)
        and options.get("dtype") in (None, input.dtype)
        and (options.get("device") is None or _indexed(options["device"]) == input.device)
        and options.get("memory_format") in (None, torch.preserve_format, suggested_format(input))
    )
    return input if unchanged else _to_copy(input, **options)


@ref("copy_")
def copy_(input: Value, src: Operand, non_blocking: bool = False) -> Value:
    """Overwrites `input` with `src`, which is cast and broadcast."""
    if not isinstance(src, Value):
        return fill_(input, src)
    if non_blocking and src.device != input.device and not is_host_scalar(src):
        raise NoRef("the copy between devices is asynchronous")
    check_overlap("copy", input, (src,), {})
    return assign(input, src)


@ref()
def copy_to(a: Value, b: Value, *, allow_cross_device: bool = True) -> Value:
    """As `a.copy_(b)`."""
    if not allow_cross_device and a.device != b.device:
        raise RuntimeError(f"Attempting to copy from device {b.device} to device {a.device}, which is not allowed")
    return assign(a, b)


def _spread(source: Operand, like: Value) -> Value:
    if not isinstance(source, Value):
        return broadcast(prims.full((), fitted(source, like.dtype), like.dtype, like.device), like.shape)
    return broadcast(to_device(to_dtype(source, like.dtype), like.device), like.shape)


@implements("copy")
def _copy(input: Value, src: Operand, non_blocking: bool = False) -> Value:
    return prims.clone(_spread(src, input), format_strides(input, None))


def _check_fill(value: Operand) -> None:
    if isinstance(value, Value) and value.shape:
        raise RuntimeError(f"fill_ only supports 0-dimension value tensor but got tensor with {value.ndim} dimensions.")


@ref("fill")
def fill(input: Value, value: Operand) -> Value:
    """A tensor like `input` that has `value` everywhere."""
    _check_fill(value)
    return _copy(input, value)


@ref("fill_")
def fill_(input: Value, value: Operand) -> Value:
    """Sets every element to `value`. Unlike other writes, this one is allowed on an expanded tensor."""
    _check_fill(value)
    target = input
    for dim, (n, stride) in enumerate(zip(input.shape, input.strides)):
        if n > 1 and stride == 0:
            target = prims.slice_in_dim(target, dim, 0, 1, 1)
    assign(target, _spread(value, target))
    return input


@ref("zero")
def zero(input: Value) -> Value:
    """A tensor like `input` that is zero everywhere."""
    return fill(input, 0)


@ref("zero_")
def zero_(input: Value) -> Value:
    """Sets every element to zero."""
    return fill_(input, 0)


@ref("_local_scalar_dense")
def item(input: Value) -> Number:
    """The only element, as a Python number."""
    if input.numel() != 1:
        raise RuntimeError(f"a Tensor with {input.numel()} elements cannot be converted to Scalar")
    return context().item(input)
