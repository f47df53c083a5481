"""Finds the chunks of keys that a mask hides from all of a block's queries, so that they are never read.

A finite bias hides a key only if no score could make up for it, and only from a query that sees some other key.
"""

import torch

from executors.lowering.terms import Term
from executors.products.attention_tiling import KeyTiling
from executors.products.fetches import Unpacker
from executors.products.templates import WARP, Draft
from prims.graph import Node, ancestors
from prims.prim import Kind

_LOWEST = -3e38  # just above the lowest bfloat16 and float32: a score that made up for it would be about to overflow
_FALSE_FOR_CUDNN = -65504.0  # what PyTorch writes for a boolean mask's False, as cuDNN takes no infinity
_SAMPLED_KEYS = 64


def hiding_bias(call: Node, bias: Node | None) -> float:
    """The highest bias that hides a key in this call of attention."""
    is_cudnn = call.args[0] is torch.ops.aten._scaled_dot_product_cudnn_attention.default
    return _FALSE_FOR_CUDNN if is_cudnn and bias is not None and _stands_for_booleans(bias) else _LOWEST


def _stands_for_booleans(bias: Node) -> bool:
    """Whether it is computed from nothing but booleans and scalars."""
    sources = ancestors([bias], lambda node: node.prim.kind is Kind.GRAPH or node.dtype is torch.bool)
    return all(node.dtype is torch.bool or node.numel == 1 for node in sources if node.prim.kind is Kind.GRAPH)


def find_visible(draft: Draft, scope: Unpacker, biases: list[Term], hiding: float, tiling: KeyTiling) -> str:
    """Marks the warp's chunks in which some row sees some key. Returns C++ for whether that of a `turn` is hidden.

    `biases` has each row's at the variable `key`. Unless a sample of the keys shows that each row sees one in full,
    only minus infinity hides.
    """
    draft.line(f"bool sees[{len(biases)}] = {{}};")
    with draft.loop("i", _SAMPLED_KEYS // WARP):
        draft.define(key=f"(long long)(i * 32 + lane) * {tiling.length} / {_SAMPLED_KEYS}")
        for row, name in enumerate(map(scope.inner().name, biases)):
            draft.line(f"sees[{row}] |= {name} > {hiding / 4}f;")
    all_see = " & ".join(f"nv::any_lane(sees[{row}])" for row in range(len(biases)))
    draft.line(f"const float hidden = {all_see} ? {hiding}f : nv::minus_infinity();")
    draft.line("unsigned visible = 0;")
    with draft.loop("turn", tiling.turns, unroll=min(tiling.turns, 8)):
        draft.define(chunk=tiling.chunk_at("turn"))
        draft.define(key=f"min((Index)(chunk * {tiling.chunk} + lane % {tiling.chunk}), (Index){tiling.length - 1})")
        is_hidden = " & ".join(f"({name} <= hidden)" for name in map(scope.inner().name, biases))
        draft.line(f"const bool seen = nv::any_lane(!({is_hidden})) && chunk < {tiling.chunks};")
        draft.line("visible |= (unsigned)(seen && lane == turn % 32) << turn / 32;")
    return "!nv::any_lane(lane == turn % 32 && visible >> turn / 32 & 1)"
