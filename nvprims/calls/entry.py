"""Turns one call into a cache entry: guards, then the compiled programs, then the code that builds the result."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from executors.options import Options
from executors.program import Fallback, Unsupported
from nvprims.calls.body import write_body
from nvprims.capture import guards
from nvprims.capture.graph import Trace
from nvprims.capture.guards import Entry, Source
from nvprims.capture.state import State
from nvprims.capture.trace import SideEffect, trace
from nvprims.reporting.report import Report
from prims.prim import Kind
from refs.core.value import Untraceable
from refs.tracing.recorder import is_plain


class Compiled(NamedTuple):
    entry: Entry
    report: Report
    fused: bool = True


def eager_report(fn: Any, reason: str) -> Report:
    report = Report()
    name = getattr(fn, "__qualname__", type(fn).__name__)
    report.forward.fallbacks.append(Fallback(f"all of {name}", reason))
    return report


@contextmanager
def _without_collection() -> Iterator[None]:
    """A compile makes many objects and little garbage, and one full collection can take longer than all of it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def compile_call(fn: Any, args: tuple, kwargs: dict, options: Options, from_dynamo: bool = False) -> Compiled:
    """Nothing is run. Dynamo guards the function itself, and passes changing floats as 0-dim tensors."""
    state, source = State(fn, args, kwargs, follow_function=not from_dynamo), Source()
    traced = None
    try:
        traced = trace(fn, args, kwargs, state, source, options, read_scalars=from_dynamo)
        return _compile(traced, state, source, options, from_dynamo)
    except Untraceable as refusal:
        state.restore()
        if options.strict:
            raise Unsupported(f"a strict run cannot be traced: {refusal}") from refusal
        if isinstance(refusal, SideEffect):
            return Compiled(call_eagerly, eager_report(fn, str(refusal)), fused=False)
        reason = str(refusal)
    except Exception as failure:
        if options.strict or traced is not None:
            raise
        reason = f"tracing raised {type(failure).__name__}: {failure}"  # the eager run tells whether the call is bad
    return Compiled(_eager_entry(state), eager_report(fn, reason), fused=False)


def call_eagerly(fn: Any, args: tuple, kwargs: dict, out: Any = None) -> Any:
    return fn(*args, **kwargs)


def _eager_entry(state: State) -> Entry:
    """Eager is right whatever changes, so this guards only what may well make another call traceable."""
    source = Source()
    guards.guard_settings(source, uses_attention=False)
    for place in [place for place in state.places if place.name == "training" and type(place.value) is bool][:1]:
        source.require(f"{source.variable(place)} is {place.value}")
    state.places = [
        p for p in state.places if p.argument or (isinstance(p.value, torch.Tensor) and not is_plain(p.value))
    ]
    given = [p.value for p in state.found.values() if p.argument and isinstance(p.value, torch.Tensor)]
    given = [tensor for tensor in given if is_plain(tensor)]
    guards.guard_layouts(source, guards.guard_state(source, state, given), given)
    source.body.append("return fn(*args, **kwargs)")
    return source.build()


def _compile(traced: Trace, state: State, source: Source, options: Options, from_dynamo: bool) -> Compiled:
    graph, tensors = traced.graph, traced.tensors
    guards.guard_settings(source, uses_attention=any(node.prim.kind is Kind.LIBRARY for node in graph.nodes))
    names = guards.guard_state(source, state, tensors)
    guards.guard_layouts(source, names, tensors)
    if traced.mutated or traced.pinned:
        guards.guard_memory(source, names, tensors, traced.pinned)
    guards.guard_values(source, names, tensors, traced.read)
    if traced.sees_leaves:
        guards.guard_leaves(source, names, tensors)

    reach = _reach(state, tensors) if traced.differentiable and traced.hides_gradients else None
    report = write_body(source, traced, names, options, reach, expect_loss=from_dynamo)
    for place, name, value in state.stores:
        source.body.append(f"{source.variable(place)}[{name!r}] = {source.constant(value)}")
    source.body += traced.lines
    return Compiled(source.build(), report)


def _reach(state: State, tensors: Sequence[torch.Tensor]) -> Entry:
    """A function that finds the tensors again, provided that the rest of the state is as it was."""
    source = Source()
    source.body.append(f"return [{', '.join(guards.guard_state(source, state, tensors))}]")
    return source.build()
