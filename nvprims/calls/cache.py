"""A call is served by a cached entry only if that entry's guards hold; else it is traced."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from executors.cache import BoundedCache
from executors.options import Options
from nvprims import torch_hooks
from nvprims.calls.entry import Compiled, compile_call
from nvprims.calls.lock import compiling
from nvprims.capture.guards import LAYOUT, MISS, Entry
from nvprims.capture.varying import History
from nvprims.reporting.report import Report
from refs.core.value import Untraceable

MOST_SIGNATURES = 256  # of one function
MOST_VARIANTS = 8  # of one signature: they differ in strides, alignment, settings or captured state
MOST_GENERAL = 64  # entries with symbolic sizes, of one function
_ANY_SHAPE = "any shape"  # the signature under which those are kept
_ATTEMPTS = 3  # to trace a call while another thread changes what it reads


def _signature(value: Any) -> Any:
    """Sorts calls into buckets, so that few guards need be tried. It decides nothing."""
    if type(value) in (tuple, list):
        return tuple([_signature(item) for item in value])
    if type(value) is dict:
        return _signature(tuple(value.values()))
    if type(value) is torch.Tensor and not value.is_nested:
        return value.shape, value.dtype, value.device
    return value if type(value) in (bool, int, float, str) and value == value else type(value)


def miss(fn: Any, args: tuple, kwargs: dict, out: Any = None) -> Any:
    return MISS


class Entries:
    """The compiled calls of one function. A subclass tries `_latest` first, as it serves most calls."""

    __slots__ = (
        "_options", "_from_dynamo", "_latest", "_entries", "_report", "_history", "_newest", "_culprits", "_is_hooked",
        "_exact_from",
    )  # fmt: skip

    def __init__(self, options: Options, from_dynamo: bool) -> None:
        self._options, self._from_dynamo = options, from_dynamo
        self._latest: Entry = miss
        self._entries = BoundedCache(MOST_SIGNATURES)
        self._report = Report()
        self._history = History()
        self._newest: Any = None  # the entry that was traced last
        self._culprits: Counter[str] = Counter()  # of the traces since the first
        self._is_hooked = False  # whether an entry was traced under checkpointing or the like
        self._exact_from = MOST_GENERAL  # the entries for one shape come before the general ones from this one on

    def _run_cached(self, fn: Any, args: tuple, kwargs: dict, out: Any) -> Any:
        """The call's result, or MISS. Which entry serves a call never depends on the calls before it."""
        for compiled, may_go_first in self._candidates(args, kwargs):
            self._latest, self._report = compiled.entry if may_go_first else miss, compiled.report
            if (result := compiled.entry(fn, args, kwargs, out)) is not MISS:
                return result
        self._latest = miss
        return MISS

    def _candidates(self, args: tuple, kwargs: dict) -> Iterator[tuple[Compiled, bool]]:
        """In the order in which to try them, each with whether a later call may try it before all others."""
        general = self._entries.get(_ANY_SHAPE, ())
        for number, compiled in enumerate(general[: self._exact_from]):
            yield compiled, not number
        for compiled in self._entries.get(_signature((args, kwargs)), ()) if self._entries else ():
            yield compiled, True
        for compiled in general[self._exact_from :]:
            yield compiled, False

    def _run_new(self, fn: Any, args: tuple, kwargs: dict, out: Any) -> Any:
        """Compiles the call and runs it. Nothing has run if that raises `Unproven`, `Untraceable` or `TraceFailed`."""
        for _ in range(_ATTEMPTS):
            with compiling():
                self._warn_if_unsteady(fn, args, kwargs)
                compiled = compile_call(fn, args, kwargs, self._options, self._from_dynamo, history=self._history)
                holds = compiled.entry(fn, args, kwargs, MISS) is not MISS  # else the trace may have seen other state
                if holds:
                    self._keep(_ANY_SHAPE if compiled.is_general else _signature((args, kwargs)), compiled)
            if holds and (result := compiled.entry(fn, args, kwargs, out)) is not MISS:
                return result
        culprit = compiled.entry.culprit(fn, args, kwargs)  # type: ignore[attr-defined]
        raise Untraceable(f"{culprit or 'state that it can reach'} changed while it was traced")

    def _forget_latest(self, report: Report) -> None:
        """For a call that no entry has served."""
        self._latest, self._report = miss, report

    def _keep(self, signature: Hashable, compiled: Compiled) -> None:
        """General entries may overlap, so the oldest goes first, and a new one takes no shape from another.

        Under a checkpoint it takes none from an entry for one shape either: computing again has to save the same.
        """
        earlier = self._entries.pop(signature, ())
        self._is_hooked |= torch_hooks.saving_is_hooked()
        if compiled.is_general and self._is_hooked and self._entries:
            self._exact_from = min(self._exact_from, len(earlier))
        entries = [*earlier, compiled][-MOST_GENERAL:] if compiled.is_general else [compiled, *earlier][:MOST_VARIANTS]
        self._entries.store(signature, entries)
        is_first = compiled is entries[0] and (self._exact_from or not compiled.is_general)
        self._latest = compiled.entry if is_first else miss
        self._newest, self._report = compiled.entry, compiled.report

    def _warn_if_unsteady(self, fn: Any, args: tuple, kwargs: dict) -> None:
        """Once for each cause of many traces."""
        culprit = self._newest.culprit(fn, args, kwargs) if self._newest else ""
        if not culprit or (culprit == LAYOUT and self._options.dynamic is False):
            return
        self._culprits[culprit] += 1
        if self._culprits[culprit] != MOST_VARIANTS:
            return
        advice = "Keep a number that changes often in a 0-dim tensor, and take no size as a plain int."
        if culprit == LAYOUT:
            advice = f"Its sizes cannot be symbolic: {self._history.failure}" if self._history.failure else ""
        name = getattr(fn, "__qualname__", "a function")
        warnings.warn(
            f"nvprims traces {name} again each time that {culprit} changes, which is slow. {advice}", stacklevel=5
        )
