"""Cuts an executable into parts that can be captured, and parts that must run between those.

Each part is an executable of its own. It takes buffers of the whole as its inputs, and gives others as its outputs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from executors.launching.executable import (
    Allocate,
    Call,
    Conform,
    Copy,
    Executable,
    Formula,
    Free,
    HostElement,
    Launch,
    Pointer,
    Seed,
    Step,
    Tensor,
)
from executors.launching.launcher import find_operator
from prims.prim import PRIMS, Kind
from prims.sizes.symbols import evaluator
from prims.torch_hooks import named_arguments

# These never wait for the device or read its data on the host.
_CAPTURED_PRIMS = {"matmul", "convolution", "convolution_backward", "attention", "attention_backward", "reinterpret"}
_CAPTURED_OPERATORS = ("aten.sort.", "aten.topk.")
_NAMING_A_BUFFER = (Tensor, Pointer, Seed, HostElement, Allocate, Conform)


@dataclass(frozen=True)
class Part:
    executable: Executable
    takes: tuple[int, ...]  # the whole's buffer, for each input
    gives: tuple[int, ...]  # and for each output
    capturable: bool


def mentions(value: Any) -> Iterator[Any]:
    """All inside a step, or inside tuples of steps and arguments, that has a `buffer`."""
    if isinstance(value, _NAMING_A_BUFFER):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from mentions(item)


def made_by(step: Step) -> list[int]:
    if isinstance(step, Call):
        return [buffer for buffer in step.results if buffer is not None]
    return [step.buffer] if isinstance(step, Allocate) else []


def used_by(step: Any) -> list[int]:
    return [] if isinstance(step, Allocate) else [each.buffer for each in mentions(step)]


def is_view(step: Step) -> bool:
    return isinstance(step, Call) and step.prim == "reinterpret"


def is_work(step: Step) -> bool:
    return isinstance(step, (Launch, Call, Copy)) and not is_view(step)


def written_by(steps: Iterable[Step]) -> set[int]:
    """The buffers whose memory these steps write in place."""
    written: set[int] = set()
    for step in reversed(list(steps)):
        if isinstance(step, Copy):
            written.add(step.target.buffer)
        elif isinstance(step, Launch):
            written.update(a.buffer for a in step.arguments if type(a) is Pointer and a.written)
        elif is_view(step) and not written.isdisjoint(made_by(step)):
            written.update(used_by(step))
    return written


def _rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to every tuple in it, the inner ones first."""
    if not isinstance(value, tuple):
        return value
    items = [_rebuilt(item, change) for item in value]
    return change(tuple(items) if type(value) is tuple else type(value)(*items))


def with_sizes(executable: Executable, sizes: Sequence[int]) -> Executable:
    """With a number in the place of each formula."""
    values: dict[str, Any] = {}

    def evaluate(value: Any) -> Any:
        if type(value) is not Formula:
            return value
        if value.text not in values:
            values[value.text] = evaluator(len(sizes), value.text)(*sizes)
        return values[value.text]

    steps, outputs = _rebuilt((executable.steps, executable.outputs), evaluate)
    return replace(executable, steps=steps, outputs=outputs, symbols=0, guards=())


def obstacle(step: Step, device: torch.device, elsewhere: set[int]) -> str | None:
    """Why the step cannot be captured. `elsewhere` has the inputs that are not on the device."""
    if isinstance(step, Copy) and not elsewhere.isdisjoint(used_by(step)):
        return f"an update of a tensor that is not on {device}"
    if not isinstance(step, Call):
        return None
    name = step.operator or f"prims.{step.prim}"
    if PRIMS[step.prim].kind is not Kind.LIBRARY:
        return f"{name}, which is left to PyTorch"
    if step.device != device:
        return f"{name}, whose operands are not on {device}"
    if step.prim not in _CAPTURED_PRIMS and not name.startswith(_CAPTURED_OPERATORS):
        return f"{name}, which may need the host"
    if named_arguments(find_operator(name), *step.args).get("dropout_p"):
        return f"{name}, whose dropout draws from the generator"
    return None


