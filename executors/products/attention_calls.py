"""Reads a library call as attention for a few queries, if it is that."""

from typing import NamedTuple

import torch

import prims
from prims.graph import Node
from prims.sizes import is_symbolic
from prims.torch_hooks import named_arguments

MAX_QUERIES = 16
_WIDEST_HEAD = {torch.bfloat16: 256, torch.float16: 256, torch.float32: 128}  # that the registers hold


class Attention(NamedTuple):
    """Operands are (batch, heads, positions, width). `bias` is added to the scores, and broadcasts to their shape."""

    query: Node
    key: Node
    value: Node
    bias: Node | None
    scale: float

    @property
    def key_bytes(self) -> int:
        """Of one key and its value."""
        return (self.key.shape[3] + self.value.shape[3]) * self.key.dtype.itemsize


def as_attention(call: Node) -> Attention | None:
    if call.prim is not prims.attention or is_symbolic((call.args, tuple(a.spec for a in call.operands))):
        return None
    operator, args, keywords = call.args
    named = named_arguments(operator, args, keywords)
    query, key, value = args[:3]
    bias = named.get("attn_bias", named.get("attn_mask"))
    if named.get("dropout_p") or named.get("is_causal") or query.dtype not in _WIDEST_HEAD:
        return None
    if not all(len(a.shape) == 4 and a.dtype is query.dtype and a.numel for a in (query, key, value)):
        return None
    batch, heads, queries, width = query.shape
    if queries > MAX_QUERIES or any(a.shape[3] % 16 or a.shape[3] > _WIDEST_HEAD[a.dtype] for a in (query, value)):
        return None
    if key.shape[:3] != value.shape[:3] or (key.shape[0], key.shape[3]) != (batch, width) or heads % key.shape[1]:
        return None
    if bias is not None:
        scores = (batch, heads, queries, key.shape[2])
        fits = len(bias.shape) <= 4 and all(n in (1, whole) for n, whole in zip(bias.shape[::-1], scores[::-1]))
        if not fits or bias.dtype not in (query.dtype, torch.float32):
            return None
    scale = named.get("scale")
    return Attention(query, key, value, bias, width**-0.5 if scale is None else float(scale))
