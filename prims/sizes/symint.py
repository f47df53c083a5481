"""Passes symbolic sizes through torch, as `torch.SymInt`s and `torch.SymFloat`s over a node of our own."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from prims.sizes.queries import hint, larger, smaller
from prims.sizes.size import Real, Size, Symbolic, real
from prims.torch_hooks import enable_symbolic_numbers

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def to_torch(n: Any) -> Any:
    if not isinstance(n, Symbolic):
        return n
    enable_symbolic_numbers()
    return (torch.SymInt if type(n) is Size else torch.SymFloat)(_Number(n))


def from_torch(n: Any) -> Any:
    """A symbolic number of torch's own, as `make_fx` makes them, is left as it is."""
    if not isinstance(n, SYMBOLIC_TYPES) or not isinstance(n.node, _Node):
        return n
    return n.node.value if isinstance(n.node, _Number) else bool(n)


class _Node:
    """What torch asks of every node. It passes a file and a line with each question that may guard."""

    shape_env = None

    def is_int(self) -> bool:
        return False

    is_float = is_bool = is_nested_int = is_int

    def has_hint(self) -> bool:
        return True

    def clone(self) -> "_Node":
        return self

    def wrap_int(self, value: float) -> "_Number":
        return _Number(value)

    wrap_float = wrap_int

    def wrap_bool(self, value: bool) -> "_Condition":
        return _Condition(lambda: value)


class _Condition(_Node):
    """It is decided, and so guarded, only when asked for. Python asks at once, and gets a plain bool."""

    def __init__(self, decide: Callable[[], bool]) -> None:
        self.decide = decide

    def is_bool(self) -> bool:
        return True

    is_constant = is_bool

    def bool_(self, *place: Any) -> bool:
        return bool(self.decide())

    guard_bool = guard_size_oblivious = guard_or_false = guard_or_true = expect_true = bool_
    statically_known_true = bool_  # what follows then takes the path that it would with plain sizes

    def sym_and(self, other: "_Condition") -> "_Condition":
        return _Condition(lambda: self.decide() and other.decide())

    def sym_or(self, other: "_Condition") -> "_Condition":
        return _Condition(lambda: self.decide() or other.decide())

    and_, or_ = sym_and, sym_or

    def sym_not(self) -> "_Condition":
        return _Condition(lambda: not self.decide())

    def sym_ite(self, then: _Node, otherwise: _Node) -> _Node:
        return then if self.decide() else otherwise

    def _graph_repr(self) -> str:
        return repr(self.bool_())

    str = _graph_repr


def _arithmetic(function: Callable[..., Any]) -> Callable[..., "_Number"]:
    return lambda *nodes: _Number(function(*[node.value for node in nodes]))


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[..., _Condition]:
    return lambda a, b: _Condition(lambda: function(a.value, b.value))


def _plain(n: Any) -> Any:
    return n.specialize() if isinstance(n, Symbolic) else n


def _specialized(function: Callable[..., Any]) -> Callable[..., "_Number"]:
    return _arithmetic(lambda *values: function(*map(_plain, values)))


def _as_quotient(n: Any) -> tuple[Any, Any] | None:
    """Two integers whose quotient rounds to the same integers as this float, such as `s0, 2` for `s0 * 0.5`."""
    if type(n) is not Real:
        numerator, denominator = (n, 1) if isinstance(n, int) else n.as_integer_ratio() if math.isfinite(n) else (0, 0)
        return (numerator, denominator) if type(n) is Size or 0 < max(abs(numerator), denominator) <= 1024 else None
    if n.form == "float({})":
        return _as_quotient(n.operands[0])
    is_exact = all(type(x) is not Real or x.form == "float({})" for x in n.operands)  # so only `n` itself is rounded
    if not is_exact or n.form not in ("({} * {})", "({} / {})"):
        return None
    a, b = map(_as_quotient, n.operands)
    if a is None or b is None:
        return None
    return (a[0] * b[0], a[1] * b[1]) if n.form == "({} * {})" else (a[0] * b[1], a[1] * b[0])


def _rounded(function: Callable[[Any], int]) -> Callable[..., "_Number"]:
    def rounded(n: Any) -> Any:
        quotient = _as_quotient(n) if isinstance(n, Symbolic) else None
        if quotient is None or not all(-(2**50) < part < 2**50 for part in quotient):  # beyond, floats have gaps
            return function(_plain(n))
        a, b = quotient
        return -(-a // b) if function is math.ceil or (function is math.trunc and a * b < 0) else a // b

    return _arithmetic(rounded)


def _extreme(of_sizes: Callable[..., Any], of_floats: Callable[..., Any]) -> Callable[..., "_Number"]:
    return _arithmetic(lambda a, b: (of_floats if isinstance(a, (float, Real)) else of_sizes)(a, b))


class _Number(_Node):
    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def hint(self) -> Any:
        return hint(self.value)

    def is_int(self) -> bool:
        return isinstance(self.value, (int, Size))

    def is_float(self) -> bool:
        return not self.is_int()

    def is_constant(self) -> bool:
        return type(self.value) is int

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int else None

    def int_(self, *place: Any) -> Any:
        return _plain(self.value)

    guard_int = guard_float = int_

    def bool_(self) -> bool:
        return bool(self.value)

    def _graph_repr(self) -> str:
        """Code may compute with the text, so it is that of the value."""
        return repr(self.int_())

    def str(self) -> str:
        return repr(self.hint)

    def sym_sum(self, terms: Sequence["_Number"]) -> "_Number":
        return _Number(sum(term.value for term in terms))

    def round(self, digits: int | None = None) -> "_Number":
        return _Number(round(_plain(self.value), digits))

    def is_integer(self) -> _Condition:
        return _Condition(lambda: float(self.value).is_integer())

    add, sub = _arithmetic(operator.add), _arithmetic(operator.sub)
    mul, neg = _arithmetic(operator.mul), _arithmetic(operator.neg)
    mod, abs, pos = _arithmetic(operator.mod), _arithmetic(operator.abs), _Node.clone
    floordiv = int_floordiv = _arithmetic(operator.floordiv)
    truediv = int_truediv = float_truediv = _arithmetic(operator.truediv)
    pow = pow_by_natural = float_pow = _arithmetic(operator.pow)
    sym_min, sym_max = _extreme(smaller, min), _extreme(larger, max)
    sym_float, sym_sqrt = _arithmetic(lambda n: real("float({})", n)), _arithmetic(lambda n: real("sqrt({})", n))
    eq, lt, le = _comparison(operator.eq), _comparison(operator.lt), _comparison(operator.le)
    ne, gt, ge = _comparison(operator.ne), _comparison(operator.gt), _comparison(operator.ge)
    ceil, floor = _rounded(math.ceil), _rounded(math.floor)
    trunc = sym_int = _rounded(math.trunc)
    lshift, rshift = _specialized(operator.lshift), _specialized(operator.rshift)
    bitwise_and, bitwise_or, bitwise_xor = map(_specialized, (operator.and_, operator.or_, operator.xor))
    sym_sin, sym_cos, sym_tan, sym_log2 = map(_specialized, (math.sin, math.cos, math.tan, math.log2))
    sym_asin, sym_acos, sym_atan = map(_specialized, (math.asin, math.acos, math.atan))
    sym_sinh, sym_cosh, sym_tanh = map(_specialized, (math.sinh, math.cosh, math.tanh))
