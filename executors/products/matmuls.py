"""Reads a library call as a product of a few rows with a weight, if it is one."""

from dataclasses import dataclass

import torch

import prims
from prims.graph import Node
from prims.sizes import is_symbolic

aten = torch.ops.aten
MAX_ROWS = 16
_OPERATORS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Fewer weights take no longer than a launch by any method, so their kernel would not repay its compile.
_LEAST_WEIGHTS = 2**14
_LEAST_SIDE = 32  # with a shorter one, most lanes or most multiprocessors would have nothing to do


@dataclass(frozen=True)
class Matmul:
    """`beta * bias + alpha * rows @ weight` for each of `batch` matrices. If `flipped`, it is `weight @ rows`.

    There are `count` rows, each as long as `depth`, and the weight has `width` columns.
    """

    rows: Node
    weight: Node
    bias: Node | None
    alpha: float
    beta: float
    flipped: bool
    batch: int
    count: int
    depth: int
    width: int


def as_matmul(call: Node) -> Matmul | None:
    if call.prim is not prims.matmul or call.args[0] not in _OPERATORS:
        return None
    _, (*bias, left, right), keywords = call.args
    if is_symbolic((left.spec, right.spec, keywords)) or left.dtype not in _DTYPES:
        return None
    (*batch, height, depth), width = left.shape, right.shape[-1]
    flipped = width < height
    rows, weight, count, width = (right, left, width, height) if flipped else (left, right, height, width)
    if not 0 < count <= MAX_ROWS or weight.numel < _LEAST_WEIGHTS or min(depth, width) < _LEAST_SIDE:
        return None
    alpha, beta = (dict(keywords).get(name, 1) for name in ("alpha", "beta"))
    if not all(type(factor) in (int, float) for factor in (alpha, beta)) or alpha == 0:
        return None
    added = bias[0] if bias and beta != 0 else None  # with a zero beta, NaN in the bias does not spread
    return Matmul(rows, weight, added, alpha, beta, flipped, batch[0] if batch else 1, count, depth, width)
