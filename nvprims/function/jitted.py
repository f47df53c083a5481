"""What `jit` makes of a function. A call takes the quick path if it provably writes no Python state, else Dynamo's."""

import functools
import sys
import types
from collections.abc import Callable, Hashable
from importlib import import_module
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

import torch
from torch.compiler import is_dynamo_compiling

from executors import events
from executors.cache import BoundedCache
from executors.driver.compile import NOT_ON_GPU
from executors.options import Options
from executors.program import Fallback, Unsupported
from nvprims import torch_hooks
from nvprims.calls.cache import MOST_SIGNATURES, Entries
from nvprims.calls.entry import TraceFailed
from nvprims.calls.on_host import needs_gpu
from nvprims.calls.reports import joined
from nvprims.capture.allowed import Transparent
from nvprims.capture.guards import MISS
from nvprims.capture.places import NotYet, Unproven
from nvprims.capture.trace import current_recorder
from nvprims.function.dynamo import Capture, capture_for
from nvprims.reporting import fallbacks
from nvprims.reporting.report import Report
from refs.core.value import Untraceable, leaves_of
from refs.tracing.recorder import is_plain

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
Out = TypeVar("Out")


def rebuilding(target: Any, options: Options) -> tuple:
    """For `pickle`: a call of the public `jit`, which later releases will still understand."""
    settings = (
        options.executor,
        options.strict,
        options.numerics,
        options.autotune,
        options.dynamic,
        options.cuda_graphs,
    )
    return import_module("nvprims").jit, (target, *settings)


def _kind(value: Any) -> Any:
    """What about an argument may decide whether the quick path can take a call."""
    if isinstance(value, torch.Tensor):
        return is_plain(value)
    return value if type(value) in (bool, str) else type(value)


