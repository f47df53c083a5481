"""Turns a queue's record into a program, or runs it call by call. Only a sequence not seen before comes here.

A record is flat: each `Call` is followed by where its operands lie, then by the inputs that hold its floats and its
seeds. An int is a position in the queue's inputs. A pair is an earlier result's number and an offset into it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

import prims
from executors.driver.compile import compile_graph
from executors.options import Options
from executors.program import Program
from nvprims.deferred.calls import Call, Returned, bind
from nvprims.torch_hooks import address_of
from prims.graph import Graph, Origin
from prims.prim import Prim, Spec
from refs.tracing.tracer import Tracer


@dataclass(frozen=True, slots=True)
class Plan:
    """The program takes the queue's inputs, then `constants`, and fills the live results."""

    graph: Graph
    program: Program
    constants: list[torch.Tensor]  # made by refs, never the caller's
    pinned: bool  # whether it holds only for these storage offsets and sizes
    saved_bytes: int


class _Replay(Tracer):
    """Seeds are inputs: they were drawn when the call was made, as the generator may have been set since."""

    seeds: Iterator[Any]

    def apply(self, prim: Prim, args: tuple) -> Any:
        return next(self.seeds) if prim is prims.seed else super().apply(prim, args)


def _steps(record: Sequence, inputs: Sequence, view: Callable[[int, Spec, int], Any]) -> Iterator[tuple]:
    """Each call with its operands, floats and seeds."""
    items = iter(record)
    for call in items:
        places = zip(call.operands, islice(items, len(call.operands)))
        operands = [inputs[at] if type(at) is int else view(at[0], spec, at[1]) for spec, at in places]
        floats = [inputs[at] for at in islice(items, call.floats)]
        yield call, operands, floats, [inputs[at] for at in islice(items, len(call.seeds))]


def _fresh(call: Call, returns: Any, result: Any) -> Iterator[Any]:
    """The parts of a call's result that are not its operands."""
    if isinstance(returns, Returned):
        if returns.position < len(call.results):
            yield result
    elif isinstance(returns, (tuple, list)):
        for pair in zip(returns, result):
            yield from _fresh(call, *pair)


def build_plan(record: Sequence, inputs: list[torch.Tensor], live: Sequence[int], options: Options) -> Plan:
    tracer = _Replay()
    values = [tracer.input(tensor) for tensor in inputs]
    results: list[Any] = []

    def view(number: int, spec: Spec, offset: int) -> Any:
        whole = results[number]
        if (whole.shape, whole.strides, 0) == (spec.shape, spec.strides, offset):
            return whole
        return tracer.apply(prims.as_strided, (whole, spec.shape, spec.strides, offset))

    for call, operands, floats, seeds in _steps(record, values, view):
        for number in floats:
            number.weak = True
        tracer.origin, tracer.seeds = Origin(str(call.operator.op)), iter(seeds)
        args, kwargs = bind(call.arguments, iter(operands), iter(floats))
        result = tracer.run(call.function, *args, **kwargs)
        for value, spec in zip(_fresh(call, call.returns, result), call.results, strict=True):
            results.append(tracer.apply(prims.clone, (value, spec.strides)))  # so that it owns its memory
    graph = tracer.graph([results[number] for number in live])
    misaligned = [i for i, tensor in enumerate(tracer.tensors) if address_of(tensor) % 16]
    program = compile_graph(graph, options, misaligned)
    saved = sum(call.nbytes for call in record if type(call) is Call) - sum(k.bytes_moved for k in program.kernels)
    return Plan(graph, program, tracer.tensors[len(inputs) :], tracer.pinned, saved)


def run_unfused(record: Sequence, inputs: list[torch.Tensor], out: dict[int, torch.Tensor]) -> None:
    """Fills the live results by PyTorch's own kernels, for a sequence that no program could be made for."""
    results: list[torch.Tensor] = []

    def view(number: int, spec: Spec, offset: int) -> torch.Tensor:
        return results[number].as_strided(spec.shape, spec.strides, offset)

    for call, operands, floats, _ in _steps(record, inputs, view):
        args, kwargs = bind(call.arguments, iter(operands), (number.item() for number in floats))
        result = call.operator.run(*args, **kwargs)
        for tensor, allocate in zip(_fresh(call, call.returns, result), call.allocators, strict=True):
            target = out[len(results)] if len(results) in out else allocate()
            results.append(target.copy_(tensor) if target.numel() else target)
