"""How a result gets into an existing tensor: for in-place variants and for `out=`."""

import torch

import prims
from prims.elementwise import category
from refs.core.promotion import is_host_scalar, to_dtype
from refs.core.shapes import broadcast, format_strides, with_strides
from refs.core.value import Value, context


def to_device(a: Value, device: torch.device) -> Value:
    """`a` itself if it is on the device, else a copy there."""
    if a.device == device:
        return a
    if is_host_scalar(a):  # a kernel takes it as an argument, so no transfer is needed
        return prims.where(prims.full((), True, torch.bool, device), a, a)
    return prims.transfer(torch.ops.aten._to_copy.default, (a,), (("device", device),))[0]


def check_distinct_elements(target: Value) -> None:
    if 0 not in target.shape and any(n > 1 and stride == 0 for n, stride in zip(target.shape, target.strides)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )


def assign(target: Value, source: Value) -> Value:
    """As `target.copy_(source)`: casts and broadcasts."""
    check_distinct_elements(target)
    context().write(target, broadcast(to_device(to_dtype(source, target.dtype), target.device), target.shape))
    return target


def _check_fits(target: Value, result: Value) -> None:
    if "bifc".index(category(result.dtype)) > "bifc".index(category(target.dtype)):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    if result.device != target.device and not is_host_scalar(result):
        raise RuntimeError(f"Expected the output on the same device, {result.device}, but it is on {target.device}")


def store_in_place(target: Value, result: Value) -> Value:
    if result.shape != target.shape:
        raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the shape {list(result.shape)}")
    _check_fits(target, result)
    return assign(target, result)


def store_out(out: Value | tuple | list, result: Value | tuple | list) -> Value | tuple | list:
    if not isinstance(result, Value):
        if isinstance(out, Value) or len(out) != len(result):
            raise TypeError(f"out must be a tuple of {len(result)} tensors")
        stored = [store_out(target, value) for target, value in zip(out, result)]
        return type(result)(*stored) if hasattr(result, "_fields") else type(result)(stored)
    if not isinstance(out, Value):
        raise TypeError(f"out must be a tensor, not {type(out).__name__}")
    _check_fits(out, result)
    if out.shape != result.shape:
        context().resize(out, with_strides(result, format_strides(result, None)))
    return assign(out, result)
