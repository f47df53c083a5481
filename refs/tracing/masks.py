"""Takes a constant mask out of attention, so that PyTorch can choose its fastest kernel.

Model code that finds itself traced builds the mask which it would otherwise leave out or replace by `is_causal`.
"""

import math
from typing import Any, Protocol

import torch

from prims.graph import Node, ancestors
from prims.layout import same_strides
from prims.sizes import is_symbolic
from refs.torch_hooks import without_dispatch
from refs.tracing import mask_structure

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_LARGEST = 2**28  # elements of a mask that is computed while tracing
_attend: Any = torch.nn.functional.scaled_dot_product_attention


class Recording(Protocol):
    """What this needs of the recorder."""

    masks: dict[Node, bool | None]
    draws: dict[tuple, Node]

    def node(self, value: Any) -> Node: ...

    def constant_value(self, node: Node) -> torch.Tensor | None: ...


def _is_causal(recorder: Recording, node: Node) -> bool | None:
    """False for a mask that hides nothing, and None for one that has to stay."""
    if any(is_symbolic(step.args) for step in ancestors([node])):
        with without_dispatch(), torch._C.DisableTorchFunction():
            return mask_structure.is_causal(node)
    if node.spec.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    with without_dispatch():
        mask = recorder.constant_value(node) if 0 < node.numel <= _LARGEST else None
        if mask is None or (mask.dtype is not torch.bool and not ((mask == 0) | (mask == -math.inf)).all()):
            return None
        seen = mask if mask.dtype is torch.bool else mask == 0
        if seen.all():
            return False
        return bool((seen == torch.ones(seen.shape[-2:], dtype=torch.bool, device=seen.device).tril()).all()) or None


def attention(recorder: Recording, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
    """`scaled_dot_product_attention` on proxies."""
    named = dict(zip(_NAMES, args)) | kwargs
    tensors: list[Any] = [named.get(name) for name in _NAMES[:3]]
    if len(args) + len(kwargs) > len(named) or not all(isinstance(t, torch.Tensor) and t.ndim == 4 for t in tensors):
        return _attend(*args, **kwargs)
    return _with_least_mask(recorder, named)


def _with_least_mask(recorder: Recording, named: dict[str, Any]) -> torch.Tensor:
    """The result has the strides that it would have had with the mask."""
    query, key, mask = named["query"], named["key"], named.get("attn_mask")
    if not isinstance(mask, torch.Tensor) or mask.ndim != 4:
        return _attend(**named)
    scores = (*query.shape[:3], key.shape[2])
    fits = all(n in (1, whole) for n, whole in zip(mask.shape, scores)) and mask.dtype in (torch.bool, query.dtype)
    if not fits or mask.requires_grad or mask.device != query.device or named.get("is_causal"):
        return _attend(**named)
    draws = dict(recorder.draws)
    masked = _attend(**named)  # if it goes unused, no graph will have it
    node = recorder.node(mask.value)  # type: ignore[attr-defined]
    if node not in recorder.masks:
        recorder.masks[node] = _is_causal(recorder, node)
    causal = recorder.masks[node]
    if causal is None or (causal and not (mask.shape[2:] == scores[2:] and scores[2] == scores[3])):
        return masked
    recorder.draws = draws  # or those of `masked` would be made all the same
    result = _attend(**named | {"attn_mask": None, "is_causal": causal})
    if same_strides(result.shape, result.stride(), masked.stride()):
        return result
    return result.new_empty_strided(masked.shape, masked.stride()).copy_(result)
