"""Lets one call be made several times from the same start, and leaves the user's objects as they were.

Each run gets its own deep copy of the module and the arguments, whose tensors share the originals' memory. Whatever a
run writes to memory that was there before it, through an argument, a closure or a global, is put back afterwards.
"""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nvprims import torch_hooks
from refs.torch_hooks import OpOverload, TorchDispatchMode, honour_lazy_bits, tree_leaves

_UNDECLARED_WRITES = ("running_mean", "running_var")  # batch norm's schemas do not say that it updates them


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _has_storage(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided


class _Computed(torch.autograd.Function):
    """The same memory as a tensor that is no leaf, and so may be updated in place."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class _StandIns(TorchFunctionMode):
    """Under `deepcopy`, gives each tensor's copy its memory, and neither its history, hooks nor version counter."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[int, torch.Tensor] = {}  # by the original's id. All runs share them, to compare gradients

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _has_storage(tensor):
            return tensor
        if isinstance(tensor, torch.nn.Parameter):
            return self.leaves.setdefault(id(tensor), torch.nn.Parameter(tensor.data, tensor.requires_grad))
        if not tensor.requires_grad:
            return tensor.data
        leaf = self.leaves.setdefault(id(tensor), tensor.data.requires_grad_())
        return leaf if tensor.is_leaf else _Computed.apply(leaf)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self.stand_in(args[0]) if func is torch.Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


class Sandbox:
    def __init__(self, fn: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self._call, self._stand_ins = (fn, args, kwargs), _StandIns()
        self.first_node = torch_hooks.next_node_number()  # older history is the user's, and is not differentiated
        owner = getattr(fn, "__self__", fn)
        modules = [each for each in (owner, *tree_leaves((args, kwargs))) if isinstance(each, torch.nn.Module)]
        # A parameter copies itself without asking any mode.
        given = [*tensors_in((args, kwargs)), *(p for module in modules for p in module.parameters())]
        self._memo = {id(t): self._stand_ins.stand_in(t) for t in given if isinstance(t, torch.nn.Parameter)}
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._saved: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self.written: dict[tuple, tuple[torch.Tensor, int | None]] = {}  # each tensor, and the version that it had

    def note_made(self, results: list[torch.Tensor], given: list[torch.Tensor]) -> list[torch.Tensor]:
        """Those of an operator's results that are new memory, which need never be put back."""
        old = {tensor.untyped_storage() for tensor in given if _has_storage(tensor)}
        new = [tensor for tensor in results if _has_storage(tensor) and tensor.untyped_storage() not in old]
        self._made.update(tensor.untyped_storage() for tensor in new)
        return new

    def about_to_write(self, tensor: torch.Tensor) -> None:
        if _has_storage(tensor) and (storage := tensor.untyped_storage()) not in self._made:
            if storage not in self._saved:
                self._saved[storage] = storage.clone()
            place = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
            self.written.setdefault(place, (tensor, torch_hooks.version(tensor)))

    @contextmanager
    def call(self) -> Iterator[tuple[Any, tuple, dict[str, Any]]]:
        """The function and arguments for one run. The first, under `Writes`, shows where later ones write."""
        fn, args, kwargs = self._call
        call = self._copy(fn), tuple(map(self._copy, args)), {name: self._copy(arg) for name, arg in kwargs.items()}
        # Parameters found on the way must be the same in the next run. All else is copied anew.
        self._memo = {key: value for key, value in self._memo.items() if isinstance(value, torch.nn.Parameter)}
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        try:
            with torch.random.fork_rng(gpus):
                yield call
        finally:
            for storage, saved in self._saved.items():
                if storage.nbytes() == saved.nbytes():  # else it was resized to be an `out=`
                    storage.copy_(saved)
            for tensor, version in reversed(self.written.values()):
                torch_hooks.set_version(tensor, version)

    def _copy(self, value: Any) -> Any:
        """What cannot be copied, such as an object that holds a lock, is shared."""
        memo = dict(self._memo)
        try:
            with self._stand_ins:
                copied = copy.deepcopy(value, memo)
        except (TypeError, RuntimeError, copy.Error):
            return value
        self._memo = memo
        return copied


def written_by(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args)) | kwargs
    names = [a.name for a in declared if (a.alias_info and a.alias_info.is_write) or a.name in _UNDECLARED_WRITES]
    return tensors_in([given.get(name) for name in names])


class Writes(TorchDispatchMode):
    """Tells the sandbox of each write of an eager run, and notes which GPU the run uses."""

    supports_higher_order_operators = True

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self.sandbox = sandbox
        self.gpu: torch.device | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        honour_lazy_bits()
        for tensor in written_by(op, args, kwargs):
            self.sandbox.about_to_write(tensor)
        result = self.run(op, args, kwargs)
        results = tensors_in(result)
        self.gpu = self.gpu or next((tensor.device for tensor in results if tensor.is_cuda), None)
        if not any(returned.alias_info for returned in op._schema.returns):
            for tensor in self.sandbox.note_made(results, tensors_in((args, kwargs))):
                self.made(tensor)
        return result

    def run(self, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def made(self, tensor: torch.Tensor) -> None:
        """An operator has returned this in new memory."""
