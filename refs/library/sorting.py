"""Sorting and selecting by rank, as library calls. Where eager leaves the order of ties open, it is the library's."""

from typing import Any

import torch

import prims
from refs.core.registry import library_call, ref
from refs.core.value import Value

aten = torch.ops.aten


@ref(out=True)
def sort(input: Value, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Any:
    """The elements along `dim` in order, and where each came from. NaN is the largest."""
    results = library_call(prims.sort, aten.sort.stable, input, stable=stable, dim=dim, descending=descending)
    return torch.return_types.sort(results)


@ref(out=True)
def argsort(input: Value, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Value:
    """The indices that `sort` returns."""
    return sort(input, dim, descending, stable=stable)[1]


@ref(out=True)
def topk(input: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The `k` largest or smallest elements along `dim`, and their indices."""
    return torch.return_types.topk(library_call(prims.sort, aten.topk.default, input, k, dim, largest, sorted))
