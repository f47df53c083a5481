"""The private parts of torch that meta checking needs."""

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["tree_leaves", "tree_map"]

without_dispatch_modes = _disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
negated_view = torch._neg_view


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it has the plain type but no memory of its own."""
    return (
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
        or torch._is_functional_tensor(tensor)
        or tensor._is_zerotensor()
    )


def set_bits(tensor: torch.Tensor, conjugate: bool, negative: bool) -> None:
    torch._C._set_conj(tensor, conjugate)
    torch._C._set_neg(tensor, negative)
