"""Runs an operator by some route and compares with eager. A check gives one outcome a call."""

import re
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any

import torch

from refs.core.value import NoRef
from refs.mode import TorchRefsMode
from refs.testing.agreement import Run, disagreement
from refs.testing.calls import Call, is_dense, tensors_in, with_gaps
from refs.testing.expectations import WRONG, Failure, Outcome
from refs.testing.operators import Operator

Function = Callable[..., Any]
Route = Callable[[Function], Function]


def accepted(function: Function, calls: Iterable[Call]) -> Iterator[Run]:
    """Eager's runs. A database may have samples that eager rejects in some dtype or layout."""
    for call in calls:
        try:
            yield Run(function, call)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            continue


def with_awkward(op: Operator, calls: list[Call], count: int) -> list[Call]:
    """Adds up to `count` of the largest calls with gaps between the elements, and as many with NaN and infinities."""
    dense = [call for call in calls if call.tensors() and all(map(is_dense, call.tensors()))]
    largest = sorted(dense, key=lambda call: -call.tensors()[0].numel())[:count]
    variants = [call.map(with_gaps) for call in largest]
    if op.special_values:
        variants += [op.special_values(call) for call in largest if call.tensors()[0].is_floating_point()]
    return calls + variants


def under_refs(function: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        with TorchRefsMode(strict=True):
            return function(*args, **kwargs)

    return run


def _jitted(function: Function, device: str, strict: bool | str) -> Function:
    """The compiler lies above this package, and is imported only by the suites that try it."""
    executor = "nvprims" if device == "cuda" else "emulator"
    return import_module("nvprims").jit(function, executor=executor, strict=strict)


def _refusal(error: Exception | None) -> Failure | None:
    """The failure for an exception that says "I do not do this", or None for any other."""
    message = " ".join(str(error).split())
    if missing := re.search(r"no _refs support for .*?\((\w+)\.(\w+)\.(\w+)\)(: .*)?", message):
        library, name, overload, reason = missing.groups()
        tags = getattr(getattr(getattr(getattr(torch.ops, library), name, None), overload, None), "tags", ())
        why = ": the shape of its result depends on data" if torch.Tag.dynamic_output_shape in tags else ""
        message = f"no ref for {name}{reason or why}"
    elif not isinstance(error, (NoRef, import_module("nvprims").Unsupported)):
        return None
    elif call := re.search(r"leave (\S+) to PyTorch: a library call", message):
        return Failure("library", call[1])
    # What is left goes in a list, which should not name this run's files.
    message = re.sub(r"^a strict run cannot (be traced: |leave )| to PyTorch(?=:)| \(\S+:\d+\)", "", message)
    return Failure("data" if re.search(r"\bdata\b", message) else "gap", message[:160])


def outcome(function: Function, eager: Run, op: Operator | None = None, layouts: bool = True) -> Outcome:
    """Whether the function does with the call what eager did, within the leeway that `op` has."""
    values, mean = (op.defines_values, op.mean_result) if op else (True, None)
    try:
        problem = disagreement(Run(function, eager.call), eager, values, layouts, mean)
    except Exception as error:
        failure = _refusal(error) or Failure(WRONG, f"raises {type(error).__name__}: {str(error)[:600]}")
        return failure._replace(call=str(eager.call))
    return Failure(WRONG, problem, str(eager.call)) if problem else None


def refs(op: Operator, device: str, dtype: str, limit: int) -> Iterator[Outcome]:
    for eager in accepted(op.function, with_awkward(op, op.calls(device, dtype, limit), 2)):
        yield outcome(under_refs(op.function), eager, op)


def kernels(op: Operator, device: str, dtype: str, limit: int) -> Iterator[Outcome]:
    for eager in accepted(op.function, with_awkward(op, op.calls(device, dtype, limit), 1)):
        yield outcome(_jitted(op.function, device, strict=True), eager, op)


def _writing(op: Operator, run: Run) -> Iterator[tuple[Function, Call]]:
    """Functions and calls that write the run's result: in place, and to a full and an empty `out=`."""
    call, results = run.call, run.results
    if op.in_place is not None and [t.shape for t in results] == [t.shape for t in call.tensors()[:1]]:
        yield op.in_place, call
    if op.supports_out and results and all(isinstance(t, torch.Tensor) and is_dense(t) for t in results):
        for outs in ([torch.ones_like(t) for t in results], [t.new_empty(0) for t in results]):
            yield op.function, Call(call.args, call.kwargs | {"out": outs[0] if run.is_bare else tuple(outs)})


def destinations(op: Operator, device: str, dtype: str, limit: int, route: Route = under_refs) -> Iterator[Outcome]:
    for run in list(accepted(op.function, op.calls(device, dtype, limit))):
        for function, call in _writing(op, run):
            resized = any(not tensor.numel() for tensor in tensors_in(call.kwargs.get("out")))
            for eager in accepted(function, [call]):
                yield outcome(route(function), eager, op, layouts=not (resized and op.resizes_out_freely))


def with_gradients(function: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> tuple:
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        outputs = [tensor for tensor in tensors_in(function(*args, **kwargs)) if tensor.requires_grad]
        # Unequal weights, or every gradient of a softmax would be zero.
        weights = [torch.arange(1, t.numel() + 1, device=t.device).sin().to(t.dtype).view(t.shape) for t in outputs]
        return torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if outputs else ()

    return run


def _eager_gradients(op: Operator, device: str, dtype: str, limit: int) -> Iterator[Run]:
    runs = accepted(with_gradients(op.function), op.calls(device, dtype, limit, requires_grad=True))
    return (run for run in runs if run.results)


def gradients(op: Operator, device: str, dtype: str, limit: int, route: Route = under_refs) -> Iterator[Outcome]:
    for eager in _eager_gradients(op, device, dtype, limit):
        yield outcome(route(eager.function), eager, layouts=False)


def kernel_gradients(op: Operator, device: str, dtype: str, limit: int) -> Iterator[Outcome]:
    """Autograd is called outside the compiled function, so its graph is partitioned, and both halves are kernels."""
    for eager in _eager_gradients(op, device, dtype, limit):
        yield outcome(with_gradients(_jitted(op.function, device, strict="fusible")), eager, layouts=False)


def _raised(function: Function, call: Call) -> Exception | None:
    try:
        function(*call.args, **call.kwargs)
    except Exception as error:
        return error
    return None


def errors(op: Operator, device: str, dtype: str, limit: int, route: Route = under_refs) -> Iterator[Outcome]:
    for call in op.bad_calls(device):
        if (expected := _raised(op.function, call)) is None:
            continue
        found = _raised(route(op.function), call)
        if failure := _refusal(found):
            yield failure._replace(call=str(call))
        elif isinstance(found, type(expected)):
            yield None
        else:
            ours = type(found).__name__ if found else "nothing"
            eagers = f"{type(expected).__name__} ({' '.join(str(expected).split())[:90]})"
            yield Failure("gap", f"raises {ours} where eager raises {eagers}", str(call))
