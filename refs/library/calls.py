"""Every operator that is nothing but a library prim. Those that a ref prepares for the library override these."""

import functools
from typing import Any

import torch

import prims
from prims.library import LIBRARY_PRIMS
from prims.prim import Prim
from refs.core.eager import Eager
from refs.core.registry import implements, library_call
from refs.core.value import NoRef, Value, context
from refs.torch_hooks import OpOverload, is_composite, lacks_shape_rule

aten = torch.ops.aten


def _call(prim: Prim, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    try:
        return library_call(prim, op, *args, **kwargs)
    except RuntimeError as failure:
        if lacks_shape_rule(failure):
            raise NoRef("PyTorch cannot tell the shapes of its results without running it") from None
        raise


def _register(*library: Prim) -> None:
    for name, prim in LIBRARY_PRIMS.items():
        if prim not in library or not hasattr(aten, name):  # not every release of torch has every operator
            continue
        for op in [getattr(getattr(aten, name), overload) for overload in getattr(aten, name).overloads()]:
            takes_tensor = isinstance(op._schema.arguments[0].type, torch.TensorType)  # TorchScript also sorts lists
            if takes_tensor and not op._schema.is_mutable and not is_composite(op):
                implements(op)(functools.partial(_call, prim, op))


_register(prims.matmul, prims.attention, prims.attention_backward, prims.fft, prims.sort, prims.ctc)
_register(prims.factorize, prims.solve, prims.matrix_exp)
implements("linalg_eigvals")(functools.partial(_call, prims.factorize, aten._linalg_eigvals.default))  # for `out=`


@implements("_linalg_check_errors.default")
def check_errors(info: Value, api_name: str, *, is_matrix: bool) -> Any:
    """Raises `torch.linalg.LinAlgError` if `info` reports that a factorisation failed."""
    if not isinstance(context(), Eager):  # a graph would drop a prim that has no result
        raise NoRef("it only checks data, and PyTorch raises the error")
    library_call(prims.solve, aten._linalg_check_errors.default, info, api_name, is_matrix=is_matrix)
