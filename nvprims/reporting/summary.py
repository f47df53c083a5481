"""A report as text. What the user can act on comes first, and whatever repeats is said once, with a count."""

from collections import Counter
from collections.abc import Iterable, Sequence

from executors.program import Fallback, Kernel, ReplayNote

_MOST_LOCATIONS = 4
_MOST_CUTS = 4


def unfused_lines(fallbacks: Iterable[Fallback]) -> list[str]:
    """The calls that a change to the program, or a new ref, might fuse: a line for each cause, commonest first."""
    causes: dict[str, list[str]] = {}
    for fallback in fallbacks:
        if not fallback.library:
            causes.setdefault(_cause(fallback), []).append(fallback.operation)
    if not causes:
        return []
    heading = f"not fused: {count(sum(map(len, causes.values())), 'call')}"
    ranked = sorted(causes.items(), key=lambda item: -len(item[1]))
    return [heading, *(f"  PyTorch runs {tally(operations)}: {cause}" for cause, operations in ranked)]


def half_lines(name: str, kernels: Sequence[Kernel], fallbacks: Sequence[Fallback]) -> list[str]:
    """Forward or backward: each distinct kernel, numbered by its first launch, and then the library calls."""
    launches: dict[tuple[str, str], list[int]] = {}
    for number, kernel in enumerate(kernels):
        launches.setdefault((kernel.name, kernel.source), []).append(number)
    distinct = f" ({len(launches)} distinct)" if len(launches) < len(kernels) else ""
    moved = size(sum(kernel.bytes_moved for kernel in kernels))
    lines = [
        f"{name}: {count(len(kernels), 'kernel')}{distinct} moving {moved}, "
        f"{count(len(fallbacks), 'call')} left to PyTorch"
    ]
    for numbers in launches.values():
        lines += _kernel_lines(numbers[0], [kernels[number] for number in numbers])
    if library := [fallback.operation for fallback in fallbacks if fallback.library]:
        lines.append(f"  PyTorch runs {tally(library)}: library calls")
    return lines


def replay_lines(notes: Iterable[ReplayNote]) -> list[str]:
    """What has gone through CUDA graphs, and why the rest has not."""
    distinct = list(dict.fromkeys(notes))
    reasons = [reason for note in distinct for reason in note.reasons]
    if any(not (note.graphs or note.reasons) for note in distinct):
        reasons.append("its shapes and inputs have not recurred yet")
    lines = [f"  not replayed: {reason}" for reason in dict.fromkeys(reasons)]
    if graphs := sum(note.graphs for note in distinct):
        launches, replays = sum(note.launches for note in distinct), sum(note.replays for note in distinct)
        lines.insert(0, f"  CUDA graphs: {graphs} captured, of {launches} launches in all; {count(replays, 'replay')}")
    return lines


def _kernel_lines(number: int, launches: Sequence[Kernel]) -> list[str]:
    first = launches[0]
    locations = list(dict.fromkeys(location for kernel in launches for location in kernel.locations))
    cuts = list(dict.fromkeys(cut for kernel in launches for cut in kernel.cuts))
    return [
        f"  {number}. {_times(first.name, len(launches))}  ({size(sum(kernel.bytes_moved for kernel in launches))})",
        f"       computes  {tally(first.operations)}",
        f"       schedule  {first.schedule}",
        *(f"       from      {location}" for location in locations[:_MOST_LOCATIONS]),
        *(f"       cut       {cut}" for cut in cuts[:_MOST_CUTS]),
    ]


def _cause(fallback: Fallback) -> str:
    return f"{fallback.reason} ({fallback.location})" if fallback.location else fallback.reason


def _times(item: str, number: int) -> str:
    return item if number == 1 else f"{item} x{number}"


def counted(items: Iterable[str]) -> list[str]:
    """Each distinct item once, as in `["a x2", "b"]`."""
    return [_times(item, number) for item, number in Counter(items).items()]


def tally(items: Iterable[str]) -> str:
    return ", ".join(counted(items))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"
