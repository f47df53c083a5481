"""Calls each operator through one jitted function at other sizes than it was traced at.

`python -m tests.conformance.resized [REGEX] [EXECUTOR]` lists the operators that are wrong, or are traced again.

A sample grows by repeating its values, which can make a matrix singular or a sum cancel. So a call that differs from
eager is compiled again with fixed sizes, and listed apart if it differs then too.
"""

import re
import sys
import warnings
from dataclasses import dataclass, field

import torch

import nvprims
from refs.testing.calls import is_dense
from refs.testing.checks import accepted, outcome, with_gradients
from refs.testing.expectations import WRONG
from tests.conformance.opinfo import OPS

# Sizes only grow, so that indices stay valid, and those that are equal stay so. The first three keep their order and
# proportions, so that the third should need no trace. The last two change those, and parity.
GROWTHS = (lambda n: n, lambda n: 2 * n, lambda n: 3 * n, lambda n: n + 7, lambda n: max(n, 17 - n))


@dataclass
class Findings:
    wrong: list = field(default_factory=list)  # only where sizes are symbolic
    wrong_anyway: list = field(default_factory=list)
    traced_again: bool = False
    reused: int = 0  # calls that an earlier size's trace served


def grown(tensor, growth):
    """The same values, repeated."""
    result = tensor.detach()
    for dim, n in enumerate(tensor.shape):
        if n > 1:
            result = result.index_select(dim, torch.arange(growth(n), device=tensor.device) % n)
    return result.clone().requires_grad_(tensor.requires_grad)


def can_grow(call):
    """Repeated offsets and lengths would be invalid, and some of eager's kernels then write out of bounds."""
    is_ragged = any(isinstance(call.kwargs.get(name), torch.Tensor) for name in ("offsets", "lengths"))
    return bool(call.tensors()) and all(map(is_dense, call.tensors())) and not is_ragged


def check(op, device, executor, gradients, samples=2):
    dtype, findings = op.main_dtype(device), Findings()
    if dtype is None or (gradients and not op.is_differentiable(device, dtype)):
        return findings
    wrap = with_gradients if gradients else lambda function: function

    def fault(jitted, eager):
        failure = outcome(wrap(jitted), eager, op, layouts=not gradients)
        return failure if failure and failure.cause == WRONG else None

    calls = filter(can_grow, op.calls(device, dtype, 12, gradients))
    for call in sorted(calls, key=lambda call: -call.tensors()[0].ndim * (call.tensors()[0].numel() > 1))[:samples]:
        jitted = nvprims.jit(op.function, executor=executor, dynamic=True)
        larger = [call.map(lambda tensor, growth=growth: grown(tensor, growth)) for growth in GROWTHS]
        for eager in accepted(wrap(op.function), larger):
            with nvprims.record() as report:
                failure = fault(jitted, eager)
            findings.traced_again |= eager.call is larger[2] and report.traces > 0
            findings.reused += not report.traces
            if failure:
                anyway = fault(nvprims.jit(op.function, executor=executor, dynamic=False), eager)
                (findings.wrong_anyway if anyway else findings.wrong).append(failure)
    return findings


def main(pattern=".*", executor="aten"):
    warnings.simplefilter("ignore")
    device = "cuda" if executor == "nvprims" else "cpu"
    for op in (op for name, op in OPS.items() if re.fullmatch(pattern, name)):
        for what in ("value", "gradient"):
            findings = check(op, device, executor, what == "gradient")
            remarks = [f"is WRONG: {failure.reason} for {failure.call}" for failure in findings.wrong[:1]]
            remarks += [f"differs with fixed sizes too: {failure.reason}" for failure in findings.wrong_anyway[:1]]
            for remark in remarks + ["is traced again"] * findings.traced_again:
                print(op.name, what, remark, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
