"""Meta copies of tensors that keep everything but the data: layout, aliasing, and their place in autograd."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from refs.torch_hooks import (
    base_of,
    is_wrapper,
    negated_view,
    set_bits,
    without_dispatch_modes,
    without_function_modes,
)


class MetaConverter:
    """`converter(tensor)` is the tensor's twin on the meta device.

    A tensor has one twin for as long as its metadata stays the same, and the converter keeps no tensor alive.
    What is not a tensor comes back as it is. A sparse, quantised, nested or subclassed tensor gives
    `NotImplemented`, and counts in `misses`; the others count in `hits`.
    """

    def __init__(self) -> None:
        self.hits = self.misses = 0
        self._twins = WeakIdKeyDictionary()
        self._storages = WeakIdKeyDictionary()

    def __call__(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        with without_function_modes():
            if not _is_convertible(tensor):
                self.misses += 1
                return NotImplemented
            self.hits += 1
            with without_dispatch_modes():
                return self._twin(tensor)

    def _twin(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = self._storage(tensor)
        state = (id(storage), tensor.dtype, _geometry(tensor), tensor.requires_grad, tensor.is_leaf)
        known_state, twin = self._twins.get(tensor, (None, None))
        if known_state != state:
            base = base_of(tensor)
            with torch.inference_mode(tensor.is_inference()):
                if base is not None and _is_convertible(base) and self._storage(base) is storage:
                    twin = _view(self._twin(base), tensor)
                else:
                    twin = _on_storage(storage, tensor)
            self._twins[tensor] = state, twin
        return twin

    def _storage(self, tensor: torch.Tensor) -> torch.UntypedStorage:
        real = tensor.untyped_storage()
        twin = self._storages.get(real)
        if twin is None or twin.nbytes() != real.nbytes():
            twin = self._storages[real] = torch.UntypedStorage(real.nbytes(), device="meta")
        return twin


def _is_convertible(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or is_wrapper(tensor))
    )


def _geometry(tensor: torch.Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _on_storage(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    twin = torch.empty(like.shape, dtype=like.dtype, device="meta")
    if not like.is_leaf:
        with torch.enable_grad():
            twin = twin.requires_grad_().clone()
    with torch.no_grad():
        twin.set_(storage, like.storage_offset(), like.shape, like.stride())  # type: ignore[call-overload]
    set_bits(twin, like.is_conj(), like.is_neg())
    if isinstance(like, torch.nn.Parameter):
        return torch.nn.Parameter(twin, like.requires_grad)
    return twin.requires_grad_(like.requires_grad) if twin.is_leaf else twin


def _view(base: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    with torch.set_grad_enabled(not like.is_leaf):
        twin = base.conj() if base.is_conj() else base
        if twin.is_neg() != like.is_neg():
            twin = negated_view(twin)
        if twin.dtype != like.dtype:
            twin = twin.as_strided((0, 16), (16, 1), 0)  # a layout that every change of dtype accepts
            if twin.is_complex() and twin.dtype.to_real() == like.dtype:
                twin = torch.view_as_real(twin)
            elif like.is_complex() and like.dtype.to_real() == twin.dtype:
                twin = torch.view_as_complex(twin[:, :2])
            else:
                twin = twin.view(like.dtype)
        twin = twin.as_strided(*_geometry(like))
        if like.is_conj():
            twin = twin.conj()
        if like.requires_grad and not twin.requires_grad:  # it was set on a view, and not on the base
            twin.requires_grad_()
            return twin if like.is_leaf else twin.as_strided(*_geometry(like))
        return twin
