"""Every operator that is nothing but a library prim. Those that a ref prepares for the library override these."""

import functools
from typing import Any

import torch

import prims
from prims.library import LIBRARY_PRIMS
from refs.core.eager import Eager
from refs.core.registry import implements, library_call
from refs.core.torch_hooks import is_composite
from refs.core.value import NoRef, Value, context

aten = torch.ops.aten


def _register() -> None:
    for name, prim in LIBRARY_PRIMS.items():
        packet = getattr(aten, name, None)  # not every release of torch has every operator
        if packet is None or prim.name not in _COMPUTING:
            continue
        for op in [getattr(packet, overload) for overload in packet.overloads()]:
            takes_tensor = isinstance(op._schema.arguments[0].type, torch.TensorType)
            if takes_tensor and not op._schema.is_mutable and not is_composite(op):
                implements(op)(functools.partial(library_call, prim, op))


_COMPUTING = (
    "matmul", "attention", "attention_backward", "fft", "sort", "factorize", "solve", "matrix_exp", "ctc",
)  # fmt: skip
_register()


@implements("_linalg_check_errors.default")
def check_errors(info: Value, api_name: str, *, is_matrix: bool) -> Any:
    """Raises `torch.linalg.LinAlgError` if `info` reports that a factorisation failed."""
    if not isinstance(context(), Eager):  # a graph would drop a prim that has no result
        raise NoRef("it only checks data, and PyTorch raises the error")
    library_call(prims.solve, aten._linalg_check_errors.default, info, api_name, is_matrix=is_matrix)
