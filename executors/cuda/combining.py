"""Writes the statements by which threads combine their accumulators, and gives out the shared memory for that."""

from collections.abc import Iterator

from executors.cuda.scope import accumulator_type
from executors.lowering.terms import Term
from executors.scheduling.schedule import Schedule

ACCUMULATOR_BYTES = 24  # of scratch for any one accumulator, as `SLOT` in reductions.cuh
_PACK_SCRATCH = 32768  # bytes, which hold the largest accumulator for each of 1024 threads
_WORDS = {"ArgMax": 4, "ArgMin": 4, "Welford": 3, "SumExp": 2}  # the most values of its dtype that one takes up


class SharedMemory:
    def __init__(self) -> None:
        self.size, self.is_named = 0, False

    def allocate(self, size: int) -> str:
        """C++ for the address of so many bytes."""
        self.is_named = True
        start, self.size = self.size, self.size + -(-size // 16) * 16
        return f"shared + {start}"

    def borrow(self, size: int) -> str:
        """C++ for the address of so many bytes that overlap what was allocated, which must all be free by then."""
        self.is_named = True
        self.size = max(self.size, size)
        return "shared"


def _bytes(total: Term) -> int:
    return _WORDS.get(total.detail.type, 1) * max(total.dtype.itemsize, 4)


def combine_rows(names: list[str], s: Schedule, shared: SharedMemory, loops: bool) -> Iterator[str]:
    size, listed = len(names) * s.threads // 32 * ACCUMULATOR_BYTES if s.threads_x > 32 else 0, ", ".join(names)
    # In a loop, two halves take turns, so that a warp which runs ahead overwrites nothing still being read.
    scratch = f"{shared.allocate(2 * size)} + trip % 2 * {size}" if loops else shared.allocate(size)
    yield f"nv::combine_row<{s.threads_x}, {s.threads}>({scratch}, {listed});"
    if s.cluster > 1:
        yield f"nv::combine_cluster<{s.cluster}>({shared.allocate(len(names) * ACCUMULATOR_BYTES)}, {listed});"


def combine_outer(names: dict[Term, str], s: Schedule, shared: SharedMemory) -> Iterator[str]:
    """For rows that lie across memory. Nothing else is in shared memory then, and each combine leaves it free."""
    if s.pack == 1:
        for name in names.values():
            scratch = shared.borrow(s.threads * ACCUMULATOR_BYTES)
            yield f"nv::combine_strided<{s.threads_x}, {s.threads_y}>({scratch}, {name});"
        return
    for type in dict.fromkeys(map(accumulator_type, names)):
        alike = [total for total in names if accumulator_type(total) == type]
        size = s.threads * _bytes(alike[0]) if s.threads_x > 1 else 0
        count = min(_PACK_SCRATCH // max(size, 1), len(alike))
        for k in range(0, len(alike), count):
            listed = ", ".join(names[total] for total in alike[k : k + count])
            yield f"nv::combine_packs<{s.threads_x}, {s.threads_y}>({shared.borrow(size * count)}, {listed});"


def combine_columns(names: dict[Term, str], s: Schedule, shared: SharedMemory, outer: bool) -> Iterator[str]:
    """For item `j`, once the rows are done. Across memory, the threads that share a column are neighbours."""
    scratch = shared.borrow(s.threads * s.vector * max(map(_bytes, names)))
    for name in names.values():
        if outer:
            barrier = ", nv::sync_block()" if s.threads_y > 32 else ""
            yield f"nv::combine_row<{s.threads_y}, {s.threads}>({scratch}, {name}[j][0]){barrier};"
        else:
            yield f"nv::combine_columns<{s.threads_y}, {s.threads_x}>({scratch}, {name}[j]);"
