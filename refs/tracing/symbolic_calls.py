"""Keeps the sizes in a call symbolic, and other numbers too where the ref only computes with them."""

from collections.abc import Callable
from typing import Any

import torch

from prims.sizes import Symbolic
from prims.sizes.symint import SYMBOLIC_TYPES, from_torch
from refs.core.value import convert_leaves

aten = torch.ops.aten

_COMPUTE_WITH_NUMBERS = frozenset(
    """add sub rsub mul div floor_divide remainder fmod eq ne lt le gt ge clamp clamp_min clamp_max where masked_fill
    addcmul addcdiv arange full full_like new_full fill scalar_tensor constant_pad_nd""".split()  # noqa: SIM905
)


def _specialized(n: Any) -> Any:
    n = from_torch(n)
    return n.specialize() if isinstance(n, Symbolic) else n


def with_own_sizes(op: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """The arguments with a `Size`, a `Real` or a plain number for each symbolic number of torch's."""
    keeps_all = op.namespace == "aten" and op.overloadpacket.__name__.removesuffix("_") in _COMPUTE_WITH_NUMBERS
    kinds = {a.name: str(a.real_type) for a in op._schema.arguments}

    def converted(name: str, value: Any) -> Any:
        return convert_leaves(value, SYMBOLIC_TYPES, from_torch if keeps_all or _is_size(kinds[name]) else _specialized)

    return tuple(map(converted, kinds, args)), {name: converted(name, value) for name, value in kwargs.items()}


def _is_size(kind: str) -> bool:
    return "int" in kind.lower()


# What torch's own code asks of a tensor where it can only take plain sizes.
PLAIN_QUERIES: dict[Any, Callable[[torch.Tensor], Any]] = {
    aten.size.default: lambda tensor: tuple(map(_specialized, tensor.shape)),
    aten.stride.default: lambda tensor: tuple(map(_specialized, tensor.stride())),
    aten.numel.default: lambda tensor: _specialized(tensor.numel()),
}
