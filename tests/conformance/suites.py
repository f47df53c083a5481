"""What each suite does with an op and a dtype. It gives one outcome a call: a `Failure`, or None for a pass."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

import nvprims
import refs
from executors.program import Unsupported
from refs.core.value import NoRef
from refs.meta import MetaConverter, MetaCrossRefDispatchMode, MetaCrossRefFunctionMode
from refs.meta.mismatch import first_difference
from tests.conformance.agreement import Run, disagreement
from tests.conformance.by_name import by_name, has_ref
from tests.conformance.expectations import DTYPES, WRONG, Failure
from tests.conformance.samples import (
    awkward,
    destinations,
    dtypes_of,
    error_samples,
    main_dtype,
    samples,
    tensors_in,
)

_UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# Eager's running mean turns an infinity into NaN or keeps it, by the order of the elements. Ours keeps it.
_MEAN_IS_RESULT = {"var_mean": 1, "std_mean": 1, "native_batch_norm": 1}
# Eager promises no strides for an `out=` that it resizes, and for these they vary with the library behind it.
_RESIZE_THEIR_OWN_WAY = ("fft.", "linalg.", "cholesky")


@dataclass(frozen=True)
class Suite:
    name: str
    check: Callable
    dtypes: tuple  # by default; "main" is float32, or int64 for an op that has none
    samples: int
    share: float  # of its tests that the default run takes
    applies: Callable = lambda op, device, dtype: True

    def dtypes_for(self, op, device, chosen=None):
        wanted = {main_dtype(op, device) if dtype == "main" else dtype for dtype in chosen or self.dtypes}
        return [dtype for dtype in dtypes_of(op, device) if dtype in wanted and self.applies(op, device, dtype)]

    def outcomes(self, op, device, dtype, limit=None):
        with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            warnings.simplefilter("ignore")
            return list(self.check(op, device, dtype, self.samples if limit is None else limit))


def _accepted(function, calls):
    """Eager's runs. The database has a few samples that eager rejects in some dtype or layout."""
    for call in calls:
        try:
            yield Run(function, call)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            continue


def _under_refs(function):
    def run(*args, **kwargs):
        with refs.TorchRefsMode(strict=True):
            return function(*args, **kwargs)

    return run


def _refusal(error):
    """The failure for an exception that says "I do not do this", or None for any other."""
    message = " ".join(str(error).split())
    if missing := re.search(r"no _refs support for .*?\(\w+\.(\w+)\.(\w+)\)(: .*)?", message):
        tags = getattr(getattr(getattr(torch.ops.aten, missing[1], None), missing[2], None), "tags", ())
        why = ": the shape of its result depends on data" if torch.Tag.dynamic_output_shape in tags else ""
        message = f"no ref for {missing[1]}{missing[3] or why}"
    elif not isinstance(error, (Unsupported, NoRef)):
        return None
    elif library := re.search(r"leave (\S+) to PyTorch: a library call", message):
        return Failure("library", library[1])
    # What is left goes in a list, which should not name this run's files.
    message = re.sub(r"^a strict run cannot (be traced: |leave )| to PyTorch(?=:)| \(\S+:\d+\)", "", message)
    return Failure("data" if re.search(r"\bdata\b", message) else "gap", message[:160])


def _outcome(function, eager, **options):
    try:
        problem = disagreement(Run(function, eager.call), eager, **options)
    except Exception as error:
        failure = _refusal(error) or Failure(WRONG, f"raises {type(error).__name__}: {str(error)[:600]}")
        return failure._replace(call=str(eager.call))
    return problem and Failure(WRONG, problem, str(eager.call))


def _leeway(op):
    return {"values": op.name not in _UNINITIALISED, "mean": _MEAN_IS_RESULT.get(op.name)}


def _refs(op, device, dtype, limit):
    calls = samples(op, device, dtype, limit)
    for eager in _accepted(op.op, calls + awkward(op, calls, 2)):
        yield _outcome(_under_refs(op.op), eager, **_leeway(op))


def _kernels(op, device, dtype, limit):
    calls = samples(op, device, dtype, limit)
    executor = "nvprims" if device == "cuda" else "emulator"
    for eager in _accepted(op.op, calls + awkward(op, calls, 1)):
        yield _outcome(nvprims.jit(op.op, executor=executor, strict=True), eager, **_leeway(op))


def _destinations(op, device, dtype, limit, route=_under_refs):
    for function, call in destinations(op, list(_accepted(op.op, samples(op, device, dtype, limit)))):
        for eager in _accepted(function, [call]):
            resized = any(not tensor.numel() for tensor in tensors_in(call.kwargs.get("out")))
            free = resized and op.name.startswith(_RESIZE_THEIR_OWN_WAY)
            yield _outcome(route(function), eager, layouts=not free, **_leeway(op))


