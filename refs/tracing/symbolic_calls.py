"""Keeps the sizes in a call symbolic, and other numbers too where the ref only computes with them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from prims.sizes import Symbolic, identical, is_symbolic
from prims.sizes.symint import SYMBOLIC_TYPES, from_torch
from refs.core.value import convert_leaves

aten = torch.ops.aten

_COMPUTE_WITH_NUMBERS = frozenset(
    """add sub rsub mul div floor_divide remainder fmod eq ne lt le gt ge clamp clamp_min clamp_max where masked_fill
    addcmul addcdiv arange full full_like new_full fill scalar_tensor constant_pad_nd linspace""".split()  # noqa: SIM905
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


Record = Callable[[Any, tuple, dict[str, Any]], Any]  # takes an ATen call that has no gradient, with any sizes in it


def _linspace(record: Record, start: Any, end: Any, steps: Any, **options: Any) -> Any:
    numbers = all(isinstance(a, (int, float, torch.SymInt, torch.SymFloat)) for a in (start, end))
    if not (numbers and isinstance(steps, torch.SymInt) and options.keys() <= {"dtype", "device"}):
        return NotImplemented
    device = torch.empty(0, device=options.get("device")).device
    return record(aten.linspace.default, (start, end, steps), options | {"device": device})


def _binary_cross_entropy(record: Record, input: Any, target: Any, weight: Any = None, **settings: Any) -> Any:
    reductions, reduction = ("none", "mean", "sum"), settings.pop("reduction", "mean")
    if weight is None or reduction not in reductions or any(value is not None for value in settings.values()):
        return NotImplemented
    if input.shape != target.shape:
        return NotImplemented
    return aten.binary_cross_entropy(input, target, weight.expand(target.shape), reductions.index(reduction))


_IDLE_SETTINGS = {"stride": None, "padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}


def _pool(adaptive: Any, rank: int, record: Record, input: Any, kernel_size: Any, *rest: Any, **settings: Any) -> Any:
    """One window over the whole image, as in `avg_pool2d(x, x.shape[2:])`."""
    sizes = tuple(map(from_torch, kernel_size if isinstance(kernel_size, (tuple, list)) else [kernel_size] * rank))
    is_idle = all(name in _IDLE_SETTINGS and value is _IDLE_SETTINGS[name] for name, value in settings.items())
    if rest or not is_idle or not is_symbolic(sizes) or not identical(sizes, input.value.shape[-rank:]):
        return NotImplemented
    return adaptive(input, 1)


# Functions that would make a symbolic size plain before any operator is called. Each may answer NotImplemented.
BEFORE_PARSING: dict[Any, Callable[..., Any]] = {
    torch.linspace: _linspace,
    functional.binary_cross_entropy: _binary_cross_entropy,
    **{
        getattr(functional, name): partial(_pool, getattr(functional, f"adaptive_{name}"), rank)
        for rank in (1, 2, 3)
        for name in (f"avg_pool{rank}d", f"max_pool{rank}d")
    },
}
