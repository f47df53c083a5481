"""The calls of one flush: how they become a program, and how they run without one.

A record is flat: each `Call` is followed by where its operands lie, then by the inputs that hold its floats and its
seeds. An int is a position in the queue's inputs. A pair is an earlier result's number and an offset into it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch

import prims
from executors import events
from executors.driver.compile import compile_graph
from executors.options import Options
from executors.program import Program
from nvprims.deferred.calls import Call, Returned, bind
from nvprims.torch_hooks import address_of, allocator
from prims.graph import Graph, Origin
from prims.prim import Prim, Spec
from refs.tracing.tracer import Tracer


class Batch(NamedTuple):
    record: list[Any]
    inputs: list[torch.Tensor]
    placement: list[int]  # which inputs share storage, and their addresses modulo 16
    live: dict[int, tuple[torch.UntypedStorage, Spec]]  # the results that someone still holds, by number

    @property
    def calls(self) -> list[Call]:
        return [entry for entry in self.record if type(entry) is Call]


@dataclass(frozen=True, slots=True)
class FusedBatch:
    """The program takes a batch's inputs, then `constants`, and fills its live results."""

    program: Program
    constants: list[torch.Tensor]  # made by refs, never the caller's
    blanks: list[Callable[[], torch.Tensor]]  # for each live result, makes a tensor that can be given its storage
    pinned: bool  # whether it holds only for these storage offsets and sizes
    eager_bytes: int  # of memory traffic, had the calls run one by one
    saved_bytes: int

    def run(self, batch: Batch) -> None:
        places = zip(self.blanks, batch.live.values())
        out = [blank().set_(storage, 0, spec.shape, spec.strides) for blank, (storage, spec) in places]
        self.program.run([*batch.inputs, *self.constants], out)


def _blank(spec: Spec) -> Callable[[], torch.Tensor]:
    return allocator(Spec.contiguous((0,), spec.dtype, spec.device))


class _BatchTracer(Tracer):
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


def fuse(batch: Batch, options: Options) -> FusedBatch:
    with events.stage("trace"):
        tracer = _BatchTracer()
        graph = _trace(batch, tracer)
    misaligned = [i for i, tensor in enumerate(tracer.tensors) if address_of(tensor) % 16]
    program = compile_graph(graph, options, misaligned)
    eager = sum(call.nbytes for call in batch.calls)
    saved = eager - sum(kernel.bytes_moved for kernel in program.kernels)
    blanks = [_blank(spec) for _, spec in batch.live.values()]
    return FusedBatch(program, tracer.tensors[len(batch.inputs) :], blanks, tracer.pinned, eager, saved)


def _trace(batch: Batch, tracer: _BatchTracer) -> Graph:
    values = [tracer.input(tensor) for tensor in batch.inputs]
    results: list[Any] = []

    def view(number: int, spec: Spec, offset: int) -> Any:
        whole = results[number]
        if (whole.shape, whole.strides, 0) == (spec.shape, spec.strides, offset):
            return whole
        return tracer.apply(prims.as_strided, (whole, spec.shape, spec.strides, offset))

    for call, operands, floats, seeds in _steps(batch.record, values, view):
        for number in floats:
            number.weak = True
        tracer.origin, tracer.seeds = Origin(str(call.operator.op)), iter(seeds)
        args, kwargs = bind(call.arguments, iter(operands), iter(floats))
        result = tracer.run(call.function, *args, **kwargs)
        for value, spec in zip(_fresh(call, call.returns, result), call.results, strict=True):
            results.append(tracer.apply(prims.clone, (value, spec.strides)))  # so that it owns its memory
    return tracer.graph([results[number] for number in batch.live])


def run_unfused(batch: Batch) -> None:
    """Makes the updates and fills the live results by PyTorch's own kernels."""
    out = {n: _blank(spec)().set_(storage, 0, spec.shape, spec.strides) for n, (storage, spec) in batch.live.items()}
    results: list[torch.Tensor] = []

    def view(number: int, spec: Spec, offset: int) -> torch.Tensor:
        return results[number].as_strided(spec.shape, spec.strides, offset)

    for call, operands, floats, _ in _steps(batch.record, batch.inputs, view):
        args, kwargs = bind(call.arguments, iter(operands), (number.item() for number in floats))
        result = call.operator.run(*args, **kwargs)
        for tensor, allocate in zip(_fresh(call, call.returns, result), call.allocators, strict=True):
            target = out[len(results)] if len(results) in out else allocate()
            results.append(target.copy_(tensor) if target.numel() else target)


def salvage(batch: Batch) -> None:
    """Fills the live results of a program that was stopped half way. No update is made a second time."""
    steps = _steps(batch.record, batch.inputs, lambda *place: None)
    updated = [operands[i] for call, operands, _, _ in steps for i in call.written if operands[i] is not None]
    kept = [tensor.clone() for tensor in updated]
    run_unfused(batch)
    for tensor, values in zip(updated, kept):
        tensor.copy_(values)
