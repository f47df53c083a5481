"""Times a step by the host's clock, and on a GPU by the profiler."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

Step = Callable[[], object]

_SECONDS = 0.25  # for each measurement, unless one call takes longer
_MOST_CALLS = 200
_PROFILED_CALLS = 5
_COPIED_BYTES = 2**28  # far more than any L2 cache


class DeviceTime(NamedTuple):
    """By kernel name, for one step."""

    seconds: dict[str, float]
    launches: dict[str, int]


def now() -> float:
    """The time at which all work so far is done."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def host_and_step_seconds(step: Step) -> tuple[float, float]:
    """How long a call takes to return with the GPU idle, and how long each of many takes when they run back to back."""
    hosts: list[float] = []
    deadline = now() + _SECONDS
    while not hosts or (len(hosts) < _MOST_CALLS and now() < deadline):
        began = now()
        step()
        hosts.append(time.perf_counter() - began)
    began = now()
    for _ in hosts:
        step()
    return statistics.median(hosts), (now() - began) / len(hosts)


def device_time(step: Step) -> DeviceTime:
    now()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_CALLS):
            step()
        now()
    microseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            microseconds[event.name] += event.time_range.elapsed_us()
            launches[event.name] += 1
    return DeviceTime(
        {name: total / _PROFILED_CALLS / 1e6 for name, total in microseconds.items()},
        {name: round(count / _PROFILED_CALLS) for name, count in launches.items()},
    )


def peak_bytes(step: Step) -> int:
    """The most that one step allocates beyond what was allocated before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before


def copy_bandwidth() -> float:
    """The bytes read and written in a second by a large copy."""
    source, target = torch.empty(2, _COPIED_BYTES, dtype=torch.uint8, device="cuda")
    target.copy_(source)
    return 2 * _COPIED_BYTES / host_and_step_seconds(lambda: target.copy_(source))[1]
