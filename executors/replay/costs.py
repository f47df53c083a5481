"""Whether replay pays, estimated from the counts and the bytes in an executable. No clock is read.

Times are in microseconds. The figures are round ones for an H100 and its host, and only their ratios matter.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from executors.launching.executable import Allocate, Call, Copy, Executable, Free, Launch, Layout, Tensor
from executors.replay.parts import is_view, is_work, made_by, mentions
from executors.target import Properties
from prims.layout import span

_HOST_LAUNCH, _HOST_ALLOCATION, _HOST_PRODUCT, _HOST_CALL = 5.0, 2.0, 12.0, 25.0
_HOST_REPLAY = 25.0  # to check the inputs, and to launch the graph and the copies around it
_SHORTEST_KERNEL = 2.0
_BYTES_PER_MULTIPROCESSOR = 15e3  # in a microsecond
_OPERATIONS_PER_MULTIPROCESSOR = {1: 6e6, 2: 3e6, 4: 4e5}  # in a microsecond, by the size of an element

_SMALL_BYTES = 64 * 2**20  # a graph that holds no more is worth having just to close the gaps between kernels
_SMALL_HOST_SHARE = 0.25  # of the GPU's time, that the host must then take. A larger graph needs all of it
_FREE_COPY_SHARE, _FREE_COPY_TIME = 0.02, 4.0  # of the GPU's time, and beyond it, that copies may take unquestioned


class Cost(NamedTuple):
    """Of running without replay."""

    host: float
    gpu: float
    memory: int  # the most bytes that are allocated at once, inputs apart
    outputs: tuple[int, ...]  # the bytes of each


def extent(layout: Layout) -> int:
    """The bytes from its first element to the end of its last."""
    return span(layout.shape, layout.strides) * layout.dtype.itemsize


def bandwidth(properties: Properties) -> float:
    return _BYTES_PER_MULTIPROCESSOR * properties.multiprocessors


def _operations(prim: str, operands: list[Layout], results: list[Layout]) -> int:
    """Multiplications and additions, roughly."""
    shapes = [layout.shape for layout in operands]
    if prim == "matmul" and results:
        matrices = [shape for shape in shapes if len(shape) > 1 and shape[-1] == results[0].shape[-1]]
        return 2 * prod(results[0].shape) * (matrices[-1][-2] if matrices else 1)
    if prim == "convolution" and results:
        return 2 * prod(results[0].shape) * prod(shapes[1][1:])
    if prim == "convolution_backward":
        return 4 * prod(shapes[0]) * prod(shapes[2][1:])
    if prim == "attention":
        return 4 * prod(shapes[0]) * shapes[1][-2]
    if prim == "attention_backward":
        return 10 * prod(shapes[1]) * shapes[2][-2]
    return 0


def layouts_of(executable: Executable, inputs: Sequence[Layout]) -> dict[int, Layout]:
    """For every buffer."""
    layouts = dict(enumerate(inputs))
    for step in executable.steps:
        if isinstance(step, Allocate):
            layouts[step.buffer] = step.layout
        elif isinstance(step, Call):
            layouts |= {b: layout for b, layout in zip(step.results, step.layouts) if b is not None and layout}
    return layouts


def _gpu_time(step: Launch | Call | Copy, layouts: dict[int, Layout], properties: Properties) -> float:
    operands = [(each.view if type(each) is Tensor else None) or layouts[each.buffer] for each in mentions(step)]
    results = [layouts[buffer] for buffer in made_by(step)]
    time = sum(map(extent, operands + results)) / bandwidth(properties)
    if isinstance(step, Call) and operands:
        rate = _OPERATIONS_PER_MULTIPROCESSOR[min(operands[0].dtype.itemsize, 4)] * properties.multiprocessors
        time = max(time, _operations(step.prim, operands, results) / rate)
    return max(time, _SHORTEST_KERNEL)


def estimate(executable: Executable, inputs: Sequence[Layout], properties: Properties) -> Cost:
    layouts = layouts_of(executable, inputs)
    host, gpu, peak, held = 0.0, 0.0, 0, 0
    sizes: dict[int, int] = {}
    for step in executable.steps:
        if isinstance(step, Free):
            held -= sum(sizes.get(buffer, 0) for buffer in step.buffers)
        elif isinstance(step, Allocate) and step.reuses and step.reuses.buffer in sizes:
            sizes[step.buffer] = sizes.pop(step.reuses.buffer)
        elif not is_view(step):
            for buffer in made_by(step):
                sizes[buffer] = extent(layouts[buffer])
                held += sizes[buffer]
                host += _HOST_ALLOCATION
            peak = max(peak, held)
        if isinstance(step, (Launch, Call, Copy)) and is_work(step):
            gpu += _gpu_time(step, layouts, properties)
            if isinstance(step, Call):
                host += _HOST_PRODUCT if step.prim == "matmul" else _HOST_CALL
            else:
                host += _HOST_LAUNCH
    return Cost(host, gpu, peak, tuple(extent(layouts[output.buffer]) for output in executable.outputs))


def is_host_bound(cost: Cost) -> bool:
    return cost.host >= cost.gpu * (_SMALL_HOST_SHARE if cost.memory <= _SMALL_BYTES else 1)


def host_saving(cost: Cost, copied_outputs: int) -> float:
    """What replay saves the host, less a margin as large as its own work."""
    return cost.host - 2 * _HOST_REPLAY - _HOST_ALLOCATION * copied_outputs


def free_copy_bytes(cost: Cost, properties: Properties) -> int:
    """So many bytes can be copied at each call without anyone noticing."""
    return int((_FREE_COPY_SHARE * cost.gpu + _FREE_COPY_TIME) * bandwidth(properties) / 2)


def copies_pay(cost: Cost, copied_bytes: int, properties: Properties) -> bool:
    """Whether the GPU loses less by these copies than half of what the host would have spent."""
    return 2 * copied_bytes / bandwidth(properties) <= cost.host / 2
