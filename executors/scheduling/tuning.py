"""The constants that the heuristics go by. They were measured on an H100 with cold caches."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # Autotuning varies these, in the order of `TUNED`.
    threads: int = 128  # in a block, where nothing asks for more
    flight_bytes: int = 32  # that an elementwise thread loads before it computes
    row_bytes: int = 64  # of a row's inputs, that a thread keeps in registers
    register_row: int = 8192  # the longest row kept in registers, in elements
    shared_bytes: int = 65536  # of a row, that each block of a cluster holds
    shared_threads: int = 128  # in a block of a cluster
    stream_threads: int = 512  # in a block that streams a row
    stream_bytes: int = 64  # that a streaming thread has in flight
    waves: int = 16  # blocks for each multiprocessor that the sum of a few long rows is cut into
    column_threads: int = 256  # in a block that keeps column sums
    column_threads_x: int = 32  # of those, along the row: more read longer runs, fewer leave a smaller workspace
    column_elements: int = 16  # of a row, for which a thread also keeps column sums
    ring_depth: int = 3  # rows in shared memory at once: more hide more latency, and leave room for fewer blocks
    tile_threads_x: int = 8  # along a transposed tile
    pack: int = 4  # of the rows that lie across memory, how many a thread takes
    pack_bytes: int = 160  # of those, that it keeps; an element counts as at least four
    loop_rows: int = 4  # that an elementwise thread handles with one set of column operands

    # Work for one thread. More of it in flight hides latency, but takes registers and time to compile.
    max_items: int = 8  # vectors in flight
    unrolled_operations: int = 768  # the most that it pays to write out
    light_operations: int = 48  # for each element; up to here a kernel waits for memory, beyond it for arithmetic
    heavy_operations: int = 80  # from here on the formula alone fills the registers
    short_operations: int = 24  # up to here NVRTC takes few registers by itself

    # Covering a row with threads. The costs are in shares of the row's time.
    max_idle: float = 1.15  # threads for each vector; longer runs of memory are worth this many
    min_threads_x: int = 8  # fewer along a row waste memory sectors
    min_peeled_vectors: int = 12  # in a peeled row, so that its ends stay a small part of it
    items_cost: float = 0.2  # of each doubling away from the wanted items for a thread
    odd_threads_cost: float = 0.2  # of a number of threads that is no power of two
    short_run_cost: float = 0.2  # of each halving below `min_threads_x`
    sector_cost: float = 0.3  # likewise, below the threads that fill a sector, for rows in registers
    narrow_factor: int = 4  # how many times more columns and rows a block takes where vectors are narrow

    # Threads for each multiprocessor that a launch bound asks for. More hide latency, with fewer registers for each.
    elementwise_occupancy: int = 1280
    row_occupancy: int = 1024
    busy_occupancy: int = 768  # where arithmetic or column sums need the registers
    least_occupancy: int = 512
    occupancy_cost: float = 0.8  # of having none of `least_occupancy`
    max_column_blocks: int = 4  # for each multiprocessor; each one adds a row to the workspace

    # A thread's registers, fitted to NVRTC's counts.
    column_registers: int = 40  # beside its data, for column sums alone
    row_and_column_registers: int = 48  # likewise, beside a row reduction
    least_row_and_column_registers: int = 80
    operations_per_register: int = 40  # for each element

    # Filling the device. More blocks balance better, and each repeats its setup.
    small_flat_blocks: int = 64  # up to so many, a long formula takes single elements and so more threads
    loop_waves: int = 16  # blocks for each multiprocessor, before elementwise threads take more rows
    plenty_waves: int = 8  # likewise, before a thread takes several short rows
    few_rows_threads_x: int = 256  # that share a row, where there are too few rows
    min_cluster_vectors: int = 512  # of a row for each block, below which a larger cluster only adds barriers

    # Rows that lie across memory.
    outer_items: int = 8  # elements of a row for each thread
    max_outer_items: int = 16  # beyond which the row is streamed
    outer_threads: int = 512  # the most in a block
    max_pack_bytes: int = 256  # that a thread can keep without spills
    lone_row: int = 24  # the longest that one thread takes whole, so that threads need not combine
    min_pack_threads_y: int = 16  # fewer packs side by side waste memory sectors
    few_pack_items: int = 6  # up to here, column sums leave room for `busy_occupancy`

    scan_items: int = 4  # vectors in flight along memory; across it, `max_items`


DEFAULT = Tuning()
TUNED = (
    "threads", "flight_bytes", "row_bytes", "register_row", "shared_bytes", "shared_threads", "stream_threads",
    "stream_bytes", "waves", "column_threads", "column_threads_x", "column_elements", "ring_depth", "tile_threads_x",
    "pack", "pack_bytes", "loop_rows",
)  # fmt: skip
