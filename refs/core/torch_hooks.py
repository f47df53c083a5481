"""The private parts of torch that this package needs."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode", "decompose", "is_composite"]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether the operator's only definition is in terms of other operators."""
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has(_COMPOSITE) and not any(has(key) for key in _KERNELS)


def decompose(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs a composite's C++ definition, so that an active mode sees its parts."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


_LAZY_BITS = (torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative)


def honour_lazy_bits() -> None:
    """Torch ignores conjugate and negative bits inside a dispatch mode, so kernels that set them compute nonsense.

    This undoes that until the mode's handler returns.
    """
    for key in _LAZY_BITS:
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)


def overload_of_custom_op(definition: Any) -> OpOverload:
    """The operator that `torch.library.custom_op` defined."""
    return definition._opoverload
