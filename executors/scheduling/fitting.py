"""Keeps a kernel within the device's shared memory.

The heuristics only estimate what a schedule needs. The written kernel knows, so it is asked, and written again with
a leaner schedule for as long as it asks for too much.
"""

from collections.abc import Iterator
from dataclasses import replace

from executors.scheduling.heuristics import WARP, choose
from executors.scheduling.problem import Problem
from executors.scheduling.schedule import Hold, Schedule
from executors.target import Properties


def leaner_schedules(schedule: Schedule, problem: Problem, device: Properties) -> Iterator[Schedule]:
    """Schedules for the same problem that need ever less shared memory, down to one warp in a block."""
    while schedule.depth > 2:
        schedule = replace(schedule, depth=schedule.depth - 1)
        yield schedule
    if schedule.hold is Hold.SHARED:
        schedule = replace(choose(problem, replace(device, shared_per_block=0)), backwards=schedule.backwards)
        yield schedule
    # What remains is scratch for combining accumulators, which grows with the threads.
    while schedule.threads_y % 2 == 0 and schedule.threads % (2 * WARP) == 0:
        schedule = replace(schedule, threads_y=schedule.threads_y // 2)
        yield schedule
    while schedule.threads_x > WARP:
        fewer = schedule.threads_x // 2 if schedule.threads_x % (2 * WARP) == 0 else WARP
        schedule = replace(schedule, threads_x=fewer, items=schedule.items * schedule.threads_x // fewer)
        yield schedule
