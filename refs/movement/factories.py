"""Tensors that hold one number. An empty tensor holds zeros, so that no result depends on stale memory."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import torch

import prims
from prims.layout import Shape, any_negative, dense_strides, is_dense, span
from prims.sizes import identical
from refs.core.mutation import to_device
from refs.core.promotion import fitted, number_dtype, to_dtype
from refs.core.registry import ref
from refs.core.shapes import broadcast, format_strides, sizes
from refs.core.value import Operand, Value, context, convert_leaves
from refs.movement.options import canonical_device, factory

Dtype = torch.dtype | None
Format = torch.memory_format | None


def filled(shape: Sequence[int], value: Operand, dtype: torch.dtype, device: torch.device) -> Value:
    """A contiguous tensor that holds a number, or the element of a 0-dim tensor."""
    if not isinstance(value, Value):
        # Eager lets a lone narrow float on the CPU overflow.
        lenient = dtype.is_floating_point and dtype.itemsize < 4 and device.type == "cpu" and prod(shape) == 1
        return prims.full(tuple(shape), fitted(value, torch.float64 if lenient else dtype), dtype, device)
    if value.shape:
        raise RuntimeError(f"a fill value must be a number or a 0-dim tensor, but it has {value.ndim} dimensions")
    everywhere = broadcast(to_device(to_dtype(value, dtype), device), shape)
    return prims.clone(everywhere, format_strides(everywhere, torch.contiguous_format))


def _laid_out(a: Value, strides: Shape) -> Value:
    return a if identical(a.strides, strides) else prims.clone(a, strides)


@ref("full.default", "full.out")
@factory
def full(size: Sequence[int], fill_value: Operand, *, dtype: Dtype = None, device: Any = None) -> Value:
    """A tensor that holds `fill_value`, whose type decides the default dtype."""
    if dtype is None and isinstance(fill_value, Value):
        dtype = torch.get_default_dtype() if fill_value.weak else fill_value.dtype
    return filled(size, fill_value, dtype or number_dtype(fill_value), canonical_device(device))


@ref("zeros.default", "zeros.out", "_efficientzerotensor")  # in a kernel, all zeros are without memory
@factory
def zeros(*size: Any, dtype: Dtype = None, device: Any = None) -> Value:
    """A tensor of zeros."""
    return prims.full(sizes(size), 0, dtype or torch.get_default_dtype(), canonical_device(device))


@ref("ones.default", "ones.out")
@factory
def ones(*size: Any, dtype: Dtype = None, device: Any = None) -> Value:
    """A tensor of ones."""
    return prims.full(sizes(size), 1, dtype or torch.get_default_dtype(), canonical_device(device))


@ref("scalar_tensor.default", "scalar_tensor.out")
@factory
def scalar_tensor(s: Operand, *, dtype: Dtype = None, device: Any = None) -> Value:
    """A 0-dim tensor, of the default floating-point dtype unless another is given."""
    return filled((), s, dtype or torch.get_default_dtype(), canonical_device(device))


@ref("empty.memory_format")
@factory
def empty(*size: Any, dtype: Dtype = None, device: Any = None, memory_format: Format = None) -> Value:
    """A tensor whose elements are not specified."""
    if memory_format is torch.preserve_format:
        raise RuntimeError("empty has no operand whose memory format it could preserve")
    result = zeros(*size, dtype=dtype, device=device)
    return result if memory_format is None else _laid_out(result, format_strides(result, memory_format))


@ref("empty_strided.default", "empty_strided.out")
@factory
def empty_strided(size: Sequence[int], stride: Sequence[int], *, dtype: Dtype = None, device: Any = None) -> Value:
    """A tensor with these strides, whose elements are not specified."""
    shape, strides = tuple(size), tuple(stride)
    if len(shape) != len(strides) or any_negative((*shape, *strides)):
        raise RuntimeError(f"empty_strided needs as many sizes as strides, none negative, but got {shape}, {strides}")
    if is_dense(shape, strides):
        return _laid_out(zeros(shape, dtype=dtype, device=device), strides)
    return prims.as_strided(zeros(span(shape, strides), dtype=dtype, device=device), shape, strides, 0)


@ref("empty_permuted.default", "empty_permuted.out")
@factory
def empty_permuted(
    size: Sequence[int], physical_layout: Sequence[int], *, dtype: Dtype = None, device: Any = None
) -> Value:
    """A gapless tensor whose dims lie in memory in the given order, outermost first."""
    if sorted(physical_layout) != list(range(len(size))):
        raise RuntimeError(f"physical_layout {list(physical_layout)} is not a permutation of {len(size)} dimensions")
    return empty_strided(size, dense_strides(size, physical_layout), dtype=dtype, device=device)


def _new(a: Value, shape: Sequence[int], value: Operand, dtype: Dtype, device: Any) -> Value:
    return filled(shape, value, dtype or a.dtype, a.device if device is None else canonical_device(device))


def _like(a: Value, value: Operand, dtype: Dtype, device: Any, memory_format: Format) -> Value:
    return _laid_out(_new(a, a.shape, value, dtype, device), format_strides(a, memory_format))


@ref("full_like.default", "full_like.out")
@factory
def full_like(
    input: Value, fill_value: Operand, *, dtype: Dtype = None, device: Any = None, memory_format: Format = None
) -> Value:
    """A tensor like `input` that holds `fill_value`."""
    return _like(input, fill_value, dtype, device, memory_format)


@ref("zeros_like.default", "zeros_like.out")
@factory
def zeros_like(input: Value, *, dtype: Dtype = None, device: Any = None, memory_format: Format = None) -> Value:
    """A tensor of zeros like `input`."""
    return _like(input, 0, dtype, device, memory_format)


@ref("ones_like.default", "ones_like.out")
@factory
def ones_like(input: Value, *, dtype: Dtype = None, device: Any = None, memory_format: Format = None) -> Value:
    """A tensor of ones like `input`."""
    return _like(input, 1, dtype, device, memory_format)


@ref("empty_like.default", "empty_like.out")
@factory
def empty_like(input: Value, *, dtype: Dtype = None, device: Any = None, memory_format: Format = None) -> Value:
    """A tensor like `input`, whose elements are not specified."""
    return _like(input, 0, dtype, device, memory_format)


@ref("new_full.default", "new_full.out")
@factory
def new_full(
    input: Value, size: Sequence[int], fill_value: Operand, *, dtype: Dtype = None, device: Any = None
) -> Value:
    """As `full`, by default with the dtype and device of `input`."""
    return _new(input, size, fill_value, dtype, device)


@ref("new_zeros.default", "new_zeros.out")
@factory
def new_zeros(input: Value, *size: Any, dtype: Dtype = None, device: Any = None) -> Value:
    """As `zeros`, by default with the dtype and device of `input`."""
    return _new(input, sizes(size), 0, dtype, device)


@ref("new_ones.default", "new_ones.out")
@factory
def new_ones(input: Value, *size: Any, dtype: Dtype = None, device: Any = None) -> Value:
    """As `ones`, by default with the dtype and device of `input`."""
    return _new(input, sizes(size), 1, dtype, device)


@ref("new_empty.default", "new_empty.out")
@factory
def new_empty(input: Value, *size: Any, dtype: Dtype = None, device: Any = None) -> Value:
    """As `empty`, by default with the dtype and device of `input`."""
    return _new(input, sizes(size), 0, dtype, device)


@ref("new_empty_strided.default", "new_empty_strided.out")
@factory
def new_empty_strided(
    input: Value, size: Sequence[int], stride: Sequence[int], *, dtype: Dtype = None, device: Any = None
) -> Value:
    """As `empty_strided`, by default with the dtype and device of `input`."""
    return empty_strided(size, stride, dtype=dtype or input.dtype, device=input.device if device is None else device)


@ref()
@factory
def tensor(data: Any, *, dtype: Dtype = None, device: Any = None) -> Value:
    """A new tensor with the elements of a number, a tensor, an array or nested sequences of those."""
    if isinstance(data, Value):
        with torch.no_grad():  # as in eager, the copy has no history
            moved = data if device is None else to_device(data, canonical_device(device))
            return prims.clone(to_dtype(moved, dtype or data.dtype), format_strides(data, None))
    dtypes: list[torch.dtype] = []

    def number(element: Value) -> Any:
        dtypes.append(element.dtype)
        return context().item(element)

    numbers = convert_leaves(data, Value, number)
    if dtypes and dtype is None:
        plain = torch.tensor(convert_leaves(data, Value, lambda element: False), device="cpu")
        dtype = reduce(torch.promote_types, dtypes, plain.dtype)
    return context().constant(torch.tensor(numbers, dtype=dtype, device=canonical_device(device)))
