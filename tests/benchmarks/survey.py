"""Runs many architectures forward and backward through the backend, compares with eager, and counts fallbacks.

    python -m tests.benchmarks.survey [--only REGEX] [--executor aten] [--together N] [--json FILE]

It needs transformers, timm and diffusers, and downloads nothing. Without a GPU the kernels run on the emulator.
Models are in float32, and in training mode but for dropout. The outputs, the gradients and the buffers must each be
within 1e-3 of eager's, as a relative L2 distance. One rounding can move an activation across a ReLU's kink, in eager
too, so a model that is further off is run again in float64 and must then be within 1e-6. A model is fully fused if
kernels ran in both halves, and nothing but library calls was left to PyTorch inside its graphs. What Dynamo runs
between graphs is counted apart, as graph breaks. The aten executor is quicker, and checks all but the kernels.
"""

import argparse
import copy
import json
import multiprocessing
import re
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves, tree_map_only

import nvprims
from tests.benchmarks.architectures import ARCHITECTURES

DEVICE, EXECUTOR = ("cuda", "nvprims") if torch.cuda.is_available() else ("cpu", "emulator")
TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-6}


def build(name, dtype):
    """Fused dropout draws other numbers than eager, so only batch norm is left in training mode."""
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    for module in model.to(DEVICE).eval().modules():
        if "BatchNorm" in type(module).__name__:
            module.train()
    with torch.no_grad():
        for parameter in model.parameters():  # those that start at zero would hide whole branches
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model.to(dtype), tree_map_only(
        torch.Tensor, lambda t: t.to(DEVICE, dtype if t.is_floating_point() else t.dtype), inputs
    )


def train(model, call, inputs):
    """The outputs, the gradients and the buffers after one step, each as one vector."""
    result = call(**inputs)
    outputs = [t for t in tree_leaves(dict(result) if isinstance(result, dict) else result) if torch.is_tensor(t)]
    outputs = [tensor for tensor in outputs if tensor.requires_grad]
    weights = [torch.arange(1, t.numel() + 1, device=DEVICE).sin().view(t.shape).to(t.dtype) for t in outputs]
    torch.autograd.backward(outputs, weights)
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    groups = outputs, gradients, [torch.ones(1, device=DEVICE), *model.buffers()]
    return [torch.cat([tensor.detach().double().flatten() for tensor in group]) for group in groups]


def survey(name, executor, dtype=torch.float32):
    torch.compiler.reset()
    counters.clear()
    model, inputs = build(name, dtype)
    twin = copy.deepcopy(model)
    expected = train(twin, twin, inputs)
    began = time.perf_counter()
    with nvprims.record() as report:
        found = train(model, torch.compile(model, backend="nvprims", options={"executor": executor}), inputs)
    distances = torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected)])
    fallbacks = sorted({f"{each.operation}: {each.reason}" for each in report.fallbacks if not each.library})
    return {
        "off": distances.max().item(),
        "matches": bool(distances.max() <= TOLERANCES[dtype]),
        "fused": not fallbacks and (executor == "aten" or bool(report.forward.kernels and report.backward.kernels)),
        "kernels": len(report.kernels),
        "fallbacks": fallbacks,
        "graph_breaks": sum(counters["graph_break"].values()),
        "seconds": time.perf_counter() - began,
    }


def attempt(name, executor):
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        try:
            row = survey(name, executor)
            if not row["matches"]:
                wide = survey(name, executor, torch.float64)
                row |= {"matches": wide["matches"], "off_in_float64": wide["off"]}
            return row
        except Exception as failure:
            return {"matches": False, "fused": False, "failed": " ".join(repr(failure).split())[:400]}


def describe(name, row):
    if "failed" in row:
        return f"{name:44}FAILED {row['failed']}"
    figures = f"off {row['off']:.0e}  {row['kernels']:4} kernels  {row['graph_breaks']:2} graph breaks"
    heading = f"{name:44}{figures}  {row['seconds']:5.1f} s{'' if row['matches'] else '  DIFFERS'}"
    if "off_in_float64" in row:
        heading += f"  (off {row['off_in_float64']:.0e} in float64)"
    return "\n".join([heading, *(f"    PyTorch runs {fallback[:160]}" for fallback in row["fallbacks"])])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", metavar="REGEX")
    parser.add_argument("--executor", default=EXECUTOR, choices=[EXECUTOR, "aten"])
    parser.add_argument("--together", type=int, default=1, metavar="N", help="how many processes")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    names, rows = [name for name in ARCHITECTURES if re.search(options.only, name)], {}
    if not names:
        parser.error(f"no architecture matches {options.only!r}")
    with ProcessPoolExecutor(options.together, multiprocessing.get_context("spawn")) as pool:
        for name, rows[name] in zip(names, pool.map(partial(attempt, executor=options.executor), names)):
            print(describe(name, rows[name]), flush=True)
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))
    for key, meaning in (("matches", "match eager"), ("fused", "have no fallback but library calls")):
        exceptions = [name for name, row in rows.items() if not row[key]]
        others = f"; the others are {', '.join(exceptions)}" if exceptions else ""
        print(f"{len(rows) - len(exceptions)} of {len(rows)} {meaning}{others}")
    return 0 if all(row["matches"] for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
