"""Writes terms and indices as C++ statements, each once in the innermost scope that needs it."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import gcd
from typing import Any

import torch

from executors.cuda.expressions import FLOAT8, NARROW, REGISTER, SPECIAL, STORAGE, cast, expression, rounded
from executors.cuda.parameters import Parameters, as_dtype
from executors.lowering.index import ZERO, Axis, Index, Loaded
from executors.lowering.terms import Op, Term, reachable
from prims.graph import Node
from prims.sizes import Size, identical, is_symbolic, larger


class Writer:
    """The text of one kernel, and what all its scopes share."""

    def __init__(
        self, parameters: Parameters, written: set[Node], exceeded: frozenset[Node], alignment: Callable[[Node], int]
    ) -> None:
        self.parameters, self.written, self.exceeded, self.alignment = parameters, written, exceeded, alignment
        self.lines: list[str] = []
        self.custom: dict[Any, str] = {}  # users' prims, and the namespace of each
        self.headers: set[str] = set()  # those of `source.OPTIONAL_HEADERS` that the text needs
        self.reaches: dict[int, None] = {}  # the largest magnitude of each sum in an index
        self._depth, self._count = 1, 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line(closing)

    @contextmanager
    def loop(self, name: str, count: int, unroll: int | None = None) -> Iterator[None]:
        """Counts from 0. By default it is unrolled whole, so that arrays which it indexes stay in registers."""
        self.line("#pragma unroll" if unroll is None else f"#pragma unroll {unroll}")
        with self.block(f"for (int {name} = 0; {name} < {count}; ++{name})"):
            yield

    def pointer(self, buffer: Node) -> str:
        if buffer.dtype in FLOAT8:
            self.headers.add("float8")
        return self.parameters.pointer(buffer, buffer in self.written)

    def width(self, buffer: Node, first: Index, count: int) -> int:
        """How many of `count` elements, from this address on, one access can move."""
        return gcd(count, first.alignment, self.alignment(buffer))


class Scope:
    """`coordinates` gives the group's axes in terms of C++ variables, which are axes named as the variables are."""

    def __init__(self, writer: Writer, coordinates: Mapping[Axis, Index], parent: "Scope | None" = None) -> None:
        self.writer = writer
        self.coordinates: dict[Axis, Index] = {**(parent.coordinates if parent else {}), **coordinates}
        self.names: ChainMap[Any, str] = parent.names.new_child() if parent else ChainMap()

    def child(self, coordinates: Mapping[Axis, Index] | None = None) -> "Scope":
        return Scope(self.writer, coordinates or {}, self)

    def moved(self, coordinates: Mapping[Axis, Index]) -> "Scope":
        """This scope at other coordinates, for terms that have the same value at both."""
        result = Scope(self.writer, {**self.coordinates, **coordinates})
        result.names = self.names
        return result

    def place(self, index: Index) -> Index:
        return index.replace(self.coordinates)

    def show(self, index: Index, is_address: bool = False) -> str:
        """The text of an index that is already placed. A division gets a variable, as it is often needed again.

        An address is known to fit, so its large terms may wrap on the way.
        """
        reach, factors = _reach(index), (index.constant, *index.terms.values())
        wraps = is_address and not is_symbolic(reach) and reach >= 2**31 > max(map(abs, factors))
        if not wraps:
            self.writer.reaches[reach] = None
        text = ""
        for atom, factor in index.terms.items():
            name = f"(Unsigned){self._atom(atom)}" if wraps else self._atom(atom)
            sign, magnitude = _signed(factor)
            text += f" {sign} {name}" + (
                "" if identical(magnitude, 1) else f" * {self.writer.parameters.size(magnitude)}"
            )
        if not (identical(index.constant, 0) and text):
            sign, magnitude = _signed(index.constant)
            text += f" {sign} {self.writer.parameters.size(magnitude)}"
        text = text[3:] if text[1] == "+" else f"-{text[3:]}"
        return f"(Index)({text})" if wraps else text

    def _atom(self, atom: Any) -> str:
        if type(atom) is Axis:
            return atom.key
        if type(atom) is Loaded:
            return f"(Index){self.names[atom.term]}"
        if atom not in self.names:
            value = f"nv::quotient((Index)({self.show(atom.inner)}), {self.writer.parameters.size(atom.divisor)})"
            self.names[atom] = self.define("Index", "q", value)
        return self.names[atom]

    def define(self, type: str, prefix: str, value: str) -> str:
        name = self.writer.fresh(prefix)
        self.writer.line(f"const {type} {name} = {value};")
        return name

    def address(self, buffer: Node, index: Index) -> str:
        return f"{self.writer.pointer(buffer)} + ({self.show(index, is_address=True)})"

    def read(self, term: Term, first: Index, count: int, width: int) -> str:
        """The text of a vector of `count` elements of a load or random term."""
        if term.op == Op.RANDOM:
            self.writer.headers.add("random")
            at = f"{self.writer.parameters.seed(term.detail.seed)}, {self.show(first)}"
            if term.args:
                return f"nv::uniform_as_eager({at}, {self.names[term.args[0]]})"
            return f"nv::uniform<{STORAGE[term.dtype]}, {count}, {term.detail.bits}>({at})"
        return self.read_at(term.detail, first, count, width, self.names[term.mask] if term.mask else "")

    def read_at(self, buffer: Node, first: Index, count: int, width: int, wanted: str = "") -> str:
        """Where the C++ condition `wanted` is false, nothing is read and the elements are zeros."""
        shape, address = f"<{count}, {width}>", self.address(buffer, first)
        return f"nv::read_if{shape}({wanted}, {address})" if wanted else f"nv::read{shape}({address})"

    def compute(self, terms: Iterable[Term]) -> None:
        """Gives each term a name, after all that it needs."""
        for term in reachable(terms, self.names.__contains__):
            if term not in self.names:
                if term.dtype in FLOAT8:
                    self.writer.headers.add("float8")
                text = self._text(term)
                is_name = term.op in (Op.NUMBER, Op.HOST) or (term.args and text == self.names[term.args[0]])
                self.names[term] = text if is_name else self.define(REGISTER[term.dtype], "t", text)

    def _text(self, term: Term) -> str:
        parameters, args = self.writer.parameters, [self.names[arg] for arg in term.args]
        if term.op in (Op.LOAD, Op.RANDOM):
            return f"({self.read(term, self.place(term.index), 1, 1)})[0]"
        if term.op == Op.NUMBER:
            return self._number(term)
        if term.op == Op.HOST:
            return parameters.host(*term.detail)
        if term.op == Op.INDEX:
            return self.show(self.place(term.index))
        if term.op == Op.INSIDE:
            return f"(Unsigned)({self.show(self.place(term.index))}) < (Unsigned){parameters.size(term.detail)}"
        if term.op == Op.CHECKED:
            applies = self.names[term.mask] if term.mask else "true"
            return f"nv::checked({args[0]}, {parameters.size(term.detail)}, {applies})"
        if term.op == Op.AFTER:
            return args[0]
        if term.op == Op.FIELD:
            return f"{args[0]}.{term.detail}"
        if term.op == Op.CUSTOM:
            space = self.writer.custom.setdefault(term.detail, f"user{len(self.writer.custom)}")
            return rounded(
                f"{space}::{term.detail.cuda_function}<{REGISTER[term.dtype]}>({', '.join(args)})", term.dtype
            )
        if term.op in SPECIAL:
            self.writer.headers.add("special")
        return expression(term.op, args, term.args[-1].dtype, term.dtype)

    def _number(self, term: Term) -> str:
        if is_symbolic(term.detail):
            given = torch.int64 if type(term.detail) is Size else torch.float64
            text = self.writer.parameters.number(term, term.detail, given)
            return f"({cast('convert_element_type', text, given, term.dtype)})"
        value, parameters = as_dtype(term.detail, term.dtype), self.writer.parameters
        if isinstance(term.detail, float) or abs(value) >= 2**30 or value != int(value):
            return parameters.number(term, value, term.dtype)
        literal = str(int(value)) if abs(value) <= 2 else parameters.size(int(value))
        return f"({REGISTER[term.dtype]})({literal})" if term.dtype is not torch.bool else str(bool(value)).lower()

    def stored_value(self, term: Term, dtype: torch.dtype) -> Term:
        """What to hand to a store of this dtype, which rounds by itself."""
        rounds = term.op == "convert_element_type" and dtype in NARROW and REGISTER[term.args[0].dtype] == "float"
        return term.args[0] if rounds and term.dtype is dtype else term


