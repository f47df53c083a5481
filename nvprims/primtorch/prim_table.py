"""Each prim that nvprims operators can express, as calls of those operators on tensors."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch

import prims
from nvprims.primtorch import ops
from prims.layout import Shape, same_strides
from prims.prim import Prim

_SAME_NAME = [
    "abs", "acos", "add", "asin", "atan", "atan2", "atanh", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "broadcast_in_dim", "ceil", "convert_element_type", "cos", "cosh", "div", "eq", "erf", "erfc",
    "exp", "expm1", "floor", "fmod", "le", "lgamma", "log", "log10", "log1p", "log2", "lt", "mul", "ne", "neg",
    "pow", "round", "rsqrt", "sin", "sinh", "sqrt", "sub", "tan", "tanh", "transpose", "trunc", "where", "sum",
    "amax", "amin",
]  # fmt: skip


def lay_out(a: torch.Tensor, strides: Shape) -> torch.Tensor:
    """`a` itself if it has these dense strides, else a copy that has."""
    return a if same_strides(a.shape, a.stride(), strides) else _clone(a, strides)


def _clone(a: torch.Tensor, strides: Shape) -> torch.Tensor:
    order = sorted(range(a.ndim), key=lambda dim: -strides[dim])
    if order == sorted(order):
        return ops.clone(a, memory_format=torch.contiguous_format)
    copy = ops.clone(ops.transpose(a, order), memory_format=torch.contiguous_format)
    return ops.transpose(copy, [order.index(dim) for dim in range(a.ndim)])


def _extreme(wins: Any) -> Callable[[Any, Any], torch.Tensor]:
    def choose(a: Any, b: Any) -> torch.Tensor:
        if not isinstance(a, torch.Tensor):
            a, b = b, a
        condition = wins(a, b)
        if a.is_floating_point():
            condition = ops.bitwise_or(condition, ops.ne(a, a))  # NaN wins
        return ops.where(condition, a, b)

    return choose


def _sum_exp(a: torch.Tensor, dims: Shape) -> torch.Tensor:
    peak = ops.amax(a, dims)
    kept = [dim for dim in range(a.ndim) if dim not in dims]
    return ops.sum(ops.exp(ops.sub(a, ops.broadcast_in_dim(peak, a.shape, kept))), dims)


def _fma(a: Any, b: Any, c: Any) -> torch.Tensor:
    return ops.add(ops.mul(a, b) if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor) else a * b, c)


AS_NVPRIMS: dict[Prim, Callable[..., torch.Tensor]] = {
    **{getattr(prims, name): getattr(ops, name) for name in _SAME_NAME},
    prims.clone: _clone,
    prims.demote: ops.convert_element_type,
    prims.exp2: lambda a: ops.pow(2.0, a),
    prims.fma: _fma,
    prims.full: lambda shape, value, dtype, device: ops.full(shape, value, dtype=dtype, device=device),
    prims.maximum: _extreme(ops.ge),
    prims.mean: lambda a, dims: ops.div(ops.sum(a, dims), prod(a.shape[dim] for dim in dims)),
    prims.minimum: _extreme(ops.le),
    prims.sigmoid: lambda a: ops.reciprocal(ops.add(ops.exp(ops.neg(a)), 1)),
    prims.sum_exp: _sum_exp,
    prims.var: lambda a, dims: ops.var(a, dims, correction=0),
    prims.view: lambda a, shape, units=(): ops.view(a, a.shape, shape),
}
