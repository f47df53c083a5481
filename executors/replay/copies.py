"""Copies many tensors into a graph's memory, or out of it, in one launch."""

import struct
from collections.abc import Callable, Sequence
from importlib.resources import files
from itertools import accumulate

from executors.target import Built, Code, Target
from prims.sizes import ceil_div

_COPIES = 128  # in one launch: their parameters fit the 4 KB that every driver allows
_THREADS = 256
_BLOCK_BYTES = 16384

_builds: dict[Target, Callable[[], Built]] = {}


def copy_kernel(target: Target) -> Callable[[], Built]:
    """Starts building it."""
    if target not in _builds:
        sizes = f"constexpr unsigned COPIES = {_COPIES}, THREADS = {_THREADS}, BLOCK_BYTES = {_BLOCK_BYTES};\n"
        text = files("executors.replay").joinpath("copies.cuh").read_text()
        _builds[target] = target.build(Code("replay_copies", sizes + text, _THREADS))
    return _builds[target]


class Copies:
    """`regions` has the address and the bytes of each copy's fixed side, which is written if `inward`."""

    def __init__(self, target: Target, regions: Sequence[tuple[int, int]], inward: bool) -> None:
        self._launch = copy_kernel(target)().launch
        self._batches = []
        for first in range(0, len(regions), _COPIES):
            batch = regions[first : first + _COPIES]
            addresses, sizes = zip(*batch, *[(0, 0)] * (_COPIES - len(batch)))
            *starts, blocks = accumulate((ceil_div(size, _BLOCK_BYTES) for size in sizes), initial=0)
            constant = struct.pack(f"={2 * _COPIES}Q{_COPIES}II4x", *addresses, *sizes, *starts, inward)
            pack = struct.Struct(f"={len(batch)}Q{8 * (_COPIES - len(batch))}x").pack
            if blocks:
                self._batches.append((slice(first, first + _COPIES), blocks, pack, constant))

    def run(self, moving: Sequence[int], stream: int) -> None:
        """`moving` has the address of each copy's other side."""
        for batch, blocks, pack, constant in self._batches:
            self._launch(blocks, pack(*moving[batch]) + constant, stream)
