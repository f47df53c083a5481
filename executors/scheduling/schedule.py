"""A schedule is data: how the one kernel template divides a group's rows and inner axes among threads."""

from dataclasses import dataclass, replace
from enum import Enum
from operator import attrgetter

from prims.sizes import hint


class Hold(str, Enum):
    """Where a row's inputs wait between phases."""

    REGISTERS = "registers"
    SHARED = "shared"
    STREAM = "stream"  # nowhere: they are read again in each phase, `items` vectors at a time


@dataclass(frozen=True)
class Schedule:
    """A row's inner positions are `cluster` or `tiles` x `items` x `threads_x` x `vector`, outermost first.

    Rows are `row_blocks` x `threads_y` x `unroll` x `pack`; if there are more, blocks loop over them.
    """

    vector: int = 1  # neighbouring elements that a thread moves at once
    threads_x: int = 1  # threads along a row
    items: int = 1  # vectors of a row that a thread has in flight
    cluster: int = 1  # blocks that share a row and its reductions
    tiles: int = 1  # blocks that share a row and nothing else
    threads_y: int = 1  # rows side by side in a block
    unroll: int = 1  # rows that a thread has in flight
    row_blocks: int = 1
    hold: Hold = Hold.REGISTERS
    depth: int = 1  # rows in shared memory at once: all but one are on their way
    peeled: bool = False  # whether a row has a head or a tail that fills no aligned vector
    blocks_per_sm: int = 1  # that must fit on a multiprocessor, which bounds the registers
    backwards: bool = False  # start at the end, where the kernel before left its data in the L2 cache
    pack: int = 1  # neighbouring rows that a thread moves at once, where memory runs along the rows

    # Reports hand schedules to users, whose programs may know five fields by these names.
    lanes = property(attrgetter("threads_x"))
    height = property(attrgetter("threads_y"))
    steps = property(attrgetter("items"))
    ragged = property(attrgetter("peeled"))
    resident = property(attrgetter("blocks_per_sm"))

    @property
    def threads(self) -> int:
        return self.threads_x * self.threads_y

    @property
    def parts(self) -> int:
        """How many blocks share a row."""
        return self.cluster * self.tiles

    def at_present_sizes(self) -> "Schedule":
        """Only the grid can be symbolic."""
        return replace(self, tiles=hint(self.tiles), row_blocks=hint(self.row_blocks))

    def __str__(self) -> str:
        block = f"{self.threads_y} x {self.threads_x} threads"
        work = f"{self.items} x {self.vector} elements each in {self.hold.value}"
        extras = {
            f"clusters of {self.cluster}": self.cluster > 1,
            f"{self.unroll} rows a thread": self.unroll > 1,
            f"packs of {self.pack} rows": self.pack > 1,
            f"{self.depth - 1} rows prefetched": self.depth > 1,
            "peeled edges": self.peeled,
        }
        return ", ".join([block, work, *(extra for extra, present in extras.items() if present)])
