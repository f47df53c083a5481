"""The arguments of one call, and the awkward variants of it that the suites add."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from refs.meta.mismatch import describe
from refs.torch_hooks import tree_leaves, tree_map

_SPECIAL = (float("nan"), float("inf"), -float("inf"), -0.0, 0.0, 1.0, -2.5)


class Call(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, /, *args: Any, **kwargs: Any) -> "Call":
        return cls(args, kwargs)

    def __str__(self) -> str:
        return describe(*self) if all(map(is_dense, self.tensors())) else "a call with sparse tensors"

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(tuple(self))

    def map(self, change: Callable[[Any], Any], kind: type = torch.Tensor) -> "Call":
        def visit(leaf: Any) -> Any:
            return change(leaf) if isinstance(leaf, kind) else leaf

        return Call(*tree_map(visit, tuple(self), is_leaf=lambda node: isinstance(node, torch.Size)))

    def copy(self) -> "Call":
        """On new memory, with the same layouts and aliasing, and the same data around each view."""
        storages: dict[torch.UntypedStorage, Any] = {}

        def copy(tensor: Any) -> torch.Tensor:
            if not is_dense(tensor):
                return tensor.detach().clone().requires_grad_(tensor.requires_grad)
            storage = tensor.untyped_storage()
            if storage not in storages:
                storages[storage] = storage.clone()
            twin = tensor.new_empty(0).set_(storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
            return (twin.conj() if tensor.is_conj() else twin).requires_grad_(tensor.requires_grad)

        return self.map(copy)

    def in_float64(self) -> "Call":
        def wide(dtype: torch.dtype) -> torch.dtype:
            return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype

        widened = self.copy().map(lambda t: t.detach().to(wide(t.dtype)).requires_grad_(t.requires_grad))
        return widened.map(wide, torch.dtype)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def with_gaps(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in every other element of a wider tensor."""
    wider = torch.stack([torch.ones_like(tensor), tensor], -1)
    return wider[..., 1]


def with_special_values(call: Call, tensors: int = 1, many: bool = False, nan: bool = True) -> Call:
    """A copy with NaN, infinities and zeros in its first `tensors` tensors.

    Each value is put in once, unless `many`: a reduction would give NaN everywhere if most elements were special.
    """
    call, chance, special = call.map(torch.clone), random.Random(0), _SPECIAL if nan else _SPECIAL[1:]
    for tensor in call.tensors()[:tensors]:
        if tensor.is_floating_point():
            count = min(tensor.numel(), 256 if many else len(special))
            values = chance.choices(special, k=count) if many else special[:count]
            flat = tensor.flatten().clone()
            flat[chance.sample(range(len(flat)), count)] = flat.new_tensor(values)
            tensor.copy_(flat.view(tensor.shape))
    return call