def _signed(n: int) -> tuple[str, int]:
    """A symbolic size keeps its sign, whichever that turns out to be."""
    return ("+", n) if is_symbolic(n) or n >= 0 else ("-", -n)


def _reach(index: Index) -> int:
    """The largest magnitude that its sum can have on the way."""
    ends = [index.constant, *(factor * larger(atom.high, -atom.low) for atom, factor in index.terms.items())]
    if is_symbolic(ends):
        return sum(larger(end, -end) for end in ends)
    return max(sum(end for end in ends if end > 0), -sum(end for end in ends if end < 0))


def vector_type(term: Term, count: int) -> str:
    return f"nv::Vector<{STORAGE[term.dtype]}, {count}>"


def accumulator_type(total: Term) -> str:
    return f"nv::{total.detail.type}<{REGISTER[total.dtype]}>"


def all_of(*conditions: str) -> str:
    """C++ for whether they all hold. An empty string stands for a condition that always does."""
    return " && ".join(filter(None, conditions))


def delinearize(position: Index, axes: tuple[Axis, ...]) -> dict[Axis, Index]:
    """The coordinates of a row-major position along these axes."""
    result = {}
    for axis in reversed(axes[1:]):
        outer = position // axis.extent
        result[axis], position = position - outer * axis.extent, outer
    return {**result, axes[0]: position} if axes else {}


def without(index: Index, variable: Axis) -> Index | None:
    """The index at variable 0, if the variable just adds to it."""
    rest = index - variable.index
    if variable not in rest.axes:
        return rest
    return index.replace({variable: ZERO}) if variable.extent == 1 else None
