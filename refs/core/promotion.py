"""Eager's type promotion, and the decorator that turns a formula into an elementwise ref."""

import cmath
import functools
import inspect
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

import torch

import prims
from prims.elementwise import category
from prims.sizes import identical, is_symbolic
from refs.core.shapes import broadcast, broadcast_shape, result_strides
from refs.core.value import Operand, Value

F = TypeVar("F", bound=Callable[..., Any])
_WIDE = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_COMPLEX = {torch.float16: torch.complex32, torch.float64: torch.complex128}


class Promotion(Enum):
    DEFAULT = auto()  # half precision is computed in float32
    INT_TO_FLOAT = auto()  # likewise, and bools and integers become the default float dtype
    BOOL_TO_LONG = auto()  # likewise, and bools become int64
    EXACT = auto()  # computed in the promoted dtype itself, to which scalars round: for comparing and selecting


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which eager computes on this one."""
    return _WIDE.get(dtype, dtype)


def to_complex(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_complex else _COMPLEX.get(dtype, torch.complex64)


def number_dtype(number: Any) -> torch.dtype:
    if isinstance(number, int):
        return torch.bool if isinstance(number, bool) else torch.int64
    if isinstance(number, (float, complex)):
        default = torch.get_default_dtype()
        return default if isinstance(number, float) else to_complex(default)
    raise TypeError(f"expected a tensor or a number, but got {type(number).__name__}")


@functools.cache
def _promote(a: torch.dtype | None, b: torch.dtype) -> torch.dtype:
    return b if a is None or a is b else torch.promote_types(a, b)


def result_dtype(*operands: Operand) -> torch.dtype:
    """Tensors with dims decide. 0-dim tensors, then numbers, count only if they are of a higher category."""
    tiers: list[torch.dtype | None] = [None, None, None]
    for a in operands:
        if not isinstance(a, Value):
            tiers[0] = _promote(tiers[0], number_dtype(a))
        elif a.weak:
            tiers[0] = _promote(tiers[0], torch.get_default_dtype())
        else:
            tier = 2 if a.shape else 1
            tiers[tier] = _promote(tiers[tier], a.dtype)
    result, *stronger = [dtype for dtype in tiers if dtype is not None]
    for strong in stronger:
        if "bifc".index(category(strong)) >= "bifc".index(category(result)):
            result = strong
        elif strong.is_floating_point:
            result = to_complex(strong)
    return result


def to_dtype(a: Value, dtype: torch.dtype) -> Value:
    """`a` itself if it has the dtype, else a cast that rounds."""
    return a if a.dtype is dtype else prims.convert_element_type(a, dtype)


def widen(a: Value) -> Value:
    """`a` in the dtype that eager computes in."""
    return to_dtype(a, opmath(a.dtype))


def demote(a: Value, dtype: torch.dtype) -> Value:
    """The inverse of `widen`, for a result. A kernel may skip this rounding."""
    return prims.demote(a, dtype) if a.dtype is torch.float32 and dtype in _WIDE else to_dtype(a, dtype)


def is_host_scalar(a: Value) -> bool:
    return not a.shape and a.device.type == "cpu"


def _apply(formula: Callable[..., Value], operands: list[Any], promotion: Promotion) -> Value:
    present = [a for a in operands if a is not None]
    if not present:
        raise TypeError("expected a tensor or a number, but got None")
    tensors = [a for a in present if isinstance(a, Value)]
    weak = bool(tensors) and all(a.weak for a in tensors)
    dtype = torch.float64 if weak else result_dtype(*present)
    if promotion is Promotion.INT_TO_FLOAT and category(dtype) in "bi":
        dtype = torch.get_default_dtype()
    elif promotion is Promotion.BOOL_TO_LONG and dtype is torch.bool:
        dtype = torch.int64
    compute = dtype if promotion is Promotion.EXACT else opmath(dtype)
    if not tensors:
        first = next(i for i, a in enumerate(operands) if a is not None)
        operands[first] = prims.full((), operands[first], dtype, torch.device("cpu"))
        tensors = [operands[first]]
    shape = tensors[0].shape if len(tensors) == 1 else broadcast_shape(*[a.shape for a in tensors])
    device = next((a.device for a in tensors if not is_host_scalar(a)), tensors[0].device)

    def prepare(a: Any) -> Any:
        if not isinstance(a, Value):
            return int(a) if isinstance(a, bool) and compute is not torch.bool else a
        if is_host_scalar(a) and a.device != device:  # eager passes it like a number, in the computing dtype
            return to_dtype(a, compute)
        return broadcast(to_dtype(a if a.weak else to_dtype(a, dtype), compute), shape)

    prepared = [prepare(a) for a in operands]
    result = formula(*prepared)
    if compute is not dtype and category(result.dtype) in "fc":
        result = demote(result, dtype if result.dtype.is_complex or not dtype.is_complex else dtype.to_real())
    if device.type == "cpu":  # there eager casts its operands first, which makes them dense
        tensors = [a if a.dtype is dtype or 0 not in a.strides else to_dtype(a, dtype) for a in tensors]
    strides = result_strides(shape, tensors)
    if not identical((result.shape, result.strides), (shape, strides)) or any(result is a for a in prepared):
        result = prims.clone(broadcast(result, shape), strides)
    result.weak = weak and result.dtype is torch.float64
    return result


def elementwise(*names: str, promotion: Promotion = Promotion.DEFAULT) -> Callable[[F], F]:
    """Promotes and broadcasts the named parameters, and gives the result eager's dtype and strides.

    The formula gets them in the computing dtype; numbers and None pass through. It may return bools or, for
    complex operands, reals. The order of `names` is the order in which operands decide the strides.
    """

    def decorate(formula: F) -> F:
        parameters = list(inspect.signature(formula).parameters.values())
        places = [next((i, p) for i, p in enumerate(parameters) if p.name == name) for name in names]

        @functools.wraps(formula)
        def wrapper(*args: Any, **kwargs: Any) -> Value:
            operands = [args[i] if i < len(args) else kwargs.get(p.name, p.default) for i, p in places]
            if any(a is inspect.Parameter.empty for a in operands):
                return formula(*args, **kwargs)  # which raises the TypeError that names the missing argument

            def with_operands(*prepared: Any) -> Value:
                positional = list(args)
                for (i, parameter), a in zip(places, prepared):
                    if i < len(args):
                        positional[i] = a
                    else:
                        kwargs[parameter.name] = a
                return formula(*positional, **kwargs)

            return _apply(with_operands, operands, promotion)

        return wrapper  # type: ignore[return-value]

    return decorate


def fitted(value: Any, dtype: torch.dtype) -> Any:
    """A number as an element of this dtype holds it. A `Value` is returned as it is.

    Eager refuses a number that would overflow. A negative one may wrap into an unsigned dtype.
    """
    if isinstance(value, Value):
        return value
    if dtype is torch.bool:
        return bool(value)
    if is_symbolic(value) and (dtype.is_floating_point or (category(dtype) == "i" and isinstance(value, int))):
        limit = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
        if 0 <= value <= limit:
            return value
    if category(dtype) == "i":
        limits = torch.iinfo(dtype)
        lowest = limits.min or (-limits.max if isinstance(value, int) else 0)
        fits = not value.imag and lowest <= value.real <= limits.max
    else:
        largest = torch.finfo(dtype).max
        fits = all(abs(part) <= largest or not cmath.isfinite(part) for part in (value.real, value.imag))
        fits = fits and (dtype.is_complex or not value.imag)
    if not fits:
        raise RuntimeError(f"value {value} cannot be converted to type {dtype} without overflow")
    return value if dtype.is_complex else value.real if dtype.is_floating_point else int(value.real)
