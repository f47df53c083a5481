"""Sums of products over labelled dims. Operands are aligned to one order of dims, then multiplied left to right."""

import re
from collections.abc import Sequence
from typing import Any

import prims
from refs.core.registry import implements, ref
from refs.core.shapes import broadcast_shape, canonical_dims
from refs.core.value import Value
from refs.library.products import bmm
from refs.reductions import sum
from refs.reductions.dims import contiguous, extent, reshaped

Label = str | int  # a letter, or a dim under the ellipsis, counted back from its end


def _summed(a: Value, dims: Sequence[int]) -> Value:
    dims = [dim for dim in dims if a.shape[dim] != 1]
    return sum(a, dims, True, dtype=a.dtype) if dims else a


def _sum_product(a: Value, b: Value, dims: Sequence[int]) -> Value:
    """`(a * b).sum(dims, keepdim=True)` as a batch of matrix products."""
    inner = tuple([dim for dim in dims if a.shape[dim] != 1 and b.shape[dim] != 1])
    a, b = (_summed(x, [dim for dim in dims if dim not in inner]) for x in (a, b))
    if not inner:
        return a * b
    shape = [1 if dim in inner else n for dim, n in enumerate(broadcast_shape(a.shape, b.shape))]
    outer = [dim for dim in range(a.ndim) if dim not in inner]
    rows = tuple([dim for dim in outer if b.shape[dim] == 1])
    columns = tuple([dim for dim in outer if a.shape[dim] == 1 and dim not in rows])
    batch = tuple([dim for dim in outer if dim not in rows + columns])
    left = reshaped(prims.transpose(a, batch + rows + inner + columns), [extent(a, d) for d in (batch, rows, inner)])
    right = prims.transpose(b, batch + inner + columns + rows)
    product = bmm(left, reshaped(right, [extent(b, d) for d in (batch, inner, columns)]))
    order = batch + rows + columns + inner
    return prims.transpose(reshaped(product, [shape[dim] for dim in order]), tuple(map(order.index, range(a.ndim))))


def _contract(operands: Sequence[Value], dims: Sequence[int]) -> Value:
    """The product of operands of one rank, summed over `dims`: each as soon as no later operand has it."""
    broadcast_shape(*[a.shape for a in operands])
    result = operands[0]
    for i in range(1, len(operands)):
        finished = [dim for dim in dims if all(later.shape[dim] == 1 for later in operands[i + 1 :])]
        result = _sum_product(result, operands[i], finished)
    # A lone operand that loses a dim gives a new tensor, even if that dim has one element.
    result = sum(result, list(dims), True) if len(operands) == 1 and dims else _summed(result, dims)
    return reshaped(result, [n for dim, n in enumerate(result.shape) if dim not in dims])


def _labels(term: str, ndim: int | None, hidden: int = 0) -> list[Label]:
    """A term's labels. The ellipsis takes what `ndim` leaves over, or in the output, all the `hidden` dims."""
    match = re.fullmatch(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)", term)
    if match is None:
        raise RuntimeError(f"einsum(): subscripts must be letters with at most one ellipsis, but got {term!r}")
    before, ellipsis, after = match.groups()
    hidden = hidden if ndim is None else ndim - len(before + after)
    if ndim is not None and (hidden < 0 or (hidden and not ellipsis)):
        raise RuntimeError(f"einsum(): the subscripts {term!r} do not match an operand of {ndim} dimensions")
    return [*before, *range(-hidden if ellipsis else 0, 0), *after]


def _aligned(a: Value, labels: list[Label], order: list[Label]) -> Value:
    """A view with a dim for each label in `order`. A repeated label takes a diagonal, and a missing one has size 1."""
    shape = []
    for label in order:
        dims = [dim for dim, own in enumerate(labels) if own == label]
        if any(a.shape[dim] != a.shape[dims[0]] for dim in dims):
            raise RuntimeError(f"einsum(): subscript {label} is repeated over different sizes in shape {a.shape}")
        shape.append(a.shape[dims[0]] if dims else 1)
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first, second = [dim for dim, own in enumerate(labels) if own == repeated][:2]
        a = a.diagonal(0, first, second)
        labels = [own for dim, own in enumerate(labels) if dim not in (first, second)] + [repeated]
    return reshaped(prims.transpose(a, tuple([labels.index(label) for label in order if label in labels])), shape)


@ref()
def einsum(equation: str, *operands: Any) -> Value:
    """Multiplies the operands along the dims that `equation` labels alike, and sums those not in its output."""
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], (list, tuple)) else operands
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(tensors):
        raise RuntimeError(f"einsum(): the equation has {len(terms)} operands, but {len(tensors)} were provided")
    labels = [_labels(term, a.ndim) for term, a in zip(terms, tensors)]
    every = list(dict.fromkeys(label for own in labels for label in own))
    if not arrow:
        output = "..." + "".join(sorted(c for c in every if isinstance(c, str) and inputs.count(c) == 1))
    kept = _labels(output, None, len([label for label in every if isinstance(label, int)]))
    if len(set(kept)) < len(kept) or not set(kept) <= set(every):
        raise RuntimeError(f"einsum(): each output subscript must appear once, and in an operand, but got {output!r}")
    order = kept + [label for label in every if label not in kept]
    return _contract([_aligned(a, own, order) for a, own in zip(tensors, labels)], range(len(kept), len(order)))


@implements("_trilinear")
def trilinear(
    first: Value, second: Value, third: Value, expand1: Sequence[int], expand2: Sequence[int], expand3: Sequence[int],
    sumdim: Sequence[int], unroll_dim: int = 1,
) -> Value:  # fmt: skip
    """The product of three tensors, each given new dims at its `expand` positions, summed over `sumdim`."""
    rank, operands = first.ndim + len(expand1), []
    for a, expand in ((first, expand1), (second, expand2), (third, expand3)):
        new, sizes = canonical_dims(expand, rank), iter(a.shape)
        operands.append(reshaped(a, [1 if dim in new else next(sizes) for dim in range(rank)]))
    return contiguous(_contract(operands, canonical_dims(sumdim, rank)))
