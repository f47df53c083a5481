"""A schedule is data: how the one kernel template divides a group's rows and inner axes among threads."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Schedule:
    """A row's inner positions are `cluster` or `tiles` x `steps` x `lanes` x `vector`, outermost first.

    Rows are `row_blocks` x `height` x `unroll` x `pack`; if there are more, blocks loop over them.
    """

    vector: int = 1  # neighbouring elements that a thread moves at once
    lanes: int = 1  # threads along a row
    steps: int = 1  # vectors of a row that a thread has in flight
    cluster: int = 1  # blocks that share a row and its reductions
    tiles: int = 1  # blocks that share a row and nothing else
    height: int = 1  # rows side by side in a block
    unroll: int = 1  # rows that a thread has in flight
    row_blocks: int = 1
    # Where a row's inputs wait between phases. A stream is read again in each phase, `steps` vectors at a time.
    hold: Literal["registers", "shared", "stream"] = "registers"
    depth: int = 1  # rows in shared memory at once: all but one are on their way
    ragged: bool = False  # whether a row has a head or a tail that fills no aligned vector
    resident: int = 1  # blocks that must fit on a multiprocessor, which bounds the registers
    backwards: bool = False  # start at the end, where the kernel before left its data in the L2 cache
    pack: int = 1  # neighbouring rows that a thread moves at once, where memory runs along the rows

    @property
    def threads(self) -> int:
        return self.lanes * self.height

    @property
    def parts(self) -> int:
        return self.cluster * self.tiles

    def __str__(self) -> str:
        text = f"{self.height} x {self.lanes} threads, {self.steps} x {self.vector} elements each in {self.hold}"
        extras = {
            f"clusters of {self.cluster}": self.cluster > 1,
            f"{self.unroll} rows a thread": self.unroll > 1,
            f"packs of {self.pack} rows": self.pack > 1,
            f"{self.depth - 1} rows prefetched": self.depth > 1,
            "peeled edges": self.ragged,
        }
        return ", ".join([text, *(extra for extra, present in extras.items() if present)])
