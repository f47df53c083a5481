"""Runs the parts of an executable one after another."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from executors.launching.executable import Allocate, Executable
from executors.program import Run
from executors.replay.parts import Part
from executors.replay.tensors import picker

Chain = Callable[[list, Any], list]  # takes `inputs` and `out`, as a program does


class _Stage(NamedTuple):
    run: Run
    take: Callable[[Sequence], Sequence]  # its inputs, from among the buffers that are held
    keep: Callable[[Sequence], Sequence]  # those of them that a later part takes
    supplied: list[int | None]  # for each of its outputs, where in `out` the caller may supply its memory


def chain_parts(whole: Executable, parts: list[Part], runs: list[Run]) -> Chain:
    """A function that runs the parts in turn, and holds no buffer beyond its last use."""
    positions = {step.buffer: step.output for step in whole.steps if isinstance(step, Allocate)}
    last = {buffer: number for number, part in enumerate(parts) for buffer in part.takes}
    stages, buffers = [], list(range(whole.inputs))
    for number, (part, run) in enumerate(zip(parts, runs)):
        places = {buffer: place for place, buffer in enumerate(buffers)}
        kept = [buffer for buffer in buffers if last.get(buffer, -1) > number]
        take, keep = (picker([places[buffer] for buffer in some]) for some in (part.takes, kept))
        stages.append(_Stage(run, take, keep, list(map(positions.get, part.gives))))
        buffers = [*kept, *part.gives]
    final = stages.pop()

    def run_parts(held: list, out: Any) -> list:
        for run, take, keep, supplied in stages:
            taken, held[:] = list(take(held)), keep(held)
            held += run(taken, None if out is None else [None if k is None else out[k] for k in supplied])
        taken, held[:] = list(final.take(held)), ()
        return final.run(taken, out)

    return run_parts
