"""How each reduction accumulates. The names are those of the structs in `reductions.cuh`, and of their members."""

import prims
from prims.graph import Node
from prims.prim import Prim

# The elementwise prim that joins two elements, for the reductions that need no more.
FOLDS = {"sum": prims.add, "prod": prims.mul, "amax": prims.maximum, "amin": prims.minimum}

# The accumulator behind each reduction, and the field that is its result; then all the fields of each accumulator.
ACCUMULATORS = {
    "sum": ("Sum", "value"), "prod": ("Product", "value"), "amax": ("Max", "value"), "amin": ("Min", "value"),
    "argmax": ("ArgMax", "position"), "argmin": ("ArgMin", "position"), "mean": ("Sum", "value"),
    "var": ("Welford", "variance()"), "sum_exp": ("SumExp", "total()"),
}  # fmt: skip
FIELDS = {
    "ArgMax": ("value", "position"), "ArgMin": ("value", "position"), "SumExp": ("peak", "sum"),
    "Welford": ("count", "mean", "spread"),
}  # fmt: skip
_SHARED = {"mean": (prims.var, "Welford", "mean"), "amax": (prims.sum_exp, "SumExp", "peak")}


def can_unroll(reduction: Node) -> bool:
    return reduction.prim.name in FOLDS


def tracks_position(accumulator: str) -> bool:
    """Whether each of its inputs is a value together with its position."""
    return "position" in FIELDS.get(accumulator, ())


def sibling_key(prim: Prim | None, node: Node) -> tuple:
    """Welford's mean of an infinity is NaN, so only the torch call that asks for the variance may take it."""
    return (prim, *node.args, node.origin if prim is prims.var else None)


def accumulator_for(node: Node, siblings: set[tuple]) -> tuple[str, str]:
    """A reduction's accumulator and result field, given the `sibling_key` of each reduction that runs with it.

    A mean beside a variance, or a maximum beside a `sum_exp`, is a field of the other's accumulator.
    """
    other, accumulator, result = _SHARED.get(node.prim.name, (None, "", ""))
    return (accumulator, result) if sibling_key(other, node) in siblings else ACCUMULATORS[node.prim.name]
