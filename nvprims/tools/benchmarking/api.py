"""Measures one call in eager and through `jit`, each on a copy of the module and the arguments."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from executors.options import ExecutorName
from nvprims.reporting.recording import record
from nvprims.reporting.report import Report
from nvprims.tools.benchmarking import clocks
from nvprims.tools.benchmarking.clocks import DeviceTime, Step
from nvprims.tools.benchmarking.results import Benchmark, KernelTime, Timing
from nvprims.tools.calling import Subject, edges_behind, gradients
from nvprims.tools.sandbox import Sandbox, Writes, tensors_in
from nvprims.torch_hooks import next_node_number

_WARM_UP = 3  # calls, after which whatever is going to be replayed is


def benchmark(fn: Any, /, *args: Any, executor: ExecutorName | None = None, **kwargs: Any) -> Benchmark:
    """Times `jit(fn)(*args, **kwargs)` beside eager, with backward if a result needs a gradient. Print the result.

    A function that is jitted or compiled keeps its settings. Tensors on the CPU go to the emulator. The module, the
    arguments, every tensor and the random state stay as they were, but torch's peak memory statistics are reset.
    """
    subject = Subject(fn, executor)
    sandbox = Sandbox(subject.original, args, kwargs)
    with sandbox.call() as call, Writes(sandbox) as writes:
        _step_of(*call)()
    gpu = writes.gpu
    with torch.cuda.device(gpu) if gpu else nullcontext():
        with sandbox.call() as call:
            eager, _ = _measure(_step_of(*call), gpu)
        with sandbox.call() as (copy, *arguments):
            step = _step_of(subject.compile(copy, gpu), *arguments)
            fused, on_device = _measure(step, gpu)
            with record() as report:
                step()
        kernels = _kernel_times(report, on_device)
    return Benchmark(torch.cuda.get_device_name(gpu) if gpu else "the emulator", eager, fused, kernels, report)


def _step_of(fn: Any, args: Any, kwargs: Any) -> Step:
    """Gradients are computed and dropped. Their targets and cotangents are found once, outside what is timed."""
    since = next_node_number()
    edges: list[GradientEdge] = []
    cotangents: list[torch.Tensor] = []

    def step() -> None:
        outputs = [tensor for tensor in tensors_in(fn(*args, **kwargs)) if tensor.grad_fn is not None]
        # Beside a loss, other results such as logits are not trained on.
        outputs = [tensor for tensor in outputs if not tensor.ndim] or outputs
        if [t.shape for t in cotangents] != [t.shape for t in outputs]:
            edges[:], cotangents[:] = edges_behind(outputs, since), map(torch.ones_like, outputs)
        if edges and gradients(outputs, edges, cotangents) is None:
            edges.clear()

    return step


def _measure(step: Step, gpu: torch.device | None) -> tuple[Timing, DeviceTime | None]:
    began = clocks.now()
    step()
    first = clocks.now() - began
    for _ in range(_WARM_UP if gpu else 0):
        step()
    host, each = clocks.host_and_step_seconds(step)
    timing = Timing(each, host, first)
    if gpu is None:
        return timing, None
    peak, on_device = clocks.peak_bytes(step), clocks.device_time(step)
    seconds, launches = sum(on_device.seconds.values()), sum(on_device.launches.values())
    return replace(timing, gpu=seconds, launches=launches, peak_bytes=peak), on_device


def _kernel_times(report: Report, on_device: DeviceTime | None) -> list[KernelTime]:
    launches = Counter(kernel.name for kernel in report.kernels)
    moved: Counter[str] = Counter()
    for kernel in report.kernels:
        moved[kernel.name] += kernel.bytes_moved
    if on_device is None:
        return [KernelTime(name, launches[name], None, nbytes) for name, nbytes in moved.most_common()]
    bandwidth, kernels = clocks.copy_bandwidth(), []
    for name, seconds in sorted(on_device.seconds.items(), key=lambda item: -item[1]):
        share = moved[name] / seconds / bandwidth if name in moved and seconds else None
        kernels.append(KernelTime(name, on_device.launches[name], seconds, moved.get(name), share))
    return kernels
