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
    take: Callable[[Sequence], Sequence]  # its inputs, from among all buffers
    last_uses: list[int]
    gives: tuple[int, ...]
    supplied: list[int | None]  # for each of those, where in `out` the caller may supply its memory


def _store(buffers: list, numbers: Sequence[int], tensors: list) -> None:
    for number, tensor in zip(numbers, tensors):
        buffers[number] = tensor


def chain_parts(whole: Executable, parts: list[Part], runs: list[Run]) -> Chain:
    """A function that runs the parts in turn, and holds no buffer beyond its last use."""
    positions = {step.buffer: step.output for step in whole.steps if isinstance(step, Allocate)}
    last = {buffer: number for number, part in enumerate(parts) for buffer in part.takes}
    *stages, final = [
        _Stage(run, picker(p.takes), [b for b in p.takes if last[b] == n], p.gives, list(map(positions.get, p.gives)))
        for n, (p, run) in enumerate(zip(parts, runs))
    ]
    blanks = [None] * (max(last, default=0) + 1 - whole.inputs)

    def run_parts(inputs: list, out: Any) -> list:
        buffers = inputs + blanks
        inputs.clear()
        for run, take, last_uses, gives, supplied in stages:
            taken = list(take(buffers))
            for buffer in last_uses:
                buffers[buffer] = None
            into = None if out is None else [None if k is None else out[k] for k in supplied]
            _store(buffers, gives, run(taken, into))
        return final.run(list(final.take(buffers)), out)

    return run_parts
