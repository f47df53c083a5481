"""When chunks save memory, and how many rows they have."""

from dataclasses import dataclass

import torch

from executors.passes.chunking.region import Region
from prims.graph import Node
from prims.sizes import ceil_div, hint, is_symbolic


@dataclass(frozen=True)
class Limits:
    """Measured on an H100."""

    rows: int = 4096  # with fewer, adding to the weight's gradient shows in the products' time
    chunk_bytes: int = 2**28  # a smaller chunk saves little memory for its launches
    multiple: int = 128  # of rows, which fills cuBLAS's tiles
    recomputed_bytes: int = 2**31  # logits from this size on are worth a fourth product


LIMITS = Limits()


def _row_bytes(product: Node) -> int:
    return hint(product.shape[1]) * product.dtype.itemsize


def _chunk_rows(product: Node) -> int:
    return max(LIMITS.rows, LIMITS.chunk_bytes // _row_bytes(product))


def may_be_large(product: Node) -> bool:
    rows = product.shape[0]
    return is_symbolic(rows) or rows > _chunk_rows(product)


def least_rows(region: Region, recomputed: bool = False) -> int | None:
    """From how many on chunks lower the peak, for all that totals are kept in float32. None if they never do."""
    product = region.product
    result_bytes = sum(hint(node.nbytes) for node in region.results) / hint(product.shape[0])
    saved_by_row = _row_bytes(product) - 2 * result_bytes  # joining holds them twice
    if 2 * saved_by_row < _row_bytes(product):
        return None
    widened = sum(hint(node.numel) * max(torch.float32.itemsize - node.dtype.itemsize, 0) for node in region.totals)
    rows = _chunk_rows(product)
    least = max(rows + rows // 2, int((rows * _row_bytes(product) + widened) / saved_by_row))
    return max(least, LIMITS.recomputed_bytes // _row_bytes(product)) if recomputed else least


def chunk_bounds(region: Region) -> list[int] | None:
    """Where each chunk starts, and the last ends. With symbolic rows, their count holds for a factor of two."""
    rows, least, most = region.product.shape[0], least_rows(region), _chunk_rows(region.product)
    if least is None or rows < least:
        return None
    count = ceil_div(hint(rows), most)
    if is_symbolic(rows):
        count = 2
        while rows > count * most:
            count *= 2
    size = ceil_div(rows, count * LIMITS.multiple) * LIMITS.multiple
    if rows - (count - 1) * size < 2:  # many chunks that round up leave nothing for the last
        size = rows // (count * LIMITS.multiple) * LIMITS.multiple
    return [*(k * size for k in range(count)), rows]
