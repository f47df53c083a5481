"""Checks an operator's meta kernels and refs on meta tensors, by the modes of `refs.meta`."""

import re
from collections.abc import Iterator
from typing import Any

from refs.meta import MetaCrossRefDispatchMode, MetaCrossRefFunctionMode, MetaMismatch
from refs.testing.calls import Call
from refs.testing.checks import Function, accepted, with_gradients
from refs.testing.expectations import WRONG, Failure, Outcome
from refs.testing.operators import Operator


def _cross_checked(
    mode_type: type, function: Function, calls: list[Call]
) -> Iterator[tuple[Call, Any, list[MetaMismatch]]]:
    """Each call that eager accepts, the mode that watched it, and the mismatches."""
    for eager in accepted(function, calls):
        call = eager.call.copy()
        mismatches: list[MetaMismatch] = []
        with mode_type(mismatches.append) as mode:
            function(*call.args, **call.kwargs)
        yield call, mode, mismatches


def _blame(call: Call, mismatches: list[MetaMismatch]) -> Outcome:
    """A ref may differ from the device only as PyTorch's meta kernel does: meta is a device with rules of its own."""
    pytorchs = {(m.op, m.inputs) for m in mismatches if m.source != "ref"}
    for mismatch in mismatches:
        if (mismatch.op, mismatch.inputs) not in pytorchs:
            return Failure(WRONG, str(mismatch), str(call))
    if not mismatches:
        return None
    first = mismatches[0]
    if first.property != "exception":
        return Failure("pytorch", f"the meta kernel of {first.op} differs in {first.property}", str(first))
    missing = re.search(
        r"no fake impl|Meta kernel registered|'Meta' backend|attempted to run this operator", first.detail
    )
    return Failure(
        "pytorch", f"{first.op} {'lacks a meta kernel' if missing else 'raises on meta tensors'}", str(first)
    )


def meta(op: Operator, device: str, dtype: str, limit: int) -> Iterator[Outcome]:
    for call, _, mismatches in _cross_checked(MetaCrossRefFunctionMode, op.function, op.calls(device, dtype, limit)):
        yield _blame(call, mismatches)


def dispatch_meta(op: Operator, device: str, dtype: str, limit: int) -> Iterator[Outcome]:
    backward = op.is_differentiable(device, dtype)
    calls = op.calls(device, dtype, limit, requires_grad=backward)
    for call, mode, mismatches in _cross_checked(
        MetaCrossRefDispatchMode, with_gradients(op.function) if backward else op.function, calls
    ):
        reads = [name for (name, source), why in mode.unchecked.items() if source == "ref" and "depends on data" in why]
        needs_data = Failure("data", f"the ref of {reads[0]} reads data", str(call)) if reads else None
        yield _blame(call, mismatches) or needs_data
