"""The private parts of torch that the tools need."""

import torch


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    """For a tensor that again holds the values which it had at that version."""
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


next_node_number = torch.autograd._get_sequence_nr


def is_made_since(node: torch.autograd.graph.Node, number: int) -> bool:
    """Whether an operation made this node of autograd's after `next_node_number` gave that. A leaf's node is not."""
    return not hasattr(node, "variable") and node._sequence_nr() >= number
