"""Turns one call into a cache entry: guards, then the compiled programs, then the code that builds the result."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from executors.driver.compile import compile_graph
from executors.options import Options
from executors.program import Fallback, Program, Unsupported
from nvprims import torch_hooks
from nvprims.autograd.function import Step, apply_step
from nvprims.capture import guards
from nvprims.capture.guards import Entry, Source
from nvprims.capture.state import State
from nvprims.capture.trace import SideEffect, Trace, View, trace
from nvprims.reporting.report import Report
from prims.graph import INPUT, Graph
from prims.layout import is_dense
from prims.prim import Kind, Spec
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


def misaligned_among(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [i for i, tensor in enumerate(tensors) if tensor.data_ptr() & 15]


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
    graph, tensors, report = traced.graph, traced.tensors, Report()
    guards.guard_settings(source, uses_attention=any(node.prim.kind is Kind.LIBRARY for node in graph.nodes))
    names = guards.guard_state(source, state, tensors)
    guards.guard_layouts(source, names, tensors)
    if traced.mutated or traced.pinned:
        guards.guard_memory(source, names, tensors, traced.pinned)
    guards.guard_values(source, names, tensors, traced.read)
    if traced.sees_leaves:
        guards.guard_leaves(source, names, tensors)

    # A tensor mapped from a file may start at any byte. The CPU can read it there, but no kernel can.
    stray = {i for i, tensor in enumerate(tensors) if tensor.data_ptr() % tensor.element_size()}
    if any(traced.pinned or i in traced.mutated or not is_dense(tensors[i].shape, tensors[i].stride()) for i in stray):
        raise Untraceable("a tensor's address is not a multiple of the size of its elements")
    given = [f"{name}.clone()" if i in stray else name for i, name in enumerate(names)]
    inputs = ", ".join([*given, *map(source.constant, traced.constants)])
    outputs = "".join(f"o{k}, " for k in range(traced.outputs))
    assign = f"{outputs}= " if outputs else ""
    misaligned = [i for i in misaligned_among([*tensors, *traced.constants]) if i not in stray]
    if traced.differentiable:
        reach = _reach(state, tensors) if traced.hides_gradients else None
        step = Step(traced, options, misaligned, reach, expect_loss=from_dynamo)
        report, call = step.report, "(fn, args, kwargs)" if traced.hides_gradients else "None"
        source.body.append(f"{assign}{source.constant(apply_step)}({source.constant(step)}, {call}, {inputs})")
    else:
        program = compile_graph(graph, options, misaligned)
        report.forward.add(graph, program)
        run, into = f"{source.constant(program)}.run", source.constant(_run_into(graph, program, traced.results))
        source.body.append(f"{assign}{run}([{inputs}]) if out is None else {into}([{inputs}], out)")
    if traced.bumped:
        bumped = "".join(f"{names[i]}, " for i in traced.bumped)
        source.body.append(f"{source.constant(torch_hooks.bump_versions)}(({bumped}))")
    source.body += [f"{names[i]}.copy_(o{k})" for i, k in traced.assigned]
    for number, (kind, which) in enumerate(traced.results):
        if kind == "view":
            value = f"{source.constant(_view)}({names[which.input]}, {source.constant(which)})"
        else:
            value = names[which] if kind == "input" else f"o{which}"
        source.body.append(f"r{number} = {value}")
    for place, name, value in state.stores:
        source.body.append(f"{source.variable(place)}[{name!r}] = {source.constant(value)}")
    source.body += traced.lines
    return Compiled(source.build(), report)


def _reach(state: State, tensors: Sequence[torch.Tensor]) -> Entry:
    """A function that finds the tensors again, provided that the rest of the state is as it was."""
    source = Source()
    source.body.append(f"return [{', '.join(guards.guard_state(source, state, tensors))}]")
    return source.build()


def _view(base: torch.Tensor, view: View) -> torch.Tensor:
    base = base.detach() if base.requires_grad and not view.requires_grad else base
    with torch.set_grad_enabled(view.differentiable or (torch.is_grad_enabled() and not view.requires_grad)):
        return base.as_strided(view.spec.shape, view.spec.strides, base.storage_offset() + view.spec.offset)


def _run_into(graph: Graph, program: Program, results: list[tuple[str, Any]]) -> Callable[..., list]:
    """Lets kernels write straight into those of the caller's tensors that are laid out as their outputs are."""
    roots = [node.root for node in graph.outputs]
    fresh = [node.root is node and node.prim is not INPUT and roots.count(node) == 1 for node in graph.outputs]
    specs = [node.spec for node in graph.outputs]

    def run(inputs: list[torch.Tensor], out: Sequence[torch.Tensor]) -> list:
        taken = set(map(torch_hooks.storage_address, inputs))
        direct: list[torch.Tensor | None] = [None] * len(specs)
        for (kind, k), tensor in zip(results, out) if len(out) == len(results) else ():
            fits = kind == "output" and fresh[k] and Spec.of(tensor)._replace(offset=0) == specs[k]
            if fits and not tensor.data_ptr() & 15 and torch_hooks.storage_address(tensor) not in taken:
                taken.add(torch_hooks.storage_address(tensor))
                direct[k] = tensor
        torch_hooks.bump_versions([tensor for tensor in direct if tensor is not None])
        return program.run(inputs, direct)

    return run
