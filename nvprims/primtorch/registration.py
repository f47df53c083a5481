"""Makes one function into an operator of `torch.ops.nvprims`: its eager kernel, its gradient and its ref.

The function's first argument is the library to compute with, `torch` or `refs`, so the two cannot drift apart.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

import refs
from nvprims import torch_hooks as hooks
from nvprims.capture.arguments import find_tensors
from refs.core.registry import implements

_LIBRARY = torch.library.Library("nvprims", "DEF")


def define(schema: str, function: Callable[..., Any], doc: str, tags: tuple[torch.Tag, ...] = ()) -> Any:
    """Returns the operator with all its overloads so far."""
    _LIBRARY.define(schema, tags=tags)
    base, _, overload = schema.partition("(")[0].partition(".")
    name = f"{base}.{overload}" if overload else base
    packet = getattr(torch.ops.nvprims, base)
    packet.__doc__ = doc
    op = getattr(packet, overload or "default")
    eager = functools.partial(function, torch)

    def differentiable(*args: Any, **kwargs: Any) -> Any:
        if not _stays_whole(op, args):
            return eager(*args, **kwargs)  # autograd sees the ATen operators, so every order and mode of AD holds
        with hooks.below_autograd():
            return op(*args, **kwargs)

    _LIBRARY.impl(name, eager, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, differentiable, "Autograd")
    _LIBRARY.impl(name, eager, "FuncTorchBatchedDecomposition")
    torch.library.register_fake(op, eager, lib=_LIBRARY)
    implements(op)(functools.partial(function, refs))
    return packet


def _stays_whole(op: Any, args: tuple) -> bool:
    """Whether a dispatch mode should see the operator itself. Functionalisation can follow only ATen's aliasing."""
    if not (hooks.is_tracing_graph() if op.is_view else hooks.count_modes()) or hooks.is_functionalising():
        return False
    tensors = find_tensors(args, [])
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return False
    return all(forward_ad.unpack_dual(tensor).tangent is None for tensor in tensors)
