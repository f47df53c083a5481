"""Calls each operator through one jitted function at other sizes than it was traced at.

`python -m tests.conformance.resized [REGEX] [EXECUTOR]` lists the operators that are wrong, or were traced again.
"""

import re
import sys
import warnings

import torch

import nvprims
from refs.testing.calls import is_dense
from refs.testing.checks import accepted, outcome, with_gradients
from refs.testing.expectations import WRONG
from tests.conformance.opinfo import OPS

# Sizes only grow, so that indices stay valid. Those that are equal stay so.
GROWTHS = (lambda n: n, lambda n: 2 * n, lambda n: 3 * n, lambda n: n + 7)


def grown(tensor, growth):
    """The same values, repeated."""
    result = tensor.detach()
    for dim, n in enumerate(tensor.shape):
        if n > 1:
            result = result.index_select(dim, torch.arange(growth(n), device=tensor.device) % n)
    return result.clone().requires_grad_(tensor.requires_grad)


def check(op, device, executor, gradients, samples=2):
    """Returns the failures, and whether some call's multiples were traced again."""
    dtype, failures, specialized = op.main_dtype(device), [], False
    if dtype is None or (gradients and not op.is_differentiable(device, dtype)):
        return failures, specialized
    wrap = with_gradients if gradients else lambda function: function
    calls = [c for c in op.calls(device, dtype, 12, gradients) if c.tensors() and all(map(is_dense, c.tensors()))]
    for call in sorted(calls, key=lambda call: -call.tensors()[0].ndim * (call.tensors()[0].numel() > 1))[:samples]:
        jitted = wrap(nvprims.jit(op.function, executor=executor, dynamic=True))
        larger = [call.map(lambda tensor, growth=growth: grown(tensor, growth)) for growth in GROWTHS]
        for eager in accepted(wrap(op.function), larger):
            with nvprims.record() as report:
                failure = outcome(jitted, eager, op, layouts=not gradients)
            failures += [failure] if failure and failure.cause == WRONG else []
            specialized |= eager.call is larger[2] and report.traces > 0
    return failures, specialized


def main(pattern=".*", executor="aten"):
    warnings.simplefilter("ignore")
    device = "cuda" if executor == "nvprims" else "cpu"
    for op in (op for name, op in OPS.items() if re.fullmatch(pattern, name)):
        for gradients in (False, True):
            failures, specialized = check(op, device, executor, gradients)
            if failures or specialized:
                what = "gradient" if gradients else "value"
                print(op.name, what, *(failures[:1] or ["is traced again"]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
