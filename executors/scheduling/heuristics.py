"""Chooses a schedule from a problem's sizes and the device's properties. `_heuristic` lists the kinds of kernel.

A memory-bound kernel needs two things: about 32 KB of loads in flight on every multiprocessor, and each byte read
once. So rows stay on chip for as long as they fit, first in registers, then in shared memory, then across a cluster.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import log2

from executors.fusion.domain import MANY_ROWS
from executors.lowering.terms import Coverage
from executors.passes import thresholds
from executors.scheduling.problem import MAX_WRITTEN_OUT, Problem
from executors.scheduling.schedule import Hold, Schedule
from executors.scheduling.symbolic import for_any_size
from executors.scheduling.tuning import DEFAULT, TUNED, Tuning
from executors.target import Properties
from prims.sizes import ceil_div, constant_factor

WARP, MAX_THREADS = 32, 1024
_HALF_VECTOR = 8  # the widest vector, which only dtypes of two bytes or fewer have
_SCRATCH = 3 * 1024  # an estimate of a block's shared memory beside its rows: the system's, and that for combining


def ceil_power(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_power(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def _clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def _shared_room(device: Properties, blocks_per_sm: int) -> int:
    """The bytes of shared memory that each of so many blocks has for rows."""
    return min(device.shared_per_multiprocessor // blocks_per_sm, device.shared_per_block) - _SCRATCH


def _vector_bytes(problem: Problem, vector: int) -> int:
    """What a thread loads for one vector. Work that reads little still takes registers, so it counts as two bytes."""
    return max(problem.read_bytes, 2) * vector


def _in_flight(budget: int, problem: Problem, vector: int, most: int) -> int:
    """How many vectors, up to `most`, a thread loads at once with a `budget` of bytes."""
    return min(floor_power(budget // _vector_bytes(problem, vector)), most)


def _vectorised(problem: Problem, tuning: Tuning, may_peel: bool = True) -> Schedule:
    """A schedule that has only its vector: the widest, with peeled ends if that makes it wider."""
    peeled = min(problem.peeled_vector, floor_power(problem.width // tuning.min_peeled_vectors))
    return Schedule(peeled, peeled=True) if may_peel and peeled > problem.vector else Schedule(problem.vector)


def _all_rows(schedule: Schedule, problem: Problem) -> Schedule:
    """With enough blocks that none loops over rows."""
    return replace(schedule, row_blocks=ceil_div(problem.rows, schedule.threads_y * schedule.unroll * schedule.pack))


def _narrowness(problem: Problem, tuning: Tuning) -> int:
    return tuning.narrow_factor if problem.vector <= 2 else 1


def _column_threads_x(problem: Problem, threads: int, tuning: Tuning) -> int:
    """The most of a block's threads to put along a row that leave few of its last tile idle."""
    vectors = problem.width // problem.vector
    threads_x = min(tuning.column_threads_x * _narrowness(problem, tuning), threads, ceil_power(vectors))
    while threads_x > tuning.min_threads_x and ceil_div(vectors, threads_x) * threads_x > tuning.max_idle * vectors:
        threads_x //= 2
    return threads_x


def _cover(vectors: int, wanted: int, most: int, tuning: Tuning, extra: Callable[[int, int], float]) -> tuple[int, int]:
    """Up to `most` threads, and about `wanted` items for each, that cover a row with few idle.

    The threads are part of a warp, or whole warps. `extra(threads, items)` adds to the cost of an option.
    """
    fewest = min(tuning.min_threads_x, floor_power(vectors))

    def cost(option: tuple[int, int]) -> float:
        threads, items = option
        awkward = tuning.odd_threads_cost if threads != ceil_power(threads) else 0
        awkward += tuning.short_run_cost * max(0, log2(fewest / threads))
        off_target = tuning.items_cost * abs(log2(items / wanted))
        return threads * items / vectors + off_target + awkward + extra(threads, items)

    options = [(threads, ceil_div(vectors, threads)) for threads in (1, 2, 4, 8, 16, *range(WARP, most + 1, WARP))]
    return min([(threads, items) for threads, items in options if items < 2 * wanted + 2] or options[-1:], key=cost)


