"""Views, factories, joining, padding and indexing: the refs that move elements without computing on them."""

from refs.movement.factories import (
    empty,
    empty_like,
    empty_permuted,
    empty_strided,
    full,
    full_like,
    new_empty,
    new_empty_strided,
    new_full,
    new_ones,
    new_zeros,
    ones,
    ones_like,
    scalar_tensor,
    zeros,
    zeros_like,
)
from refs.movement.joining import block_diag, cat, column_stack, dstack, hstack, stack, vstack
from refs.movement.ranges import arange, eye, linspace, logspace, tril_indices, triu_indices
from refs.movement.reshaping import (
    T,
    atleast_1d,
    atleast_2d,
    atleast_3d,
    broadcast_shapes,
    broadcast_tensors,
    broadcast_to,
    expand_as,
    flatten,
    meshgrid,
    movedim,
    ravel,
    reshape_as,
    swap_axes,
    unflatten,
    view_as,
)
from refs.movement.splitting import chunk, dsplit, hsplit, split, split_with_sizes, tensor_split, unbind, vsplit
from refs.movement.views import (
    alias,
    as_strided,
    contiguous,
    diagonal,
    expand,
    narrow,
    permute,
    reshape,
    select,
    squeeze,
    t,
    transpose,
    unfold,
    unsqueeze,
    view,
    view_as_complex,
    view_as_real,
)

__all__ = [
    "T", "alias", "arange", "as_strided", "atleast_1d", "atleast_2d", "atleast_3d", "block_diag", "broadcast_shapes",
    "broadcast_tensors", "broadcast_to", "cat", "chunk", "column_stack", "contiguous", "diagonal", "dsplit", "dstack",
    "empty", "empty_like", "empty_permuted", "empty_strided", "expand", "expand_as", "eye", "flatten", "full",
    "full_like", "hsplit", "hstack", "linspace", "logspace", "meshgrid", "movedim", "narrow", "new_empty",
    "new_empty_strided", "new_full", "new_ones", "new_zeros", "ones", "ones_like", "permute", "ravel", "reshape",
    "reshape_as", "scalar_tensor", "select", "split", "split_with_sizes", "squeeze", "stack", "swap_axes", "t",
    "tensor_split", "transpose", "tril_indices", "triu_indices", "unbind", "unflatten", "unfold", "unsqueeze", "view",
    "view_as", "view_as_complex", "view_as_real", "vsplit", "vstack", "zeros", "zeros_like",
]  # fmt: skip
