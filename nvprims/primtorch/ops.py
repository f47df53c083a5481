"""`torch.ops.nvprims`: the 66 operators of PyTorch 1.13 and 2.0. Each runs eagerly, is differentiable, and fuses.

They are as strict as prims: the elementwise ones neither broadcast nor promote, but take Python numbers and 0-dim
CPU tensors. Each function here takes the library to compute with, so it serves tensors and `Value`s alike.
"""

from collections.abc import Sequence
from typing import Any

import torch

from nvprims.primtorch.registration import define
from prims.elementwise import category

_NUMBER_CATEGORIES = {bool: "b", int: "i", float: "f", complex: "c"}


def _leader(name: str, operands: Sequence[Any], accepts: str = "bifc") -> Any:
    """The operand that gives the result its shape and dtype, having checked that the others agree."""
    tensors = [a for a in operands if hasattr(a, "dtype")]
    if not tensors:
        raise TypeError(f"nvprims.{name} needs at least one tensor")
    first, *others = [a for a in tensors if a.ndim or a.device.type != "cpu"] or tensors
    for other in others:
        if tuple(other.shape) != tuple(first.shape):
            raise RuntimeError(
                f"nvprims.{name} does not broadcast, but got shapes {list(first.shape)} and {list(other.shape)}"
            )
        if other.dtype != first.dtype:
            raise RuntimeError(f"nvprims.{name} does not promote, but got {first.dtype} and {other.dtype}")
    for a in operands:
        kind = category(a.dtype) if hasattr(a, "dtype") else _NUMBER_CATEGORIES.get(type(a), "b")
        if "bifc".index(kind) > "bifc".index(category(first.dtype)):
            raise RuntimeError(f"nvprims.{name} does not promote, but got {first.dtype} and {getattr(a, 'dtype', a)}")
    if category(first.dtype) not in accepts:
        raise NotImplementedError(f"nvprims.{name} is not defined for {first.dtype}")
    return first


def _as_tensor(lib: Any, a: Any, like: Any) -> Any:
    return a.to(like.dtype) if hasattr(a, "dtype") else lib.full((), a, dtype=like.dtype, device=like.device)


def _unary(name: str, accepts: str = "fc") -> Any:
    def function(lib: Any, a: Any) -> Any:
        return getattr(lib, name)(_leader(name, (a,), accepts))

    return define(f"{name}(Tensor a) -> Tensor", function, f"As `torch.{name}`, without promotion.")


def _part(name: str) -> Any:
    return define(
        f"{name}(Tensor(a) a) -> Tensor(a)", lambda lib, a: _fresh_view(getattr(lib, name)(a)), f"As `torch.{name}`."
    )


def _fresh_view(a: Any) -> Any:
    return a.view(a.shape)


def _binary(name: str, accepts: str = "bifc") -> Any:
    def function(lib: Any, a: Any, b: Any) -> Any:
        like = _leader(name, (a, b), accepts)
        a = _as_tensor(lib, a, like)
        b = _as_tensor(lib, b, like) if hasattr(b, "dtype") or name == "atan2" or like.dtype is torch.bool else b
        if name == "div" and category(like.dtype) == "i":
            return lib.div(a, b, rounding_mode="trunc")
        return getattr(lib, name)(a, b)

    doc = f"As `torch.{name}`, without broadcasting or promotion." + " Integers truncate." * (name == "div")
    return define(f"{name}(Tensor a, Tensor b) -> Tensor", function, doc)


abs = _unary("abs", "ifc")
acos = _unary("acos")
asin = _unary("asin")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_not = _unary("bitwise_not", "bi")
ceil = _unary("ceil", "if")
cos = _unary("cos")
cosh = _unary("cosh")
erf = _unary("erf", "f")
erfc = _unary("erfc", "f")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor", "if")
imag = _part("imag")
isfinite = _unary("isfinite", "bifc")
lgamma = _unary("lgamma", "f")
log = _unary("log")
log10 = _unary("log10")
log1p = _unary("log1p")
log2 = _unary("log2")
neg = _unary("neg", "ifc")
real = _part("real")
reciprocal = _unary("reciprocal")
round = _unary("round", "if")
rsqrt = _unary("rsqrt")
sign = _unary("sign", "bif")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc", "if")

