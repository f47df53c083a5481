"""How compile time grows with the length of a program. It needs no GPU.

    python -m tests.benchmarks.compile_time [LENGTH ...]

Each length runs in a new process with an empty cache. Planning is tracing, fusion and writing the source. Building is
NVRTC for sm_90, one distinct kernel after another.
"""

import argparse
import multiprocessing
import os
import random
import re
import tempfile
import time
from functools import partial

import torch

import nvprims
from executors.runtime.emulator.target import emulator_target
from executors.runtime.nvrtc import compile_cubin

STEPS = [
    lambda x, y: x + y,
    lambda x, y: x * y,
    lambda x, y: x - 0.5,
    lambda x, y: x * 1.5,
    lambda x, y: x.tanh(),
    lambda x, y: x.abs(),
    lambda x, y: torch.maximum(x, y),
]


def chain(length: int, rows: bool):
    """The steps are drawn at random, so that no two kernels are the same. With `rows`, one in 50 is a reduction."""
    generator = random.Random(0)
    steps = [(lambda x, y: x.softmax(-1)) if rows and i % 50 == 49 else generator.choice(STEPS) for i in range(length)]
    blocks = [steps[i : i + 500] for i in range(0, length, 500)]  # `jit` leaves a list of thousands to Dynamo

    def fn(x, y):
        for block in blocks:
            for step in block:
                x = step(x, y)
        return x

    return fn


def stencil(length: int):
    """The heat equation on a ring, in which each step reads five places of the one before."""

    def fn(x, y):
        for _ in range(length // 10):
            x = x + 0.1 * (x.roll(1, 0) + x.roll(-1, 0) + x.roll(1, 1) + x.roll(-1, 1) - 4 * x)
        return x

    return fn


def recurrence(length: int):
    def fn(x, y):
        state, states = y[0], []
        for step in range(length // 10):
            gate = (x[step % len(x)] + state).sigmoid()
            state = gate * state + (1 - gate) * (state * y[1]).tanh()
            states.append(state)
        return torch.stack(states)

    return fn


def growing_cat(length: int):
    def fn(x, y):
        rows = x[:1]
        for _ in range(length // 10):
            rows = torch.cat([rows, (rows[-1:] * y[:1]).tanh()])
        return rows

    return fn


KINDS = {  # a function of the length, and whether it has gradients
    "Elementwise": (partial(chain, rows=False), False),
    "With softmax": (partial(chain, rows=True), False),
    "With backward": (partial(chain, rows=True), True),
    "Stencil": (stencil, False),
    "Recurrence with backward": (recurrence, True),
    "Growing cat": (growing_cat, False),
}


def measure(kind: str, length: int, builds: bool) -> tuple[int, float, float]:
    """The number of kernels, and the processor's seconds for planning and for building."""
    program, gradients = KINDS[kind]
    x, y = (torch.ones(1024, 512, requires_grad=gradients) for _ in range(2))
    type(emulator_target()).build = lambda self, code: None  # nothing runs, so the host's compiler is not needed
    warm = nvprims.explain(program(60), x, y, executor="emulator")
    compile_cubin(warm.kernels[0].source, (9, 0))
    began = time.process_time()
    report = nvprims.explain(program(length), x, y, executor="emulator")
    planned = time.process_time()
    assert not report.fallbacks, report.fallbacks
    for source in {kernel.source for kernel in report.kernels} if builds else ():
        compile_cubin(source, (9, 0))
    return len(report.kernels), planned - began, time.process_time() - planned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("lengths", nargs="*", type=int, default=[500, 5000])
    parser.add_argument("--only", default="", help="a regular expression for the kinds to run")
    parser.add_argument("--plan-only", action="store_true")
    options = parser.parse_args()
    print("| Chain | Operations | Kernels | Planning, s | Building, s | Against the first |\n|---|---|---|---|---|---|")
    for title in filter(re.compile(options.only).search, KINDS):
        totals = []
        for length in options.lengths:
            with tempfile.TemporaryDirectory() as os.environ["NVPRIMS_CACHE_DIR"]:
                pool = multiprocessing.get_context("spawn").Pool(1)
                with pool:
                    kernels, planning, building = pool.apply(measure, (title, length, not options.plan_only))
            totals.append(planning + building)
            figures = f"{planning:.2f} | {building:.2f} | {totals[-1] / totals[0]:.1f}×"
            print(f"| {title} | {length} | {kernels} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
