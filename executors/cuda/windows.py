"""Reads a vector whose elements are near one another but not in a row: every second, each twice, or shifted by one.

It loads the aligned windows that hold them, and picks each element by a constant, which costs no instruction.
"""

from executors.cuda.scope import Scope, vector_type
from executors.lowering.index import ZERO, Axis, Index
from executors.lowering.terms import Term, loaded_terms
from prims.layout import span


def read_windows(load: Term, lane: Axis, scope: Scope) -> str | None:
    """C++ for the vector, or None unless the windows are few and surely inside the tensor. No mask is needed then."""
    buffer, index = load.detail, load.index
    if lane.extent < 4 or loaded_terms(index):
        return None
    placed = scope.place(index)
    addresses = [placed.replace({lane: ZERO + i}) for i in range(lane.extent)]
    base = Index(addresses[0].terms)
    if any(address.terms != base.terms for address in addresses):
        return None
    width = scope.writer.width(buffer, base, 16 // buffer.dtype.itemsize)
    starts = sorted({address.constant // width * width for address in addresses})
    whole = span(buffer.shape, buffer.spec.strides) // width * width
    if index.is_affine or load.mask:
        inside = index.low >= 0 and index.high < whole
    else:  # the bounds of a remainder are too loose to tell
        inside = whole == span(buffer.shape, buffer.spec.strides)
    if not inside or len(starts) >= len({address.constant for address in addresses}):
        return None
    names = {
        start: scope.define(vector_type(load, width), "w", scope.read_at(buffer, base + start, width, width))
        for start in starts
    }
    items = (f"{names[a.constant // width * width]}.item[{a.constant % width}]" for a in addresses)
    return f"{{{{{', '.join(items)}}}}}"