def _flat(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Elementwise work, with no loop."""
    is_small = problem.width < tuning.threads * tuning.small_flat_blocks
    base = Schedule() if is_small and problem.operations > tuning.light_operations else _vectorised(problem, tuning)
    items = _in_flight(tuning.flight_bytes, problem, base.vector, tuning.max_items)
    items = min(items, floor_power(tuning.unrolled_operations // (problem.operations * base.vector)))
    # Left alone, NVRTC gives a longer formula over half precision more registers than it needs.
    is_longer = tuning.short_operations < problem.operations < tuning.heavy_operations
    is_bounded = is_longer and base.vector == _HALF_VECTOR and problem.read_bytes <= 16  # more loads would spill
    blocks_per_sm = max(1, tuning.elementwise_occupancy // tuning.threads) if is_bounded else 1
    tiles = ceil_div(problem.width // base.vector, tuning.threads * items)
    return replace(base, threads_x=tuning.threads, items=items, tiles=tiles, blocks_per_sm=blocks_per_sm)


def _row_loop(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Elementwise work, in which a thread loads its columns' operands once and loops over rows."""
    narrowness = _narrowness(problem, tuning)
    if problem.rows < MANY_ROWS:
        threads_x, rows_each = tuning.threads, problem.rows
    else:
        threads_x, rows_each = _column_threads_x(problem, tuning.threads, tuning), tuning.loop_rows * narrowness
    most_unrolled = tuning.max_items if narrowness > 1 else tuning.max_items // 2
    unroll = _in_flight(2 * tuning.flight_bytes, problem, problem.vector, most_unrolled)
    threads_y, tiles = tuning.threads // threads_x, ceil_div(problem.width // problem.vector, threads_x)
    most = ceil_div(problem.rows, threads_y * unroll)
    filling = ceil_div(tuning.loop_waves * device.multiprocessors, tiles * problem.batch)
    wanted = ceil_div(most * unroll, rows_each) if rows_each < problem.rows else 1
    row_blocks = _clamp(wanted, min(filling, most), most)
    return Schedule(problem.vector, threads_x, tiles=tiles, threads_y=threads_y, unroll=unroll, row_blocks=row_blocks)


def _transposed(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Each thread transposes a tile. With column sums, a block goes on down the rows once there are enough blocks."""
    vectors, along = problem.width // problem.vector, constant_factor(problem.domain.rows[-1].extent)
    unroll = min(along & -along, max(problem.vector, 4), tuning.max_items)  # a power of two that divides the run
    threads_x = min(tuning.tile_threads_x, ceil_power(vectors))
    threads_x = max(threads_x, tuning.threads // ceil_power(problem.rows // unroll))
    tile = Schedule(problem.vector, threads_x, tiles=ceil_div(vectors, threads_x), unroll=unroll)
    tile = _all_rows(replace(tile, threads_y=tuning.threads // threads_x), problem)
    filling = ceil_div(tuning.waves * device.multiprocessors, tile.tiles * problem.batch)
    return replace(tile, row_blocks=min(tile.row_blocks, filling)) if problem.coverages else tile


def _prefetching(schedule: Schedule, row_bytes: int, device: Properties, tuning: Tuning) -> Schedule:
    """With a ring of rows in shared memory, if two or more fit. `row_bytes` is what a block loads at once."""
    depth = min(tuning.ring_depth, _shared_room(device, schedule.blocks_per_sm) // row_bytes)
    return replace(schedule, hold=Hold.SHARED, depth=depth) if depth > 1 and schedule.vector > 1 else schedule


def _columns(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Sums down the rows, with no row reduction: as many blocks as the device holds at once, each with many rows."""
    vector, threads = problem.vector, tuning.column_threads
    threads_x = _column_threads_x(problem, threads, tuning)
    threads_y, tiles = threads // threads_x, ceil_div(problem.width // vector, threads_x)
    most_unrolled = 2 * tuning.max_items if problem.operations <= tuning.light_operations else tuning.max_items
    unroll = _in_flight(tuning.stream_bytes, problem, vector, most_unrolled)
    kept_bytes = (4 * problem.columns + problem.small_bytes) * vector + _vector_bytes(problem, vector) * unroll
    registers = tuning.column_registers + kept_bytes // 4
    blocks_per_sm = _clamp(device.registers_per_multiprocessor // (threads * registers), 1, tuning.max_column_blocks)
    wave, side_by_side = blocks_per_sm * device.multiprocessors, tiles * problem.batch
    waves = 1 if wave % side_by_side < wave // 5 else 4  # several, unless one would be nearly full
    row_blocks = _clamp(waves * wave // side_by_side, 1, ceil_div(problem.rows, 2 * threads_y * unroll))
    schedule = Schedule(vector, threads_x, tiles=tiles, threads_y=threads_y, unroll=unroll, row_blocks=row_blocks)
    schedule = replace(schedule, blocks_per_sm=blocks_per_sm)
    return _prefetching(schedule, threads * _vector_bytes(problem, vector), device, tuning) if unroll == 1 else schedule


def _rows_and_columns(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """One wave of blocks strides over the rows, prefetching some, and keeps the column sums in registers."""

    def rows_side_by_side(threads_x: int) -> int:
        return max(1, (tuning.column_threads if threads_x == ceil_power(threads_x) else tuning.threads) // threads_x)

    def blocks_that_fit(threads_x: int, items: int) -> int:
        per_element = problem.columns + problem.operations / tuning.operations_per_register
        registers = tuning.row_and_column_registers + items * problem.vector * per_element
        per_block = threads_x * rows_side_by_side(threads_x) * max(registers, tuning.least_row_and_column_registers)
        return min(int(device.registers_per_multiprocessor / per_block), tuning.max_column_blocks)

    def shortage(threads_x: int, items: int) -> float:
        occupancy = threads_x * rows_side_by_side(threads_x) * blocks_that_fit(threads_x, items)
        return tuning.occupancy_cost * max(0, 1 - occupancy / tuning.least_occupancy)

    wanted = tuning.column_elements // (problem.vector * problem.unrolled)
    if problem.operations > tuning.heavy_operations:  # with one vector a thread, its column operands stay in registers
        wanted //= 2
    threads_x, items = _cover(problem.width // problem.vector, max(1, wanted), tuning.least_occupancy, tuning, shortage)
    threads_y, blocks_per_sm = rows_side_by_side(threads_x), max(blocks_that_fit(threads_x, items), 1)
    row_blocks = _clamp(blocks_per_sm * device.multiprocessors // problem.batch, 1, ceil_div(problem.rows, threads_y))
    schedule = Schedule(problem.vector, threads_x, items, threads_y=threads_y, row_blocks=row_blocks)
    row_bytes = max(problem.read_bytes, 1) * problem.vector * items * schedule.threads
    return _prefetching(replace(schedule, blocks_per_sm=blocks_per_sm), row_bytes, device, tuning)


def _pack_and_threads(problem: Problem, point_bytes: int, tuning: Tuning) -> tuple[int, int]:
    """How many neighbouring rows a thread takes, and how many threads share them. Full packs may take two warps."""
    width, full_pack = problem.width, DEFAULT.pack
    pack = min(problem.pack, tuning.pack, floor_power(MAX_WRITTEN_OUT // (2 * problem.operations)))
    while pack > 1 and width * pack * point_bytes > tuning.max_pack_bytes * (2 * WARP if pack >= full_pack else WARP):
        pack //= 2
    if width <= tuning.lone_row and problem.read_bytes <= 2 and not problem.writes_rows:
        return (pack if width <= tuning.max_outer_items else min(pack, 2)), 1
    needed = max(ceil_div(width * pack * point_bytes, tuning.pack_bytes), ceil_div(width, tuning.max_outer_items))
    most = 2 * WARP if pack >= full_pack and (problem.coverages or point_bytes > 4) else WARP
    return pack, min(ceil_power(needed), ceil_power(width), most)


def _packed(problem: Problem, device: Properties, tuning: Tuning) -> Schedule | None:
    """A thread takes a pack of the rows that lie across memory, and as many of their columns as its registers hold."""
    point_bytes = max(problem.read_bytes, 4)
    pack, threads_x = _pack_and_threads(problem, point_bytes, tuning)
    fewest = tuning.min_pack_threads_y
    if pack >= DEFAULT.pack:  # a few such packs already fill a sector
        fewest = min(fewest, DEFAULT.column_threads // threads_x)
    items, threads_y = ceil_div(problem.width, threads_x), max(tuning.threads // threads_x, fewest)
    schedule = _all_rows(Schedule(1, threads_x, items, threads_y=threads_y, pack=pack), problem)
    if not problem.coverages:
        return schedule if items * pack * point_bytes <= tuning.max_pack_bytes else None
    occupancy = tuning.busy_occupancy if items <= tuning.few_pack_items else tuning.least_occupancy
    blocks_per_sm = max(1, occupancy // schedule.threads)
    row_blocks = _clamp(blocks_per_sm * device.multiprocessors // problem.batch, 1, schedule.row_blocks)
    return replace(schedule, row_blocks=row_blocks, blocks_per_sm=blocks_per_sm)


def _outer(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Neighbouring threads take neighbouring rows, as that is how memory runs."""
    is_large = problem.rows * problem.width >= 16 * thresholds.LARGE and "finish" not in problem.prims
    may_pack = problem.reductions and (is_large or problem.coverages) and not problem.width_varies
    if may_pack and (packed := _packed(problem, device, tuning)):
        return packed
    threads_y = min(WARP, ceil_power(problem.rows))
    while threads_y > tuning.min_threads_x and problem.rows < threads_y * device.multiprocessors:
        threads_y //= 2
    threads_x = _clamp(ceil_power(ceil_div(problem.width, tuning.outer_items)), 1, tuning.outer_threads // threads_y)
    items = ceil_div(problem.width, threads_x)
    schedule = Schedule(1, threads_x, items, threads_y=max(threads_y, tuning.threads // threads_x))
    if items > tuning.max_outer_items or problem.width_varies:
        schedule = replace(schedule, items=min(items, tuning.outer_items), hold=Hold.STREAM)
    return _all_rows(schedule, problem)


def _streamed(base: Schedule, problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """A cluster's barriers cost more than wide blocks do, so it is only as large as fills the device."""
    items = _in_flight(tuning.stream_bytes, problem, base.vector, tuning.max_items)
    rows, busy_threads = problem.rows * problem.batch, problem.width // (2 * base.vector * items)  # two chunks each
    widest = tuning.stream_threads if problem.reductions else tuning.stream_threads // 2
    threads_x = _clamp(floor_power(busy_threads), WARP, widest)
    schedule = replace(base, threads_x=threads_x, items=items, hold=Hold.STREAM, row_blocks=problem.rows)
    most_blocks = max(1, busy_threads // threads_x)
    if problem.reductions:
        filling = ceil_power(ceil_div(device.multiprocessors * 7 // 8, rows))  # nearly full is enough
        return replace(schedule, cluster=min(filling, floor_power(most_blocks), device.max_cluster))
    tiles = _clamp(ceil_div(tuning.waves * device.multiprocessors, rows), 1, most_blocks)
    is_light = problem.operations <= tuning.light_operations
    return replace(schedule, tiles=tiles, blocks_per_sm=1 if is_light else max(1, tuning.busy_occupancy // threads_x))


def _in_registers(base: Schedule, problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    vectors, vector_bytes = problem.width // base.vector, _vector_bytes(problem, base.vector)
    affordable = MAX_WRITTEN_OUT // (problem.operations * base.vector)
    wanted = _clamp(min(tuning.row_bytes // (vector_bytes * problem.unrolled), affordable), 1, tuning.max_items)
    fewest = min(WARP // max(base.vector, 4), floor_power(vectors))

    def wasted_sectors(threads_x: int, items: int) -> float:
        return tuning.sector_cost * max(0, log2(fewest / threads_x))

    threads_x, _ = _cover(vectors, wanted, MAX_THREADS, tuning, wasted_sectors)
    if problem.rows * problem.batch < 2 * device.multiprocessors:  # too few, so each takes as many threads as it can
        threads_x = max(threads_x, min(ceil_power(vectors), tuning.few_rows_threads_x))
    items, threads_y = ceil_div(vectors, threads_x), max(1, tuning.threads // threads_x)
    schedule = replace(base, threads_x=threads_x, items=items, threads_y=threads_y)
    has_plenty = problem.rows >= tuning.plenty_waves * wanted * threads_y * device.multiprocessors
    is_light = items * vector_bytes <= DEFAULT.row_bytes and problem.operations <= tuning.light_operations
    if items == 1 and threads_x <= WARP and has_plenty and not problem.coverages:
        schedule = replace(schedule, unroll=min(floor_power(wanted), 4))  # several rows make up for a short one
    elif is_light and problem.small_bytes and base.vector == _HALF_VECTOR:  # NVRTC would load all small operands early
        schedule = replace(schedule, blocks_per_sm=tuning.row_occupancy // schedule.threads)
    return _all_rows(schedule, problem)


def _cluster(vectors: int, vector_bytes: int, problem: Problem, device: Properties, tuning: Tuning) -> int | None:
    """How many blocks hold a row between them in shared memory. None if it had better be streamed."""
    row_bytes, cluster = vectors * vector_bytes, 1
    if row_bytes > min(_shared_room(device, 2) * 15 // 16, 2 * tuning.shared_bytes):  # the rest is for rounding up
        if not problem.writes_rows:  # an online first pass, and a second from the L2 cache, need fewer barriers
            return None
        cluster = min(ceil_power(ceil_div(row_bytes, tuning.shared_bytes)), device.max_cluster)
    rows = problem.rows * problem.batch
    while cluster < device.max_cluster and rows * cluster < device.multiprocessors:
        if vectors <= tuning.min_cluster_vectors * cluster:
            break
        cluster *= 2
    return cluster


def _in_shared(base: Schedule, problem: Problem, device: Properties, tuning: Tuning) -> Schedule | None:
    """While one block loads, another must be there to compute and store."""
    vectors, vector_bytes = problem.width // base.vector, problem.read_bytes * base.vector
    cluster = _cluster(vectors, vector_bytes, problem, device, tuning)
    if cluster is None:
        return None
    share = ceil_div(vectors, cluster)
    fitting = device.shared_per_multiprocessor // (share * vector_bytes + _SCRATCH)
    widest = tuning.shared_threads
    if cluster == 1 or (base.vector < _HALF_VECTOR and vector_bytes < 16):  # no cluster barriers, or narrow loads
        widest *= 2
    if fitting <= 2:
        widest *= 2
    threads_x = _clamp(ceil_power(share), WARP, min(widest, MAX_THREADS))
    items = ceil_div(share, threads_x)
    if items * threads_x * vector_bytes > _shared_room(device, 2 if device.max_cluster > 1 else 1):
        return None
    schedule = replace(base, threads_x=threads_x, items=items, cluster=cluster, hold=Hold.SHARED)
    blocks_per_sm = _clamp(fitting, 1, tuning.row_occupancy // threads_x)
    return replace(schedule, row_blocks=problem.rows, blocks_per_sm=blocks_per_sm)


def _rows(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Reductions along memory, with the row in the fastest place that holds it."""
    base = _vectorised(problem, tuning, may_peel=Coverage.SUBROW not in problem.coverages)
    needs_registers = "uniform" in problem.prims or base.vector == 1  # shared memory holds only vectors that are loaded
    if problem.width <= tuning.register_row * (2 if needs_registers else 1):
        schedule = _in_registers(base, problem, device, tuning)
        # A row that may grow is streamed by the same threads. While it is short, the L1 cache holds it.
        return _all_rows(replace(schedule, hold=Hold.STREAM, unroll=1), problem) if problem.width_varies else schedule
    can_share = problem.rereads and problem.read_bytes * base.vector >= 4 and base.vector > 1
    shared = _in_shared(base, problem, device, tuning) if can_share and not problem.width_varies else None
    return shared or _streamed(base, problem, device, tuning)


def _scan(problem: Problem, device: Properties, tuning: Tuning) -> Schedule:
    """Along memory, threads share a row. Across it, each has its own."""
    vectors = problem.width // problem.vector
    if problem.domain.outer:
        threads_x, most = 1, tuning.max_items
    else:
        fewest, most = min(tuning.min_threads_x, ceil_power(vectors)), tuning.scan_items
        threads_x = _clamp(ceil_power(ceil_div(vectors, most)), fewest, 2 * tuning.threads)
    items = ceil_div(vectors, threads_x)
    schedule = Schedule(problem.vector, threads_x, min(items, most), threads_y=max(1, tuning.threads // threads_x))
    return _all_rows(replace(schedule, hold=Hold.STREAM) if items > most or problem.width_varies else schedule, problem)


def _heuristic(problem: Problem) -> Callable[[Problem, Properties, Tuning], Schedule]:
    reduces = problem.reductions or problem.coverages
    if problem.scans:
        return _scan
    if problem.domain.transposed:
        return _transposed
    if problem.domain.outer and reduces:
        return _outer
    if Coverage.COLUMN in problem.coverages:
        return _rows_and_columns if problem.reductions or Coverage.TILE in problem.coverages else _columns
    if reduces:
        return _rows
    return _row_loop if problem.domain.rows else _flat


def choose(problem: Problem, device: Properties, tuning: Tuning = DEFAULT) -> Schedule:
    heuristic = _heuristic(problem)
    schedule = heuristic(problem.at_present_sizes(), device, tuning)
    schedule = for_any_size(schedule, problem, is_tiled=heuristic in (_flat, _row_loop, _transposed, _columns))
    most = max(1, device.threads_per_multiprocessor // schedule.threads)
    return schedule if schedule.blocks_per_sm <= most else replace(schedule, blocks_per_sm=most)


def _is_sensible(name: str, value: int) -> bool:
    if name.endswith("threads"):
        return 2 * WARP <= value <= MAX_THREADS
    return 1 <= value <= 4 * WARP if name.endswith("threads_x") else value >= 1


def candidates(problem: Problem, device: Properties) -> Iterator[Schedule]:
    """The default schedule, then those that differ from it in one constant, nearest first."""
    seen = {choose(problem, device)}
    yield from seen
    for factor in (2, 0.5, 4, 0.25):
        for name in TUNED:
            value = int(getattr(DEFAULT, name) * factor)
            if not _is_sensible(name, value):
                continue
            schedule = choose(problem, device, replace(DEFAULT, **{name: value}))
            if schedule not in seen and schedule.threads <= MAX_THREADS:
                seen.add(schedule)
                yield schedule
