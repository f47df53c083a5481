"""Reads a vector whose elements are near one another but not in a row: every second, each twice, or shifted by one.

It loads the aligned windows that hold them, and picks each element by a constant, which costs no instruction.
"""

from executors.cuda.scope import Scope, vector_type
from executors.lowering.index import ZERO, Axis, Index
from executors.lowering.terms import Term, loaded_terms
from prims.layout import span
from prims.sizes import divides, is_symbolic


def read_windows(load: Term, lane: Axis, scope: Scope) -> str | None:
    """C++ for the vector, or None unless the windows are few and none crosses an end of the tensor.

    What the load's mask hides is never used, so only a window that may lie outside the tensor needs a test.
    """
    buffer, index = load.detail, load.index
    if lane.extent < 4 or loaded_terms(index):
        return None
    placed = scope.place(index)
    addresses = [placed.replace({lane: ZERO + i}) for i in range(lane.extent)]
    base = Index(addresses[0].terms)
    if any(Index(address.terms) != base or is_symbolic(address.constant) for address in addresses):
        return None
    width = scope.writer.width(buffer, base, 16 // buffer.dtype.itemsize)
    starts = sorted({address.constant // width * width for address in addresses})
    size = span(buffer.shape, buffer.spec.strides)
    inside = index.lies_below(size // width * width)
    whole = divides(width, size) and buffer not in scope.writer.exceeded  # whether whole windows hold all that it needs
    gapless = width > 1 and len(starts) > 1 and starts[-1] - starts[0] < len(starts) * width
    elements = len({address.constant for address in addresses})
    are_few = len(starts) < elements or (gapless and len(starts) == elements)  # other loads may share gapless ones
    if not ((inside or whole) and are_few):
        return None
    names = {}
    for start in starts:
        first, wanted = base + start, ""
        if load.mask and not inside:
            wanted = f"(Unsigned)({scope.show(first)}) < (Unsigned){scope.writer.parameters.size(size)}"
        names[start] = scope.define(vector_type(load, width), "w", scope.read_at(buffer, first, width, width, wanted))
    items = (f"{names[a.constant // width * width]}.item[{a.constant % width}]" for a in addresses)
    return f"{{{{{', '.join(items)}}}}}"
