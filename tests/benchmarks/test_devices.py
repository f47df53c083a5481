"""The workloads, at full size, are planned within the limits of seven GPUs and compile for them. It needs no GPU.

Each distinct kernel is checked against the limits. NVRTC compiles a seeded slice, or with `--all-ops` all of them.
"""

import random
import re

import pytest
import torch

import nvprims
from executors.driver import compile as driver
from executors.options import Options
from executors.runtime import nvrtc
from executors.target import Built, Properties
from tests.benchmarks.workloads import WORKLOADS, Tensors

KIB, MIB = 2**10, 2**20
COMPILES = 4  # for each GPU, by default


def gpu(capability, multiprocessors, threads, shared_kib, block_kib, l2_mib):
    return Properties(
        capability=capability,
        multiprocessors=multiprocessors,
        threads_per_multiprocessor=threads,
        shared_per_multiprocessor=shared_kib * KIB,
        shared_per_block=block_kib * KIB,
        l2_bytes=l2_mib * MIB,
        max_cluster=8 if capability >= (9, 0) else 1,
    )


GPUS = {
    "V100": gpu((7, 0), 80, 2048, 96, 96, 6),  # only under CUDA 12
    "T4": gpu((7, 5), 40, 1024, 64, 64, 4),
    "A100": gpu((8, 0), 108, 2048, 164, 163, 40),
    "A10": gpu((8, 6), 72, 1536, 100, 99, 6),
    "L4": gpu((8, 9), 58, 1536, 100, 99, 48),
    "H100": gpu((9, 0), 132, 2048, 228, 227, 50),
    "B200": gpu((10, 0), 148, 2048, 228, 227, 126),
    "RTX5090": gpu((12, 0), 170, 1536, 100, 99, 96),
}


class Untouched(Tensors):
    """Memory that is never written costs nothing."""

    def __call__(self, *shape, dtype=torch.bfloat16, grad=False, channels_last=False):
        layout = torch.channels_last if channels_last else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, requires_grad=grad, memory_format=layout)


class Collector:
    """A target that keeps the code that it is given, and runs nothing."""

    device, checks_bounds = torch.device("cpu"), False
    declare = stream = empty = None

    def __init__(self, properties):
        self.properties, self.codes = properties, {}

    def build(self, code):
        self.codes[code] = None
        return lambda: Built(None)


def planned_for(properties, compile_all):
    target = Collector(properties)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "emulator_target", lambda: target)
        return compile_all(), list(target.codes)


@pytest.fixture(scope="module")
def graphs():
    def trace_all():
        calls = (build(Untouched("cpu")) for build in WORKLOADS.values())
        return [graph for fn, args in calls for graph in nvprims.explain(fn, *args, executor="emulator").graphs]

    return planned_for(GPUS["H100"], trace_all)[0]


@pytest.mark.parametrize("name", GPUS)
def test_the_workloads_fit_and_compile(name, graphs, request):
    limits = GPUS[name]
    if limits.capability not in nvrtc.architectures():
        pytest.skip(f"NVRTC {nvrtc.version()} does not know this GPU")
    options = Options("emulator", strict=True)
    _, codes = planned_for(limits, lambda: [driver.compile_graph(graph, options) for graph in graphs])
    assert len(codes) >= len(WORKLOADS)
    for code in codes:
        assert code.shared_bytes <= limits.shared_per_block, code.name
        blocks_per_sm = int(re.search(rf"NV_KERNEL\({code.threads}, (\d+)\)", code.text)[1])
        assert blocks_per_sm * code.threads <= limits.threads_per_multiprocessor, code.name
        assert code.cluster <= limits.max_cluster and code.threads <= 1024, code.name
    if not request.config.getoption("all_ops"):
        codes = random.Random(f"{request.config.getoption('slice_seed')} {name}").sample(codes, COMPILES)
    for code in codes:
        _, log = nvrtc.compile_cubin(code.text, limits.capability)
        registers = int(re.search(r"Used (\d+) registers", log)[1])
        assert registers * code.threads <= limits.registers_per_multiprocessor, code.name
