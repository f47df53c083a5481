"""Rearranging images without computing on them: padding, shuffling, and cutting into patches and back."""

from collections.abc import Sequence
from math import prod

import torch

import prims
from prims.layout import Shape
from refs.core.registry import ref
from refs.core.shapes import with_format
from refs.core.value import Operand, Value
from refs.movement.copies import contiguous_copy
from refs.movement.padding import constant_pad_nd, pad_by_mode, widths_by_dim
from refs.movement.rearranging import in_cpu_format
from refs.movement.views import reshape
from refs.movement.windows import Window, folded, unfolded
from refs.nn.functional.pooling import Ints, per_dim


@ref(method=False)
def pad(input: Value, pad: Sequence[int], mode: str = "constant", value: Operand | None = None) -> Value:
    """Pads the last dims, by pairs of widths from the last backwards: constant, reflect, replicate or circular."""
    if mode == "constant":
        return constant_pad_nd(input, pad, 0 if value is None else value)
    widths_by_dim(input, pad)
    if isinstance(value, Value) or value:
        raise RuntimeError(f'Padding mode "{mode}" doesn\'t take in value argument')
    return pad_by_mode(input, pad, mode)


def _regrouped(a: Value, keep: int, parts: Shape, order: Shape, shape: Shape) -> Value:
    """All but the first `keep` dims are split into `parts`, reordered and merged into `shape`."""
    split = reshape(a, (*a.shape[:keep], *parts))
    moved = prims.transpose(split, (*range(keep), *[keep + dim for dim in order]))
    return in_cpu_format(prims.view(contiguous_copy(moved), (*a.shape[:keep], *shape)), a)


def _check_shuffle(name: str, a: Value, factor: int) -> Shape:
    if a.ndim < 3 or factor <= 0:
        raise RuntimeError(f"{name} expects at least 3 dimensions and a positive factor, got {a.ndim} and {factor}")
    return a.shape[-3:]


@ref("pixel_shuffle", method=False)
def pixel_shuffle(input: Value, upscale_factor: int) -> Value:
    """Turns each `r * r` channels into an `r` by `r` block of pixels."""
    (channels, height, width), r = _check_shuffle("pixel_shuffle", input, upscale_factor), upscale_factor
    if channels % (r * r):
        raise RuntimeError(f"pixel_shuffle expects the {channels} channels to be divisible by {r * r}")
    left = channels // (r * r)
    return _regrouped(
        input, input.ndim - 3, (left, r, r, height, width), (0, 3, 1, 4, 2), (left, height * r, width * r)
    )


@ref("pixel_unshuffle", method=False)
def pixel_unshuffle(input: Value, downscale_factor: int) -> Value:
    """The inverse of `pixel_shuffle`."""
    (channels, height, width), r = _check_shuffle("pixel_unshuffle", input, downscale_factor), downscale_factor
    if height % r or width % r:
        raise RuntimeError(f"pixel_unshuffle expects height {height} and width {width} to be divisible by {r}")
    rows, columns = height // r, width // r
    parts = (channels, rows, r, columns, r)
    return _regrouped(input, input.ndim - 3, parts, (0, 2, 4, 1, 3), (channels * r * r, rows, columns))


@ref("channel_shuffle", "native_channel_shuffle", method=False)
def channel_shuffle(input: Value, groups: int) -> Value:
    """Interleaves the channels of `groups` equal groups."""
    _check_shuffle("channel_shuffle", input, groups)
    channels, *rest = input.shape[1:]
    if channels % groups:
        raise RuntimeError(f"Number of channels must be divisible by groups. Got {channels} and {groups} groups.")
    return _regrouped(input, 1, (groups, channels // groups, *rest), (1, 0, *range(2, input.ndim)), input.shape[1:])


def _patches(first: int, image: Shape, size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> list[Window]:
    given = {"kernel_size": size, "stride": stride, "padding": padding, "dilation": dilation}
    windows = []
    for dim, length, k, s, p, d in zip((first, first + 1), image, *[per_dim(*item, 2) for item in given.items()]):
        if min(k, s, d) <= 0 or p < 0:
            raise RuntimeError(f"padding should be non-negative and the others greater than zero, but got {given}")
        number = (length + 2 * p - d * (k - 1) - 1) // s + 1
        if number < 1:
            raise RuntimeError(f"Given an image of size {list(image)} and {given}, no sliding block fits")
        windows.append(Window(dim, length, number, k, s, p, d))
    return windows


def _check_patches(a: Value, rank: int) -> None:
    if a.ndim not in (rank, rank + 1) or 0 in a.shape[-rank:]:
        raise RuntimeError(f"Expected {rank}D or {rank + 1}D input, empty only in its batch, but got {list(a.shape)}")
    if not (a.dtype.is_floating_point or a.dtype.is_complex or a.dtype is torch.bool):
        raise NotImplementedError(f"sliding blocks are not implemented for {a.dtype}")


def _taps_first(first: int) -> Shape:
    """The permutation that exchanges the two dims that count windows with the two that run through taps."""
    return (*range(first), first + 2, first + 3, first, first + 1)


@ref("im2col", method=False)
def unfold(input: Value, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> Value:
    """Each sliding block of an image, with all its channels, as a column."""
    _check_patches(input, 3)
    first = input.ndim - 2
    windows = _patches(first, input.shape[-2:], kernel_size, dilation, padding, stride)
    columns = contiguous_copy(prims.transpose(unfolded(input, windows, 0), _taps_first(first)))
    return prims.view(columns, (*input.shape[:-3], prod(columns.shape[-5:-2]), prod(columns.shape[-2:])))


@ref("col2im", method=False)
def fold(
    input: Value, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Value:
    """The image that is the sum of the sliding blocks in the columns."""
    _check_patches(input, 2)
    first = input.ndim - 1
    windows = _patches(first, per_dim("output_size", output_size, 2), kernel_size, dilation, padding, stride)
    taps, numbers = [w.size for w in windows], [w.number for w in windows]
    if input.shape[-2] % prod(taps) or input.shape[-1] != prod(numbers):
        raise RuntimeError(f"Expected {prod(numbers)} columns of blocks of size {taps}, but got {list(input.shape)}")
    blocks = prims.view(input, (*input.shape[:-2], input.shape[-2] // prod(taps), *taps, *numbers))
    return with_format(folded(prims.transpose(blocks, _taps_first(first)), windows))
