"""Padding. Widths come in pairs, from the last dim backwards, and a negative one cuts elements off."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

import prims
from prims.layout import elementwise_strides
from prims.sizes import identical, is_symbolic, surely_le
from refs.core.promotion import demote, fitted, widen
from refs.core.registry import implements, ref
from refs.core.shapes import format_strides, suggested_format, with_format
from refs.core.value import Operand, Value
from refs.movement.coordinates import affine, clamped, remap, unmap
from refs.movement.copies import pad_dim
from refs.movement.factories import filled
from refs.movement.rearranging import flip, in_cpu_format


def widths_by_dim(a: Value, pad: Sequence[int]) -> dict[int, tuple[int, int]]:
    if len(pad) % 2 or len(pad) > 2 * a.ndim:
        raise RuntimeError(f"Length of pad must be even and at most twice the {a.ndim} dimensions, but got {list(pad)}")
    return {a.ndim - 1 - i: (pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)}


def _cut_or_added(width: int) -> tuple[int, int]:
    return (-width, 0) if surely_le(width, 0) or width < 0 else (0, width)


def _is_only_copied(a: Value, pad: Sequence[int], layout: torch.memory_format) -> bool:
    """With nothing to add, eager keeps the strides. A width such as `-n % 8` is asked only if that would show."""
    if all(surely_le(width, 0) for width in pad):
        return True
    return not identical(a.strides, format_strides(a, layout)) and all(width <= 0 for width in pad)


@ref("constant_pad_nd")
def constant_pad_nd(input: Value, pad: Sequence[int], value: Operand = 0) -> Value:
    """`input` with a number all round its last dims."""
    kept, widths = input, [(0, 0)] * input.ndim
    for dim, (before, after) in widths_by_dim(input, pad).items():
        (start, low), (cut, high) = _cut_or_added(before), _cut_or_added(after)
        if start + cut > input.shape[dim]:
            raise RuntimeError(f"padding {before} and {after} cuts off more than the {input.shape[dim]} of dim {dim}")
        if not identical((start, cut), (0, 0)):
            kept = prims.slice_in_dim(kept, dim, start, input.shape[dim] - cut, 1)
        widths[dim] = (low, high)
    if _is_only_copied(kept, pad, suggested_format(input)):
        if is_symbolic(pad):  # whether `kept` has gaps may change, and the order of its dims does not
            return prims.clone(kept, elementwise_strides(kept.shape, (kept.strides,)))
        return prims.clone(kept, format_strides(kept, None))
    if isinstance(value, Value):
        padded = prims.pad(kept, tuple(widths), 0)
        inside = prims.pad(filled(kept.shape, True, torch.bool, kept.device), tuple(widths), False)
        padded = prims.where(inside, padded, filled(padded.shape, value, kept.dtype, kept.device))
    else:
        padded = prims.pad(kept, tuple(widths), fitted(value, kept.dtype))
    return with_format(padded, suggested_format(input))


def _reflected(position: Value, length: int) -> Value:
    return prims.sub(length - 1, prims.abs(prims.sub(length - 1, prims.abs(position))))


def _replicated(position: Value, length: int) -> Value:
    return clamped(position, 0, length - 1)


def _circular(position: Value, length: int) -> Value:
    return prims.fmod(prims.add(position, length), length)


def _sources(source: Callable[[Value, int], Value], rank: int, a: Value, pad: Sequence[int]) -> dict[int, Value]:
    """For each padded dim, the position in `a` of each position of the result."""
    if len(pad) != 2 * rank:
        raise RuntimeError(f"padding size is expected to be {2 * rank}, but got: {len(pad)}")
    if a.ndim not in (rank + 1, rank + 2) or 0 in a.shape[-rank - 1 :]:
        raise RuntimeError(
            f"Expected {rank + 1}D or {rank + 2}D (batch mode) tensor with possibly 0 batch size and other "
            f"non-zero dimensions for input, but got: {list(a.shape)}"
        )
    sources = {}
    for dim, (before, after) in widths_by_dim(a, pad).items():
        n = a.shape[dim]
        widest = n - 1 if source is _reflected else n if source is _circular else max(before, after)
        if max(before, after) > widest:
            raise RuntimeError(f"padding ({before}, {after}) is too wide for dimension {dim} of input {list(a.shape)}")
        if before + n + after < (source is not _circular):
            raise RuntimeError(f"dimension {dim} of input {list(a.shape)} is too small for padding ({before}, {after})")
        if before or after:
            position = prims.iota(before + n + after, a.device)
            if source is _circular:  # it wraps round what negative widths have left
                start, n = max(-before, 0), max(n + min(before, 0) + min(after, 0), 1)
                sources[dim] = affine(source(affine(position, 1, -max(before, 0) % n - n), n), 1, start)
            else:
                sources[dim] = source(affine(position, 1, -before), n)
    return sources


def _pad(source: Callable[[Value, int], Value], rank: int, a: Value, pad: Sequence[int]) -> Value:
    return in_cpu_format(remap(a, _sources(source, rank, a, pad)), a)


def pad_by_mode(a: Value, pad: Sequence[int], mode: str) -> Value:
    """Pads by "reflect", "replicate" or "circular"."""
    rank = len(pad) // 2
    modes = {"reflect": _reflected, "replicate": _replicated, "circular": _circular}
    if mode not in modes:
        raise NotImplementedError(f"Unrecognised padding mode {mode}")
    if mode == "circular":
        return remap(a, _sources(_circular, rank, a, pad))
    if not 1 <= rank <= 3 or a.ndim - rank not in (1, 2):
        raise NotImplementedError(f"Padding size {len(pad)} is not supported for {a.ndim}D input tensor.")
    return _pad(modes[mode], rank, a, pad)


def _fold_reflection(grad: Value, dim: int, before: int, after: int) -> Value:
    n = grad.shape[dim] - before - after
    total = prims.slice_in_dim(grad, dim, before, before + n, 1)
    for start, width, place in ((0, before, 1), (before + n, after, n - 1 - after)):
        if width:
            mirrored = flip(prims.slice_in_dim(grad, dim, start, start + width, 1), dim)
            total = prims.add(total, pad_dim(mirrored, dim, place, n - place - width))
    return total


def _pad_backward(source: Callable[[Value, int], Value], rank: int, grad: Value, a: Value, pad: Sequence[int]) -> Value:
    sources = _sources(source, rank, a, pad)
    expected = tuple([sources[dim].shape[0] if dim in sources else n for dim, n in enumerate(a.shape)])
    if grad.shape != expected:
        raise RuntimeError(f"grad_output has shape {list(grad.shape)}, but the padded input has {list(expected)}")
    if source is not _reflected or min(pad) < 0 or not sources:
        return in_cpu_format(unmap(grad, sources, a.shape), a)
    total = widen(grad)
    for dim, widths in widths_by_dim(a, pad).items():
        total = _fold_reflection(total, dim, *widths)
    return in_cpu_format(demote(total, grad.dtype), a)


for _rank in (1, 2, 3):
    for _name, _source in (("reflection", _reflected), ("replication", _replicated)):
        implements(f"{_name}_pad{_rank}d")(partial(_pad, _source, _rank))
        implements(f"{_name}_pad{_rank}d_backward")(partial(_pad_backward, _source, _rank))
