"""How a product's weight is divided among lanes, warps and blocks.

A lane holds a *patch* of the weight: `columns` neighbouring columns, by one *run* of `depth` positions along the summed
dim. A warp's lanes are 8 patches across and 4 runs deep, which is a *step*. A *tile* is 8 patches across, and all the
steps: the warps of a block, and the blocks of a cluster, share them. The patch follows the weight's bytes, so that it
is read in whole 16-byte words whichever way the weight lies and however it is packed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from executors.lowering.index import ZERO, Index
from executors.lowering.terms import Op, Term, reachable
from executors.products.fetches import WIDEST
from executors.products.matmuls import Matmul
from executors.products.templates import Declined
from executors.target import Properties
from prims.graph import Node
from prims.sizes import ceil_div

LANES_ACROSS, LANES_DEEP = 8, 4
_SHORTEST_RUN, _LONGEST_RUN, _MOST_COLUMNS = 4, 32, 16
_PACKINGS = (8, 4, 2)  # weights in one stored element
_PERIODS = (4, 8, 16, 32, 64, 128)  # at which formats put the second weight of a byte, besides half the depth


@dataclass(frozen=True)
class Tuning:
    """Measured on an H100, on the projections of Llama models of 1 to 8 billion parameters."""

    warps: int = 8  # in a block, where there are tiles for several blocks on each multiprocessor
    lone_warps: int = 16  # where a multiprocessor gets one block, whose loads alone must cover memory's latency
    blocks_per_sm: int = 2  # blocks stay and loop over tiles, so that they make the rows only once
    weight_registers: int = 64  # of a thread, for weights in flight
    fetch_registers: int = 96  # for those and the rows together
    prologue_registers: int = 64  # for the operands of a prologue; with more it is a kernel of its own
    sum_registers: int = 32
    least_busy: float = 0.7  # the share of multiprocessors below which clusters share each tile
    # A cluster lies within one group of multiprocessors, and those are uneven: 128 lone blocks in fours take two waves.
    reached_by_wide_clusters: float = 0.8
    row_traffic: float = 1.0  # bytes of rows that a tile may read for each byte of weights, before it is widened
    staged_bytes: int = 2**15  # of rows as floats, up to which CUDA cores read them from shared memory
    long_stretch: int = 64  # bytes of a tile that lie together; a longer one is not worth a wider cluster


TUNING = Tuning()


class Storage(NamedTuple):
    """How the largest buffer behind a weight lies in memory."""

    buffer: Node
    along_depth: bool
    depth_packing: int  # neighbours along the depth that share a stored element
    column_packing: int
    period: int  # if not 0, positions this far apart along the depth share one too

    @property
    def itemsize(self) -> int:
        return self.buffer.dtype.itemsize

    @property
    def weight_bytes(self) -> float:
        return self.itemsize / self.depth_packing / self.column_packing / (2 if self.period else 1)


def find_storage(weight_at: Callable[[Index, Index], Term], matmul: Matmul) -> Storage:
    """Probes the addresses that `weight_at(depth, column)` loads from."""

    def loads(depth: int, column: int) -> list[Term]:
        return [term for term in reachable([weight_at(ZERO + depth, ZERO + column)]) if term.op == Op.LOAD]

    main = max(loads(0, 0), key=lambda load: load.detail.nbytes, default=None)
    if main is None:
        raise Declined("its weight is not in memory")

    def distance(depth: int, column: int) -> float:
        gaps = [load.index - main.index for load in loads(depth, column) if load.detail is main.detail]
        return min((abs(gap.constant) for gap in gaps if not gap.terms), default=float("inf"))

    depth_packing = next((n for n in _PACKINGS if distance(n - 1, 0) == 0), 1)
    column_packing = next((n for n in _PACKINGS if distance(0, n - 1) == 0), 1)
    periods = [n for n in (*_PERIODS, matmul.depth // 2) if n > depth_packing and matmul.depth % (2 * n) == 0]
    period = next((n for n in periods if n % 2 == 0 and distance(n, 0) == 0), 0)
    along_depth = distance(_LONGEST_RUN - 1, 0) <= distance(0, _LONGEST_RUN - 1)
    return Storage(main.detail, along_depth, depth_packing, column_packing, period)


@dataclass(frozen=True)
class Tiling:
    matmul: Matmul
    columns: int
    depth: int
    period: int  # if not 0, a run is two stretches this far apart

    @property
    def runs(self) -> int:
        return ceil_div(self.matmul.depth, self.depth)

    @property
    def steps(self) -> int:
        return ceil_div(self.runs, LANES_DEEP)

    @property
    def patches(self) -> int:
        """Across the whole weight."""
        return ceil_div(self.matmul.width, self.columns)

    @property
    def tiles(self) -> int:
        return ceil_div(self.patches, LANES_ACROSS)

    @property
    def tile_width(self) -> int:
        return LANES_ACROSS * self.columns

    def positions(self, run: Index) -> list[Index]:
        """Those of a run along the depth. The last run may reach past the end."""
        if not self.period:
            return [run * self.depth + i for i in range(self.depth)]
        half = self.depth // 2
        start = run * half + run // (self.period // half) * self.period
        return [start + (shift + i) for shift in (0, self.period) for i in range(half)]


def choose_tiling(
    matmul: Matmul, storage: Storage, products: int, on_tensor_cores: bool, staged: bool, properties: Properties
) -> Tiling:
    """For so many `products` that share their tiles. Rows that are `staged` in shared memory cost no traffic."""
    per_word = WIDEST // storage.itemsize
    depth = storage.depth_packing * (2 if storage.period else 1) * (per_word if storage.along_depth else 1)
    depth = min(max(depth, _SHORTEST_RUN), _LONGEST_RUN)
    whole = 2 * storage.period or matmul.depth
    while whole % depth and whole % _SHORTEST_RUN == 0:
        depth //= 2

    def fits(columns: int) -> bool:
        stretch = 0 if storage.along_depth else LANES_ACROSS * columns * storage.itemsize // storage.column_packing
        cluster = min(properties.max_cluster, 2) if stretch > TUNING.long_stretch else properties.max_cluster
        rows_held = 2 * ceil_div(matmul.count, 8) if on_tensor_cores else matmul.count
        blocks = matmul.batch * matmul.width / (LANES_ACROSS * columns) * cluster
        has_registers = products * columns * rows_held <= TUNING.sum_registers and columns * depth <= 128
        return has_registers and blocks >= TUNING.least_busy * properties.multiprocessors

    def is_too_narrow(columns: int) -> bool:
        if columns < storage.column_packing * (1 if storage.along_depth else per_word):
            return True
        row_bytes = 0 if staged else matmul.count * matmul.rows.dtype.itemsize
        return row_bytes > TUNING.row_traffic * products * LANES_ACROSS * columns * storage.weight_bytes

    columns = 2
    while columns < _MOST_COLUMNS and is_too_narrow(columns) and fits(2 * columns):
        columns *= 2
    return Tiling(matmul, columns, depth, storage.period)


class Sharing(NamedTuple):
    """A tile's steps are shared by `cluster` blocks of `warps`. A block takes `turns` tiles on average."""

    warps: int
    cluster: int
    turns: float
    blocks_per_sm: int


def choose_sharing(tilings: list[Tiling], properties: Properties) -> Sharing:
    tiles = sum(tiling.matmul.batch * tiling.tiles for tiling in tilings)
    steps, processors = min(tiling.steps for tiling in tilings), properties.multiprocessors
    cluster = 1
    while tiles * cluster < TUNING.least_busy * processors and cluster < properties.max_cluster:
        if steps < 2 * cluster * TUNING.warps:
            break
        cluster *= 2
    is_lone = tiles * cluster <= processors * (1 if cluster <= 2 else TUNING.reached_by_wide_clusters)
    warps = TUNING.lone_warps if is_lone else TUNING.warps
    while warps > 1 and warps * cluster > steps:
        warps //= 2
    resident = TUNING.blocks_per_sm * max(TUNING.warps // warps, 1)
    return Sharing(warps, cluster, tiles * cluster / (processors * resident), 1 if is_lone else TUNING.blocks_per_sm)
