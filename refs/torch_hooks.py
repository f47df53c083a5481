"""The private parts of torch that this package needs."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from prims.sizes.symint import to_torch

__all__ = [
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "decompose",
    "is_composite",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
]

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])  # for where eager's own behaviour changed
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


push_mode = torch._C._push_on_torch_dispatch_stack
pop_mode = torch._C._pop_torch_dispatch_stack
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
no_function_handler = torch._C._disabled_torch_function_impl
under_transform = torch._C._are_functorch_transforms_active
without_autocast = torch._C._DisableAutocast
without_dispatch = torch._C._DisableTorchDispatch


def hollow_tensor(cls: Any, spec: Any) -> Any:
    """An instance of a tensor subclass that has this metadata and no memory."""
    shape, strides = [to_torch(n) for n in spec.shape], [to_torch(n) for n in spec.strides]
    return torch.Tensor._make_wrapper_subclass(
        cls, shape, strides, to_torch(spec.offset), dtype=spec.dtype, device=spec.device
    )


def become(hollow: torch.Tensor, tensor: torch.Tensor) -> None:
    """Turns a hollow tensor, for all who hold it, into `tensor`, which must not be used again."""
    torch._C._swap_tensor_impl(hollow, tensor)
    hollow.__class__ = torch.Tensor


def forward_call_number() -> int:
    """Numbers the differentiable call being made, as `backward_call_number` will while its derivative runs."""
    return torch.autograd._get_sequence_nr() - 1


def backward_call_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@functools.lru_cache(64)
def has_subclass(types: tuple[type, ...]) -> bool:
    """Whether a dispatch mode was told of a type that dispatches by itself. For `detach` it is told of any type."""
    return any(kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl for kind in types)  # type: ignore[attr-defined]


def lacks_shape_rule(failure: Exception) -> bool:
    """Whether shape inference failed for want of a rule that needs no data, and not because the call is bad."""
    fake = torch._subclasses.fake_tensor
    return isinstance(failure, (fake.UnsupportedOperatorException, fake.DynamicOutputShapeException))


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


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


def saving_is_hooked() -> bool:
    """Whether checkpointing or the like decides what happens to tensors saved for backward."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


def is_fake(kind: type) -> bool:
    return issubclass(kind, torch._subclasses.FakeTensor)


def tensors_are_fake() -> bool:
    """Whether a fake mode is active, as when a subclass works out a result's shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


_SPARE_KEY = "TESTING_ONLY_GenericMode"  # it lies above autocast and autograd, and nothing else registers for it
_libraries: list[torch.library.Library] = []  # registrations last as long as these


def overrides(functions: dict[Any, Callable[..., Any]]) -> Callable[[], AbstractContextManager]:
    """Makes a context in which each ATen overload calls its function, with torch's own kernel as a first argument.

    The operands have been through autocast, whose kernels call the operator anew.
    """
    key: Any = torch._C._parse_dispatch_key(_SPARE_KEY)

    def kernel(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        native = functools.partial(op.redispatch, keys.remove(key))
        if keys.has(torch._C.DispatchKey.AutocastCPU) or keys.has(torch._C.DispatchKey.AutocastCUDA):
            return native(*args, **kwargs)
        return functions[op](native, *args, **kwargs)

    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((others, own))
    others.fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
    for op in functions:
        own.impl(op, functools.partial(kernel, op), _SPARE_KEY, with_keyset=True)
    return functools.partial(torch._C._IncludeDispatchKeyGuard, key)
