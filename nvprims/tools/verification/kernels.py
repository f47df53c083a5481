"""Judges each kernel on the buffers that it really read, so an error is not blamed on the kernels after it."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from executors.driver.inspection import Compilation, run_keeping_buffers
from executors.torch_hooks import plain_calls
from nvprims.tools.verification.distances import SLACK, alike_in_kind, finite_distance, noise
from nvprims.tools.verification.reference import reference
from nvprims.tools.verification.results import Check


def check_kernels(made: Compilation, inputs: Sequence[torch.Tensor], backward: bool) -> list[Check]:
    checks = []
    with plain_calls():
        for kernel, known, results in run_keeping_buffers(made, inputs):
            expected = [reference([node for _, node in results], known, wide) for wide in (False, True)]
            errors = [_errors(got, aten, exact) for (got, _), aten, exact in zip(results, *expected)]
            worst: list[Any] = [max(column) for column in zip(*errors)]
            checks.append(Check(kernel, backward, *worst) if results else Check(kernel, backward, partial=True))
    return checks


def _errors(got: torch.Tensor, aten: torch.Tensor, exact: torch.Tensor) -> tuple[float, float, float, bool]:
    """The fields of a `Check`. It diverges if its error is far more than the aten executor's."""
    if not got.is_floating_point():
        shares = [(a != b).sum().item() / max(got.numel(), 1) for a, b in ((got, aten), (got, exact), (aten, exact))]
        return shares[0], shares[1], shares[2], bool(((got != aten) & (got != exact)).any())
    dtype, rounded, got, aten = got.dtype, exact.to(got.dtype).double(), got.double(), aten.double()
    finite = got.isfinite() & aten.isfinite() & exact.isfinite()
    ours, theirs = finite_distance(got, exact, finite), finite_distance(aten, exact, finite)
    if not (alike_in_kind(got, aten) | alike_in_kind(got, rounded)).all():
        return math.inf, math.inf, theirs, True
    return finite_distance(got, aten, finite), ours, theirs, ours > SLACK * theirs + noise(dtype)
