"""Decides how each input reaches a graph, whose kernels have their addresses built in.

An input that stays where it is, as a parameter does, is *pinned*: the graph reads it in place, and holds only for
calls that have it at that address. One that moves is *staged*: each call copies it into the graph's own memory, and
back if it is updated. Either is right for any input, so what is learnt here only decides the speed.
"""

import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from executors.replay.tensors import LENT, extent_of
from prims.layout import is_dense

_MOST_ADDRESSES = 64  # that a large input may take turns among, and still get a graph for each


class Places(NamedTuple):
    """Positions among the inputs of a part."""

    staged: tuple[int, ...]
    pinned: tuple[int, ...]
    updated: tuple[int, ...]  # the staged ones that are copied back
    checked: tuple[int, ...]  # those whose layouts each call compares with the captured ones


class Placement:
    """`positions` are those of the inputs on the device, of which the `anchored` cannot be staged.

    PyTorch chose the layouts of the `foreign` inputs. Up to `free_bytes` are copied without a second thought.
    """

    def __init__(
        self,
        positions: Sequence[int],
        written: Collection[int],
        foreign: Collection[int],
        anchored: Collection[int],
        free_bytes: int,
    ) -> None:
        self._positions, self._written, self._foreign, self._anchored = positions, written, foreign, anchored
        self._free_bytes = free_bytes
        # The storages that each input has been in, by its address. An equal address alone may be the allocator's luck.
        self._seen_in: dict[int, dict[int, weakref.ref]] = {position: {} for position in positions}
        self._transient: set[int] = set()  # those that do not come back to their addresses

    def observe(self, inputs: Sequence[torch.Tensor], addresses: Sequence[int]) -> Places:
        """Takes note of a call, and returns the places for calls like it."""
        storages = {i: inputs[i].untyped_storage() for i in self._positions}
        moved = [i for i in self._positions if self._has_moved(i, addresses[i], storages[i])]
        sharers = Counter(storages.values())
        tied = {storages[i] for i in self._written if sharers[storages[i]] > 1}  # a copy would not see the update
        unbound = [i for i in moved if storages[i] not in LENT and storages[i] not in tied]
        staged = self._worth_copying(inputs, [i for i in unbound if self._may_copy(inputs, i)])
        pinned, updated = set(self._positions) - staged, staged.intersection(self._written)
        return Places(*(tuple(sorted(each)) for each in (staged, pinned, updated, staged.union(self._foreign))))

    def _has_moved(self, i: int, address: int, storage: torch.UntypedStorage) -> bool:
        """Takes note of where the input is now."""
        if i in self._transient:
            return True
        seen = self._seen_in[i]
        if len(seen) > _MOST_ADDRESSES or any(earlier() is None for earlier in seen.values()):
            self._transient.add(i)
            seen.clear()
            return True
        seen[address] = weakref.ref(storage)
        return len(seen) > 1

    def _worth_copying(self, inputs: Sequence[torch.Tensor], movable: list[int]) -> set[int]:
        costs = {i: extent_of(inputs[i]) * (2 if i in self._written else 1) for i in movable}
        staged, spent = set(), 0
        for i in sorted(movable, key=costs.__getitem__):
            spent += costs[i]
            if spent <= self._free_bytes or self._is_data(inputs, i):
                staged.add(i)
        return staged

    def _may_copy(self, inputs: Sequence[torch.Tensor], i: int) -> bool:
        """Copying back what lies between an input's elements could undo someone else's write."""
        tensor = inputs[i]
        has_gaps = i in self._written and not is_dense(tensor.shape, tensor.stride())
        return not (has_gaps or i in self._anchored or tensor.is_conj() or tensor.is_neg())

    def _is_data(self, inputs: Sequence[torch.Tensor], i: int) -> bool:
        """Large weights and caches move seldom, and then get a new graph. A batch is new at every call."""
        return i in self._transient and i not in self._written and not isinstance(inputs[i], torch.nn.Parameter)
