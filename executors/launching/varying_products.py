"""Computes a matrix product whose sides change from call to call, without cuBLAS choosing a kernel for each shape.

For half precision on an H100, a choice takes the host a quarter of a millisecond, and loading a new kernel takes
several. So the sides that vary are rounded up, and all shapes that round alike share the rounded one's kernel. Which
kernel a shape gets does not depend on earlier calls.
"""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import torch

from executors import events
from executors.cache import BoundedCache
from executors.launching.executable import Varying
from executors.runtime import cublas
from executors.runtime.cublas import Matrix, Multiplier, Product
from executors.target import Target
from executors.torch_hooks import address_of, matmul_is_ordinary

# The multiply-adds, for each multiprocessor, that rounding may add to all of a run's products of one shape. An H100
# does so many in a fifth of a millisecond.
_SLACK = 5e8
_LEAST_STEP = 16
_ALIGNED = cublas.ALIGNMENT // 2  # elements. The kernels for less round before they add a bias
_LEAST_CAPABILITY = (9, 0)  # of the GPUs for which cuBLAS has so many kernels


def _matrix(tensor: torch.Tensor) -> Matrix:
    (rows, columns), (down, across) = tensor.shape, tensor.stride()
    matrix = Matrix(rows, columns, down, False) if across == 1 else Matrix(columns, rows, across, True)
    is_plain = 1 in (down, across) and matrix.lines > 1 and matrix.step >= matrix.length > 0
    if not is_plain or matrix.length % _ALIGNED or matrix.step % _ALIGNED:
        raise cublas.Refused("an operand is not made of several aligned rows or columns")
    return matrix


def _dense(rows: int, columns: int, transposed: bool) -> Matrix:
    return Matrix(columns, rows, rows, True) if transposed else Matrix(rows, columns, columns, False)


def rounded(product: Product, varying: Varying, multiprocessors: int) -> Product:
    """A side grows to a multiple of a power of two, by half of itself at most."""
    sides = (*product.left.shape, product.right.shape[1])
    slack = _SLACK * multiprocessors / (varying.uses * prod(sides))
    steps = [max(1 << int(side * min(slack, 0.5)).bit_length() >> 1, _LEAST_STEP) for side in sides]
    m, k, n = (side + -side % step if varies else side for side, step, varies in zip(sides, steps, varying.sides))
    return product._replace(left=_dense(m, k, product.left.transposed), right=_dense(k, n, product.right.transposed))


def _multiplier(varying: Varying, target: Target, operands: tuple[torch.Tensor, ...]) -> Multiplier | None:
    *bias, left, right = operands
    try:
        product, index = Product(_matrix(left), _matrix(right), left.dtype, bool(bias)), target.device.index
        if right.shape[1] % _ALIGNED:
            raise cublas.Refused("the result's rows are not aligned")
        choice = cublas.choose_kernel(rounded(product, varying, target.properties.multiprocessors), index)
        return Multiplier(product, index, choice)
    except cublas.Refused as refusal:
        events.log.debug("PyTorch multiplies %s by %s: %s", left.shape, right.shape, refusal)
        return None


@lru_cache(maxsize=64)
def varying_product(varying: Varying, target: Target, plain: Any) -> Callable[..., torch.Tensor]:
    """A function in the place of `plain`, which is `torch.mm`, or `torch.addmm` with a contiguous row to add."""
    if target.properties.capability < _LEAST_CAPABILITY:
        return plain
    empty, current_stream, dtype = target.empty, target.stream, varying.dtype
    multipliers = BoundedCache(2048)  # by the operands' layouts; None where PyTorch has to compute it

    def multiply(*operands: torch.Tensor) -> torch.Tensor:
        left, right = operands[-2:]
        key = (left.shape, right.shape, left.stride(), right.stride())
        if (multiplier := multipliers.get(key, key)) is key:
            multiplier = multipliers.store(key, _multiplier(varying, target, operands))
        a, b, bias = address_of(left), address_of(right), address_of(operands[0]) if len(operands) == 3 else 0
        if multiplier is None or (a | b | bias) % cublas.ALIGNMENT or not matmul_is_ordinary():
            return plain(*operands)
        columns, nbytes = key[1][1], multiplier.workspace_bytes
        result = empty((key[0][0], columns), (columns, 1), dtype)
        workspace = empty((nbytes,), (1,), torch.uint8) if nbytes else result
        launched = multiplier.run(a, b, bias, address_of(result), address_of(workspace), current_stream())
        return result if launched else plain(*operands)

    return multiply
