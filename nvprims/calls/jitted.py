"""A call is served by a cached entry only if that entry's guards hold; else it is traced."""

import functools
import sys
import threading
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from executors.options import Options
from executors.program import Unsupported
from nvprims import torch_hooks
from nvprims.calls.entry import Compiled, call_eagerly, compile_call, eager_report
from nvprims.capture.guards import MISS, Entry
from nvprims.capture.trace import current_recorder
from nvprims.reporting.report import Report
from refs.core.value import convert_leaves

MOST_SIGNATURES = 256  # of one function
MOST_VARIANTS = 8  # of one signature: they differ in strides, alignment, settings or captured state
_ATTEMPTS = 3  # in a row, to trace a function that changes Python state: it may just have been filling a cache

# Tracing reads and may restore Python state that functions share, so only one thread traces at a time.
_tracing = threading.RLock()


def _signature(value: Any) -> Any:
    """Sorts calls into buckets, so that few guards need be tried. It decides nothing."""
    if type(value) in (tuple, list):
        return tuple([_signature(item) for item in value])
    if type(value) is dict:
        return _signature(tuple(value.values()))
    if type(value) is torch.Tensor and not value.is_nested:
        return value.shape, value.dtype
    return value if type(value) in (bool, int, float, str) and value == value else type(value)


def _miss(fn: Any, args: tuple, kwargs: dict, out: Any = None) -> Any:
    return MISS


class Jitted:
    """What `jit` makes of a function."""

    # In slots, the cache is out of the way of guards, which look at `__dict__` when one jitted function calls another.
    __slots__ = (
        "_options",
        "_from_dynamo",
        "_latest",
        "_entries",
        "_side_effects",
        "_report",
        "__dict__",
        "__weakref__",
    )
    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any], options: Options, from_dynamo: bool = False) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._options, self._from_dynamo = options, from_dynamo
        self._latest: Entry = _miss
        self._entries: OrderedDict[Hashable, list[Compiled]] = OrderedDict()
        self._side_effects: dict[Hashable, tuple[int, Report]] = {}  # by the types of the arguments
        self._report = Report()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        result = self._latest(self.__wrapped__, args, kwargs)
        return self._search(args, kwargs, None) if result is MISS else result

    def into(self, out: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function and puts its result in `out`: a tensor, or containers of them, shaped as the result is.

        Kernels write straight into a tensor that has the result's strides and overlaps no input. Returns `out`.
        """
        targets: list[torch.Tensor] = []
        convert_leaves(out, torch.Tensor, targets.append)
        if torch.is_grad_enabled() and any(target.requires_grad for target in targets):
            raise RuntimeError("into() cannot write to a tensor that requires a gradient")
        result = self._latest(self.__wrapped__, args, kwargs, targets)
        values: list[torch.Tensor] = []
        convert_leaves(self._search(args, kwargs, targets) if result is MISS else result, torch.Tensor, values.append)
        wanted, given = ([(tuple(t.shape), t.dtype) for t in tensors] for tensors in (values, targets))
        if wanted != given:
            raise ValueError(f"the function returns tensors of {wanted}, but into() was given {given}")
        pending = [(target, value) for target, value in zip(targets, values) if target is not value]
        for target, value in [(target, value.clone() if len(pending) > 1 else value) for target, value in pending]:
            target.copy_(value)
        return out

    @torch_hooks.hidden_from_dynamo
    def _search(self, args: tuple, kwargs: dict, out: Any) -> Any:
        fn = self.__wrapped__
        if current_recorder() is not None:
            return fn(*args, **kwargs)
        if other := torch_hooks.interception():
            if self._options.strict and not torch_hooks.only_shapes_wanted():
                raise Unsupported(f"a strict run cannot be fused under {other}")
            self._report, self._latest = eager_report(fn, f"it is called under {other}"), _miss
            return fn(*args, **kwargs)
        signature = _signature((args, kwargs))
        for compiled in self._entries.get(signature, ()):
            self._latest, self._report = compiled.entry, compiled.report
            if (result := compiled.entry(fn, args, kwargs, out)) is not MISS:
                return result
        kinds = (*map(type, args), *kwargs, *map(type, kwargs.values()), torch.is_grad_enabled())
        count, report = self._side_effects.get(kinds, (0, None))
        if report is not None and count >= _ATTEMPTS:
            self._report, self._latest = report, _miss
            return fn(*args, **kwargs)
        with _tracing:
            self._warn_if_unsteady(self._entries.get(signature, []), args, kwargs)
            compiled = compile_call(fn, args, kwargs, self._options, self._from_dynamo)
            self._report, self._latest = compiled.report, _miss
            self._side_effects.pop(kinds, None)
            if compiled.entry is call_eagerly and len(self._side_effects) < MOST_SIGNATURES:
                self._side_effects[kinds] = count + 1, compiled.report
            elif compiled.fused:
                self._keep(signature, compiled)
        if (result := compiled.entry(fn, args, kwargs, out)) is not MISS:
            if not compiled.fused and compiled.entry is not call_eagerly:  # only now is the call known to be good
                self._keep(signature, compiled)
            return result
        culprit = compiled.entry.culprit(fn, args, kwargs)  # type: ignore[attr-defined]
        reason = f"{culprit or 'state that it can reach'} changed while it was traced"  # by a thread or a library
        if len(self._side_effects) < MOST_SIGNATURES:
            self._side_effects[kinds] = count + 1, eager_report(fn, reason)
        if self._options.strict:
            raise Unsupported(f"a strict run cannot be fused: {reason}")
        self._report = eager_report(fn, reason)
        return fn(*args, **kwargs)

    def _warn_if_unsteady(self, variants: list[Any], args: tuple, kwargs: dict) -> None:
        if len(variants) == MOST_VARIANTS and (name := variants[0].entry.culprit(self.__wrapped__, args, kwargs)):
            warnings.warn(
                f"nvprims.jit traces {getattr(self, '__qualname__', 'a function')} again each time that {name!r} "
                "changes, which is slow. Keep a number that changes often in a 0-dim tensor.",
                stacklevel=4,
            )

    def _keep(self, signature: Hashable, compiled: Compiled) -> None:
        with _tracing:
            self._entries[signature] = [compiled, *self._entries.pop(signature, ())][:MOST_VARIANTS]
            self._latest, self._report = compiled.entry, compiled.report
            if len(self._entries) > MOST_SIGNATURES:
                self._entries.popitem(last=False)

    @property
    def report(self) -> Report:
        """What the latest call ran."""
        self._report.refresh()
        return self._report

    @property
    def __code__(self) -> types.CodeType:  # torch.export asks a module's `forward` for it
        return self.__wrapped__.__code__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return functools.partial(self, instance) if is_dynamo_compiling() else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        if found is self:  # as a decorator, it has taken the function's name
            return self.__qualname__  # type: ignore[attr-defined]
        return Jitted, (self.__wrapped__, self._options)

    def __repr__(self) -> str:
        return f"nvprims.jit({self.__wrapped__!r}, executor={self._options.executor!r})"


def report_call(fn: Any, args: tuple, kwargs: dict, options: Options) -> Report:
    """Compiles the call, and neither runs nor caches it."""
    if other := torch_hooks.interception():
        return eager_report(fn, f"it is called under {other}")
    with _tracing:
        return compile_call(fn, args, kwargs, options).report
