"""Chooses schedules by timing them. It runs on scratch tensors, so no user's data or random state is touched."""

import hashlib
import itertools
import statistics
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from executors.cuda.source import KernelSource, complete
from executors.driver.jobs import Job
from executors.fusion.stage import Role
from executors.runtime import disk_cache
from executors.scheduling.heuristics import candidates
from executors.scheduling.problem import Problem
from executors.scheduling.schedule import Schedule
from executors.target import BuildError, Target
from executors.torch_hooks import outside_modes
from prims.graph import Node
from prims.layout import span

_RUNS = 5
_MARGIN = 0.99  # a schedule must beat the default by this much, or noise would decide


def _pack(job: Job, source: KernelSource, scratch: dict[tuple[Node, int], torch.Tensor]) -> bytes:
    values: list[Any] = []
    for parameter in source.parameters:
        if parameter.kind == "pointer":
            node = parameter.source
            size = (
                job.workspace_rows[node] * node.spec.strides[0]
                if node in job.workspace_rows
                else span(node.shape, node.spec.strides)
            )
            if (node, size) not in scratch:
                data = torch.arange(size, device=node.spec.device, dtype=torch.float32).sin_().add_(1.5)
                scratch[node, size] = data.to(node.dtype)
            values.append(scratch[node, size].data_ptr())
        else:
            values += {"seed": [0, 0, 0], "host": [1], "number": [parameter.source]}[parameter.kind]
    return struct.pack(source.format, *values)


def time_jobs(jobs: list[Job], target: Target) -> list[float]:
    """Each job's median microseconds with a cold L2 cache."""
    sources = [complete(job.name, job.schedule, [job.template]) for job in jobs]
    builds = [target.build(source.code) for source in sources]
    scratch: dict[tuple[Node, int], torch.Tensor] = {}
    medians = []
    with outside_modes(), torch.cuda.device(target.device):
        evict = torch.ones(target.properties.l2_bytes, device=target.device)
        for job, source, build in zip(jobs, sources, builds):
            launch, parameters, times = build().launch, _pack(job, source, scratch), []
            for _ in range(_RUNS):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                evict.sum()
                start.record()
                launch(source.blocks, parameters, target.stream())
                end.record()
                end.synchronize()
                times.append(start.elapsed_time(end) * 1e3)
            medians.append(statistics.median(times))
    return medians


def _usable(jobs: list[Job], target: Target) -> list[int]:
    """The positions of those that compile, and that the device will load."""
    builds = [target.build(complete(job.name, job.schedule, [job.template]).code) for job in jobs]
    usable = []
    for position, build in enumerate(builds):
        with suppress(BuildError):
            build()
            usable.append(position)
    return usable


def _can_run_on_scratch(problem: Problem) -> bool:
    """Made-up indices could be out of range, and a view of an input may reach beyond it."""
    if problem.exceeded:
        return False
    accesses = [access for stage in problem.stages for access in stage.reads if access.elements]
    accesses += [stage.write for stage in problem.stages if stage.role is Role.UPDATE]
    return problem.prims.isdisjoint({"gather", "scatter"}) and all(
        not a.index.is_affine or (a.index.low >= 0 and a.index.high < span(a.buffer.shape, a.buffer.spec.strides))
        for a in accesses
    )


def tuner(target: Target, limit: int, measure: Callable = time_jobs) -> Callable[[Problem, Callable], Schedule]:
    """A chooser that tries `limit` schedules of each kernel, or all for 0. The disk cache remembers its choices."""

    def choose(problem: Problem, with_schedule: Callable[[Schedule], Job]) -> Schedule:
        schedules = list(itertools.islice(candidates(problem, target.properties), limit or None))
        if len(schedules) == 1 or not _can_run_on_scratch(problem):
            return schedules[0]
        default = with_schedule(schedules[0])
        facts = (default.template.text, default.template.parameters.sizes, schedules, target.properties)
        key = hashlib.sha256(repr(facts).encode()).hexdigest()
        if (remembered := disk_cache.read(key)) is not None:
            return schedules[int(remembered)]
        jobs = [default, *map(with_schedule, schedules[1:])]
        if len(usable := _usable(jobs, target)) < 2:
            return schedules[min(usable, default=0)]
        print(f"nvprims: tuning {default.name}, {len(schedules)} schedules", end="", file=sys.stderr, flush=True)
        times = dict(zip(usable, measure([jobs[k] for k in usable], target)))
        best = min(times, key=lambda k: times[k] / (_MARGIN if k else 1))
        print(f": {times[usable[0]]:.1f} us to {times[best]:.1f} us", file=sys.stderr)
        disk_cache.write(key, str(best).encode())
        return schedules[best]

    return choose
