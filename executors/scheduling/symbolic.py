"""Makes a schedule that was chosen for the present sizes hold for all values of the symbolic ones.

Only the grid grows with the sizes. What a block does stays as chosen, so no threshold of the heuristics is a guard.
A sum is, once it has grown so long that each thread would add up too many terms in a row and lose accuracy.
"""

from dataclasses import replace

from executors.lowering.terms import Coverage
from executors.scheduling.problem import Problem
from executors.scheduling.schedule import Hold, Schedule
from prims.sizes import assume_le, ceil_div, hint, is_symbolic

_GROWTH = 8  # of a sum's length, that its threads still add up about as accurately
_FEW_TERMS = 64  # that any thread may add up in a row


def for_any_size(schedule: Schedule, problem: Problem, is_tiled: bool) -> Schedule:
    """`is_tiled` says that the blocks along a row share nothing, so that there may be any number of them."""
    if is_symbolic(problem.width):
        schedule = _for_any_width(schedule, problem.width, is_tiled)
        if not is_tiled and (problem.reductions or problem.coverages or problem.scans):
            _bound_sum(problem.width, schedule.threads_x * schedule.vector * schedule.parts)
    if not is_symbolic(problem.rows):
        return schedule
    if Coverage.COLUMN in problem.coverages:  # each block has a row of the workspace, so they stay as many, and loop
        _bound_sum(problem.rows, schedule.threads_y * schedule.row_blocks * schedule.pack)
        return schedule
    rows, at_once = problem.rows // schedule.pack, schedule.threads_y * schedule.unroll
    trips = ceil_div(hint(rows), at_once * schedule.row_blocks)
    return replace(schedule, row_blocks=ceil_div(rows, at_once * trips))


def _bound_sum(length: int, accumulators: int) -> None:
    assume_le(length, max(_GROWTH * hint(length), _FEW_TERMS * accumulators))


def _for_any_width(schedule: Schedule, width: int, is_tiled: bool) -> Schedule:
    chunk = schedule.threads_x * schedule.items
    if schedule.peeled:  # a spare thread repeats the last whole vector, so there must be one
        assume_le(2 * schedule.vector, width)
    if is_tiled:
        return replace(schedule, tiles=ceil_div(width // schedule.vector, chunk))
    if schedule.hold is not Hold.STREAM:  # the row must fit on chip
        assume_le(width // schedule.vector, chunk * schedule.parts)
    return schedule
