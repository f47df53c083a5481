"""Chooses a schedule from a problem's sizes and the device's properties.

A memory-bound kernel needs two things: about 32 KB of loads in flight on every multiprocessor, and each byte read
once. So rows stay on chip for as long as they fit, first in registers, then in shared memory, then across a cluster.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import log2

from executors.fusion.domain import MANY_ROWS
from executors.lowering.terms import Coverage
from executors.passes import thresholds
from executors.scheduling.problem import MAX_WRITTEN_OUT, Problem
from executors.scheduling.schedule import Hold, Schedule
from executors.target import Properties


@dataclass(frozen=True)
class Tuning:
    """The free constants. The defaults were measured on an H100 with cold caches; autotuning varies them."""

    threads: int = 128  # in a block, where nothing asks for more
    flight_bytes: int = 32  # that an elementwise thread loads before it computes
    row_bytes: int = 64  # of a row's inputs, that a thread keeps in registers
    register_row: int = 8192  # the longest row kept in registers, in elements
    shared_bytes: int = 65536  # of a row, that each block of a cluster holds
    shared_threads: int = 128  # in a block of a cluster
    stream_threads: int = 512
    stream_bytes: int = 64  # that a streaming thread has in flight
    waves: int = 16  # blocks for each multiprocessor that the sum of a few long rows is cut into
    column_threads: int = 256
    column_lanes: int = 32
    column_elements: int = 16  # of a row, for which a thread also keeps column sums
    ring_depth: int = 3
    tile_lanes: int = 8  # along a transposed tile
    pack: int = 4  # of the rows that lie across memory, how many a thread takes
    pack_bytes: int = 160  # of those, that it keeps; an element counts as at least four
    loop_rows: int = 4  # that an elementwise thread handles with one set of column operands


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


def _shared_room(device: Properties, resident: int) -> int:
    return min(device.shared_per_multiprocessor // resident, device.shared_per_block) - _SCRATCH


def _vectorised(problem: Problem, may_peel: bool) -> Schedule:
    """The edges that peeling leaves must stay a small part of the row."""
    peeled = min(problem.peeled_vector, floor_power(problem.width // 12))
    return Schedule(peeled, peeled=True) if may_peel and peeled > problem.vector else Schedule(problem.vector)


def _all_rows(schedule: Schedule, problem: Problem) -> Schedule:
    return replace(schedule, row_blocks=ceil_div(problem.rows, schedule.threads_y * schedule.unroll * schedule.pack))


def _best_lanes(vectors: int, most: int) -> int:
    """The most lanes, up to `most`, that leave few of a row's last tile idle."""
    lanes = min(most, ceil_power(vectors))
    while lanes > 8 and ceil_div(vectors, lanes) * lanes > 1.15 * vectors:
        lanes //= 2
    return lanes


def _narrowness(problem: Problem) -> int:
    """How many times more columns a block takes, and rows a thread, where the width allows no wide vectors."""
    return 4 if problem.vector <= 2 else 1


def _fit(vectors: int, steps: int, most: int, extra: Callable[[int, int], float] = lambda *_: 0) -> tuple[int, int]:
    """Lanes and steps that cover a row with few idle, in about so many steps. Lanes are part of a warp, or warps."""

    def cost(option: tuple[int, int]) -> float:
        lanes, taken = option
        awkward = 0.2 * (lanes != ceil_power(lanes)) + 0.2 * max(0, log2(min(8, floor_power(vectors)) / lanes))
        return lanes * taken / vectors + 0.2 * abs(log2(taken / steps)) + awkward + extra(lanes, taken)

    options = [(lanes, ceil_div(vectors, lanes)) for lanes in (1, 2, 4, 8, 16, *range(32, most + 1, 32))]
    return min([option for option in options if option[1] < 2 * steps + 2] or options[-1:], key=cost)


