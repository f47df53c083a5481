"""What the compiler needs from whatever builds and runs its kernels: a GPU, or the emulator."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch


class BuildError(RuntimeError):
    """The compiler rejected a kernel, or the device would not load it. The message has the log or the cause."""


@dataclass(frozen=True)
class Properties:
    """The limits that schedules are chosen by. The defaults are an H100's, which the emulator imitates."""

    capability: tuple[int, int] = (9, 0)  # that kernels are compiled for; a GPU may be newer than its NVRTC
    multiprocessors: int = 132
    threads_per_multiprocessor: int = 2048
    registers_per_multiprocessor: int = 65536
    shared_per_multiprocessor: int = 228 * 1024
    shared_per_block: int = 227 * 1024
    l2_bytes: int = 50 * 2**20
    max_cluster: int = 8  # 1 where there are no thread-block clusters
    max_parameter_bytes: int = 32764


@dataclass(frozen=True)
class Code:
    """A kernel `name` with a one-dimensional grid and block, and one struct for its parameter.

    `text` is all of the source that follows `device.cuh`, or `host.h` on the emulator.
    """

    name: str
    text: str
    threads: int
    cluster: int = 1
    shared_bytes: int = 0
    overlaps: bool = False  # whether it may start while the kernel before it runs; it then waits for that by itself


@dataclass(frozen=True)
class Built:
    """`launch(blocks, parameters, stream)` runs the kernel on the struct's bytes. Any thread may call it."""

    launch: Callable[[int, bytes, int], None]
    registers: int = 0  # a thread's; 0 on the emulator
    local_bytes: int = 0  # a thread's spills and stack


class Target(Hashable, Protocol):
    device: torch.device
    properties: Properties
    checks_bounds: bool  # whether `declare` is worth calling

    def build(self, code: Code) -> Callable[[], Built]:
        """Starts building, unless the kernel is cached. The function waits for it, or raises `BuildError`."""

    def declare(self, tensors: Iterable[torch.Tensor]) -> None:
        """Names every tensor that this thread's next launch may touch."""

    def stream(self) -> int:
        """The handle of torch's current stream on the device."""

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /) -> torch.Tensor:
        """A tensor from torch's allocator, on `device` whichever is current."""
