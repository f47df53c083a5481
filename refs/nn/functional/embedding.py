"""Looking up rows of a table. Gradients and bags are summed in float32 and rounded once."""

from typing import Any

import torch

import prims
from prims.sizes import equal, hint
from refs.core.mutation import assign
from refs.core.promotion import demote, to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.shapes import with_format
from refs.core.value import Value, context
from refs.movement.coordinates import coordinate, scatter_sum, wrapped
from refs.movement.gathering import bounds_as_runtime_error, long_index
from refs.movement.scattering import combined
from refs.movement.views import reshape


def across_rows(a: Value, width: int) -> Value:
    """A view with a new last dim of this width."""
    return prims.broadcast_in_dim(a, (*a.shape, width), tuple(range(a.ndim)))


def row_indices(rows: Value, width: int) -> tuple[Value, Value]:
    """The indices of all the elements in these rows of a matrix."""
    return across_rows(rows, width), coordinate((*rows.shape, width), rows.ndim, rows.device)


def occurrences(rows: Value, count: int) -> Value:
    """How often each of `count` rows is named."""
    return scatter_sum((count,), [rows], prims.full(rows.shape, 1, torch.int32, rows.device))


@implements("embedding")
def _embedding(weight: Value, indices: Value, *gradient_settings: Any) -> Value:
    if weight.ndim != 2:
        raise RuntimeError("'weight' must be 2-D")
    return prims.gather(weight, row_indices(long_index("embedding", indices, weight), weight.shape[1]))


@implements("embedding_dense_backward")
def table_gradient(grad: Value, indices: Value, count: int, padding_idx: int, scale_grad_by_freq: bool) -> Value:
    rows, width = long_index("embedding_backward", indices, grad), grad.shape[-1]
    shares = widen(grad if equal(grad.shape[:-1], rows.shape) else reshape(grad, (*rows.shape, width)))
    if scale_grad_by_freq:
        frequency = to_dtype(prims.gather(occurrences(rows, count), (rows,)), shares.dtype)
        shares = prims.div(shares, across_rows(frequency, width))
    if padding_idx >= 0:
        shares = prims.where(across_rows(prims.eq(rows, padding_idx), width), 0, shares)
    if shares.dtype is grad.dtype or not 0 < 2 * hint(rows.numel()) <= hint(count):
        return demote(scatter_sum((count, width), row_indices(rows, width), shares), grad.dtype)
    # A float32 copy of a large table would be mostly zeros. So each row is summed in the place of its last use.
    uses = prims.view(prims.iota(rows.numel(), rows.device), rows.shape)
    last = prims.scatter(prims.full((count,), -1, torch.int64, rows.device), (rows,), uses, "amax")
    sums = scatter_sum((rows.numel(), width), row_indices(prims.gather(last, (rows,)), width), shares)
    found = prims.gather(sums, row_indices(prims.maximum(last, 0), width))
    return demote(prims.where(across_rows(prims.le(0, last), width), found, 0), grad.dtype)


@implements("embedding_renorm")
def _renormalised(weight: Value, indices: Value, max_norm: float, norm_type: float) -> Value:
    if weight.ndim != 2:
        raise RuntimeError("'weight' must be 2-D")
    rows = wrapped(reshape(long_index("embedding_renorm_", indices, weight), indices.numel()), weight.shape[0])
    places = row_indices(rows, weight.shape[1])
    used = widen(prims.gather(weight, places))
    norm = used.norm(norm_type, 1)
    scale = prims.where(prims.lt(max_norm, norm), prims.div(max_norm, prims.add(norm, 1e-7)), 1)
    if weight.device.type == "cuda":  # where eager rounds the factor too
        scale = widen(to_dtype(scale, weight.dtype))
    return combined(weight, places, demote(prims.mul(used, across_rows(scale, weight.shape[1])), weight.dtype), "set")


def renormalise(weight: Value, indices: Value, max_norm: float | None, norm_type: float) -> None:
    if max_norm is not None:
        with torch.no_grad():
            assign(weight, _renormalised(weight, indices, max_norm, norm_type))


@ref(method=False)
def embedding(
    input: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    """The rows of `weight` that `input` names. With `max_norm`, longer rows are first shortened in place."""
    if padding_idx is not None and not -weight.shape[0] <= padding_idx < weight.shape[0]:
        raise AssertionError("Padding_idx must be within num_embeddings")
    renormalise(weight, input, max_norm, norm_type)
    return _embedding(weight, input)


@ref("one_hot.default", method=False)
def one_hot(input: Value, num_classes: int = -1) -> Value:
    """A new last dim that is 1 at each element's class and 0 elsewhere. By default the largest class decides."""
    if input.dtype is not torch.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    if num_classes == -1 and input.numel():
        num_classes = int(context().item(prims.amax(reshape(input, -1), (0,)))) + 1  # type: ignore[arg-type]
    if num_classes < 1:
        raise RuntimeError(f"one_hot needs a positive number of classes, but has {num_classes}")
    with bounds_as_runtime_error("one_hot"):
        checked = prims.gather(prims.iota(num_classes, input.device), (input,))
    return with_format(to_dtype(prims.eq(*row_indices(checked, num_classes)), torch.int64))
