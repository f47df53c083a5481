"""What every executor returns for a graph, and what it reports about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from executors.options import Options as Options  # released pickles name it here
from prims.graph import Graph


class Unsupported(ValueError):
    """A strict run would have to leave some computing to PyTorch."""


@dataclass(frozen=True)
class Kernel:
    """One launch of generated code."""

    name: str
    source: str
    schedule: Any
    bytes_moved: int
    operations: tuple[str, ...]  # the torch calls that it computes
    locations: tuple[str, ...] = ()  # the user's lines behind them
    cuts: tuple[str, ...] = ()  # why it was not fused with the kernels that it reads from
    after: tuple[int, ...] = ()  # those kernels, by position in its program


@dataclass(frozen=True)
class Fallback:
    """An operation that PyTorch runs."""

    operation: str
    reason: str
    location: str = ""
    library: bool = False  # whether it is a library call, such as matmul, which is meant to stay with PyTorch


@dataclass(eq=False)
class ReplayNote:
    """What has been replayed through CUDA graphs so far, and why the rest has not. It changes as calls go by."""

    graphs: int = 0  # that were captured
    launches: int = 0  # of kernels and library calls, in those
    replays: int = 0
    reasons: list[str] = field(default_factory=list)

    def explain(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)


class Run(Protocol):
    def __call__(
        self, inputs: list[torch.Tensor], out: Sequence[torch.Tensor | None] | None = None, sizes: tuple[int, ...] = ()
    ) -> list: ...


@dataclass
class Program:
    """A compiled graph.

    `run(inputs)` computes the outputs and makes the updates, without autograd. It empties the list `inputs`, so
    that each is freed after its last use. Inputs must have the specs that the graph was made for, but for their
    storage offsets, and the same addresses modulo 16. `out` supplies memory for outputs that are not views: each
    has its output's spec, starts at a multiple of 16 bytes, and overlaps no input. `sizes` has the value of each of
    the graph's symbols, if it has any.

    Kernels build in the background until `wait` or the first `run`, which replaces `run` by a quicker one.
    """

    run: Run
    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    wait: Callable[[], None] = lambda: None
    graph: Graph | None = None
    executable: Any = None  # the `Executable` that `run` follows, if there is just one
    launchers: Sequence[Callable[[int, bytes, int], None]] = ()  # for the executable's kernels, once they are built
    announce: Callable[[list, tuple], None] = lambda inputs, sizes: None  # tells listeners of a run, before it
    replay: ReplayNote | None = None  # None where there are no CUDA graphs