class Jitted(Entries, Transparent, Generic[P, R]):
    # In slots, the cache is out of the way of whoever copies or searches `__dict__`.
    __slots__ = ("_unproven", "_capture", "_graphs", "_heard", "__dict__", "__weakref__")
    __wrapped__: Callable[P, R]
    _inner = "__wrapped__"

    def __init__(self, fn: Callable[P, R], options: Options) -> None:
        super().__init__(options, from_dynamo=False)
        functools.update_wrapper(self, fn, updated=())
        self._unproven = BoundedCache(MOST_SIGNATURES)  # why Dynamo has the calls with arguments of these kinds
        self._capture: Capture | None = None
        self._graphs: list[Any] = []  # those that ran in the latest call, if Dynamo had it
        self._heard: set[str] = set()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        result = self._latest(self.__wrapped__, args, kwargs)
        return self._search(args, kwargs, None) if result is MISS else result

    def into(self, out: Out, /, *args: P.args, **kwargs: P.kwargs) -> Out:
        """Calls the function and puts its result in `out`: a tensor, or containers of them, shaped as the result is.

        Kernels write straight into a tensor that has the result's strides and overlaps no input. Returns `out`.
        """
        targets = leaves_of(out, torch.Tensor)
        if torch.is_grad_enabled() and any(target.requires_grad for target in targets):
            raise RuntimeError("into() cannot write to a tensor that requires a gradient")
        result = self._latest(self.__wrapped__, args, kwargs, targets)
        values = leaves_of(self._search(args, kwargs, targets) if result is MISS else result, torch.Tensor)
        wanted, given = ([(tuple(t.shape), t.dtype) for t in tensors] for tensors in (values, targets))
        if wanted != given:
            raise ValueError(f"the function returns tensors of {wanted}, but into() was given {given}")
        pending = [(target, value) for target, value in zip(targets, values) if target is not value]
        for target, value in [(target, value.clone() if len(pending) > 1 else value) for target, value in pending]:
            target.copy_(value)
        return out

    @torch_hooks.hidden_from_dynamo
    def _search(self, args: tuple, kwargs: dict, out: Any) -> Any:
        fn: Any = self.__wrapped__
        if current_recorder() is not None:
            return fn(*args, **kwargs)
        if lifted := torch_hooks.own_mode_lifted(unpatched=True):
            with lifted:
                return self._search(args, kwargs, out)
        self._graphs = []
        if other := torch_hooks.interception():
            self._forget_latest(fallbacks.intercepted(fallbacks.name_of(fn), other, self._options, self._heard))
            return fn(*args, **kwargs)
        if (result := self._run_cached(fn, args, kwargs, out)) is not MISS:
            return result
        kinds = (*map(_kind, args), *kwargs, *map(_kind, kwargs.values()), torch.is_grad_enabled())
        if kinds not in self._unproven:
            try:
                return self._run_new(fn, args, kwargs, out)
            except NotYet as refusal:
                reason, retries = str(refusal), True
            except TraceFailed as failure:
                if self._options.strict:
                    raise failure.error from None
                reason, retries = str(failure), False
            except (Unproven, Untraceable) as refusal:
                self._hand_over(kinds, refusal)
                reason = ""
            if reason:  # an eager run makes a lazy module's parameters, or tells whether the call is bad
                result = self._run_eagerly(reason, args, kwargs, warns=not retries)
                if not retries:
                    self._unproven.store(kinds, reason)
                return result
        return self._run_captured(self._unproven.get(kinds, ""), args, kwargs)

    def _hand_over(self, kinds: Hashable, refusal: Exception) -> None:
        if self._options.strict and isinstance(refusal, Untraceable):
            raise Unsupported(f"a strict run cannot be traced: {refusal}") from refusal
        events.log.info("Dynamo captures %s: %s", fallbacks.name_of(self.__wrapped__), refusal)
        self._unproven.store(kinds, str(refusal))

    def _run_captured(self, reason: str, args: Any, kwargs: Any) -> Any:
        fn = self.__wrapped__
        if needs_gpu(self._options) and not torch.cuda.is_available():
            return self._run_eagerly(NOT_ON_GPU, args, kwargs, warns=True)
        self._capture = self._capture or capture_for(fn, self._options)
        graphs: list[Any] = []
        result = self._capture(fn, args, kwargs, graphs)
        self._graphs, refused = graphs, self._capture.blind_spots.refused
        if not graphs:
            self._note_eager(refused or f"{reason}, and Dynamo captured no graph", warns=True)
        elif refused:
            fallbacks.warn(Fallback(f"a part of {fallbacks.name_of(fn)}", refused), self._heard)
        return result

    def _run_eagerly(self, reason: str, args: Any, kwargs: Any, warns: bool) -> Any:
        if self._options.strict and warns:
            raise Unsupported(f"a strict run cannot be traced: {reason}")
        result = self.__wrapped__(*args, **kwargs)  # a bad call raises eager's error here, and is no fallback
        self._note_eager(reason, warns)
        return result

    def _note_eager(self, reason: str, warns: bool) -> None:
        name = fallbacks.name_of(self.__wrapped__)
        self._forget_latest(fallbacks.ran_eagerly(name, reason, self._heard if warns else None))

    def bound_to(self, fn: Callable[P, R]) -> "Jitted[P, R]":
        """For a like function, such as a replica's `forward`. It shares the entries, whose guards look at it."""
        twin = Jitted(fn, self._options)
        twin._entries, twin._unproven, twin._heard = self._entries, self._unproven, self._heard
        twin._history = self._history
        return twin

    @property
    def report(self) -> Report:
        """What the latest call ran."""
        if self._graphs:
            breaks = fallbacks.report_of(*(graph.graph_break for graph in self._graphs if graph.graph_break))
            return joined([*(graph.report for graph in self._graphs), breaks])
        self._report.refresh()
        return self._report

    @property
    def __code__(self) -> types.CodeType:  # torch.export asks a module's `forward` for it
        return self.__wrapped__.__code__

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "Jitted[P, R]": ...

    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Rest], R]", instance: object, owner: type | None = None
    ) -> Callable[Rest, R]: ...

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
        return rebuilding(self.__wrapped__, self._options)

    def __repr__(self) -> str:
        return f"nvprims.jit({self.__wrapped__!r}, executor={self._options.executor!r})"
