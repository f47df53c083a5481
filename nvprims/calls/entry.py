"""Turns one call into a cache entry: guards, then the compiled programs, then the code that builds the result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from executors.options import Options
from nvprims.calls.body import write_body
from nvprims.capture import guards
from nvprims.capture.graph import Trace
from nvprims.capture.guards import Entry, Source
from nvprims.capture.places import Unproven
from nvprims.capture.state import State
from nvprims.capture.trace import trace
from nvprims.reporting.report import Report
from prims.prim import Kind
from refs.core.value import Untraceable


class Compiled(NamedTuple):
    entry: Entry
    report: Report


class TraceFailed(Exception):
    """The function raised `error` while it was traced. Only an eager run tells whether the call is bad."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"tracing raised {type(error).__name__}: {error}")
        self.error = error


def compile_call(
    fn: Any, args: tuple, kwargs: dict, options: Options, from_dynamo: bool, show: Callable[[Trace], Any] | None = None
) -> Compiled:
    """Nothing is run. Dynamo guards the function itself, and passes changing floats as 0-dim tensors."""
    options = options.with_torch_settings()
    state, source = State(fn, args, kwargs, follow_function=not from_dynamo), Source()
    try:
        traced = trace(fn, args, kwargs, state, source, options, read_scalars=from_dynamo)
    except (Unproven, Untraceable):
        raise
    except Exception as error:
        raise TraceFailed(error) from error
    compiled = _compile(traced, state, source, options, from_dynamo)
    if show:
        show(traced)
    return compiled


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
    source.body += traced.lines
    return Compiled(source.build(), report)


def _reach(state: State, tensors: Sequence[torch.Tensor]) -> Entry:
    """A function that finds the tensors again, provided that the rest of the state is as it was."""
    source = Source()
    source.body.append(f"return [{', '.join(guards.guard_state(source, state, tensors))}]")
    return source.build()
