"""Times the workloads on a GPU: eager, Inductor, tuned Inductor and nvprims, side by side.

    python run.py [--only REGEX] [--engines eager,inductor,tuned,nvprims] [--json FILE]

Device time is the median over runs, by CUDA events, with the L2 cache emptied and the host running
ahead of the GPU. The floor is a device copy of as many bytes as the workload cannot avoid moving,
timed alike. Cold time is the first call, after one unrelated compile, with all disk caches empty.
Error is the largest relative L2 distance from a float64 eager run over outputs, gradients and inputs.
"""

import argparse
import importlib
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable

for cache in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NVPRIMS_CACHE_DIR", "CUDA_CACHE_PATH"):
    os.environ[cache] = tempfile.mkdtemp()

import torch  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from workloads import RANDOM, WORKLOADS, Tensors  # noqa: E402


def with_symbolic_batch(fn: Callable) -> Callable:
    """The batch is the first dim of the largest argument, and of all matrices whose first dim is as long."""
    jitted = importlib.import_module("nvprims").jit(fn)

    def run(*args):
        batch = max(args, key=torch.numel).shape[0]
        for x in args:
            if x.ndim > 1 and x.shape[0] == batch:
                torch._dynamo.maybe_mark_dynamic(x, 0)
        return jitted(*args)

    return run


ENGINES: dict[str, Callable] = {
    "eager": lambda fn: fn,
    "inductor": lambda fn: torch.compile(fn, dynamic=False),
    "tuned": lambda fn: torch.compile(fn, dynamic=False, mode="max-autotune-no-cudagraphs"),
    "nvprims": lambda fn: importlib.import_module("nvprims").jit(fn),
}
SYMBOLIC: dict[str, Callable] = {  # only when asked for
    "batch": with_symbolic_batch,
    "dynamic": lambda fn: importlib.import_module("nvprims").jit(fn, dynamic=True),
}


def tensors_in(tree) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copies(args, wide=False) -> list[torch.Tensor]:
    def copy(x):
        dtype = torch.float64 if wide and x.is_floating_point() else x.dtype
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)

    return [copy(x) for x in args]


def step(fn, args, cotangents) -> list[torch.Tensor]:
    outputs = tensors_in(fn(*args))
    if not cotangents:
        return outputs
    return outputs + list(torch.autograd.grad(outputs, [x for x in args if x.requires_grad], cotangents))


def least_bytes(fn, args, cotangents) -> int:
    """Reads and writes each tensor once; backward also reads one saved tensor as large as the largest input."""
    args = copies(args)
    results = step(fn, args, cotangents)
    written = [x for x in args if x._version]
    distinct = {x.data_ptr(): x for x in [*args, *cotangents, *results]}.values()
    saved = max(x.nbytes for x in args) if cotangents else 0
    return sum(x.nbytes for x in [*distinct, *written]) + saved


def device_us(call: Callable, runs: int = 15) -> float:
    evict = torch.ones(2**26, device="cuda")
    times = []
    for _ in range(runs):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(6_000_000)
        evict.sum()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times)


def floor_us(nbytes: int) -> float:
    source = torch.randn(nbytes // 8, device="cuda")
    target = torch.empty_like(source)
    return device_us(lambda: target.copy_(source))


def error(got: list[torch.Tensor], exact: list[torch.Tensor]) -> float:
    pairs = [(a.detach().double(), b.detach().double()) for a, b in zip(got, exact, strict=True)]
    return torch.stack([(a - b).norm() / b.norm().clamp_min(1e-30) for a, b in pairs]).max().item()


def measure(name: str, engines: list[str]) -> dict:
    torch.manual_seed(0)
    fn, args = WORKLOADS[name](Tensors("cuda"))
    training = any(x.requires_grad for x in args)
    cotangents = [torch.randn_like(y) for y in tensors_in(fn(*copies(args)))] if training else []
    wide = copies(args, wide=True)
    exact = step(fn, wide, [c.double() for c in cotangents]) + wide
    row: dict = {"floor_us": floor_us(least_bytes(fn, args, cotangents))}
    for engine in engines:
        torch.compiler.reset()
        compiled, own = (ENGINES | SYMBOLIC)[engine](fn), copies(args)
        try:
            began = time.perf_counter()
            results = step(compiled, own, cotangents)
            torch.cuda.synchronize()
            row[engine] = {"cold_s": time.perf_counter() - began}
            row[engine]["error"] = None if name in RANDOM else error(results + own, exact)
            row[engine]["us"] = device_us(lambda: step(compiled, own, cotangents))  # noqa: B023
        except Exception as failure:
            row[engine] = {"failed": repr(failure)[:300]}
    return row


def call_overhead_us(engine: str) -> float:
    """Wall time of one call on tensors so small that the host is the bottleneck."""
    x, w = torch.randn(8, 256, device="cuda"), torch.randn(256, device="cuda")
    fn = (ENGINES | SYMBOLIC)[engine](lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w)
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(500):
            fn(x, w)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / 500 * 1e6)
    return statistics.median(times)


def cell(result: dict) -> str:
    if "failed" in result:
        return f"{'FAILED':>24}"
    distance = "-" if result["error"] is None else f"{result['error']:.0e}"
    return f"{result['us']:9.1f} {result['cold_s']:6.2f}s {distance:>6}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="")
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--json")
    parser.add_argument("--more", help="a module that registers further workloads")
    options = parser.parse_args()
    if options.more:
        importlib.import_module(options.more)
    engines = options.engines.split(",")
    overhead = {engine: call_overhead_us(engine) for engine in engines}
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    print("call overhead, us:", {engine: round(us, 1) for engine, us in overhead.items()})
    print(f"{'us, cold time, error':40}{'floor':>8}", *(f"{engine:>24}" for engine in engines))
    rows = {}
    for name in filter(re.compile(options.only).search, WORKLOADS):
        rows[name] = row = measure(name, engines)
        print(f"{name:40}{row['floor_us']:8.1f}", *(cell(row[engine]) for engine in engines), flush=True)
        if options.json:
            with open(options.json, "w") as file:
                json.dump({"device": torch.cuda.get_device_name(), "overhead_us": overhead, "rows": rows}, file)
    for engine in engines:
        ran = [row for row in rows.values() if "us" in row[engine]]
        for name, row in rows.items():
            if "failed" in row[engine]:
                print(f"{engine} failed on {name}: {row[engine]['failed']}")
        if ran:
            share = statistics.geometric_mean(row["floor_us"] / row[engine]["us"] for row in ran)
            cold = statistics.median(row[engine]["cold_s"] for row in ran)
            print(f"{engine}: {len(ran)}/{len(rows)} ran, {share:.1%} of the floor's speed, median cold {cold:.2f}s")


if __name__ == "__main__":
    main()
