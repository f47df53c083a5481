"""FlexAttention as a library call: PyTorch compiles its own kernels for it, forward and backward.

Dynamo has turned the user's call into an operator. This spells that call again, for `torch.compile`.
"""

import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from executors.cache import BoundedCache

_DERIVED_OPTIONS = ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX")  # the public function sets these itself
_LATER_FIELDS = ("dq_write_order", "dq_write_order_full", "dq_kv_order", "dq_kv_order_spt")  # of a BlockMask
_calls = BoundedCache(64)  # by the text of the user's two functions, so that a model's layers compile once


def flex_attention_call(node: Node, graph: GraphModule, backend: str = "inductor") -> Callable[..., tuple]:
    """A function that takes the operator's arguments."""
    args: Any = node.args
    score, mask = (getattr(graph, each.target) for each in (args[3], args[4][-1]))
    used = {user.args[1] for user in node.users if user.users}
    statistics = 1 in used, 2 in used
    holds_tensors = any(module.graph.find_nodes(op="get_attr") for module in (score, mask))
    key = (score, mask) if holds_tensors else (score.code, mask.code), statistics, backend
    compiled = _calls.get(key) or _calls.store(key, _compile(score, mask, *statistics, backend))

    def call(q: Any, k: Any, v: Any, _: Any, blocks: tuple, scale: float, options: dict, *captured: tuple) -> tuple:
        options = {name: value for name, value in options.items() if name not in _DERIVED_OPTIONS}
        return compiled(q, k, v, blocks[:-1], scale, options, *captured)

    return call


def _compile(score: GraphModule, mask: GraphModule, with_lse: bool, with_max: bool, backend: str) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention  # it imports Dynamo

    def attend(
        q: Any, k: Any, v: Any, blocks: tuple, scale: float, options: Any, for_score: tuple, for_mask: tuple
    ) -> tuple:
        block_mask = BlockMask(
            blocks[:2],
            *blocks[2:10],
            BLOCK_SIZE=blocks[-2:],  # type: ignore[misc]
            mask_mod=lambda b, h, i, j: mask(b, h, i, j, *for_mask),
            **dict(zip(_LATER_FIELDS, blocks[10:-2])),
        )
        result, extras = flex_attention(
            q,
            k,
            v,
            lambda s, b, h, i, j: score(s, b, h, i, j, *for_score),
            block_mask,
            scale,
            enable_gqa=q.shape[1] != k.shape[1],
            kernel_options=options,
            return_aux=AuxRequest(lse=with_lse, max_scores=with_max),
        )
        unit = 1.0 if options.get("BACKEND") == "FLASH" else math.log(2)  # the operator gives logarithms to base 2
        return result, *[None if each is None else each / unit for each in extras]

    own = types.FunctionType(attend.__code__.replace(), globals(), closure=attend.__closure__)  # with its own cache
    return torch.compile(own, backend=backend)
