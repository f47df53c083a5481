"""A backward program gets each saved tensor in the layout that it was built for."""

import torch

from prims.graph import Node
from prims.layout import same_strides


def as_saved(tensor: torch.Tensor, node: Node, misaligned: bool) -> torch.Tensor:
    """A hook may hand back a copy in another layout, and a library may not follow its shape rule's strides."""
    shape, _, _, strides, _ = node.spec
    if tensor is None or tensor.shape != shape:  # a library's workspace, which only that library reads
        return tensor
    if same_strides(shape, tensor.stride(), strides) and (misaligned or not tensor.data_ptr() & 15):
        return tensor
    copy = tensor.new_empty_strided(shape, strides)
    distinct = tuple([slice(None) if stride else slice(1) for stride in strides])
    copy[distinct] = tensor[distinct]
    return copy
