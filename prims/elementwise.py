"""Elementwise prims. Tensor operands agree in shape, dtype and device.

A Python number may stand for any operand but one, and takes the others' dtype. So may a 0-dim CPU tensor.
"""

from collections.abc import Callable
from typing import Any

import torch

from prims.layout import elementwise_strides
from prims.prim import Kind, Prim, Spec, declare

_CATEGORIES = {"b": "bool", "i": "integer", "f": "floating-point", "c": "complex"}


def category(dtype: torch.dtype) -> str:
    """One of b, i, f and c, for bool, integer, floating-point and complex."""
    return "f" if dtype.is_floating_point else "c" if dtype.is_complex else "b" if dtype is torch.bool else "i"


def _common(name: str, operands: tuple, dtype: torch.dtype) -> Spec:
    tensors = [a for a in operands if type(a) is Spec]
    tensors = [a for a in tensors if a.shape or a.device.type != "cpu"] or tensors
    first = tensors[0]
    for other in tensors[1:]:
        if other.shape != first.shape:
            raise RuntimeError(f"prims.{name} does not broadcast, but got shapes {first.shape} and {other.shape}")
        if other.device != first.device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got {first.device} and {other.device}"
            )
    return Spec(first.shape, dtype, first.device, elementwise_strides(first.shape, tuple([a.strides for a in tensors])))


def _dtype(name: str, operands: tuple, accepts: str) -> torch.dtype:
    dtypes = {a.dtype for a in operands if type(a) is Spec}
    if len(dtypes) != 1:
        raise RuntimeError(f"prims.{name} needs tensors of exactly one dtype, but got {sorted(map(str, dtypes))}")
    (dtype,) = dtypes
    if category(dtype) not in accepts:
        raise NotImplementedError(f"{name} takes {' or '.join(_CATEGORIES[c] for c in accepts)} tensors, not {dtype}")
    return dtype


def _on_tensors(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Lets a torch function take a number, or a 0-dim CPU tensor, for any operand."""

    def aten(*operands: Any) -> torch.Tensor:
        tensors = [a for a in operands if isinstance(a, torch.Tensor)]
        device = next((a.device for a in tensors if a.device.type != "cpu"), tensors[0].device)
        dtype = tensors[-1].dtype
        return function(*[a.to(device) if isinstance(a, torch.Tensor) else number(a, dtype, device) for a in operands])

    return aten


def number(value: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A Python number as a 0-dim tensor. Out of range, it wraps or becomes infinite."""
    wide = {bool: torch.bool, int: torch.int64, float: torch.float64}.get(type(value), torch.complex128)
    if type(value) is int and value >= 2**63:
        wide = torch.uint64
    return torch.full((), value, dtype=wide, device=device).to(dtype)


def _family(name: str, accepts: str, aten: Any = None, doc: str = "", result: Any = None) -> Prim:
    def meta(*operands: Any) -> Spec:
        dtype = _dtype(name, operands, accepts)
        return _common(name, operands, result(dtype) if result else dtype)

    function = aten or getattr(torch, name, None) or getattr(torch.special, name)
    return Prim(name, Kind.ELEMENTWISE, meta, _on_tensors(function), doc or f"As `torch.{name}`.")


def _bool(dtype: torch.dtype) -> torch.dtype:
    return torch.bool


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.div(a, b, rounding_mode=None if category(a.dtype) in "fc" else "trunc")


abs = _family("abs", "ifc", result=torch.dtype.to_real)
neg = _family("neg", "ifc")
bitwise_not = _family("bitwise_not", "bi")
signbit = _family("signbit", "f", result=_bool)
ceil = _family("ceil", "f")
floor = _family("floor", "f")
trunc = _family("trunc", "f")
round = _family("round", "f", doc="To the nearest whole number, ties to even.")
sqrt = _family("sqrt", "fc")
rsqrt = _family("rsqrt", "fc")
exp = _family("exp", "fc")
exp2 = _family("exp2", "fc")
expm1 = _family("expm1", "fc")
log = _family("log", "fc")
log2 = _family("log2", "fc")
log10 = _family("log10", "fc")
log1p = _family("log1p", "fc")
sigmoid = _family("sigmoid", "fc")
sin = _family("sin", "fc")
cos = _family("cos", "fc")
tan = _family("tan", "fc")
asin = _family("asin", "fc")
acos = _family("acos", "fc")
atan = _family("atan", "fc")
sinh = _family("sinh", "fc")
cosh = _family("cosh", "fc")
tanh = _family("tanh", "fc")
asinh = _family("asinh", "fc")
acosh = _family("acosh", "fc")
atanh = _family("atanh", "fc")
erf = _family("erf", "f")
erfc = _family("erfc", "f")
erfcx = _family("erfcx", "f", doc="As `torch.special.erfcx`.")
erfinv = _family("erfinv", "f")
lgamma = _family("lgamma", "f")

add = _family("add", "bifc")
sub = _family("sub", "ifc")
mul = _family("mul", "bifc")
div = _family("div", "ifc", _divide, "The quotient. For integers it is truncated.")
fmod = _family("fmod", "if")
pow = _family("pow", "ifc")
atan2 = _family("atan2", "f")
hypot = _family("hypot", "f")
copysign = _family("copysign", "f")
nextafter = _family("nextafter", "f")
maximum = _family("maximum", "bif")
minimum = _family("minimum", "bif")
bitwise_and = _family("bitwise_and", "bi")
bitwise_or = _family("bitwise_or", "bi")
bitwise_xor = _family("bitwise_xor", "bi")
shift_left = _family("shift_left", "i", torch.bitwise_left_shift, "As `torch.bitwise_left_shift`.")
shift_right = _family("shift_right", "i", torch.bitwise_right_shift, "As `torch.bitwise_right_shift`.")
eq = _family("eq", "bifc", result=_bool)
ne = _family("ne", "bifc", result=_bool)
lt = _family("lt", "bif", result=_bool)
le = _family("le", "bif", result=_bool)
fma = _family("fma", "f", lambda a, b, c: torch.addcmul(c, a, b), "`a * b + c`, where the product need not be rounded.")


def _where(condition: torch.Tensor, a: Any, b: Any) -> torch.Tensor:
    return _on_tensors(torch.where)(condition, a, b)


@declare(Kind.ELEMENTWISE, _where)
def where(condition: Spec, a: Any, b: Any) -> Spec:
    """`a` where the condition holds, else `b`."""
    if condition.dtype is not torch.bool:
        raise RuntimeError(f"where needs a bool condition, but got {condition.dtype}")
    return _common("where", (condition, a, b), _dtype("where", (a, b), "bifc"))


@declare(Kind.ELEMENTWISE, lambda a, dtype: a.to(dtype, copy=True))
def convert_element_type(a: Spec, dtype: torch.dtype) -> Spec:
    """A cast, which always rounds."""
    return _common("convert_element_type", (a,), dtype)


@declare(Kind.ELEMENTWISE, convert_element_type.aten)
def demote(a: Spec, dtype: torch.dtype) -> Spec:
    """The cast of a float32 result back to half precision. Inside a kernel it need not round."""
    return _common("demote", (a,), dtype)


@declare(Kind.ELEMENTWISE, lambda a, dtype: a.view(dtype).clone())
def bitcast(a: Spec, dtype: torch.dtype) -> Spec:
    """The same bits, read as another dtype of that size."""
    if dtype.itemsize != a.dtype.itemsize:
        raise RuntimeError(f"prims.bitcast needs dtypes of one size, but got {a.dtype} and {dtype}")
    return _common("bitcast", (a,), dtype)