def _on_meta(op, eager):
    """The result is like the real one, or else like PyTorch's on meta tensors, which follow CUDA's rules."""

    def run(function):
        args, kwargs = eager.call.map(MetaConverter())
        return function(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))

    try:
        real, found = Run(by_name(op.op), eager.call).results, run(by_name(op.op))
        difference = first_difference(real, found) and first_difference(run(op.op), found)
    except Exception as error:
        if re.search(r"cannot be called on meta|Cannot copy out of meta|expected an int64 CPU tensor", str(error)):
            return Failure("data", "it reads data, which a meta tensor lacks", str(eager.call))
        return Failure(WRONG, f"on meta tensors it raises {error!r}", str(eager.call))
    return difference and Failure(WRONG, f"{difference[1]} on meta tensors", str(eager.call))


def _direct(op, device, dtype, limit):
    calls = samples(op, device, dtype, limit)
    for eager in _accepted(op.op, calls + awkward(op, calls, 1)):
        # On CUDA, attention has the strides of whichever fused kernel eager picks.
        free = device == "cuda" and op.name == "nn.functional.scaled_dot_product_attention"
        yield _outcome(by_name(op.op), eager, layouts=not free, **_leeway(op)) or _on_meta(op, eager)
    yield from _destinations(op, device, dtype, limit, by_name)
    if _differentiable(op, device, dtype):
        yield from _gradients(op, device, dtype, limit, by_name)
    if _has_errors(op, device, dtype):
        yield from _errors(op, device, dtype, limit, by_name)


def _with_gradients(op):
    def run(*args, **kwargs):
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        outputs = [tensor for tensor in tensors_in(op.op(*args, **kwargs)) if tensor.requires_grad]
        # Unequal weights, or every gradient of a softmax would be zero.
        weights = [torch.arange(1, t.numel() + 1, device=t.device).sin().to(t.dtype).view(t.shape) for t in outputs]
        return torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if outputs else ()

    return run


def _gradients(op, device, dtype, limit, route=_under_refs):
    function = _with_gradients(op)
    for eager in _accepted(function, samples(op, device, dtype, limit, requires_grad=True)):
        if eager.results:
            yield _outcome(route(function), eager, layouts=False)


def _errors(op, device, dtype, limit, route=_under_refs):
    def raised(function, call):
        try:
            function(*call.args, **call.kwargs)
        except Exception as error:
            return error
        return None

    for call in error_samples(op, device):
        if (expected := raised(op.op, call)) is None:
            continue
        found = raised(route(op.op), call)
        if failure := _refusal(found):
            yield failure._replace(call=str(call))
        elif isinstance(found, type(expected)):
            yield None
        else:
            ours = type(found).__name__ if found else "nothing"
            eagers = f"{type(expected).__name__} ({' '.join(str(expected).split())[:90]})"
            yield Failure("gap", f"raises {ours} where eager raises {eagers}", str(call))


def _cross_checked(mode_type, function, calls):
    """Each call that eager accepts, the mode that watched it, and the mismatches."""
    for eager in _accepted(function, calls):
        call, mismatches = eager.call.copy(), []
        with mode_type(mismatches.append) as mode:
            function(*call.args, **call.kwargs)
        yield call, mode, mismatches


def _blame(call, mismatches):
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


def _meta(op, device, dtype, limit):
    for call, _, mismatches in _cross_checked(MetaCrossRefFunctionMode, op.op, samples(op, device, dtype, limit)):
        yield _blame(call, mismatches)


def _dispatch_meta(op, device, dtype, limit):
    backward = _differentiable(op, device, dtype)
    calls = samples(op, device, dtype, limit, requires_grad=backward)
    for call, mode, mismatches in _cross_checked(
        MetaCrossRefDispatchMode, _with_gradients(op) if backward else op.op, calls
    ):
        reads = [name for (name, source), why in mode.unchecked.items() if source == "ref" and "depends on data" in why]
        needs_data = Failure("data", f"the ref of {reads[0]} reads data", str(call)) if reads else None
        yield _blame(call, mismatches) or needs_data


def _differentiable(op, device, dtype):
    return op.supports_autograd and getattr(torch, DTYPES[dtype]) in op.supported_backward_dtypes(device)


def _has_errors(op, device, dtype):
    return op.error_inputs_func is not None and dtype == main_dtype(op, device)


def _has_destinations(op, device, dtype):
    return op.supports_out or op.inplace_variant is not None


SUITES = {
    suite.name: suite
    for suite in (
        Suite("refs", _refs, tuple(DTYPES), samples=12, share=0.15),
        Suite("destinations", _destinations, ("i64", "f32"), samples=4, share=0.15, applies=_has_destinations),
        Suite("direct", _direct, ("i64", "f32", "c64"), samples=8, share=0.15, applies=lambda op, *_: has_ref(op)),
        Suite("errors", _errors, ("main",), samples=0, share=1, applies=_has_errors),
        Suite("gradients", _gradients, ("f64",), samples=8, share=0.3, applies=_differentiable),
        Suite("kernels", _kernels, ("i64", "bf16", "f32"), samples=5, share=0.08),
        Suite("meta", _meta, ("main",), samples=6, share=0.2),
        Suite("dispatch_meta", _dispatch_meta, ("main",), samples=6, share=0.2),
    )
}
