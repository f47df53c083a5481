"""The CUDA expression for each elementwise prim, and the types that kernels store and compute in.

In registers, every floating-point type narrower than float32 is a `float`.
"""

import torch

from executors.passes.precision import APPROXIMATE_SHARED_DIV, SHARED_DIV
from prims.elementwise import category
from prims.graph import Node
from prims.prim import Kind

_INTEGERS = {
    torch.bool: "bool", torch.int8: "signed char", torch.uint8: "unsigned char", torch.int16: "short",
    torch.uint16: "unsigned short", torch.int32: "int", torch.uint32: "unsigned", torch.int64: "long long",
    torch.uint64: "unsigned long long",
}  # fmt: skip
NARROW = {
    torch.float16: "nv::f16", torch.bfloat16: "nv::bf16",
    torch.float8_e4m3fn: "nv::e4m3", torch.float8_e5m2: "nv::e5m2",
}  # fmt: skip
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
STORAGE = _INTEGERS | NARROW | {torch.float32: "float", torch.float64: "double"}
REGISTER = STORAGE | dict.fromkeys(NARROW, "float")

_MATH = (  # CUDA's own functions: `{f}` is the suffix of the float32 one
    "ceil floor trunc sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh "
    "acosh atanh erf erfc erfcx erfinv lgamma pow atan2 hypot copysign fmod fma"
)
_OURS = (  # those of `numbers.cuh`
    "maximum minimum sigmoid signbit divisor_scale divide_by quick_exp quick_sigmoid quick_div quick_tanh quick_erf "
    "quick_reciprocal"
)
SPECIAL = ("igamma", "recurrence")  # those of `special.cuh`

_ANY = {"eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}", "where": "{0} ? {1} : {2}"}
_BITS = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
EXPRESSIONS = {
    "f": _ANY
    | {name: name + "{f}({all})" for name in _MATH.split()}
    | {name: f"nv::{name}({{all}})" for name in _OURS.split()}
    | {name: f"nv::{name}({{all}})" for name in SPECIAL}
    | {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}"}
    | {"abs": "fabs{f}({0})", "round": "rint{f}({0})", "nextafter": "nv::next_after<{stored}>({all})"},
    "i": _ANY
    | _BITS
    | {name: f"nv::{name}({{all}})" for name in ("maximum", "minimum", "shift_left", "shift_right")}
    | {name: f"nv::integer_{name}({{all}})" for name in ("add", "sub", "mul", "div", "fmod", "pow", "neg", "abs")}
    | {"bitwise_not": "~{0}"},
    "b": _ANY
    | _BITS
    | {"add": "{0} | {1}", "maximum": "{0} | {1}", "mul": "{0} & {1}", "minimum": "{0} & {1}", "bitwise_not": "!{0}"},
}
_CASTS = ("convert_element_type", "demote", "bitcast")
_NEVER_ROUNDS = {
    "where", "neg", "abs", "maximum", "minimum", "copysign", "nextafter", "ceil", "floor", "trunc", "round",
}  # fmt: skip


def rounded(text: str, dtype: torch.dtype) -> str:
    return f"nv::round_to<{NARROW[dtype]}>({text})" if dtype in NARROW else text


def cast(op: str, text: str, source: torch.dtype, target: torch.dtype) -> str:
    if op == "bitcast":
        return f"nv::reinterpret<{STORAGE[target]}, {STORAGE[source]}>({text})"
    if REGISTER[source] != REGISTER[target]:
        if source.is_floating_point and category(target) == "i" and target.itemsize < 4:
            text = f"(long long){text}"
        text = f"({REGISTER[target]}){text}"
    return text if op == "demote" or source in (target, torch.bool) else rounded(text, target)


def expression(op: str, operands: list[str], source: torch.dtype, result: torch.dtype) -> str:
    """`source` is the dtype of the last operand."""
    if op in _CASTS:
        return cast(op, operands[0], source, result)
    suffix = "" if source is torch.float64 else "f"
    text = EXPRESSIONS[category(source)][op].format(
        *operands, all=", ".join(operands), f=suffix, stored=STORAGE[source]
    )
    return text if op in _NEVER_ROUNDS else rounded(text, result)


def cannot_generate(node: Node) -> str | None:
    """Why no kernel can compute this node, if none can."""
    for dtype in (node.dtype, *(operand.dtype for operand in node.operands)):
        if dtype not in STORAGE:
            return f"kernels do not compute in {dtype}"
    if any(isinstance(arg, complex) for arg in node.args):
        return "kernels do not compute with complex numbers"
    if node.prim.kind is Kind.ELEMENTWISE and node.prim.name not in _CASTS and not hasattr(node.prim, "cuda_source"):
        name = "div" if node.prim in (SHARED_DIV, APPROXIMATE_SHARED_DIV) else node.prim.name
        known = name in EXPRESSIONS[category(node.operands[-1].dtype)]
        return None if known else f"{node.prim!r} has no CUDA expression"
    return None
