"""The steps of a cut graph: pieces that are traced and fused, and calls that are left to PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.fx import Node

from executors import events
from executors.options import Options
from executors.program import Fallback, Unsupported
from nvprims import torch_hooks
from nvprims.backend.captured import Captured
from nvprims.backend.session import Rehearsal
from nvprims.calls.cache import Entries
from nvprims.calls.entry import TraceFailed, compile_call
from nvprims.calls.lock import compiling
from nvprims.calls.reports import joined
from nvprims.capture.guards import MISS
from nvprims.capture.places import Unproven
from nvprims.reporting.fallbacks import report_of
from nvprims.reporting.report import Report
from refs.core.value import Untraceable
from refs.tracing.recorder import is_plain


class Step(Protocol):
    inputs: Sequence[Node]
    outputs: Sequence[Node]

    def __call__(self, *values: Any) -> Any: ...

    def rehearse(self, rehearsal: Rehearsal, values: Sequence[Any]) -> Callable[[], Any]:
        """Adds what it would run to the rehearsal, and returns a function that runs it."""

    @property
    def report(self) -> Report: ...


class MustCut(Exception):
    """A piece cannot be traced as it is. Nothing of it has run."""

    def __init__(self, node: Node | None, reason: str, after: Node | None = None) -> None:
        """`node` is None if no one node is to blame. It may then be enough to end the piece `after` a node."""
        self.node, self.reason, self.after = node, reason, after


class Piece(Entries):
    def __init__(self, captured: Captured, options: Options) -> None:
        super().__init__(options, from_dynamo=True)
        self.captured, self.inputs, self.outputs = captured, captured.inputs, captured.outputs

    def __call__(self, *values: Any) -> Any:
        result = self._latest(self.captured, values, {})
        return self._search(values) if result is MISS else result

    @torch_hooks.hidden_from_dynamo
    def _search(self, values: tuple) -> Any:
        if torch_hooks.interception():
            return self.captured(*values)
        if (result := self._run_cached(self.captured, values, {}, None)) is not MISS:
            return result
        return self._or_cut(values, lambda: self._run_new(self.captured, values, {}, None))

    def rehearse(self, rehearsal: Rehearsal, values: Sequence[Any]) -> Callable[[], Any]:
        with compiling():
            fn, args, show = self.captured, tuple(values), rehearsal.traces.append
            compiled = self._or_cut(values, lambda: compile_call(fn, args, {}, self._options, True, show))
        rehearsal.reports.append(compiled.report)
        return lambda: compiled.entry(fn, args, {})

    def _or_cut(self, values: Sequence[Any], compile: Callable[[], Any]) -> Any:
        for node, value in zip(self.inputs, values):
            if isinstance(value, torch.Tensor) and not is_plain(value) and (user := self.captured.first_user(node)):
                raise MustCut(user, f"it takes {_what(value)}")
        try:
            return compile()
        except (Unproven, Untraceable, TraceFailed) as refusal:
            raise MustCut(self.captured.stopped_at, str(refusal)) from refusal

    @property
    def report(self) -> Report:
        return self._report


def _what(tensor: torch.Tensor) -> str:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"a {type(tensor).__name__}, which is a subclass of Tensor"
    return "a sparse, quantised, nested or lazily conjugated tensor"


class Eager:
    """With no `fallback`, it computes nothing that a kernel could. `bodies` are the compiled graphs that it calls."""

    def __init__(self, captured: Captured, fallback: Fallback | None, options: Options, bodies: Sequence[Any] = ()):
        if fallback and options.refuses(fallback.library):
            where = f" ({fallback.location})" if fallback.location else ""
            raise Unsupported(f"a strict run cannot leave {fallback.operation} to PyTorch: {fallback.reason}{where}")
        self.run = captured.eagerly
        self.inputs, self.outputs, self.fallback = captured.inputs, captured.outputs, fallback
        self.bodies, self._own = bodies, report_of(fallback) if fallback else Report()

    @property
    def report(self) -> Report:
        return joined([self._own, *(body.report for body in self.bodies)])

    def __call__(self, *values: Any) -> Any:
        if self.fallback and events.listeners:
            events.fell_back(self.fallback)
        return self.run(*values)

    def rehearse(self, rehearsal: Rehearsal, values: Sequence[Any]) -> Callable[[], Any]:
        rehearsal.reports.append(self._own)
        return lambda: self.run(*values)
