"""Complex numbers and their parts. Memory holds them as pairs of reals, and that view is how they are taken apart."""

import math

import torch

import prims
from prims.layout import contiguous_strides
from refs.core.eager import Concrete
from refs.core.mutation import store_out
from refs.core.promotion import Promotion, elementwise, to_dtype
from refs.core.registry import implements, in_place, library_call, ref
from refs.core.shapes import broadcast, broadcast_shape, result_strides
from refs.core.value import Value

aten = torch.ops.aten


@implements("_conj")
def _flip_conjugate_bit(input: Value) -> Value:
    return library_call(prims.reinterpret, aten._conj.default, input)


@implements("_neg_view")
def _flip_negative_bit(input: Value) -> Value:
    return library_call(prims.reinterpret, aten._neg_view.default, input)


def _part(input: Value, which: int) -> Value:
    if isinstance(input, Concrete) and input.tensor.is_conj():
        part = _part(_flip_conjugate_bit(input), which)
        return _flip_negative_bit(part) if which else part
    pairs = library_call(prims.reinterpret, aten.view_as_real.default, input)
    return prims.as_strided(pairs, input.shape, pairs.strides[:-1], which)


def parts(input: Value) -> tuple[Value, Value]:
    """The real and imaginary parts of a copy, so that a traced input stays free to be updated in place."""
    copy = prims.clone(input, contiguous_strides(input.shape))
    return _part(copy, 0), _part(copy, 1)


@ref()
def real(input: Value) -> Value:
    """A view of the real parts. A real tensor is returned itself."""
    return _part(input, 0) if input.dtype.is_complex else input


@ref()
def imag(input: Value) -> Value:
    """A view of the imaginary parts."""
    if not input.dtype.is_complex:
        raise RuntimeError("imag is not implemented for tensors with non-complex dtypes.")
    return _part(input, 1)


@ref()
def is_complex(input: Value) -> bool:
    """Whether the dtype is complex."""
    return input.dtype.is_complex


def _check_parts(first: Value, second: Value, dtypes: tuple[torch.dtype, ...]) -> None:
    if first.dtype not in dtypes or second.dtype is not first.dtype:
        raise RuntimeError(f"Expected both inputs to have one of {dtypes}, but got {first.dtype} and {second.dtype}")


def _into(out: Value | None, result: Value) -> Value:
    """These two operators do not cast into `out`."""
    if out is None:
        return result
    if out.dtype is not result.dtype:
        raise RuntimeError(f"Expected out to have dtype {result.dtype}, but got {out.dtype}")
    store_out(out, result)
    return out


@ref("complex.default", "complex.out")
def complex(real: Value, imag: Value, *, out: Value | None = None) -> Value:
    """`real + imag * 1j`, exact for infinite parts too."""
    _check_parts(real, imag, (torch.float16, torch.float32, torch.float64))
    shape = broadcast_shape(real.shape, imag.shape)
    halves = [prims.broadcast_in_dim(broadcast(a, shape), (*shape, 1), tuple(range(len(shape)))) for a in (real, imag)]
    result = library_call(prims.reinterpret, aten.view_as_complex.default, prims.cat(tuple(halves), len(shape)))
    return _into(out, prims.clone(result, result_strides(shape, [real, imag])))


@ref("polar.default", "polar.out")
def polar(abs: Value, angle: Value, *, out: Value | None = None) -> Value:
    """`abs * exp(angle * 1j)`."""
    _check_parts(abs, angle, (torch.float32, torch.float64))
    return complex(abs * prims.cos(angle), abs * prims.sin(angle), out=out)


@ref()
def conj(input: Value) -> Value:
    """A lazily conjugated view. A real tensor is returned itself."""
    return _flip_conjugate_bit(input) if input.dtype.is_complex else input


@implements("_conj_physical", "_conj_copy")
@elementwise("input")
def _conjugate_copy(input: Value) -> Value:
    if not input.dtype.is_complex:
        return input
    x, y = parts(input)
    return complex(x, prims.neg(y))


@ref("conj_physical", out=True)
def conj_physical(input: Value) -> Value:
    """The conjugate, computed at once. A real tensor is returned itself."""
    return _conjugate_copy(input) if input.dtype.is_complex else input


@ref("angle", out=True)
@elementwise("input", promotion=Promotion.INT_TO_FLOAT)
def angle(input: Value) -> Value:
    """The argument in radians: for a real input pi or 0."""
    if input.dtype.is_complex:
        return prims.atan2(*reversed(parts(input)))
    return prims.where(prims.ne(input, input), input, prims.mul(to_dtype(prims.lt(input, 0), input.dtype), math.pi))


conj_physical_ = in_place(conj_physical)
