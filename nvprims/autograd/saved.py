"""What a call keeps for backward.

Autograd's own `save_for_backward` frees and checks all of a node's tensors together, while a compiled call stands for
many nodes. Here each tensor is checked only by a backward that reads it, and freed when no result can need it again.
Inputs are kept as aliases, so assigning to their `.data` does not change what backward computes again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nvprims import torch_hooks
from nvprims.torch_hooks import version_of
from prims.layout import same_strides
from prims.prim import Spec
from refs.tracing.recorder import is_plain


class Keeping(NamedTuple):
    """What every call of one function keeps. All but `positions` refer to the tensors by their place in that."""

    positions: list[int]  # among forward's inputs, then its outputs
    aliased: list[int]  # the caller has the tensor itself
    versioned: list[int]  # the caller can write to its memory
    uses: list[frozenset[int]]  # it is needed until, of each of these sets of results, one has gone backward
    freed_by: dict[int, list[int]]  # those that each set of results frees, as far as it has been worked out


FREED: Any = object()
_MOST_SETS = 64


class Saved:
    __slots__ = ("_keeping", "_tensors", "_versions", "_unpack", "_spent", "_is_whole")

    def __init__(self, keeping: Keeping, everything: list[Any]) -> None:
        self._keeping, self._spent, self._is_whole = keeping, 0, True
        self._tensors = tensors = [everything[i] for i in keeping.positions]
        if hooks := torch_hooks.saving_hooks():
            self._pack(*hooks)
            return
        for k in keeping.aliased:
            tensors[k] = tensors[k].detach()
        self._unpack: Callable[[Any], Any] | None = None
        self._versions = self._versions_now()

    def _pack(self, pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> None:
        """As in eager, what a hook takes is not checked for changes, and it can tell a parameter."""
        tensors = self._tensors
        for k in self._keeping.aliased:
            if not (tensors[k].requires_grad and tensors[k].is_leaf):
                tensors[k] = tensors[k].detach()
        self._tensors = [(pack(tensor), Spec.of(tensor), tensor.data_ptr() & 15) for tensor in tensors]
        self._unpack, self._versions = unpack, []

    def _versions_now(self) -> list[int]:
        return list(map(version_of, map(self._tensors.__getitem__, self._keeping.versioned)))

    def is_freed(self, k: int) -> bool:
        return self._tensors[k] is FREED

    def has_changed(self) -> bool:
        """Whether one that is still kept has been updated in place."""
        kept = [(self._tensors[k], version) for k, version in zip(self._keeping.versioned, self._versions)]
        return any(tensor is not FREED and version_of(tensor) != version for tensor, version in kept)

    def is_intact(self) -> bool:
        """Whether none has been freed or updated in place."""
        return self._is_whole and (not self._versions or self._versions == self._versions_now())

    def check(self, wanted: Sequence[int]) -> None:
        if self.is_intact():
            return
        tensors, versions = self._tensors, dict(zip(self._keeping.versioned, self._versions))
        if any(tensors[k] is FREED for k in wanted):
            raise RuntimeError(
                "Trying to backward through the graph a second time: what a compiled function saved was freed by "
                "the first backward. Specify retain_graph=True there."
            )
        for k in wanted:
            if k in versions and version_of(tensors[k]) != versions[k]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"a compiled function saved a {tensors[k].dtype} tensor of shape {list(tensors[k].shape)} at "
                    f"version {versions[k]}, and it is at version {version_of(tensors[k])}"
                )

    def take(self, wanted: Sequence[int], unpacked: dict[int, torch.Tensor], for_kernels: bool = False) -> list[Any]:
        """`unpacked` has what hooks have returned in this backward: checkpointing gives each tensor only once.

        A CUDA graph lends the same objects to every call. So what the user might get hold of is an alias.
        """
        self.check(wanted)
        tensors = self._tensors
        if self._unpack is None:
            return [tensors[k] for k in wanted] if for_kernels else [tensors[k].detach() for k in wanted]
        for k in wanted:
            if k not in unpacked:
                packed, spec, misalignment = tensors[k]
                unpacked[k] = _as_packed(self._unpack(packed), spec, bool(misalignment))
        return [unpacked[k] for k in wanted]

    def free(self, places: Sequence[int]) -> None:
        self._is_whole = False
        for k in places:
            self._tensors[k] = FREED

    def spend(self, results: int) -> None:
        """These results have gone backward, and the graph is not retained."""
        if self._spent | results == self._spent:
            return
        self._spent, self._is_whole = self._spent | results, False
        if results == -1:
            self._tensors = [FREED] * len(self._tensors)
            return
        spent, known = self._spent, self._keeping.freed_by
        if (freed := known.get(spent)) is None:
            freed = [k for k, uses in enumerate(self._keeping.uses) if all(use & spent for use in uses)]
            if len(known) < _MOST_SETS:
                known[spent] = freed
        self.free(freed)


def _as_packed(tensor: Any, spec: Spec, misaligned: bool) -> torch.Tensor:
    """What an unpack hook returned, as the kind of tensor that was packed: kernels read it as raw memory."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"an unpack hook has to return a tensor, not a {type(tensor).__name__}")
    if tensor.shape != spec.shape:
        raise RuntimeError(f"an unpack hook returned shape {list(tensor.shape)} for a tensor of {list(spec.shape)}")
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.numel() and is_plain(tensor) and not tensor.untyped_storage().nbytes():
        raise RuntimeError("an unpack hook returned a tensor whose memory has been freed")
    return in_layout(tensor, spec, misaligned)


def readable(tensor: torch.Tensor, spec: Spec, misaligned: bool = False) -> torch.Tensor:
    """As `in_layout`, for a plain tensor on the right device. A library's workspace may be of any size."""
    fits = tensor.stride() == spec.strides and tensor.dtype is spec.dtype and not tensor.data_ptr() & 15
    return tensor if fits or tensor.shape != spec.shape else in_layout(tensor, spec, misaligned)


def in_layout(tensor: torch.Tensor, spec: Spec, misaligned: bool = False) -> torch.Tensor:
    """The tensor if a program that was built for this spec can read it, else a copy that it can."""
    shape, dtype, device, strides, _ = spec
    is_alike = is_plain(tensor) and (tensor.dtype, tensor.device) == (dtype, device)
    lies_alike = is_alike and ((found := tensor.stride()) == strides or same_strides(shape, found, strides))
    if lies_alike and (misaligned or not tensor.data_ptr() & 15):
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if all(strides):
        return copy.copy_(tensor)
    distinct = tuple([slice(None) if stride else slice(1) for stride in strides])
    copy[distinct] = tensor[distinct]
    return copy
