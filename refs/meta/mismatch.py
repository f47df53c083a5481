"""What it means for results on meta tensors to agree with real ones."""

from collections.abc import Callable
from typing import Any

import torch

from refs.torch_hooks import tree_leaves, tree_map


class MetaMismatch(AssertionError):
    """A call on meta tensors disagreed with the real call.

    `op` is the function or overload and `inputs` describes its arguments. `source` is `"meta kernel"` or `"ref"`.
    `property` is what differs, such as `"shape"`, or `"exception"` if only the call on meta tensors raised.
    """

    def __init__(self, op: str, inputs: str, source: str, property: str, detail: str) -> None:
        super().__init__(op, inputs, source, property, detail)
        self.op, self.inputs, self.source, self.property, self.detail = op, inputs, source, property, detail

    def __str__(self) -> str:
        return f"{self.op}: {self.detail} by its {self.source}\n  inputs: {self.inputs}"


def _significant_strides(tensor: torch.Tensor) -> tuple:
    return tuple(stride if size > 1 and tensor.numel() else None for size, stride in zip(tensor.shape, tensor.stride()))


_PROPERTIES: dict[str, Callable[[torch.Tensor], Any]] = {
    "dtype": lambda tensor: tensor.dtype,
    "shape": lambda tensor: tuple(tensor.shape),
    "strides": _significant_strides,
    "storage offset": lambda tensor: tensor.storage_offset() if tensor.numel() else None,
    "requires_grad": lambda tensor: tensor.requires_grad,
    "conjugate bit": lambda tensor: tensor.is_conj(),
    "negative bit": lambda tensor: tensor.is_neg(),
}


def first_difference(real: Any, meta: Any) -> tuple[str, str] | None:
    """The first property that differs, and a phrase that shows how."""
    reals, metas = tree_leaves(real), tree_leaves(meta)
    if len(reals) != len(metas):
        return "number of outputs", f"the number of outputs is {len(reals)}, but {len(metas)}"
    for number, (expected, found) in enumerate(zip(reals, metas)):
        # A backward operator may return None or a tensor for a gradient that nobody asked for.
        if not isinstance(expected, torch.Tensor):
            continue
        if not isinstance(found, torch.Tensor):
            return "type", f"output {number} is a tensor, but {found!r}"
        for name, read in _PROPERTIES.items():
            if read(expected) != read(found):
                return name, f"output {number} has {name} {read(expected)}, but {read(found)}"
    return None


class _Shown(str):
    __repr__ = str.__str__


def describe(args: tuple, kwargs: dict[str, Any]) -> str:
    def show(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        layout = "" if leaf.is_contiguous() else f" strides {leaf.stride()}"
        offset = f" offset {leaf.storage_offset()}" if leaf.storage_offset() else ""
        return _Shown(f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}{layout}{offset}")

    args, kwargs = tree_map(show, (args, kwargs))
    return ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])
