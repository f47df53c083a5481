"""The layers that are matrix products: linear, bilinear, convolution and attention."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

import prims
from prims.elementwise import category
from refs.core.promotion import demote, widen
from refs.core.registry import ref
from refs.core.value import REFS, Value
from refs.library.contractions import einsum
from refs.library.convolutions import convolution
from refs.library.products import addmm, folded, matmul
from refs.nn.functional.dropout import dropout
from refs.pointwise import where
from refs.reductions.dims import contiguous, reshaped
from refs.reductions.exponentials import safe_softmax

Sizes: TypeAlias = int | Sequence[int]


@ref("linear", out=True, method=False)
def linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    """`input @ weight.T + bias`."""
    if bias is not None and bias.ndim == 1 and weight.ndim == 2 and input.ndim and (rows := folded(input)) is not None:
        return reshaped(addmm(bias, rows, weight.t()), (*input.shape[:-1], weight.shape[0]))
    product = matmul(input, weight.t())
    return product if bias is None else product + bias


@ref(method=False)
def bilinear(input1: Value, input2: Value, weight: Value, bias: Value | None = None) -> Value:
    """`input1 @ weight[k] @ input2 + bias[k]` for each output feature `k`."""
    if input1.shape[:-1] != input2.shape[:-1] or weight.shape[1:] != input1.shape[-1:] + input2.shape[-1:]:
        raise RuntimeError(f"bilinear: inputs {input1.shape} and {input2.shape} do not fit the weight {weight.shape}")
    product = contiguous(einsum("...i,kij,...j->...k", input1, weight, input2))
    return product if bias is None else product + bias


def _convolve(
    rank: int, input: Value, weight: Value, bias: Value | None, stride: Sizes, padding: Sizes | str, dilation: Sizes,
    groups: int, output_padding: Sizes | None = None,
) -> Value:  # fmt: skip
    """An output padding makes the convolution a transposed one."""

    def each(sizes: Sizes) -> tuple[int, ...]:
        given = (sizes,) if isinstance(sizes, int) else tuple(sizes)
        return given * rank if len(given) == 1 else given

    if input.ndim == rank + 1:
        batch = input.unsqueeze(0)
        return _convolve(rank, batch, weight, bias, stride, padding, dilation, groups, output_padding).squeeze(0)
    if input.ndim != rank + 2:
        raise RuntimeError(f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input, but got {input.shape}")
    if bias is not None and category(bias.dtype) != category(input.dtype):
        raise RuntimeError(f"Input type ({input.dtype}) and bias type ({bias.dtype}) should be the same")
    if input.dtype.is_complex:
        a, b, c, d = input.real(), input.imag(), weight.real(), weight.imag()
        real, both = (None, None) if bias is None else (bias.real(), bias.real() + bias.imag())
        ac, bd, whole = (  # Gauss's three products, which round as eager's do
            _convolve(rank, *operands, stride, padding, dilation, groups, output_padding)
            for operands in ((a, c, real), (b, d, None), (a + b, c + d, both))
        )
        return REFS["complex"](ac - bd, whole - ac - bd)
    if padding == "same":
        if set(each(stride)) != {1}:
            raise RuntimeError("padding='same' is not supported for strided convolutions")
        totals = [step * (size - 1) for step, size in zip(each(dilation), weight.shape[2:])]
        if any(total % 2 for total in totals):
            input = prims.pad(input, ((0, 0), (0, 0), *[(0, total % 2) for total in totals]), 0)
        padding = [total // 2 for total in totals]
    elif isinstance(padding, str):
        if padding != "valid":
            raise RuntimeError(f"Invalid padding string: {padding!r}; use 'valid' or 'same'")
        padding = 0
    geometry = each(stride), each(padding), each(dilation), output_padding is not None, each(output_padding or 0)
    return convolution(input, weight, bias, *geometry, groups)


@ref(method=False)
def conv1d(
    input: Value, weight: Value, bias: Value | None = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Value:  # fmt: skip
    """The cross-correlation of `input` with the filters in `weight`, over one dim."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


@ref(method=False)
def conv2d(
    input: Value, weight: Value, bias: Value | None = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Value:  # fmt: skip
    """The cross-correlation of `input` with the filters in `weight`, over two dims."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


@ref(method=False)
def conv3d(
    input: Value, weight: Value, bias: Value | None = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1,
) -> Value:  # fmt: skip
    """The cross-correlation of `input` with the filters in `weight`, over three dims."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


@ref(method=False)
def conv_transpose1d(
    input: Value, weight: Value, bias: Value | None = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Value:  # fmt: skip
    """The transpose of `conv1d`, which is its gradient for the input."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups, output_padding)


@ref(method=False)
def conv_transpose2d(
    input: Value, weight: Value, bias: Value | None = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Value:  # fmt: skip
    """The transpose of `conv2d`, which is its gradient for the input."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups, output_padding)


@ref(method=False)
def conv_transpose3d(
    input: Value, weight: Value, bias: Value | None = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
) -> Value:  # fmt: skip
    """The transpose of `conv3d`, which is its gradient for the input."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups, output_padding)


@ref(method=False)
def scaled_dot_product_attention(
    query: Value, key: Value, value: Value, attn_mask: Value | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Value:  # fmt: skip
    """`softmax(query @ key.T * scale + mask) @ value`. A query that may see no key gives zeros.

    This is the definition. A traced torch call keeps the fused kernel that PyTorch picks for it.
    """
    if not query.dtype is key.dtype is value.dtype or min(query.ndim, key.ndim, value.ndim) < 2:
        raise RuntimeError(f"attention needs matrices of one dtype, but got {query}, {key} and {value}")
    if enable_gqa:
        key, value = (_for_each_head(a, query.shape[-3]) for a in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1] or 1)
    scores = matmul(widen(query), widen(key).transpose(-1, -2)) * scale
    if is_causal:
        if attn_mask is not None:
            raise RuntimeError("Explicit attn_mask should not be set when is_causal=True")
        rows, columns = (prims.iota(n, query.device) for n in scores.shape[-2:])
        attn_mask = columns <= rows.unsqueeze(1)
    if attn_mask is not None:
        scores = where(attn_mask, scores, -math.inf) if attn_mask.dtype is torch.bool else scores + attn_mask
    weights = safe_softmax(scores, -1)
    if dropout_p:
        weights = dropout(weights, dropout_p)
    return demote(matmul(weights, widen(value)), query.dtype)


def _for_each_head(a: Value, heads: int) -> Value:
    """Keys or values that several heads share, repeated for each."""
    *batch, groups, rows, columns = a.shape
    if heads % groups:
        raise RuntimeError(f"the {groups} heads of key and value must divide the {heads} heads of the query")
    repeated = a.unsqueeze(-3).expand(*batch, groups, heads // groups, rows, columns)
    return reshaped(repeated, (*batch, heads, rows, columns))
