"""Modes that run each call for real and again on meta copies. The program sees only the real call's effects."""

import re
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from refs.core.eager import EAGER
from refs.core.registry import lookup
from refs.core.value import NoRef
from refs.meta.converter import MetaConverter
from refs.meta.mismatch import MetaMismatch, describe, first_difference
from refs.mode import TorchRefsMode
from refs.torch_hooks import (
    TorchDispatchMode,
    below_autograd,
    tree_leaves,
    tree_map,
    without_dispatch_modes,
    without_function_modes,
)

Runner = Callable[[tuple, dict[str, Any]], Any]
_META = torch.device("meta")
_DATA_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
# PyTorch has no exception type for reading a meta tensor's data.
_DATA_MESSAGES = (
    "Cannot copy out of meta tensor",
    "cannot be called on meta tensors",
    "data-independent implementation",
    "aten::_unique",  # which has no tag before torch 2.13
    "cannot repeat_interleave a meta tensor",
    "tensor_split expected tensor_indices_or_sections to be on cpu",
)


class _CrossRef:
    def __init__(self, on_mismatch: Callable[[MetaMismatch], None] | None = None) -> None:
        super().__init__()
        self.on_mismatch = on_mismatch
        self.checked: Counter[tuple[str, str]] = Counter()  # by op and source
        self.unchecked: dict[tuple[str, str], str] = {}  # the reason, by op and source

    def _cross_check(self, func: Any, args: tuple, kwargs: dict[str, Any], runners: dict[str, Runner]) -> Any:
        # The real call may change its arguments' metadata, and so may each run on meta tensors.
        converters = {source: MetaConverter() for source in runners}
        copies = {source: _to_meta(converter, args, kwargs) for source, converter in converters.items()}
        convertible = not any(converter.misses for converter in converters.values())
        with without_function_modes():
            inputs = describe(args, kwargs) if convertible else ""
        result = func(*args, **kwargs)

        name = resolve_name(func) or getattr(func, "__qualname__", str(func))
        with without_function_modes():
            outputs = _tensors(result)
            dense = convertible and all(
                t.layout is torch.strided and not (t.is_quantized or t.is_nested) for t in outputs
            )
            excuse = self._excuse(func, (args, kwargs), outputs) if dense else "a tensor has no meta copy"
        for source, run in runners.items():
            reason, difference = (excuse, None) if excuse else _compare(func, run, copies[source], result)
            if reason:
                self.unchecked[name, source] = reason
                continue
            self.checked[name, source] += 1
            if difference:
                mismatch = MetaMismatch(name, inputs, source, *difference)
                if self.on_mismatch is None:
                    raise mismatch
                self.on_mismatch(mismatch)
        return result

    def _excuse(self, func: Any, arguments: Any, outputs: list[torch.Tensor]) -> str | None:
        """Why a run on meta tensors would say nothing about this call."""
        return None


class MetaCrossRefDispatchMode(_CrossRef, TorchDispatchMode):
    """Checks every operator call, in backward too, against its meta kernel and its ref on meta tensors.

    A difference raises `MetaMismatch`, or goes to `on_mismatch` if that is given.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if op.namespace == "profiler":  # these act on the process, and must run once
            return op(*args, **(kwargs or {}))
        runners: dict[str, Runner] = {"meta kernel": lambda args, kwargs: op(*args, **kwargs)}
        if (function := lookup(op)) is not None:
            runners["ref"] = lambda args, kwargs: EAGER.call(function, args, kwargs)
        with below_autograd():  # as most calls already are, but not the `detach` that saves a tensor for backward
            return self._cross_check(op, args, kwargs or {}, runners)

    def _excuse(self, func: Any, arguments: Any, outputs: list[torch.Tensor]) -> str | None:
        if any(isinstance(leaf, (torch.UntypedStorage, torch.ScriptObject)) for leaf in tree_leaves(arguments)):
            return "an argument has no meta copy"
        if not _tensors(arguments) and not any(isinstance(leaf, torch.device) for leaf in tree_leaves(arguments)):
            return "no argument says which device it runs on"
        if not func._schema.returns and not func._schema.is_mutable:
            return "it has no result"
        return None


class MetaCrossRefFunctionMode(_CrossRef, TorchFunctionMode):
    """Checks every torch function and method that returns tensors, on meta tensors, with and without refs.

    A difference raises `MetaMismatch`, or goes to `on_mismatch` if that is given.
    """

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "__set__") or func is torch.autograd.grad:
            return func(*args, **(kwargs or {}))

        def plain(args: tuple, kwargs: dict[str, Any]) -> Any:
            if _tensors((args, kwargs)):
                return func(*args, **kwargs)
            with _META:
                return func(*args, **kwargs)

        def with_refs(args: tuple, kwargs: dict[str, Any]) -> Any:
            with TorchRefsMode():
                return plain(args, kwargs)

        return self._cross_check(func, args, kwargs or {}, {"meta kernel": plain, "ref": with_refs})

    def _excuse(self, func: Any, arguments: Any, outputs: list[torch.Tensor]) -> str | None:
        if not outputs:
            return "it returns no tensor"
        if any(callable(leaf) for leaf in tree_leaves(arguments)):
            return "it would call its Python argument twice"
        if len({t.device for t in (*_tensors(arguments), *outputs) if t.ndim}) > 1:
            return "it moves data between devices"
        if torch.amp.is_autocast_available(kind := outputs[0].device.type) and torch.is_autocast_enabled(kind):
            return "meta tensors have no autocast"
        return None


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _to_meta(converter: MetaConverter, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    def convert(leaf: Any) -> Any:
        return _META if isinstance(leaf, torch.device) else converter(leaf)

    # tree_map would turn a torch.Size into a tuple, which `Tensor.new` reads as data.
    args, kwargs = tree_map(convert, (args, kwargs), is_leaf=lambda node: isinstance(node, torch.Size))
    return args, kwargs | {"device": _META} if "device" in kwargs else kwargs


def _depends_on_data(func: Any, message: str) -> bool:
    """Whether that is why the call failed on meta tensors. A torch function fails in an operator, which is named."""
    if named := re.match(r"aten::(\w+)(?:\.(\w+))?: attempted to run this operator with Meta", message):
        func = getattr(getattr(torch.ops.aten, named[1]), named[2] or "default")
    return any(tag in getattr(func, "tags", ()) for tag in _DATA_TAGS) or any(m in message for m in _DATA_MESSAGES)


def _compare(func: Any, run: Runner, arguments: tuple, real: Any) -> tuple[str | None, tuple[str, str] | None]:
    """The reason why there is nothing to compare, or else the first difference."""
    try:
        with without_dispatch_modes(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real call has given them
            meta = run(*arguments)
    except NoRef as refusal:
        return f"no ref: {refusal}", None
    except Exception as error:
        message = str(error).strip().partition("\n")[0]
        if _depends_on_data(func, str(error)):
            return "it depends on data", None
        return None, ("exception", f"it succeeds, but raises {type(error).__name__} ({message})")
    with without_function_modes():
        return None, first_difference(real, meta)
