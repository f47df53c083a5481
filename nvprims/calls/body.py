"""Compiles a trace, and writes the part of an entry that runs it and names its results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from executors.driver.compile import compile_graph
from executors.options import Options
from executors.program import Program
from nvprims import torch_hooks
from nvprims.autograd.function import AutogradFunction
from nvprims.autograd.symbolic import Sizes, with_values
from nvprims.capture.graph import Trace, View
from nvprims.capture.guards import Source
from nvprims.reporting.report import Report
from prims.graph import INPUT, Graph
from prims.layout import Shape, is_dense
from prims.prim import Spec
from refs.core.value import Untraceable


def misaligned_among(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [i for i, tensor in enumerate(tensors) if tensor.data_ptr() & 15]


def write_body(source: Source, traced: Trace, names: Sequence[str], options: Options, expect_loss: bool) -> Report:
    """`names` has the variable for each of the trace's tensors. Returned tensor `i` ends up in the variable `r{i}`."""
    graph, tensors, report = traced.graph, traced.tensors, Report()
    # A tensor mapped from a file may start at any byte. The CPU can read it there, but no kernel can.
    stray = {i for i, tensor in enumerate(tensors) if tensor.data_ptr() % tensor.element_size()}
    if any(traced.pinned or i in traced.mutated or not is_dense(tensors[i].shape, tensors[i].stride()) for i in stray):
        raise Untraceable("a tensor's address is not a multiple of the size of its elements")
    given = [f"{name}.clone()" if i in stray else name for i, name in enumerate(names)]
    inputs = ", ".join([*given, *map(source.constant, traced.constants)])
    outputs = "".join(f"o{k}, " for k in range(traced.outputs))
    assign = f"{outputs}= " if outputs else ""
    misaligned = [i for i in misaligned_among([*tensors, *traced.constants]) if i not in stray]
    if traced.joint:
        function = AutogradFunction(traced.joint, options, misaligned, expect_loss)
        report, tracked = function.report, [f"{assign}{source.constant(function)}([{inputs}], {source.sizes})"]
        tracked += [f"{names[i]}.copy_(o{k})" for i, k in traced.assigned]
        if not torch.is_grad_enabled():  # the function turns gradients on itself
            tracked = [f"with {source.constant(torch.enable_grad)}(): {'; '.join(tracked)}"]
        source.body += tracked
    else:
        program = compile_graph(graph, options, misaligned)
        report.forward.add(graph, program)
        run, into = f"{source.constant(program)}.run", source.constant(_run_into(graph, program, traced.results))
        arguments = f"[{inputs}], out, {source.sizes}"
        source.body.append(f"{assign}{run}({arguments}) if out is None else {into}({arguments})")
    if traced.bumped:
        bumped = "".join(f"{names[i]}, " for i in traced.bumped)
        source.body.append(f"{source.constant(torch_hooks.bump_versions)}(({bumped}))")
    source.body += [f"o{k} = {source.constant(_untracked_view)}(o{k})" for k in traced.untracked_views]
    for number, (kind, which) in enumerate(traced.results):
        if kind == "view":
            layout = f"{which.spec.shape}, {which.spec.strides}, {which.spec.offset}"  # these may name symbols
            value = f"{source.constant(_view)}({names[which.input]}, {source.constant(which)}, {layout})"
        else:
            value = names[which] if kind == "input" else f"o{which}"
        source.body.append(f"r{number} = {value}")
    return report


def _view(base: torch.Tensor, view: View, shape: Shape, strides: Shape, offset: int) -> torch.Tensor:
    base = base.detach() if base.requires_grad and not view.requires_grad else base
    with torch.set_grad_enabled(view.differentiable or (torch.is_grad_enabled() and not view.requires_grad)):
        return base.as_strided(shape, strides, base.storage_offset() + offset)


def _untracked_view(tensor: torch.Tensor) -> torch.Tensor:
    """A view that is made under `no_grad` of a tensor with a history says that it requires a gradient, and has none."""
    with torch.no_grad():
        return tensor.detach().requires_grad_().view_as(tensor)


def _run_into(graph: Graph, program: Program, results: list[tuple[str, Any]]) -> Callable[..., list]:
    """Lets kernels write straight into those of the caller's tensors that are laid out as their outputs are."""
    roots = [node.root for node in graph.outputs]
    fresh = [node.root is node and node.prim is not INPUT and roots.count(node) == 1 for node in graph.outputs]
    specs_for = with_values([node.spec for node in graph.outputs], graph.symbols)

    def run(inputs: list[torch.Tensor], out: Sequence[torch.Tensor], sizes: Sizes) -> list:
        specs = specs_for(sizes)
        taken = set(map(torch_hooks.storage_address, inputs))
        direct: list[torch.Tensor | None] = [None] * len(specs)
        for (kind, k), tensor in zip(results, out) if len(out) == len(results) else ():
            fits = kind == "output" and fresh[k] and Spec.of(tensor)._replace(offset=0) == specs[k]
            if fits and not tensor.data_ptr() & 15 and torch_hooks.storage_address(tensor) not in taken:
                taken.add(torch_hooks.storage_address(tensor))
                direct[k] = tensor
        torch_hooks.bump_versions([tensor for tensor in direct if tensor is not None])
        return program.run(inputs, direct, sizes)

    return run
