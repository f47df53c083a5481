"""Chooses a schedule from a problem's sizes and the device's properties.

A memory-bound kernel needs two things: about 32 KB of loads in flight on every multiprocessor, and each byte read
once. So rows stay on chip for as long as they fit, first in registers, then in shared memory, then across a cluster.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import log2

from executors.runtime.target import Properties
from executors.scheduling.problem import Problem
from executors.scheduling.schedule import Schedule


@dataclass(frozen=True)
class Tuning:
    """The free constants. The defaults were measured on an H100 with cold caches; autotuning varies them."""

    threads: int = 128  # in a block, where nothing asks for more
    flight_bytes: int = 32  # that an elementwise thread loads before it computes
    row_elements: int = 32  # of a row, that a thread keeps in registers
    register_row: int = 8192  # the longest row kept in registers, in elements
    shared_bytes: int = 57344  # of a row, that a block holds if a cluster can take the rest
    shared_threads: int = 256
    stream_threads: int = 256
    stream_bytes: int = 64  # that a streaming thread has in flight
    waves: int = 4  # blocks for each multiprocessor that a streamed row or column is cut into
    column_lanes: int = 32
    column_elements: int = 16  # of a row, for which a thread also keeps column sums
    ring_depth: int = 3
    tile_lanes: int = 16  # along a transposed tile
    loop_rows: int = 16  # that an elementwise thread handles with one set of column operands


DEFAULT = Tuning()
_UNROLLED_OPERATIONS = 768  # the most that it pays to write out for one thread
_SCRATCH = 3 * 1024  # a block's shared memory beside its rows: the system's, and that for combining


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_power(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def _clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def _vectorised(problem: Problem, may_peel: bool) -> Schedule:
    if may_peel and problem.ragged_vector > problem.vector and problem.width >= 16 * problem.ragged_vector:
        return Schedule(vector=problem.ragged_vector, ragged=True)
    return Schedule(vector=problem.vector)


def _all_rows(schedule: Schedule, problem: Problem) -> Schedule:
    return replace(schedule, row_blocks=ceil_div(problem.rows, schedule.height * schedule.unroll))


def _best_lanes(vectors: int, most: int) -> int:
    """The most lanes, up to `most`, that leave few of a row's last tile idle."""
    lanes = min(most, ceil_power(vectors))
    while lanes > 8 and ceil_div(vectors, lanes) * lanes > 1.15 * vectors:
        lanes //= 2
    return lanes


