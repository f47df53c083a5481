"""The `_foreach` operators. Each applies the ref for one tensor down its lists, and the compiler fuses them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

import prims
from refs import pointwise
from refs.core.mutation import store_in_place
from refs.core.promotion import widen
from refs.core.registry import Ref, implements, lookup
from refs.core.value import Value

_BY_NAME = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac lerp lgamma log
    log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero
"""


def _rows(args: Sequence[Any]) -> Iterator[list[Any]]:
    """The arguments for each tensor in turn: a list gives its next item, and anything else is the same for all."""
    lengths = {len(a) for a in args if isinstance(a, (list, tuple))}
    if len(lengths) > 1:
        raise RuntimeError(f"Tensor lists must have the same number of tensors, got {sorted(lengths)}")
    if lengths == {0}:
        raise RuntimeError("Tensor list must have at least one tensor.")
    if any(isinstance(a, Value) and a.shape for a in args):
        raise RuntimeError("scalar tensor expected to be 0 dim, but it has dimensions")
    for i in range(lengths.pop()):
        yield [a[i] if isinstance(a, (list, tuple)) else a for a in args]


def _register(name: str, function: Ref, arrange: Ref = lambda *args: args) -> None:
    def functional(*args: Any, **kwargs: Any) -> list[Value]:
        return [function(*row, **kwargs) for row in _rows(arrange(*args))]

    def in_place(*args: Any, **kwargs: Any) -> None:
        for row in _rows(arrange(*args)):  # one by one, as a tensor may appear twice
            store_in_place(row[0], function(*row, **kwargs))

    implements(f"_foreach_{name}")(functional)
    implements(f"_foreach_{name}_")(in_place)


def _with_factors(inputs: list[Value], first: list[Value], second: list[Value], value: Any = 1) -> tuple:
    """The factors may come as one tensor, with a number for each input."""
    if isinstance(value, Value) and not value.weak:
        if value.device.type != "cpu" or value.ndim != 1:
            raise RuntimeError(f"Expected the scalars in a 1-dimensional tensor on the CPU, but got {value}")
        value = [prims.view(prims.slice_in_dim(value, 0, i, i + 1, 1), ()) for i in range(value.shape[0])]
    return inputs, first, second, value


def _norm(a: Value, ord: float = 2, dtype: torch.dtype | None = None, operator: str = "linalg_vector_norm") -> Value:
    function = lookup(getattr(torch.ops.aten, operator).default)
    assert function is not None
    return function(a, ord, dtype=dtype)


for _name in _BY_NAME.split():
    _register(_name, getattr(pointwise, _name))
_register("maximum", pointwise.clamp_min)
_register("minimum", pointwise.clamp_max)
_register("addcmul", lambda a, b, c, value: pointwise.addcmul(a, b, c, value=value), _with_factors)
_register("addcdiv", lambda a, b, c, value: pointwise.addcdiv(a, b, c, value=value), _with_factors)
_register("max", lambda a: a.max())
_register("norm", _norm)
_register("powsum", lambda a, ord=2, dtype=None: _norm(a, ord, dtype, "linalg__powsum"))
_register("copy", lambda a, source, non_blocking=False: pointwise.copy_(pointwise.clone(a), source, non_blocking))


@implements("_amp_foreach_non_finite_check_and_unscale_")
def _check_and_unscale(gradients: list[Value], found_inf: Value, inv_scale: Value) -> None:
    found, factor = prims.view(found_inf, ()), prims.view(inv_scale, ())
    for gradient in gradients:
        found = pointwise.where(gradient.isfinite().all(), found, 1)
        # The factor is float32, and as a 0-dim tensor it would be rounded to a half-precision gradient's dtype.
        pointwise.copy_(gradient, widen(gradient) * factor)
    pointwise.copy_(found_inf, found)
