"""Turns one call into a cache entry: guards, then the compiled programs, then the code that builds the result."""

from collections.abc import Callable
from typing import Any, NamedTuple

from executors import events
from executors.options import Options
from nvprims.calls import stored
from nvprims.calls.body import write_body
from nvprims.calls.on_host import entry_on_host, is_on_host
from nvprims.capture import guards
from nvprims.capture.graph import Trace
from nvprims.capture.guards import Entry, Source
from nvprims.capture.places import Unproven
from nvprims.capture.state import State
from nvprims.capture.trace import trace
from nvprims.capture.varying import History, SymbolicSizes
from nvprims.reporting.report import Report
from prims.prim import Kind
from refs.core.value import Untraceable


class Compiled(NamedTuple):
    entry: Entry
    report: Report
    is_general: bool = False  # whether it holds for more than one shape


class TraceFailed(Exception):
    """The function raised `error` while it was traced. Only an eager run tells whether the call is bad."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"tracing raised {type(error).__name__}: {error}")
        self.error = error


def compile_call(
    fn: Any,
    args: tuple,
    kwargs: dict,
    options: Options,
    from_dynamo: bool,
    show: Callable[[Trace], Any] | None = None,
    history: History | None = None,
) -> Compiled:
    """Nothing is run. Dynamo guards the function itself, and passes changing floats as 0-dim tensors.

    Sizes that differ from those in the `history` become symbolic, unless the function can only take plain ones.
    """
    options, history = options.with_torch_settings(), history or History()
    state = State(fn, args, kwargs, follow_function=not from_dynamo)

    def attempt(sizes: SymbolicSizes) -> tuple[Trace, Source, SymbolicSizes, str | None]:
        """The last is the key under which to store the trace, if it is new and can be stored."""
        source, key = Source(), stored.key_of(fn, args, options, sizes)
        if key and (traced := stored.load(key, args, sizes)):
            return traced, source, sizes, None
        try:
            traced = trace(fn, args, kwargs, state, source, options, sizes, from_dynamo)
            return traced, source, sizes, key if stored.can_store(source) else None
        except (Unproven, Untraceable):
            raise
        except Exception as error:
            raise TraceFailed(error) from error

    sizes = SymbolicSizes.choose(state, history, options.dynamic, fn.examples if from_dynamo else ())
    try:
        traced, source, sizes, key = attempt(sizes)
    except (Untraceable, TraceFailed) as failure:
        if not sizes:
            raise
        traced, source, sizes, key = attempt(SymbolicSizes())
        history.failure = str(failure).partition("\n")[0]
        events.log.info("sizes cannot be symbolic in %s: %s", fn, history.failure)
    if not show and is_on_host(traced, options):
        return Compiled(*entry_on_host(fn, traced, state), is_general=True)
    if traced.joint and from_dynamo:
        traced.joint.arrive_together = getattr(fn, "arrive_together", False)
    compiled = _compile(traced, state, source, options, sizes, from_dynamo)
    if key:
        stored.store(key, traced, args, sizes)
    if show:
        show(traced)
    return compiled


def _compile(
    traced: Trace, state: State, source: Source, options: Options, sizes: SymbolicSizes, from_dynamo: bool
) -> Compiled:
    graph, tensors = traced.graph, traced.tensors
    _close_symbols(sizes, traced.pinned)
    guards.guard_settings(source, uses_attention=any(node.prim.kind is Kind.LIBRARY for node in graph.nodes))
    names = guards.guard_state(source, state, tensors)
    guards.guard_layouts(source, names, tensors, sizes)
    if traced.mutated or traced.pinned:
        guards.guard_memory(source, names, tensors, traced.pinned, has_symbols=bool(sizes.specs))
    guards.guard_values(source, names, tensors, traced.read)
    if traced.sees_leaves:
        guards.guard_leaves(source, names, tensors)
    source.sizes = repr(tuple(sizes.symbols.sizes))
    report = write_body(source, traced, names, options, expect_loss=from_dynamo)
    guards.guard_sizes(source, sizes, state)  # last, as the passes and the partition may have assumed more
    source.body += traced.lines
    return Compiled(source.build(), report, sizes.is_general())


def _close_symbols(sizes: SymbolicSizes, pinned: bool) -> None:
    """A trace that is `pinned` to the size of a storage holds for one shape only."""
    sizes.symbols.place = str
    for symbol in sizes.symbols.sizes if pinned else ():
        symbol.specialize()
    sizes.symbols.learns = False
    for place, _ in sizes.integers.values():
        place.tests = [("type({0}) is int", None)]