def _elementwise(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    if not problem.domain.rows:
        base = _vectorised(problem, True)
        if problem.operations > 48 and problem.width < tuning.threads * 64:  # more threads, and less code to compile
            base = Schedule()
        vectors = problem.width // base.vector
        steps = _clamp(floor_power(tuning.flight_bytes // (max(problem.read_bytes, 2) * base.vector)), 1, 8)
        steps = min(steps, floor_power(_UNROLLED_OPERATIONS // (problem.operations * base.vector)))
        # Left alone, NVRTC gives a longer formula over half precision more registers than it needs.
        fits = base.vector == 8 and 24 < problem.operations < 80 and problem.read_bytes <= 16  # more loads would spill
        resident = max(1, 1280 // tuning.threads) if fits else 1
        tiles = ceil_div(vectors, tuning.threads * steps)
        return replace(base, threads_x=tuning.threads, items=steps, tiles=tiles, blocks_per_sm=resident)
    vectors = problem.width // problem.vector
    narrow = _narrowness(problem)
    lanes, rows = _best_lanes(vectors, min(tuning.column_lanes * narrow, tuning.threads)), tuning.loop_rows * narrow
    if problem.rows < MANY_ROWS:
        lanes, rows = tuning.threads, problem.rows
    unroll = floor_power(2 * tuning.flight_bytes // (max(problem.read_bytes, 2) * problem.vector))
    unroll = min(unroll, 4 if narrow == 1 else 8)
    tile = Schedule(problem.vector, lanes, tiles=ceil_div(vectors, lanes), threads_y=tuning.threads // lanes)
    most = ceil_div(problem.rows, tile.threads_y * unroll)
    filling = ceil_div(16 * device.multiprocessors, tile.tiles * problem.batch)
    blocks = ceil_div(most * unroll, rows) if rows < problem.rows else 1
    return replace(tile, unroll=unroll, row_blocks=_clamp(blocks, min(filling, most), most))


def _transposed(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """With column sums, a block goes on down the rows once there are enough blocks."""
    vectors, along = problem.width // problem.vector, problem.domain.rows[-1].extent
    unroll = min(along & -along, max(problem.vector, 4), 8)
    lanes = min(tuning.tile_lanes, ceil_power(vectors))
    lanes = max(lanes, tuning.threads // ceil_power(problem.rows // unroll))
    tile = Schedule(problem.vector, lanes, tiles=ceil_div(vectors, lanes), unroll=unroll)
    tile = _all_rows(replace(tile, threads_y=tuning.threads // lanes), problem)
    filling = ceil_div(tuning.waves * device.multiprocessors, tile.tiles * problem.batch)
    return replace(tile, row_blocks=min(tile.row_blocks, filling)) if problem.coverages else tile


def _columns(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Sums down the rows, with no row reduction: as many blocks as are resident at once, each with many rows."""
    vectors, threads = problem.width // problem.vector, tuning.column_threads
    lanes = _best_lanes(vectors, min(tuning.column_lanes * _narrowness(problem), threads))
    height, tiles = threads // lanes, ceil_div(vectors, lanes)
    per_row = max(problem.read_bytes, 2) * problem.vector
    unroll = _clamp(floor_power(tuning.stream_bytes // per_row), 1, 16 if problem.operations <= 48 else 8)
    registers = 40 + ((4 * problem.columns + problem.small_bytes) * problem.vector + per_row * unroll) // 4
    resident = _clamp(device.registers_per_multiprocessor // (threads * registers), 1, 4)
    room, across = resident * device.multiprocessors, tiles * problem.batch
    row_blocks = room // across if room % across < room // 5 else 4 * room // across  # a full wave, or several
    row_blocks = _clamp(row_blocks, 1, ceil_div(problem.rows, 2 * height * unroll))
    schedule = Schedule(problem.vector, lanes, 1, 1, tiles, height, unroll, row_blocks, blocks_per_sm=resident)
    depth = min(tuning.ring_depth, _shared_room(device, resident) // (threads * per_row))
    return replace(schedule, hold=Hold.SHARED, depth=depth) if unroll == 1 and depth > 1 < problem.vector else schedule


def _rows_and_columns(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Resident blocks stride over the rows, prefetching some, and keep the column sums in registers."""

    def blocks(lanes: int, steps: int) -> tuple[int, int]:
        """A block's height, and how many are resident. The count of registers is fitted to NVRTC's."""
        height = max(1, tuning.column_threads // lanes if lanes == ceil_power(lanes) else tuning.threads // lanes)
        registers = 48 + steps * problem.vector * (problem.columns + problem.operations / 40)
        return height, min(int(device.registers_per_multiprocessor / (lanes * height * max(registers, 80))), 4)

    def shortage(lanes: int, steps: int) -> float:
        height, resident = blocks(lanes, steps)
        return 0.8 * max(0, 1 - lanes * height * resident / 512)

    heavy = problem.operations > 80  # then one vector a thread is best, as its column operands stay in registers
    target = max(1, tuning.column_elements // (problem.vector * problem.unrolled * (1 + heavy)))
    lanes, steps = _fit(problem.width // problem.vector, target, 512, shortage)
    height, resident = blocks(lanes, steps)
    resident, row_bytes = max(resident, 1), max(problem.read_bytes, 1) * problem.vector * steps * lanes * height
    depth = min(tuning.ring_depth, _shared_room(device, resident) // row_bytes)
    row_blocks = _clamp(resident * device.multiprocessors // problem.batch, 1, ceil_div(problem.rows, height))
    schedule = Schedule(problem.vector, lanes, steps, threads_y=height, row_blocks=row_blocks, blocks_per_sm=resident)
    return replace(schedule, hold=Hold.SHARED, depth=depth) if depth > 1 and problem.vector > 1 else schedule


def _packed(problem: Problem, device: Properties, tuning: Tuning) -> Schedule | None:
    """A thread takes a pack of the rows that lie across memory, and as many of their columns as its registers hold."""
    width, per_point = problem.width, max(problem.read_bytes, 4)
    pack = min(problem.pack, tuning.pack, floor_power(MAX_WRITTEN_OUT // (2 * problem.operations)))
    while pack > 1 and width * pack * per_point > 256 * (64 if pack >= 4 else 32):
        pack //= 2
    lanes = ceil_power(max(ceil_div(width * pack * per_point, tuning.pack_bytes), ceil_div(width, 16)))
    lanes = min(lanes, ceil_power(width), 64 if pack >= 4 and (problem.coverages or per_point > 4) else 32)
    if width <= 24 and problem.read_bytes <= 2 and not problem.writes_rows:  # then threads need not combine
        lanes, pack = 1, pack if width <= 16 else min(pack, 2)
    height = max(tuning.threads // lanes, 16 if pack < 4 else min(16, 256 // lanes))
    schedule = _all_rows(Schedule(1, lanes, ceil_div(width, lanes), threads_y=height, pack=pack), problem)
    if not problem.coverages:
        return schedule if schedule.items * pack * per_point <= 256 else None
    resident = max(1, (768 if schedule.items <= 6 else 512) // schedule.threads)
    row_blocks = _clamp(resident * device.multiprocessors // problem.batch, 1, schedule.row_blocks)
    return replace(schedule, row_blocks=row_blocks, blocks_per_sm=resident)


def _across(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Neighbouring threads take neighbouring rows, as that is how memory runs."""
    large = problem.rows * problem.width >= 16 * thresholds.LARGE and "finish" not in problem.prims
    if problem.reductions and (large or problem.coverages) and (packed := _packed(problem, device, tuning)):
        return packed
    height = min(32, ceil_power(problem.rows))
    while height > 8 and problem.rows < height * device.multiprocessors:
        height //= 2
    lanes = _clamp(ceil_power(ceil_div(problem.width, 8)), 1, 512 // height)
    schedule = Schedule(1, lanes, ceil_div(problem.width, lanes), threads_y=max(height, tuning.threads // lanes))
    return _all_rows(replace(schedule, items=8, hold=Hold.STREAM) if schedule.items > 16 else schedule, problem)


def _streamed(base: Schedule, problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """A cluster's barriers cost more than wide blocks do, so it is only as large as fills the device."""
    steps = _clamp(floor_power(tuning.stream_bytes // (max(problem.read_bytes, 2) * base.vector)), 1, 8)
    rows, chunks = problem.rows * problem.batch, problem.width // (2 * base.vector * steps)
    lanes = _clamp(floor_power(chunks), 32, tuning.stream_threads // (1 if problem.reductions else 2))
    schedule = replace(base, threads_x=lanes, items=steps, hold=Hold.STREAM, row_blocks=problem.rows)
    most = max(1, chunks // lanes)
    if not problem.reductions:
        tiles = _clamp(ceil_div(tuning.waves * device.multiprocessors, rows), 1, most)
        return replace(schedule, tiles=tiles, blocks_per_sm=max(1, 768 // lanes) if problem.operations > 48 else 1)
    filling = ceil_power(ceil_div(device.multiprocessors * 7 // 8, rows))
    return replace(schedule, cluster=min(filling, floor_power(most), device.max_cluster))


def _in_registers(base: Schedule, problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    vectors, per_vector = problem.width // base.vector, max(problem.read_bytes, 2) * base.vector
    steps = min(
        tuning.row_bytes // (per_vector * problem.unrolled), MAX_WRITTEN_OUT // (problem.operations * base.vector)
    )
    steps, fewest = _clamp(steps, 1, 8), min(32 // max(base.vector, 4), floor_power(vectors))  # fewer waste sectors
    lanes, _ = _fit(vectors, steps, 1024, lambda lanes, _: 0.3 * max(0, log2(fewest / lanes)))
    if problem.rows * problem.batch < 2 * device.multiprocessors:  # too few, so each is spread as wide as it goes
        lanes = max(lanes, min(ceil_power(vectors), 256))
    schedule = replace(base, threads_x=lanes, items=ceil_div(vectors, lanes), threads_y=max(1, tuning.threads // lanes))
    plenty = problem.rows >= 8 * steps * schedule.threads_y * device.multiprocessors
    if schedule.items == 1 and lanes <= 32 and plenty and not problem.coverages:  # several rows make up for a short one
        schedule = replace(schedule, unroll=min(floor_power(steps), 4))
    elif schedule.items * per_vector <= 64 and problem.operations <= 48 and problem.small_bytes and base.vector == 8:
        schedule = replace(schedule, blocks_per_sm=1024 // schedule.threads)  # or small operands are all loaded early
    return _all_rows(schedule, problem)


def _in_shared(base: Schedule, problem: Problem, device: Properties, tuning: Tuning) -> Schedule | None:
    """While one block loads, another must be there to compute and store."""
    vectors, per_vector = problem.width // base.vector, problem.read_bytes * base.vector
    rows, size, cluster = problem.rows * problem.batch, vectors * per_vector, 1
    if size > min(_shared_room(device, 2) * 15 // 16, 2 * tuning.shared_bytes):
        cluster = min(ceil_power(ceil_div(size, tuning.shared_bytes)), device.max_cluster)
        if not problem.writes_rows:  # an online first pass, and a second from the L2 cache, need fewer barriers
            return None
    while cluster < device.max_cluster and rows * cluster < device.multiprocessors and vectors > 512 * cluster:
        cluster *= 2
    share = ceil_div(vectors, cluster)
    resident = device.shared_per_multiprocessor // (share * per_vector + _SCRATCH)
    lanes = tuning.shared_threads * (2 if cluster == 1 or base.vector < 8 and per_vector < 16 else 1)
    lanes = _clamp(ceil_power(share), 32, min(lanes * (2 if resident <= 2 else 1), 1024))
    steps = ceil_div(share, lanes)
    if steps * lanes * per_vector > _shared_room(device, 2 if device.max_cluster > 1 else 1):
        return None
    resident = _clamp(resident, 1, 1024 // lanes)
    return replace(
        base,
        threads_x=lanes,
        items=steps,
        cluster=cluster,
        hold=Hold.SHARED,
        row_blocks=problem.rows,
        blocks_per_sm=resident,
    )


def _rows(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    base = _vectorised(problem, Coverage.SUBROW not in problem.coverages)
    if problem.width <= tuning.register_row * (2 if "uniform" in problem.prims or base.vector == 1 else 1):
        return _in_registers(base, problem, device, tuning)
    holds = problem.rereads and problem.read_bytes * base.vector >= 4 and base.vector > 1
    return (_in_shared(base, problem, device, tuning) if holds else None) or _streamed(base, problem, device, tuning)


def _scan(problem: Problem, tuning: Tuning) -> Schedule:
    vectors = problem.width // problem.vector
    lanes = _clamp(ceil_power(ceil_div(vectors, 4)), min(8, ceil_power(vectors)), 2 * tuning.threads)
    lanes, most = (1, 8) if problem.domain.outer else (lanes, 4)
    steps = ceil_div(vectors, lanes)
    schedule = Schedule(problem.vector, lanes, min(steps, most), threads_y=max(1, tuning.threads // lanes))
    return _all_rows(replace(schedule, hold=Hold.STREAM) if steps > most else schedule, problem)


def choose(problem: Problem, device: Properties, tuning: Tuning = DEFAULT) -> Schedule:
    if problem.scans:
        return _scan(problem, tuning)
    if problem.domain.transposed:
        return _transposed(problem, device, tuning)
    if problem.domain.outer and (problem.reductions or problem.coverages):
        return _across(problem, device, tuning)
    if Coverage.COLUMN in problem.coverages:
        return (_rows_and_columns if problem.reductions or Coverage.TILE in problem.coverages else _columns)(
            problem, device, tuning
        )
    if problem.reductions or problem.coverages:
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
