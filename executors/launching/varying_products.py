"""Computes a matrix product whose sides change from call to call, without cuBLAS choosing a kernel for each shape.

For half precision on an H100, a choice takes the host a quarter of a millisecond, and loading a new kernel takes
several. So the sides that vary are rounded up, and all shapes that round alike share the rounded one's kernel. Which
kernel a shape gets does not depend on earlier calls.
"""

from collections.abc import Callable
from functools import lru_cache
from math import prod

import torch

from executors import events
from executors.cache import BoundedCache
from executors.launching.executable import Varying
from executors.runtime import cublas
from executors.runtime.cublas import Matrix, Multiplier, Product
from executors.target import Target
from executors.torch_hooks import address_of

# The multiply-adds, for each multiprocessor, that rounding may add to all of a run's products of one shape. An H100
# does so many in a fifth of a millisecond.
_SLACK = 5e8
_LEAST_STEP = 16
_ALIGNED = cublas.ALIGNMENT // 2  # elements. The kernels for less round before they add a bias

Layouts = tuple[int, ...]  # the shape and then the strides, of the left operand and then of the right


def shares_kernels(target: Target) -> bool:
    """The cost of a choice is known only for the family of kernels that cuBLAS has from the H100 on."""
    return target.device.type == "cuda" and target.properties.capability >= (9, 0)


def _matrix(rows: int, columns: int, down: int, across: int) -> Matrix:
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


def _multiplier(varying: Varying, target: Target, layouts: Layouts) -> Multiplier | None:
    try:
        left, right, index = _matrix(*layouts[:4]), _matrix(*layouts[4:]), target.device.index
        if right.shape[1] % _ALIGNED:
            raise cublas.Refused("the result's rows are not aligned")
        product = Product(left, right, varying.dtype, varying.has_bias)
        choice = cublas.choose_kernel(rounded(product, varying, target.properties.multiprocessors), index)
        return Multiplier(product, index, choice)
    except cublas.Refused as refusal:
        events.log.debug("PyTorch multiplies the matrices of layouts %s: %s", layouts, refusal)
        return None


@lru_cache(maxsize=64)
def varying_product(varying: Varying, target: Target) -> Callable[[Layouts, int, int, int, int], torch.Tensor | None]:
    """The function takes the operands' addresses, and 0 for no bias. It gives None where PyTorch has to compute."""
    empty, dtype, multipliers = target.empty, varying.dtype, BoundedCache(2048)

    def multiply(layouts: Layouts, left: int, right: int, bias: int, stream: int) -> torch.Tensor | None:
        if (multiplier := multipliers.get(layouts, layouts)) is layouts:
            multiplier = multipliers.store(layouts, _multiplier(varying, target, layouts))
        if multiplier is None or (left | right | bias) % cublas.ALIGNMENT:
            return None
        columns, nbytes = layouts[5], multiplier.workspace_bytes
        result = empty((layouts[0], columns), (columns, 1), dtype)
        workspace = empty((nbytes,), (1,), torch.uint8) if nbytes else result
        return result if multiplier.run(left, right, bias, address_of(result), address_of(workspace), stream) else None

    return multiply