def _fit(vectors: int, steps: int, least: int, most: int) -> tuple[int, int]:
    """Lanes and steps that cover a row with few idle, in about so many steps. Lanes are part of a warp, or warps."""

    def cost(lanes: int) -> float:
        taken = ceil_div(vectors, lanes)
        return lanes * taken / vectors + 0.3 * abs(log2(taken / steps)) + 0.04 * (lanes != ceil_power(lanes))

    options = [n for n in (1, 2, 4, 8, 16, *range(32, most + 1, 32)) if n >= min(least, floor_power(vectors))]
    lanes = min((n for n in options if ceil_div(vectors, n) <= steps + steps // 2 or n == options[-1]), key=cost)
    return lanes, ceil_div(vectors, lanes)


def _elementwise(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    if not problem.spaces.rows:
        base = _vectorised(problem, True)
        if problem.operations > 48 and problem.width < tuning.threads * 64:  # more threads, and less code to compile
            base = Schedule()
        vectors = problem.width // base.vector
        steps = _clamp(floor_power(tuning.flight_bytes // (max(problem.read_bytes, 2) * base.vector)), 1, 8)
        steps = min(steps, floor_power(_UNROLLED_OPERATIONS // (problem.operations * base.vector)))
        return replace(base, lanes=tuning.threads, steps=steps, tiles=ceil_div(vectors, tuning.threads * steps))
    vectors = problem.width // problem.vector
    if problem.spaces.transposed:
        along = problem.spaces.rows[-1].extent
        unroll = min(along & -along, max(problem.vector, 4), 8)
        lanes = min(tuning.tile_lanes, ceil_power(vectors))
        lanes = max(lanes, tuning.threads // ceil_power(problem.rows // unroll))
        tile = Schedule(problem.vector, lanes, tiles=ceil_div(vectors, lanes), unroll=unroll)
        return _all_rows(replace(tile, height=tuning.threads // lanes), problem)
    lanes = _best_lanes(vectors, tuning.column_lanes)
    unroll = _clamp(floor_power(2 * tuning.flight_bytes // (max(problem.read_bytes, 2) * problem.vector)), 1, 4)
    tile = Schedule(problem.vector, lanes, tiles=ceil_div(vectors, lanes), height=tuning.threads // lanes)
    most = ceil_div(problem.rows, tile.height * unroll)
    filling = ceil_div(16 * device.multiprocessors, tile.tiles * problem.batch)
    return replace(
        tile, unroll=unroll, row_blocks=_clamp(ceil_div(most * unroll, tuning.loop_rows), min(filling, most), most)
    )


def _columns(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Sums down the rows, with no row reduction: as many blocks as are resident at once, each with many rows."""
    vectors = problem.width // problem.vector
    lanes = _best_lanes(vectors, tuning.column_lanes)
    height, tiles = tuning.stream_threads // lanes, ceil_div(vectors, lanes)
    per_row = max(problem.read_bytes, 2) * problem.vector
    unroll = _clamp(floor_power(tuning.stream_bytes // per_row), 1, 8)
    registers = (
        24 + problem.columns * problem.vector + per_row * unroll // 4 + problem.small_bytes * problem.vector // 4
    )
    resident = _clamp(
        device.registers_per_multiprocessor // (tuning.stream_threads * (registers + 16)), 1, tuning.waves
    )
    blocks = resident * device.multiprocessors // (tiles * problem.batch)
    row_blocks = _clamp(blocks, 1, ceil_div(problem.rows, 2 * height * unroll))
    return Schedule(problem.vector, lanes, 1, 1, tiles, height, unroll, row_blocks, resident=resident)


def _rows_and_columns(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Resident blocks stride over the rows, prefetching some, and keep the column sums in registers."""
    vectors = problem.width // problem.vector
    lanes, steps = _fit(vectors, max(1, tuning.column_elements // (problem.vector * problem.unrolled)), 4, 512)
    height = max(1, 256 // lanes)
    registers = 56 + steps * problem.vector * (problem.columns + 2 * problem.unrolled)
    resident = _clamp(device.registers_per_multiprocessor // (lanes * height * max(registers, 128)), 1, 4)
    row_bytes = max(problem.read_bytes, 1) * problem.vector * steps * lanes * height
    room = min(device.shared_per_multiprocessor // resident, device.shared_per_block) - _SCRATCH
    depth = min(tuning.ring_depth, room // row_bytes)
    row_blocks = _clamp(resident * device.multiprocessors // problem.batch, 1, ceil_div(problem.rows, height))
    schedule = Schedule(problem.vector, lanes, steps, height=height, row_blocks=row_blocks, resident=resident)
    return replace(schedule, hold="shared", depth=depth) if depth > 1 and problem.vector > 1 else schedule


def _across(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Neighbouring threads take neighbouring rows, as that is how memory runs."""
    height = min(32, ceil_power(problem.rows))
    while height > 8 and problem.rows < height * device.multiprocessors:
        height //= 2
    lanes = _clamp(ceil_power(ceil_div(problem.width, 8)), 1, 512 // height)
    height = max(height, tuning.threads // lanes)
    steps = ceil_div(problem.width, lanes)
    schedule = (
        Schedule(1, lanes, steps, height=height) if steps <= 16 else Schedule(1, lanes, 8, height=height, hold="stream")
    )
    return _all_rows(schedule, problem)


def _streamed(base: Schedule, problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    steps = _clamp(floor_power(tuning.stream_bytes // (max(problem.read_bytes, 2) * base.vector)), 1, 8)
    lanes, rows = tuning.stream_threads, problem.rows * problem.batch
    most = max(1, problem.width // (2 * base.vector * lanes * steps))
    parts = _clamp(ceil_div(tuning.waves * device.multiprocessors, rows), 1, most)
    schedule = replace(base, lanes=lanes, steps=steps, hold="stream", row_blocks=problem.rows)
    if not problem.reductions:
        return replace(schedule, tiles=parts)
    return replace(schedule, cluster=min(ceil_power(parts), floor_power(most), device.max_cluster))


def _rows(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    base = _vectorised(problem, "segment" not in problem.forms)
    vectors, rows = problem.width // base.vector, problem.rows * problem.batch
    per_vector = max(problem.read_bytes, 2) * base.vector
    if problem.width <= tuning.register_row * (2 if "uniform" in problem.prims or base.vector == 1 else 1):
        steps = _clamp(min(tuning.row_elements // base.vector, 4 * tuning.row_elements // per_vector), 1, 16)
        lanes, _ = _fit(vectors, steps, 8, 1024)
        if rows < 2 * device.multiprocessors:  # too few to fill the device, so each is spread as wide as it goes
            lanes = max(lanes, min(ceil_power(vectors), 256))
        schedule = replace(base, lanes=lanes, steps=ceil_div(vectors, lanes), height=max(1, tuning.threads // lanes))
        return _all_rows(schedule, problem)
    if problem.rereads and problem.read_bytes and per_vector >= 4 and base.vector > 1:
        cluster = min(ceil_power(ceil_div(vectors * per_vector, tuning.shared_bytes)), device.max_cluster)
        while cluster < device.max_cluster and rows * cluster < device.multiprocessors and vectors > 512 * cluster:
            cluster *= 2
        share = ceil_div(vectors, cluster)
        resident = device.shared_per_multiprocessor // (share * per_vector + _SCRATCH)
        lanes = tuning.shared_threads * (1 if resident >= 3 else 2 if resident == 2 else 4)
        lanes = _clamp(ceil_power(share), 32, min(lanes, 1024))
        steps = ceil_div(share, lanes)
        if steps * lanes * per_vector + _SCRATCH <= device.shared_per_block:
            resident = _clamp(resident, 1, 1024 // lanes)
            return replace(
                base,
                lanes=lanes,
                steps=steps,
                cluster=cluster,
                hold="shared",
                row_blocks=problem.rows,
                resident=resident,
            )
    return _streamed(base, problem, device, tuning)


def _scan(problem: Problem, tuning: Tuning) -> Schedule:
    vectors = problem.width // problem.vector
    lanes = _clamp(ceil_power(ceil_div(vectors, 4)), min(8, ceil_power(vectors)), tuning.stream_threads)
    lanes, most = (1, 8) if problem.spaces.across else (lanes, 4)
    steps = ceil_div(vectors, lanes)
    schedule = Schedule(problem.vector, lanes, min(steps, most), height=max(1, tuning.threads // lanes))
    return _all_rows(replace(schedule, hold="stream") if steps > most else schedule, problem)


def choose(problem: Problem, device: Properties, tuning: Tuning = DEFAULT) -> Schedule:
    if problem.scans:
        return _scan(problem, tuning)
    if problem.spaces.across and (problem.reductions or problem.forms):
        return _across(problem, device, tuning)
    if "column" in problem.forms:
        return (_rows_and_columns if problem.reductions or "tile" in problem.forms else _columns)(
            problem, device, tuning
        )
    if problem.reductions or problem.forms:
        return _rows(problem, device, tuning)
    return _elementwise(problem, device, tuning)


def candidates(problem: Problem, device: Properties) -> Iterator[Schedule]:
    """The default schedule, then those that differ from it in one constant, nearest first."""
    seen = {choose(problem, device)}
    yield from seen
    for factor in (2, 0.5, 4, 0.25):
        for name, value in vars(DEFAULT).items():
            changed = int(value * factor)
            if (
                changed < 1
                or (name.endswith("threads") and not 64 <= changed <= 1024)
                or (name.endswith("lanes") and changed > 128)
            ):
                continue
            schedule = choose(problem, device, replace(DEFAULT, **{name: changed}))
            if schedule not in seen and schedule.threads <= 1024:
                seen.add(schedule)
                yield schedule
