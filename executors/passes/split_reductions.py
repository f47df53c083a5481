"""The two halves of a split reduction.

Many blocks each accumulate a part into one row of a workspace (`Partial`). An ordinary row reduction over the
workspace then merges them in a fixed order (`Finish`), so the result has the same bits on every run.
"""

from typing import Any

import torch

from executors.passes.precision import HALF
from prims.graph import Node
from prims.prim import Kind, Prim, Spec

_NOMINAL_ROWS = 2  # of a workspace whose kernel has no schedule yet


def _not_callable(*args: Any) -> Any:
    raise TypeError("this node exists only inside the compiler")


PARTIAL = Prim("partial", Kind.REDUCTION, _not_callable, _not_callable, "See `Partial`.")
FINISH = Prim("finish", Kind.REDUCTION, _not_callable, _not_callable, "See `Finish`.")


class Partial(Node):
    """The workspace for one `field` of the accumulators, in shape (workspace rows, *the reduction's shape).

    The number of rows follows from the schedule, and is the one thing in a graph that is filled in later.
    """

    __slots__ = ()

    @classmethod
    def of(cls, reduction: Node, accumulator: str, field: str) -> "Partial":
        source, dims = reduction.args
        dtype = torch.int64 if field == "position" else torch.float32 if source.dtype in HALF else source.dtype
        spec = Spec.contiguous((_NOMINAL_ROWS, *reduction.shape), dtype, reduction.spec.device)
        return cls(PARTIAL, (source, dims, accumulator, field), spec, reduction.origin)

    @property
    def source(self) -> Node:
        return self.args[0]

    @property
    def dims(self) -> tuple[int, ...]:
        return self.args[1]

    @property
    def accumulator(self) -> str:
        return self.args[2]

    @property
    def field(self) -> str:
        return self.args[3]

    def set_workspace_rows(self, rows: int) -> None:
        self.spec = Spec.contiguous((rows, *self.shape[1:]), self.dtype, self.spec.device)


class Finish(Node):
    """Merges the accumulators whose fields are `partials`, and takes the `result` field of the whole."""

    __slots__ = ()

    @classmethod
    def of(cls, reduction: Node, accumulator: str, result: str, partials: tuple[Partial, ...]) -> "Finish":
        wide = torch.float32 if reduction.dtype in HALF else reduction.dtype
        return cls(FINISH, (accumulator, result, partials), reduction.spec._replace(dtype=wide), reduction.origin)

    @property
    def accumulator(self) -> str:
        return self.args[0]

    @property
    def result(self) -> str:
        return self.args[1]

    @property
    def partials(self) -> tuple[Partial, ...]:
        return self.args[2]
