"""Takes apart the tensor subclasses that follow `__tensor_flatten__`, and puts them together again."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from nvprims import torch_hooks
from nvprims.capture.trace import current_recorder
from refs.tracing.wrappers import is_wrapper


class Inner(NamedTuple):
    """A plain tensor in a wrapper, or one by itself."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Wrapping(NamedTuple):
    """All that a wrapper is, but for the contents of its plain tensors."""

    kind: Any
    context: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    parts: dict[str, Any]  # each is an `Inner`, a `Wrapping`, or an object such as a device mesh


Form = Inner | Wrapping


def take_apart(tensor: Any, found: list[torch.Tensor]) -> Form:
    """Appends its plain tensors to `found`."""
    tensor = torch_hooks.awaited(tensor)
    if not is_wrapper(tensor):
        found.append(tensor)
        return Inner(tuple(tensor.shape), tensor.dtype, tensor.device)
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    parts = {name: take_apart(part, found) if isinstance(part, torch.Tensor) else part for name, part in parts.items()}
    return Wrapping(type(tensor), context, tuple(tensor.shape), tensor.stride(), parts)


def quick_opener(form: Wrapping) -> Callable[[Any], Sequence[torch.Tensor]]:
    """A function that gives the plain tensors of any wrapper of this form."""
    paths = _paths(form)
    get: Any = operator.attrgetter(*paths)
    return get if len(paths) > 1 else lambda wrapper: (get(wrapper),)


def _paths(form: Wrapping) -> list[str]:
    paths = []
    for name, part in form.parts.items():
        if isinstance(part, Inner):
            paths.append(name)
        elif isinstance(part, Wrapping):
            paths += [f"{name}.{path}" for path in _paths(part)]
    return paths


def put_together(form: Form, tensors: Iterator[torch.Tensor]) -> torch.Tensor:
    if isinstance(form, Inner):
        return next(tensors)
    parts = {
        name: put_together(part, tensors) if isinstance(part, (Inner, Wrapping)) else part
        for name, part in form.parts.items()
    }
    return form.kind.__tensor_unflatten__(parts, form.context, torch.Size(form.shape), form.strides)


def inners_of(form: Form) -> list[Inner]:
    if isinstance(form, Inner):
        return [form]
    return [inner for part in form.parts.values() if isinstance(part, (Inner, Wrapping)) for inner in inners_of(part)]


def zeros(form: Form) -> list[torch.Tensor]:
    """One for each of its plain tensors. They take no memory."""
    return [torch.zeros((), dtype=dtype, device=device).expand(shape) for shape, dtype, device in inners_of(form)]


def cotangent_form(result: Any) -> Form:
    """The form in which a result's gradient is taken. That of a partial sum, for one, is not partial."""
    result = result.detach()
    if hasattr(result, "__coerce_tangent_metadata__"):
        with recorder.unrecorded() if (recorder := current_recorder()) else nullcontext():
            result = result.__coerce_tangent_metadata__()
    return take_apart(result, [])


def in_form(cotangent: Any, form: Form) -> torch.Tensor:
    """The gradient, brought into this form."""
    if isinstance(form, Inner):
        return cotangent
    if type(cotangent) is not form.kind:
        cotangent = put_together(form, iter(zeros(form))) + cotangent
    if take_apart(cotangent, [])._replace(strides=form.strides) == form:  # type: ignore[call-arg]
        return cotangent
    if not hasattr(cotangent, "__coerce_same_metadata_as_tangent__"):
        raise RuntimeError(
            f"the gradient of a compiled function's {form.kind.__name__} has other metadata than that result, and the "
            "class has no __coerce_same_metadata_as_tangent__ to convert it"
        )
    return cotangent.__coerce_same_metadata_as_tangent__(form.context)
