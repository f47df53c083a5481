"""Reads a function's bytecode: what it may look up, and whether it holds only instructions that write nothing outside.

The instructions are listed by what is allowed. One that a later Python adds is an obstacle until it is listed here.
"""

import dis
import functools
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_FAMILIES = (
    *("BINARY_", "INPLACE_", "UNARY_", "BUILD_", "UNPACK_", "LIST_", "DICT_", "SET_", "CALL", "FORMAT_", "YIELD_"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_IF_TRUE", "JUMP_IF_FALSE", "POP_", "RETURN_", "END_"),
    *("LOAD_FAST", "ROT_", "DUP_", "COPY"),
)
_SINGLES = (
    "RESUME PRECALL KW_NAMES PUSH_NULL SWAP TO_BOOL CONVERT_VALUE MAP_ADD COMPARE_OP IS_OP CONTAINS_OP GET_ITER "
    "GEN_START SEND GET_YIELD_FROM_ITER CLEANUP_THROW MAKE_FUNCTION MAKE_CELL LOAD_CLOSURE LOAD_CONST LOAD_SMALL_INT "
    "LOAD_GLOBAL LOAD_DEREF LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR LOAD_ASSERTION_ERROR LOAD_COMMON_CONSTANT STORE_FAST "
    "DELETE_FAST STORE_SUBSCR STORE_SLICE RAISE_VARARGS RERAISE SETUP_WITH BEFORE_WITH LOAD_SPECIAL "
    "FOR_ITER WITH_EXCEPT_START"
)
_ALLOWED = frozenset(name for name in dis.opmap if name.startswith(_FAMILIES) or name in _SINGLES.split())
_PADDING = ("NOP", "EXTENDED_ARG", "CACHE", "NOT_TAKEN", "PUSH_NULL", "PRECALL")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_SIMPLE = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST")
_DISPLAYS = ("BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_SET", "LIST_EXTEND")
_CONTAINER_OPERATORS = ("+=", "*=", "|=", "&=", "-=", "^=")
_CONTAINER_WRITERS = {"append", "extend", "insert", "pop", "popitem", "remove", "clear", "update", "setdefault"}
_CONTAINER_WRITERS |= {"reverse", "sort", "add", "discard", "move_to_end"}
_CONTAINER_WRITERS |= {"difference_update", "intersection_update", "symmetric_difference_update"}
_REFUSALS = {
    "STORE_ATTR": "sets the attribute {!r}",
    "STORE_GLOBAL": "sets the global {!r}",
    "STORE_DEREF": "sets the variable {!r} of an outer function",
    "IMPORT_NAME": "imports {!r}",
    "PUSH_EXC_INFO": "has a try statement",
    "SETUP_FINALLY": "has a try statement",
}


class Op(NamedTuple):
    name: str
    value: Any
    text: str
    joins: bool  # whether a jump leads here, so that the instruction before may not have run


class Chain(NamedTuple):
    """A global or an outer variable with the attributes that follow it, as in `torch.nn.functional.gelu`."""

    is_global: bool
    name: str
    attributes: tuple[str, ...]
    only_named: bool  # as the class in `super(Block, self)` or `isinstance(x, Block)`, which is not called


@dataclass
class Reading:
    """Of a function and all that is defined in it."""

    obstacle: str = ""
    chains: dict[Chain, None] = field(default_factory=dict)
    attributes: dict[str, None] = field(default_factory=dict)  # all that are read, but for those in chains
    probed: set[str] = field(default_factory=set)  # those that `getattr` or `hasattr` may find missing
    writes_containers: bool = False  # whether it may write to a list, a dict or a set that it did not make
    sets_on_first: str = ""  # an attribute that it sets on its first argument
    passes_first: bool = False  # whether it does more with its first argument than read attributes
    compares: bool = False  # whether it may ask if two objects are the same
    identifies: bool = False  # whether it may ask so with `is` of two numbers
    catches: bool = False  # whether it has a try statement
    formats: bool = False  # whether it turns values into text


def may_write_container(attribute: str) -> bool:
    return attribute in _CONTAINER_WRITERS


@functools.lru_cache(maxsize=4096)
def read(code: types.CodeType) -> Reading:
    reading = Reading()
    first = code.co_varnames[0] if code.co_argcount else None
    _Reader(reading, code, frozenset(code.co_freevars), first).run()
    return reading


def _ops(code: types.CodeType) -> Iterator[Op]:
    """The instructions, spelt alike in every release: one that stands for two comes as two."""
    joins = False
    for instruction in dis.get_instructions(code):
        name = instruction.opname.replace("_BORROW", "").replace("_CHECK", "")
        joins |= instruction.is_jump_target
        if name in _PADDING:
            continue
        if name in ("LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST"):
            yield Op(name.partition("_FAST")[0] + "_FAST", instruction.argval[0], "", joins)
            yield Op(name.partition("_FAST_")[2], instruction.argval[1], "", False)
        else:
            name = "LOAD_CONST" if name == "LOAD_SMALL_INT" else name
            yield Op(name, instruction.argval, instruction.argrepr, joins)
        joins = False


class _Reader:
    def __init__(self, reading: Reading, code: types.CodeType, outer: frozenset[str], first: str | None) -> None:
        """`outer` has the variables that outlive the call. `first` names the first argument, where it is visible."""
        self.reading, self.code, self.outer, self.first = reading, code, outer, first
        self.ops = [*_ops(code), *[Op("", None, "", True)] * 4]
        self.consumed: set[int] = set()  # attribute loads that belong to a chain

    def run(self) -> None:
        for i, op in enumerate(self.ops):
            if op.name and not self._is_allowed(i, op):
                what = _REFUSALS.get(op.name, f"has the instruction {op.name}").format(op.value)
                self._refuse(what)
            self._note_lookup(i, op)
            self._note_use(i, op)
        for inner in self.code.co_consts:
            if isinstance(inner, types.CodeType):
                first = self.first if self.first in inner.co_freevars else None
                _Reader(self.reading, inner, self.outer.intersection(inner.co_freevars), first).run()

    def _refuse(self, what: str) -> None:
        code = self.code
        self.reading.obstacle = self.reading.obstacle or f"{code.co_name} {what} ({code.co_filename})"

    def _is_allowed(self, i: int, op: Op) -> bool:
        if op.name == "STORE_DEREF":
            return op.value not in self.outer
        if op.name == "PUSH_EXC_INFO":
            return self.ops[i + 1].name == "WITH_EXCEPT_START"
        if op.name == "STORE_ATTR" and not op.joins and self._is_first(self.ops[i - 1]):
            self.reading.sets_on_first = op.value
            return not any(each.name.startswith("STORE_") and self._names_first(each) for each in self.ops)
        return op.name in _ALLOWED

    def _names_first(self, op: Op) -> bool:
        return op.name.endswith(("_FAST", "_DEREF")) and op.value == self.first

    def _is_first(self, op: Op) -> bool:
        return op.name.startswith("LOAD_") and self._names_first(op)

    def _after_attributes(self, i: int) -> int:
        """The position after the load at `i` and the attributes that are read from it."""
        i += 1
        while self.ops[i].name in _ATTRIBUTE and not self.ops[i].joins:
            i += 1
        return i

    def _note_lookup(self, i: int, op: Op) -> None:
        if op.name == "LOAD_GLOBAL" or (op.name == "LOAD_DEREF" and op.value in self.outer):
            end = self._after_attributes(i)
            self.consumed.update(range(i + 1, end))
            attributes = tuple(each.value for each in self.ops[i + 1 : end])
            only_named = not attributes and self._is_only_named(i, op)
            self.reading.chains[Chain(op.name == "LOAD_GLOBAL", op.value, attributes, only_named)] = None
            if op.value in ("getattr", "hasattr"):
                self._note_probe(i)
        elif op.name in (*_ATTRIBUTE, "LOAD_SUPER_ATTR") and i not in self.consumed:
            self._note_attribute(i, op)

    def _is_only_named(self, i: int, op: Op) -> bool:
        if op.value == "__class__" or self.ops[i - 1][:2] == ("LOAD_GLOBAL", "super"):
            return not op.joins
        tested = self.ops[i - 2][:2] == ("LOAD_GLOBAL", "isinstance") and self.ops[i - 1].name == "LOAD_FAST"
        return tested and not op.joins and self._calls_with(i + 1, 2)

    def _calls_with(self, i: int, count: int) -> bool:
        return self.ops[i][:2] in (("CALL", count), ("CALL_FUNCTION", count))

    def _note_attribute(self, i: int, op: Op) -> None:
        before = self.ops[i - 1]
        if may_write_container(op.value) and not op.joins and self._is_own_container(before):
            return
        from_super = op.name == "LOAD_SUPER_ATTR" or (i > 1 and self.ops[i - 2][:2] == ("LOAD_GLOBAL", "super"))
        if not (op.value == "__init__" == self.code.co_name and from_super):
            self.reading.attributes[op.value] = None

    def _is_own_container(self, op: Op) -> bool:
        """Whether it loads a local variable that only ever holds what a `[...]` or a `{...}` made."""
        stores = [i for i, each in enumerate(self.ops) if each[:2] == ("STORE_FAST", op.value)]
        code = self.code
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + (code.co_flags & 12).bit_count()]
        fresh = all(self.ops[i - 1].name in _DISPLAYS and not self.ops[i].joins for i in stores)
        return op.name == "LOAD_FAST" and op.value not in arguments and fresh

    def _note_probe(self, i: int) -> None:
        """Allows `getattr(a.b, "name")`, with a plain default or none."""
        name = self._after_attributes(i + 1)
        default = self._after_attributes(name + 1)
        called = self._calls_with(name + 1, 2) or (self.ops[name + 1].name in _SIMPLE and self._calls_with(default, 3))
        literal = self.ops[name].name == "LOAD_CONST" and type(self.ops[name].value) is str
        if self.ops[i + 1].name in _SIMPLE and literal and called:
            self.reading.attributes[self.ops[name].value] = None
            self.reading.probed.add(self.ops[name].value)
        else:
            self._refuse("computes the name of an attribute")

    def _note_use(self, i: int, op: Op) -> None:
        reading = self.reading
        in_place = op.name.startswith("INPLACE_") or (op.name == "BINARY_OP" and op.text in _CONTAINER_OPERATORS)
        reading.writes_containers |= in_place or op.name in ("STORE_SUBSCR", "STORE_SLICE")
        reading.formats |= op.name.startswith("FORMAT_") or op.name == "BINARY_MODULO" or op.text in ("%", "%=")
        reading.catches |= op.name in ("PUSH_EXC_INFO", "SETUP_FINALLY") and not self._is_allowed(i, op)
        if op.name in ("IS_OP", "CONTAINS_OP") or (op.name == "COMPARE_OP" and op.value in ("==", "!=")):
            reading.compares |= op.joins or self.ops[i - 1].name != "LOAD_CONST"
        reading.identifies |= op.name == "IS_OP" and not self._follows_no_number(i)
        if self._is_first(op) and self.ops[i + 1].name not in (*_ATTRIBUTE, "STORE_ATTR", "LOAD_SUPER_ATTR"):
            reading.passes_first = True

    def _follows_no_number(self, i: int) -> bool:
        """Whether the last operand of the instruction at `i` is written as `None`, `True` or `torch.float16` are."""
        before, last = self.ops[i - 2], self.ops[i - 1]
        if self.ops[i].joins:
            return False
        if last.name == "LOAD_CONST":
            return type(last.value) not in (int, float)
        return last.name in _ATTRIBUTE and not last.joins and before[:2] == ("LOAD_GLOBAL", "torch")
