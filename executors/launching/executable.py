"""A compiled graph as plain data: numbered buffers, and steps that allocate, launch, call PyTorch and free.

It names no node, tensor or function, so it can be stored, and read by whatever runs it. The first buffers are the
inputs. Wherever a size or a number stands, a `Formula` may.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from executors.program import Fallback, Kernel
from executors.target import Code


class Formula(NamedTuple):
    """Python that computes a number from the symbols `s0`, `s1`, ..."""

    text: str


class Layout(NamedTuple):
    shape: tuple
    strides: tuple
    dtype: torch.dtype


class Tensor(NamedTuple):
    """A whole buffer or, with `view`, the elements in that layout which start `shift` elements into it."""

    buffer: int
    view: Layout | None = None
    shift: Any = 0


class Pointer(NamedTuple):
    buffer: int
    written: bool = False


class Seed(NamedTuple):
    """The key and the counter in a CPU buffer, or else the address of the GPU buffer that has them."""

    buffer: int


class HostElement(NamedTuple):
    """An element of a CPU buffer, passed by value. `shift` is None if the buffer has no other."""

    buffer: int
    shift: Any


class Allocate(NamedTuple):
    """With `reuses`, it takes the memory of a buffer that the next launch is the last to read.

    If that is an input, it does so only in a run that alone holds it.
    """

    buffer: int
    layout: Layout
    output: int | None  # the position at which the caller may supply this memory
    reuses: Tensor | None = None


class Launch(NamedTuple):
    """`format` packs `arguments`, which are pointers, seeds, host elements and numbers, into the kernel's struct."""

    kernel: int
    blocks: Any
    format: str
    arguments: tuple


class Varying(NamedTuple):
    """Of a product of an m × k and a k × n matrix: which of m, k and n are symbolic, and how many like it a run has.

    Its call has no keywords, and gives each operand as a view. A bias is one contiguous row.
    """

    sides: tuple[bool, ...]
    uses: int
    dtype: torch.dtype
    has_bias: bool


class Call(NamedTuple):
    """PyTorch computes a prim. For a library call or a fallback, `operator` is its name, such as "aten.mm.default".

    `results` has the buffer for each of its results, or None for one that nothing uses, and `layouts` has what
    each is expected to be. `device` is that of its first operand.
    """

    prim: str
    operator: str | None
    args: tuple
    results: tuple[int | None, ...]
    layouts: tuple[Layout | None, ...]
    device: torch.device | None
    varying: Varying | None = None


class Conform(NamedTuple):
    """Copies what PyTorch returned, if that is misaligned or has another layout than later steps were made for."""

    buffer: int
    layout: Layout


class Copy(NamedTuple):
    target: Tensor
    value: Tensor


class Free(NamedTuple):
    buffers: tuple[int, ...]


Step = Allocate | Launch | Call | Conform | Copy | Free


class KernelCode(NamedTuple):
    code: Code
    blocks_per_sm: int  # that its heading promises, which bounds its registers


@dataclass(frozen=True)
class Executable:
    inputs: int
    steps: tuple[Step, ...]
    outputs: tuple[Tensor, ...]
    kernels: tuple[KernelCode, ...]  # each distinct one once
    reports: tuple[Kernel, ...]  # one for each launch
    fallbacks: tuple[Fallback, ...]
    symbols: int = 0  # how many values a run takes
    guards: tuple[str, ...] = ()  # Python for the conditions that those must meet

    def __str__(self) -> str:
        return "\n".join(
            [*(f"assume {guard}" for guard in self.guards), *map(str, self.steps), f"return {self.outputs}"]
        )