add = _binary("add")
atan2 = _binary("atan2", "f")
bitwise_and = _binary("bitwise_and", "bi")
bitwise_or = _binary("bitwise_or", "bi")
bitwise_xor = _binary("bitwise_xor", "bi")
div = _binary("div", "ifc")
eq = _binary("eq")
fmod = _binary("fmod", "if")
ge = _binary("ge", "bif")
gt = _binary("gt", "bif")
le = _binary("le", "bif")
lt = _binary("lt", "bif")
mul = _binary("mul")
ne = _binary("ne")
pow = _binary("pow", "ifc")
remainder = _binary("remainder", "if")
sub = _binary("sub", "ifc")


def _where(lib: Any, pred: Any, a: Any, b: Any) -> Any:
    if getattr(pred, "dtype", None) is not torch.bool:
        raise RuntimeError(f"nvprims.where needs a bool tensor to choose by, not {getattr(pred, 'dtype', pred)}")
    tensors = [x for x in (a, b) if hasattr(x, "dtype")]
    if len({tuple(x.shape) for x in (pred, *tensors) if x.ndim or x.device.type != "cpu"}) > 1:
        raise RuntimeError(f"nvprims.where does not broadcast, but got {[list(x.shape) for x in (pred, *tensors)]}")
    if tensors:
        like = _leader("where", (a, b))
        a, b = _as_tensor(lib, a, like), _as_tensor(lib, b, like)
    return lib.where(pred, a, b)


def _full(lib: Any, size: Sequence[int], fill_value: Any, *, requires_grad: bool | None = None, **options: Any) -> Any:
    if requires_grad:
        raise ValueError("nvprims.full cannot make a leaf; call requires_grad_() on its result")
    return lib.full(size, fill_value, **_given(options))


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


_OPTIONS = "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"

where = define("where(Tensor pred, Tensor a, Tensor b) -> Tensor", _where, "`a` where `pred` holds, else `b`.")
convert_element_type = define(
    "convert_element_type(Tensor a, ScalarType dtype) -> Tensor",
    lambda lib, a, dtype: lib.clone(a) if a.dtype == dtype else a.to(dtype),
    "A copy in another dtype.",
)
clone = define(
    "clone(Tensor a, *, MemoryFormat? memory_format=None) -> Tensor",
    lambda lib, a, **options: lib.clone(a, **_given(options)),
    "A copy.",
)
full = define(
    f"full(SymInt[] size, Scalar fill_value, *, {_OPTIONS}, bool? requires_grad=None) -> Tensor",
    _full,
    "One number everywhere.",
)
rand_like = define(
    f"rand_like(Tensor a, *, {_OPTIONS}, MemoryFormat? memory_format=None) -> Tensor",
    lambda lib, a, **options: lib.rand_like(a, **_given(options)),
    "Random numbers in [0, 1).",
    (torch.Tag.nondeterministic_seeded,),
)


def _dims(name: str, a: Any, dims: Sequence[int] | None) -> list[int]:
    if dims is None:
        return list(range(a.ndim))
    if not all(-a.ndim <= dim < a.ndim for dim in dims):
        raise IndexError(f"nvprims.{name} got dims {list(dims)} for a tensor of shape {list(a.shape)}")
    if len(found := sorted({dim % a.ndim for dim in dims})) != len(dims):
        raise RuntimeError(f"nvprims.{name} got a dim twice in {list(dims)}")
    return found


def _broadcast_in_dim(lib: Any, a: Any, shape: Sequence[int], dims: Sequence[int]) -> Any:
    if len(dims) != a.ndim or list(dims) != sorted(set(dims)) or not all(0 <= dim < len(shape) for dim in dims):
        raise RuntimeError(
            f"nvprims.broadcast_in_dim needs an ascending position in {list(shape)} for each dim of {list(a.shape)}, "
            f"but got {list(dims)}"
        )
    for dim in range(len(shape)):
        if dim not in dims:
            a = a.unsqueeze(dim)
    return a.expand(shape)


def _squeeze(lib: Any, a: Any, dimensions: Sequence[int]) -> Any:
    dims = _dims("squeeze", a, dimensions)
    if any(a.shape[dim] != 1 for dim in dims):
        raise RuntimeError(f"nvprims.squeeze drops only dims of size 1, not {dims} of shape {list(a.shape)}")
    return a.squeeze(dims) if dims else _fresh_view(a)


def _view(lib: Any, a: Any, original_shape: Sequence[int], shape: Sequence[int]) -> Any:
    if tuple(original_shape) != tuple(a.shape):
        raise RuntimeError(f"nvprims.view was told of shape {list(original_shape)}, but got {list(a.shape)}")
    return a.view(shape)


