"""What goes with each view: its copying form, the form that writes through it, and its gradient. None aliases."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import prims
from prims.layout import contiguous_strides, is_nested, span
from prims.sizes import ceil_div
from refs.core.destinations import check_out
from refs.core.mutation import store_out, to_device
from refs.core.promotion import to_dtype
from refs.core.registry import implements, ref
from refs.core.shapes import broadcast, canonical_dim, format_strides
from refs.core.value import NoRef, Value, context
from refs.movement import splitting, views


def contiguous_copy(a: Value) -> Value:
    return prims.clone(a, contiguous_strides(a.shape))


def _copy_of(view: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(view)
    def copy(*args: Any, **kwargs: Any) -> Any:
        result = view(*args, **kwargs)
        return contiguous_copy(result) if isinstance(result, Value) else tuple(map(contiguous_copy, result))

    return copy


def _copying(view: Callable[..., Any]) -> Callable[..., Any]:
    copy = _copy_of(view)
    copy.__name__ = copy.__qualname__ = f"{view.__name__}_copy"
    copy.__doc__ = f"As `{view.__name__}`, but returns a contiguous copy in place of each view."
    return ref(copy.__name__, out=True)(copy)


alias_copy = _copying(views.alias)
as_strided_copy = _copying(views.as_strided)
diagonal_copy = _copying(views.diagonal)
expand_copy = _copying(views.expand)
permute_copy = _copying(views.permute)
squeeze_copy = _copying(views.squeeze)
t_copy = _copying(views.t)
transpose_copy = _copying(views.transpose)
unfold_copy = _copying(views.unfold)
unsqueeze_copy = _copying(views.unsqueeze)

implements("detach_copy", "lift_fresh_copy")(contiguous_copy)
implements("_reshape_copy")(_copy_of(views.reshape))
implements("_reshape_alias_copy")(_copy_of(views.reshape_alias))
implements("select_copy")(_copy_of(views.select))
implements("slice_copy")(_copy_of(views.slice_dim))
implements("split_copy", "split_with_sizes_copy")(_copy_of(splitting.split))
implements("view_as_complex_copy")(_copy_of(views.view_as_complex))
implements("view_as_real_copy")(_copy_of(views.view_as_real))


@ref("narrow_copy", out=True)
def narrow_copy(input: Value, dim: int, start: int | Value, length: int) -> Value:
    """As `narrow`, but returns a contiguous copy."""
    if input.device.type == "cpu" and dim >= input.ndim > 0:  # the CPU has a kernel of its own, and its own check
        raise RuntimeError(f"narrow_copy(): dim {dim} is out of range for shape {list(input.shape)}")
    return contiguous_copy(views.narrow(input, dim, start, length))


@ref("unbind_copy.int", "unbind_copy.int_out")
def unbind_copy(input: Value, dim: int = 0, *, out: Sequence[Value] | None = None) -> tuple[Value, ...] | None:
    """As `unbind`, but returns contiguous copies. Given `out`, it returns nothing."""
    copies = tuple(map(contiguous_copy, splitting.unbind(input, dim)))
    if out is None:
        return copies
    check_out("unbind_copy", out, copies, (input,), {})
    store_out(tuple(out), copies)
    return None


@ref("view_copy", out=True)
def view_copy(input: Value, size: Sequence[int] | torch.dtype) -> Value:
    """As `view`, but returns a contiguous copy, so any strides will do."""
    return contiguous_copy(views.view(input, size) if isinstance(size, torch.dtype) else views.reshape(input, size))


def _source(src: Value, shape: Sequence[int], like: Value) -> Value:
    if src.shape != tuple(shape):
        raise RuntimeError(
            f"expected src to have a size equal to the slice of self. src size = {list(src.shape)}, "
            f"slice size = {list(shape)}"
        )
    return to_device(to_dtype(src, like.dtype), like.device)


def _through(view: Callable[..., Value], a: Value, src: Value, *args: Any) -> Value:
    """A copy of `a`, with its strides, in which `view(a, *args)` is `src`."""
    base = a if is_nested(a.shape, a.strides) else prims.clone(a, format_strides(a, None))
    window = view(base, *args)
    return prims.overlay(base, _source(src, window.shape, a), window.strides, window.spec.offset - base.spec.offset)


@ref("slice_scatter", out=True)
def slice_scatter(
    input: Value, src: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    """A copy of `input` with `src` in place of a slice."""
    return _through(views.slice_dim, input, src, dim, start, end, step)


@ref("select_scatter", out=True)
def select_scatter(input: Value, src: Value, dim: int, index: int) -> Value:
    """A copy of `input` with `src` in place of one position along `dim`."""
    return _through(views.select, input, src, dim, index)


@ref("diagonal_scatter", out=True)
def diagonal_scatter(input: Value, src: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    """A copy of `input` with `src` in place of a diagonal."""
    return _through(views.diagonal, input, src, offset, dim1, dim2)


@ref("as_strided_scatter", out=True)
def as_strided_scatter(
    input: Value, src: Value, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Value:
    """A copy of `input` and its storage, with `src` in place of the view that `as_strided` would give."""
    base = input if is_nested(input.shape, input.strides) else prims.clone(input, format_strides(input, None))
    window = views.as_strided(base, size, stride, storage_offset)
    source = _source(src, size, input)
    if not is_nested(window.shape, window.strides):
        raise NoRef("the elements of the written view may overlap")
    if 0 in window.shape:
        return prims.clone(base, base.strides)
    start = context().storage_offset(base)
    length = max(start + span(base.shape, base.strides), window.spec.offset + span(window.shape, window.strides))
    memory = prims.overlay(prims.as_strided(base, (length,), (1,), -start), source, window.strides, window.spec.offset)
    return prims.as_strided(memory, base.shape, base.strides, start)


def pad_dim(a: Value, dim: int, before: int, after: int, value: Any = 0) -> Value:
    return prims.pad(a, tuple([(before, after) if d == dim else (0, 0) for d in range(a.ndim)]), value)


@implements("slice_backward")
def _slice_backward(grad: Value, input_sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Value:
    dim = canonical_dim(dim, len(input_sizes))
    start, end = views.slice_bounds(input_sizes[dim], start, end, step)
    grad = broadcast(grad, (*input_sizes[:dim], ceil_div(end - start, step), *input_sizes[dim + 1 :]))
    if step == 1:
        return pad_dim(grad, dim, start, input_sizes[dim] - end)
    return slice_scatter(prims.full(tuple(input_sizes), 0, grad.dtype, grad.device), grad, dim, start, end, step)


@implements("select_backward")
def _select_backward(grad: Value, input_sizes: Sequence[int], dim: int, index: int) -> Value:
    dim = canonical_dim(dim, len(input_sizes))
    length = input_sizes[dim]
    if not -length <= index < length:
        raise IndexError(f"select(): index {index} out of range for size {list(input_sizes)} at dimension {dim}")
    grad = views.unsqueeze(broadcast(grad, (*input_sizes[:dim], *input_sizes[dim + 1 :])), dim)
    return pad_dim(grad, dim, index % length, length - 1 - index % length)


@implements("diagonal_backward")
def _diagonal_backward(grad: Value, input_sizes: Sequence[int], offset: int, dim1: int, dim2: int) -> Value:
    return diagonal_scatter(prims.full(tuple(input_sizes), 0, grad.dtype, grad.device), grad, offset, dim1, dim2)
