"""Rewrites the scatters that no kernel could make as they stand."""

import torch

import prims
from executors.passes.legalize import Sweep
from executors.passes.precision import HALF
from prims.graph import Node


def drop_empty_scatter(old: Node, node: Node, sweep: Sweep) -> Node | None:
    if node.prim is not prims.scatter:
        return None
    base, _, source, _ = node.args
    return None if source.numel else sweep.make(prims.clone, base, node.spec.strides)


def widen_for_atomics(old: Node, node: Node, sweep: Sweep) -> Node | None:
    """Combines in 32 bits where the dtype has no atomic instruction."""
    if node.prim is not prims.scatter:
        return None
    base, indices, source, combine = node.args
    if combine == "set" or node.dtype.itemsize >= 4 or (combine == "sum" and node.dtype in HALF):
        return None
    wide = torch.float32 if node.dtype.is_floating_point else torch.int32
    scattered = sweep.make(prims.scatter, sweep.cast(base, wide), indices, sweep.cast(source, wide), combine)
    return sweep.cast(scattered, node.dtype)