broadcast_in_dim = define(
    "broadcast_in_dim(Tensor(a) a, SymInt[] shape, int[] broadcast_dimensions) -> Tensor(a)",
    _broadcast_in_dim,
    "A view of the given shape, in which dim `i` of `a` is dim `broadcast_dimensions[i]`.",
)
squeeze = define(
    "squeeze(Tensor(a) a, int[] dimensions) -> Tensor(a)", _squeeze, "A view without these dims of size 1."
)
transpose = define(
    "transpose(Tensor(a) a, int[] permutation) -> Tensor(a)",
    lambda lib, a, permutation: lib.permute(a, permutation),
    "A view whose dim `i` is dim `permutation[i]` of `a`.",
)
view_of = define("view_of(Tensor(a) a) -> Tensor(a)", lambda lib, a: _fresh_view(a), "A view of all of `a`.")
define("view.shape(Tensor(a) a, SymInt[] shape) -> Tensor(a)", lambda lib, a, shape: a.view(shape), "")
view = define("view(Tensor(a) a, SymInt[] original_shape, SymInt[] shape) -> Tensor(a)", _view, "As `Tensor.view`.")


def _reducible(name: str, a: Any, dims: Sequence[int] | None) -> tuple[Any, list[int]]:
    """Here no dims means that each element is reduced alone, where torch would reduce them all."""
    found = _dims(name, a, dims)
    return (a, found) if found else (a.unsqueeze(0), [0])


def _reduction(name: str) -> Any:
    def function(lib: Any, a: Any, dims: Sequence[int] | None, *, output_dtype: torch.dtype | None = None) -> Any:
        dtype = output_dtype or a.dtype
        if name == "sum":
            return lib.sum(*_reducible(name, a, dims), dtype=dtype)
        return getattr(lib, name)(*_reducible(name, a, dims)).to(dtype)

    schema = f"{name}(Tensor a, int[]? dims, *, ScalarType? output_dtype=None) -> Tensor"
    return define(schema, function, f"As `torch.{name}`. It drops `dims`, and keeps the dtype unless given one.")


def _var_mean(
    lib: Any, a: Any, dim: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> tuple:
    if unbiased is not None and correction is not None:
        raise RuntimeError("nvprims.var_mean takes unbiased or correction, not both")
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    return lib.var_mean(a, dim or None, correction=correction, keepdim=keepdim)


def _native_batch_norm(
    lib: Any, input: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> tuple:
    """PyTorch's CPU kernel checks none of this, and would crash the process."""
    if (mean is None) != (var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    if mean is None and not training:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    if input.ndim < 2:
        raise IndexError(f"batch norm needs a batch dim and a channel dim, but got shape {list(input.shape)}")
    for a in (weight, bias, mean, var):
        if a is not None and tuple(a.shape) != (input.shape[1],):
            raise RuntimeError(f"batch norm needs parameters of shape [{input.shape[1]}], but got {list(a.shape)}")
    if training and input.numel() == 0:
        raise RuntimeError(f"batch norm cannot train on no elements, but got shape {list(input.shape)}")
    return lib.native_batch_norm(input, weight, bias, mean, var, training, momentum, eps)


sum = _reduction("sum")
amax = _reduction("amax")
amin = _reduction("amin")
var = define(
    "var(Tensor a, int[]? dims, *, Scalar correction) -> Tensor",
    lambda lib, a, dims, *, correction: lib.var(*_reducible("var", a, dims), correction=correction),
    "The variance over `dims`, which it drops.",
)
var_mean = define(
    "var_mean.main(Tensor a, int[1]? dim=None, bool? unbiased=None, bool keepdim=False, *, Scalar? correction=None)"
    " -> (Tensor, Tensor)",
    _var_mean,
    "Returns (variance, mean). The correction defaults to 1.",
)
native_batch_norm = define(
    "native_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var,"
    " bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)",
    _native_batch_norm,
    "Returns (out, save_mean, save_invstd), reducing every dim but 1. Training updates the running statistics.",
)

__all__ = [
    "abs", "acos", "add", "amax", "amin", "asin", "atan", "atan2", "atanh", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "broadcast_in_dim", "ceil", "clone", "convert_element_type", "cos", "cosh", "div", "eq", "erf",
    "erfc", "exp", "expm1", "floor", "fmod", "full", "ge", "gt", "imag", "isfinite", "le", "lgamma", "log", "log10",
    "log1p", "log2", "lt", "mul", "native_batch_norm", "ne", "neg", "pow", "rand_like", "real", "reciprocal",
    "remainder", "round", "rsqrt", "sign", "sin", "sinh", "sqrt", "squeeze", "sub", "sum", "tan", "tanh", "transpose",
    "trunc", "var", "var_mean", "view", "view_of", "where",
]  # fmt: skip
