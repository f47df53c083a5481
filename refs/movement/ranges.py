"""Tensors whose elements are a function of their position. Each is computed in the precision that eager uses."""

import math
from typing import Any

import torch

import prims
from prims.layout import any_negative
from prims.sizes import hint
from refs.core.checks import check_fits
from refs.core.promotion import opmath, to_complex, to_dtype
from refs.core.registry import implements, ref
from refs.core.value import Operand, Value, context
from refs.movement.coordinates import affine, coordinates
from refs.movement.factories import Dtype, filled
from refs.movement.options import canonical_device, factory
from refs.torch_hooks import RELEASE


def _number(a: Operand) -> Any:
    return context().item(a) if isinstance(a, Value) else a


def _progression(length: int, start: Any, step: Any, dtype: torch.dtype, device: torch.device) -> Value:
    position = prims.iota(length, device)
    if not dtype.is_floating_point or (isinstance(start, int) and isinstance(step, int)):
        return to_dtype(affine(position, math.trunc(step), math.trunc(start)), dtype)
    wide = torch.float64 if device.type == "cpu" and dtype is torch.float32 else opmath(dtype)
    return to_dtype(prims.add(prims.mul(to_dtype(position, wide), step), start), dtype)


def _check_range(start: Any, end: Any, step: Any, dtype: torch.dtype) -> None:
    if dtype is torch.bool or dtype.is_complex:
        raise NotImplementedError(f"a range of {dtype} is not implemented")
    if not (step > 0 or step < 0):
        raise RuntimeError("step must be nonzero")
    if not (math.isfinite(hint(start)) and math.isfinite(hint(end))):
        raise RuntimeError(f"unsupported range: {start} -> {end}")
    if end < start if step > 0 else end > start:
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")


