"""How the keys of attention for a few queries are divided among warps and blocks."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from executors.products.attention_calls import Attention
from executors.products.templates import WARP, Declined
from executors.target import Properties
from prims.graph import INPUT
from prims.sizes import ceil_div

_MAX_TURNS = 32 * WARP  # each lane has a word of bits for which of the warp's chunks are visible


@dataclass(frozen=True)
class Tuning:
    """Measured on an H100, with caches of 128 to 32,768 positions."""

    warps: int = 8  # in a block, where a multiprocessor must have room for two
    lone_warps: int = 16  # where each block gets a multiprocessor of its own, and many others get none
    few_blocks: float = 0.75  # the share of multiprocessors up to which that is so
    enough_blocks: float = 0.45  # the share that draws all of memory's bandwidth; clusters are widened to reach it
    least_warps: int = 4
    widest_lean_head: int = 128  # with a wider one, a thread needs all the registers that it can have
    prefetch_bytes: int = 2**23  # that may be asked for before the mask is known
    long_chunk_width: int = 64  # up to this width of a head, the registers hold a chunk of 32 keys rather than 16
    lone_block_bytes: int = 2**18  # that a block may read while most multiprocessors idle, before the library wins


TUNING = Tuning()


class KeyTiling(NamedTuple):
    """`length` keys in `chunks` of `chunk`, shared by `cluster` blocks of `warps`. A warp takes `turns` chunks."""

    length: int
    chunk: int
    chunks: int
    turns: int
    warps: int
    cluster: int
    blocks: int  # of all clusters
    blocks_per_sm: int

    def chunk_at(self, turn: str) -> str:
        """C++ for the chunk that a warp takes in that turn. `part` is its block's place in the cluster."""
        return f"({turn} * {self.warps} + warp) * {self.cluster} + part"


def divide_keys(attention: Attention, clusters: int, halves: int, properties: Properties) -> KeyTiling:
    """Each of the `clusters` has keys of its own, and queries that fill so many `halves` of a tile."""
    length, processors = attention.key.shape[2], properties.multiprocessors
    width = max(attention.key.shape[3], attention.value.shape[3])
    if attention.query.dtype is torch.float32:  # which takes the registers of three 16-bit numbers
        width *= 3
    chunk = 32 if width <= TUNING.long_chunk_width else 16
    chunks = ceil_div(length, chunk)
    cluster = _cluster_size(clusters, chunks, properties)
    blocks = clusters * cluster
    is_lone, is_lean = blocks <= TUNING.few_blocks * processors, width * halves <= TUNING.widest_lean_head
    warps = TUNING.lone_warps if is_lone and is_lean else TUNING.warps
    while warps > TUNING.least_warps and cluster * warps >= 2 * chunks:
        warps //= 2
    turns, blocks_per_sm = ceil_div(chunks, cluster * warps), 2 if is_lean and not is_lone else 1
    tiling = KeyTiling(length, chunk, chunks, turns, warps, cluster, blocks, blocks_per_sm)
    if turns > _MAX_TURNS or _loses_to_the_library(attention, tiling, processors):
        raise Declined("too few blocks would share a long cache")
    return tiling


def _cluster_size(clusters: int, chunks: int, properties: Properties) -> int:
    size, enough = 1, TUNING.enough_blocks * properties.multiprocessors
    while size < properties.max_cluster and size * clusters < enough and 2 * size * TUNING.least_warps <= chunks:
        size *= 2
    return size


def _loses_to_the_library(attention: Attention, tiling: KeyTiling, processors: int) -> bool:
    """That spreads a long cache over all multiprocessors, but only without a mask, and from plain tensors."""
    is_plain = attention.bias is None and all(a.root.prim is INPUT for a in (attention.key, attention.value))
    most_idle = 3 * tiling.blocks < processors
    return is_plain and most_idle and tiling.length * attention.key_bytes // tiling.cluster > TUNING.lone_block_bytes