def _may_go_first(step: Step, captured: list[Step]) -> bool:
    """Seeds and arithmetic on the host's scalars need no cut: they can run before the steps gathered so far."""
    if not isinstance(step, Call) or step.operator is not None:
        return False
    if not (used := set(used_by(step))):
        return True
    return used.isdisjoint(written_by(captured)) and not any(used.intersection(made_by(s)) for s in captured)


def _stretches(steps: Iterable[Step], why_not: Callable[[Step], str | None]) -> tuple[list[list[Step]], list[str]]:
    """Lists of steps, of which those at odd positions can be captured, and the reasons for the cuts."""
    stretches: list[list[Step]] = [[], []]
    reasons, latest = [], stretches[0]
    for step in steps:
        if not isinstance(step, Conform):  # which stays with its call
            reason = why_not(step)
            if reason and not _may_go_first(step, stretches[-1]):
                reasons.append(reason)
                if stretches[-1]:
                    stretches += [[], []]
            latest = stretches[-2 if reason else -1]
        latest.append(step)
    return [*stretches, []], reasons


def _views_to_repeat(steps: list[Step], live: set[int]) -> list[Step]:
    """A view must share memory with its base. So one that outlives a captured part is made again after it."""
    views = {buffer for step in steps if is_view(step) for buffer in made_by(step)}
    repeated: list[Step] = []
    wanted = live & views
    for step in reversed(steps):
        if isinstance(step, Conform) and step.buffer in wanted:
            repeated.append(step)
        elif is_view(step) and not wanted.isdisjoint(made_by(step)):
            repeated.append(step)
            wanted |= views.intersection(used_by(step))
    return repeated[::-1]


def _part(whole: Executable, steps: list[Step], outputs: Sequence[Tensor], capturable: bool) -> Part:
    made = dict.fromkeys(buffer for step in steps for buffer in made_by(step))
    takes = tuple(dict.fromkeys(b for b in used_by((*steps, *outputs)) if b not in made))
    gives = tuple(output.buffer for output in outputs)
    numbers = {buffer: number for number, buffer in enumerate((*takes, *made))}
    positions = {buffer: position for position, buffer in enumerate(gives)}

    def renumber(value: Any) -> Any:
        if isinstance(value, Call):
            return value._replace(results=tuple(b if b is None else numbers[b] for b in value.results))
        if isinstance(value, Allocate):
            return value._replace(buffer=numbers[value.buffer], output=positions.get(value.buffer))
        return value._replace(buffer=numbers[value.buffer]) if isinstance(value, _NAMING_A_BUFFER) else value

    own: list[Step] = []
    needed = set(gives)
    for step in reversed(steps):
        if dead := {*used_by(step), *made_by(step)} - needed:
            own.append(Free(tuple(numbers[buffer] for buffer in sorted(dead))))
            needed |= dead
        own.append(_rebuilt(step, renumber))
    executable = replace(whole, inputs=len(takes), steps=tuple(own[::-1]), outputs=_rebuilt(tuple(outputs), renumber))
    return Part(executable, takes, gives, capturable)


def split(whole: Executable, device: torch.device, elsewhere: set[int]) -> tuple[list[Part], list[str]]:
    """The parts in order, and the reason for each cut. The last part has the whole's outputs, and is never captured."""
    steps = [step for step in whole.steps if not isinstance(step, Free)]
    stretches, reasons = _stretches(steps, lambda step: obstacle(step, device, elsewhere))
    parts = [_part(whole, [], whole.outputs, capturable=False)]
    live = set(parts[0].takes)

    def prepend(steps: list[Step], capturable: bool) -> None:
        if steps:
            gives = [buffer for step in steps for buffer in made_by(step) if buffer in live]
            parts.insert(0, _part(whole, steps, [Tensor(buffer) for buffer in gives], capturable))
            live.difference_update(gives)
            live.update(parts[0].takes)

    for position, stretch in reversed(list(enumerate(stretches))):
        capturable = position % 2 == 1 and any(map(is_work, stretch))
        if capturable:
            prepend(_views_to_repeat(stretch, live), capturable=False)
        prepend(stretch, capturable)
    return parts, reasons
