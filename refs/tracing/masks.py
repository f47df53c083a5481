"""Takes a constant mask out of attention, so that PyTorch can choose its fastest kernel.

Model code that finds itself traced builds the mask which it would otherwise leave out or replace by `is_causal`.
"""

import math
from typing import TYPE_CHECKING, Any

import torch

from prims.graph import Node
from prims.layout import same_strides
from prims.library import call, infer
from refs.torch_hooks import without_dispatch

if TYPE_CHECKING:
    from refs.tracing.recorder import Recorder

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_LARGEST = 2**28  # elements of a mask that is computed while tracing
_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default


def _is_causal(recorder: "Recorder", node: Node) -> bool | None:
    """False for a mask that hides nothing, and None for one that has to stay."""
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


def attention(recorder: "Recorder", args: tuple, kwargs: dict[str, Any]) -> torch.Tensor:
    """`scaled_dot_product_attention` on proxies. The result has the strides that it would have had with the mask."""
    function, named = torch.nn.functional.scaled_dot_product_attention, dict(zip(_NAMES, args)) | kwargs
    tensors: list[Any] = [named.get(name) for name in _NAMES[:4]]
    query, key, _, mask = tensors
    if len(args) + len(kwargs) > len(named) or not all(isinstance(t, torch.Tensor) and t.ndim == 4 for t in tensors):
        return function(*args, **kwargs)
    scores = (*query.shape[:3], key.shape[2])
    fits = all(n in (1, whole) for n, whole in zip(mask.shape, scores)) and mask.dtype in (torch.bool, query.dtype)
    if not fits or mask.requires_grad or mask.device != query.device or named.get("is_causal"):
        return function(*args, **kwargs)
    node = recorder.node(mask.value)
    if node not in recorder.masks:
        recorder.masks[node] = _is_causal(recorder, node)
    causal = recorder.masks[node]
    if causal is None or (causal and not (mask.shape[2:] == scores[2:] and scores[2] == scores[3])):
        return function(*args, **kwargs)
    unmasked: dict[str, Any] = named | {"attn_mask": None, "is_causal": causal}
    result = function(**unmasked)
    specs = [t.value.spec._replace(dtype=result.dtype if t.is_floating_point() else t.dtype) for t in tensors]
    (usual,) = infer(call, _OPERATOR, tuple(specs), tuple(i for i in named.items() if i[0] not in _NAMES[:4]))
    if same_strides(result.shape, result.stride(), usual.strides):
        return result
    return result.new_empty_strided(usual.shape, usual.strides).copy_(result)
