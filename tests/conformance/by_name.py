"""The `direct` suite: refs by their names, with the arguments that were given to the torch function of that name."""

import inspect
import re
from contextlib import nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.common_methods_invocations import op_db

import refs
from refs.meta import MetaConverter
from refs.meta.mismatch import first_difference
from refs.testing import checks
from refs.testing.agreement import Run
from refs.testing.expectations import WRONG, Failure
from refs.testing.suites import Suite, has_errors

_NAMESPACES = (
    (torch, refs),
    (torch.nn.functional, refs.nn.functional),
    (torch.special, refs.special),
    (torch.linalg, refs.linalg),
    (torch.fft, refs.fft),
)


def _twins():
    found = {}
    for theirs, ours in _NAMESPACES:
        for name, ref in inspect.getmembers(ours, inspect.isfunction):
            if callable(function := getattr(theirs, name, None)):
                found.setdefault(function, ref)
            # `Tensor.where` takes its condition second.
            if ours is refs and name != "where" and callable(method := getattr(torch.Tensor, name, None)):
                found.setdefault(method, ref)
    return found


TWINS = _twins()
_BASE_NAMES = {info.full_name: info.name for info in op_db}  # without the variant


def _has_ref(op, device, dtype):
    namespace, _, name = _BASE_NAMES[op.name].rpartition(".")
    return any(ours.__name__ == f"refs.{namespace}".rstrip(".") and hasattr(ours, name) for _, ours in _NAMESPACES)


class _ByName(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return TWINS.get(func, func)(*args, **(kwargs or {}))


def by_name(function):
    def run(*args, **kwargs):
        # A ref that cannot read or run a call hands it to torch, which here would hide the fault.
        with _ByName(), mock.patch.object(refs.direct, "suppress", lambda *errors: nullcontext()):
            return function(*args, **kwargs)

    return run


def _on_meta(op, eager):
    """The result is like the real one, or else like PyTorch's on meta tensors, which follow CUDA's rules."""

    def run(function):
        args, kwargs = eager.call.map(MetaConverter())
        return function(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))

    try:
        real, found = Run(by_name(op.function), eager.call).results, run(by_name(op.function))
        difference = first_difference(real, found) and first_difference(run(op.function), found)
    except Exception as error:
        if re.search(r"cannot be called on meta|Cannot copy out of meta|expected an int64 CPU tensor", str(error)):
            return Failure("data", "it reads data, which a meta tensor lacks", str(eager.call))
        return Failure(WRONG, f"on meta tensors it raises {error!r}", str(eager.call))
    return difference and Failure(WRONG, f"{difference[1]} on meta tensors", str(eager.call))


def _direct(op, device, dtype, limit):
    for eager in checks.accepted(op.function, checks.with_awkward(op, op.calls(device, dtype, limit), 1)):
        # On CUDA, attention has the strides of whichever fused kernel eager picks.
        free = device == "cuda" and op.name == "nn.functional.scaled_dot_product_attention"
        yield checks.outcome(by_name(op.function), eager, op, layouts=not free) or _on_meta(op, eager)
    yield from checks.destinations(op, device, dtype, limit, by_name)
    if op.is_differentiable(device, dtype):
        yield from checks.gradients(op, device, dtype, limit, by_name)
    if op.main_dtype(device) and has_errors(op, device, dtype):
        yield from checks.errors(op, device, dtype, limit, by_name)


DIRECT = Suite("direct", _direct, ("i64", "f32", "c64"), samples=8, share=0.15, applies=_has_ref)