@ref("arange.default", "arange.start", "arange.start_step", "arange.out", "arange.start_out")
@factory
def arange(
    start: Operand = 0, end: Operand | None = None, step: Operand = 1, *, dtype: Dtype = None, device: Any = None
) -> Value:
    """`start`, `start + step`, ... up to but not including `end`. A single bound is the end."""
    first, last, stride = map(_number, (0, start, step) if end is None else (start, end, step))
    whole = all(isinstance(a, int) for a in (first, last, stride))
    dtype = dtype or (torch.int64 if whole else torch.get_default_dtype())
    _check_range(first, last, stride, dtype)
    if dtype is torch.int64 and not whole and RELEASE < (2, 14):  # only then does eager truncate before it counts
        first, last, stride, whole = int(first), int(last), int(stride), True
        if stride == 0:
            raise ValueError("step must be nonzero")
    count = -((first - last) // stride) if whole else (last - first) / stride
    if not count < 2**63:
        raise RuntimeError("invalid size, possible overflow?")
    return _progression(math.ceil(count), first, stride, dtype, canonical_device(device))


@implements("range.default", "range.step", "range.out", "range.out_")
@factory
def _closed_range(start: Any, end: Any, step: Any = 1, *, dtype: Dtype = None, device: Any = None) -> Value:
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        start, end, step = int(start), int(end), int(step)
    _check_range(start, end, step, dtype)
    return _progression(int((end - start) / step + 1), start, step, dtype, canonical_device(device))


def _spaced_dtype(name: str, start: Operand, end: Operand, steps: int, dtype: Dtype) -> torch.dtype:
    if any(isinstance(a, Value) and a.shape for a in (start, end)):
        raise RuntimeError(f"{name} only supports 0-dimensional start and end tensors")
    if steps < 0:
        raise RuntimeError("number of steps must be non-negative")
    if not any(a.dtype.is_complex if isinstance(a, Value) else isinstance(a, complex) for a in (start, end)):
        return dtype or torch.get_default_dtype()
    if dtype is not None and not dtype.is_complex:
        raise RuntimeError(f"{name}(): inferred dtype {torch.complex64} can't be safely cast to passed dtype {dtype}")
    return dtype or to_complex(torch.get_default_dtype())


def _spaced(start: Value, end: Value, steps: int) -> Value:
    """Counts from the nearer end, so that both ends are exact and the result is symmetric."""
    shape = (steps,)
    step = prims.div(prims.sub(end, start), max(steps - 1, 1))
    start, end, step = (prims.broadcast_in_dim(a, shape, ()) for a in (start, end, step))
    if steps == 1:
        return prims.clone(start, (1,))
    position = prims.iota(steps, start.device)
    rising = prims.lt(position, steps // 2)
    distance = to_dtype(prims.where(rising, position, prims.sub(position, steps - 1)), start.dtype)
    return prims.add(prims.where(rising, start, end), prims.mul(step, distance))


def _overloads(name: str) -> list[str]:
    kinds = ["Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"]
    return [f"{name}.{overload}" for overload in ("default", "out", *kinds, *[f"{kind}_out" for kind in kinds])]


@ref(*_overloads("linspace"))
@factory
def linspace(start: Operand, end: Operand, steps: int, *, dtype: Dtype = None, device: Any = None) -> Value:
    """`steps` evenly spaced numbers from `start` to `end`, both included."""
    dtype, device = _spaced_dtype("linspace", start, end, steps, dtype), canonical_device(device)
    if dtype is torch.bool and steps > 1:
        raise NotImplementedError("linspace is not implemented for bool")
    if steps > 1:
        check_fits(dtype, start, end)
    wide = opmath(dtype)
    if not (dtype.is_floating_point or dtype.is_complex):
        wide = torch.float64 if device.type == "cpu" else torch.float32
    first, last = (to_dtype(filled((), a, dtype, device), wide) for a in (start, end))
    return to_dtype(_spaced(first, last, steps), dtype)


@ref(*_overloads("logspace"))
@factory
def logspace(
    start: Operand, end: Operand, steps: int, base: float = 10.0, *, dtype: Dtype = None, device: Any = None
) -> Value:
    """`base` to the power of `steps` evenly spaced numbers from `start` to `end`."""
    dtype, device = _spaced_dtype("logspace", start, end, steps, dtype), canonical_device(device)
    if dtype is torch.bool and steps > 1:
        raise NotImplementedError("logspace is not implemented for bool")
    if steps > 1:
        check_fits(dtype, start, end)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    if device.type != "cpu" and not (dtype.is_floating_point or dtype.is_complex):
        wide = torch.float32
    first, last = (to_dtype(filled((), a, wide if steps == 1 else dtype, device), wide) for a in (start, end))
    return to_dtype(prims.pow(base, _spaced(first, last, steps)), dtype)


@ref("eye.default", "eye.m", "eye.out", "eye.m_out")
@factory
def eye(n: int, m: int | None = None, *, dtype: Dtype = None, device: Any = None) -> Value:
    """The matrix with ones on its diagonal and zeros elsewhere."""
    shape = (n, n if m is None else m)
    if any_negative(shape):
        raise RuntimeError(f"{'n' if n < 0 else 'm'} must be greater or equal to 0, got {min(shape)}")
    return to_dtype(prims.eq(*coordinates(shape, canonical_device(device))), dtype or torch.get_default_dtype())


def _lower_triangle(rows: int, columns: int, offset: int, device: torch.device) -> tuple[Value, Value]:
    """The row and column of each element on or below a diagonal: a trapezoid of growing rows, then full rows."""
    top = min(max(-offset, 0), rows)
    shortest = min(max(offset, 0) + 1, columns)
    growing = min(rows - top, columns - shortest)
    trapezoid = growing * (2 * shortest + growing - 1) // 2
    position = prims.iota(trapezoid + (rows - top - growing) * columns, device)
    # Row r starts at r * (r + b) / 2, and float64 solves that exactly for any tensor that fits in memory.
    b = 2 * shortest - 1
    root = prims.sqrt(to_dtype(affine(position, 8, b * b), torch.float64))
    row = prims.div(prims.sub(to_dtype(root, torch.int64), b), 2)
    column = prims.sub(position, prims.div(prims.mul(row, prims.add(row, b)), 2))
    early, later, width = prims.lt(position, trapezoid), prims.sub(position, trapezoid), max(columns, 1)
    row = prims.where(early, row, prims.add(prims.div(later, width), growing))
    return prims.add(row, top), prims.where(early, column, prims.fmod(later, width))


def _triangle_indices(row: int, col: int, offset: int, dtype: Dtype, device: Any, upper: bool) -> Value:
    if min(row, col) < 0:
        raise RuntimeError(f"row and col must be non-negative, got {row} and {col}")
    if dtype not in (None, torch.int32, torch.int64):
        raise NotImplementedError(f"indices are int32 or int64, not {dtype}")
    device = canonical_device(device)
    indices = _lower_triangle(row, col, col - row - offset if upper else offset, device)
    count = indices[0].shape[0]
    if upper:  # turned by half a circle, an upper triangle is a lower one
        backwards = (prims.sub(count - 1, prims.iota(count, device)),)
        indices = (
            prims.sub(row - 1, prims.gather(indices[0], backwards)),
            prims.sub(col - 1, prims.gather(indices[1], backwards)),
        )
    return to_dtype(prims.cat(tuple([prims.view(a, (1, count)) for a in indices]), 0), dtype or torch.int64)


@ref("tril_indices.default")
@factory
def tril_indices(row: int, col: int, offset: int = 0, *, dtype: Dtype = torch.int64, device: Any = None) -> Value:
    """The rows, and under them the columns, of the elements on and below a diagonal, in row-major order."""
    return _triangle_indices(row, col, offset, dtype, device, upper=False)


@ref("triu_indices.default")
@factory
def triu_indices(row: int, col: int, offset: int = 0, *, dtype: Dtype = torch.int64, device: Any = None) -> Value:
    """The rows, and under them the columns, of the elements on and above a diagonal, in row-major order."""
    return _triangle_indices(row, col, offset, dtype, device, upper=True)
