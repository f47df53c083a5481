"""Loads that are issued long before their use, in the widest accesses that their addresses allow.

A thread's share of an operand is a list of terms, one for each element. The loads among them are gathered into
fetches, whose raw words wait in registers. The terms are computed from those words when they are due.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

from executors.cuda.expressions import REGISTER, STORAGE
from executors.cuda.scope import Scope, Writer
from executors.lowering.index import Index
from executors.lowering.terms import Op, Term, loaded_terms, reachable
from executors.products.fields import CASTS, field_of
from prims.graph import Node

WIDEST = 16  # bytes in one access
GIVEN = "given"  # the op of a term whose value the template supplies
_WIDEST_FIELD = 16  # bits


@dataclass(frozen=True)
class Fetch:
    """The loads of neighbouring elements, as one access."""

    name: str
    loads: tuple[Term, ...]
    is_early: bool

    def places(self, slot: str) -> dict[Term, tuple[str, int]]:
        """The words that hold each load, and its position there."""
        return {load: (f"{self.name}[{slot}]", i) for i, load in enumerate(self.loads)}

    @property
    def buffer(self) -> Node:
        return self.loads[0].detail

    @property
    def nbytes(self) -> int:
        return len(self.loads) * self.loads[0].dtype.itemsize


class Unpacker(Scope):
    """A scope in which some loads are already in registers: `fetched` has the C++ words and the position of each.

    All its other loads are coherent, since the kernel may overlap the one before it.
    """

    def __init__(self, writer: Writer, parent: "Unpacker | None" = None) -> None:
        super().__init__(writer, {}, parent)
        self.fetched: dict[Term, tuple[str, int]] = dict(parent.fetched) if parent else {}

    def inner(self) -> "Unpacker":
        return Unpacker(self.writer, self)

    def read_at(self, buffer: Node, first: Index, count: int, width: int, wanted: str = "") -> str:
        form, address = f"<{count}, {width}, false>", self.address(buffer, first)
        return f"nv::read_if{form}({wanted}, {address})" if wanted else f"nv::read{form}({address})"

    def name(self, term: Term) -> str:
        """C++ for the term's value, after the statements that compute it."""
        for needed in reachable([term], lambda t: t in self.names or self._from_words(t) is not None):
            if needed in self.names:
                continue
            if (text := self._from_words(needed)) is not None:
                self.names[needed] = self.define(REGISTER[needed.dtype], "t", text)
            else:
                self.compute([needed])
        return self.names[term]

    def pair(self, low: Term, high: Term, dtype: torch.dtype) -> str:
        """Two terms of that dtype, as the tensor cores take them."""
        text = self._in_pairs(low, high, dtype) if dtype.itemsize == 2 else None
        if text is None:
            low, high = map(_unrounded, (low, high))
            text = f"nv::pair_of<{STORAGE[dtype]}>({self.name(low)}, {self.name(high)})"
        return text if text.endswith("]") else self.define("auto", "pair", text)

    def _in_pairs(self, low: Term, high: Term, dtype: torch.dtype) -> str | None:
        """An expression that works on both halves at once and rounds as eager does, if there is one."""
        if low.dtype is not dtype or high.dtype is not dtype:
            return None
        if low in self.fetched and high in self.fetched:
            return _halves(*self._word(low), *self._word(high))
        fields = [field for field in map(field_of, (low, high)) if field and field.load in self.fetched]
        if len(fields) == 2 and fields[0][2:] == fields[1][2:] and fields[0].converts_in_pairs(dtype):
            (first, low_bit), (second, high_bit) = (self._word(field.load) for field in fields)
            word = _halves(first, low_bit + fields[0].start, second, high_bit + fields[1].start)
            _, _, bits, signed, addend = fields[0]
            return f"nv::fields_to_pair<{STORAGE[dtype]}, {bits}, {int(signed)}, {addend}>({word})"
        low, high = _unrounded(low), _unrounded(high)
        if low.op != high.op or low.op not in ("add", "sub", "mul"):
            return None
        operands = [self._in_pairs(_unwidened(a), _unwidened(b), dtype) for a, b in zip(low.args, high.args)]
        return f"nv::{low.op}_pairs<{STORAGE[dtype]}>({operands[0]}, {operands[1]})" if all(operands) else None

    def _word(self, load: Term) -> tuple[str, int]:
        """The word that holds a fetched element, and the bit at which it starts."""
        words, position = self.fetched[load]
        word, byte = divmod(position * load.dtype.itemsize, 4)
        return f"{words}.word[{word}]", 8 * byte

    def _from_words(self, term: Term) -> str | None:
        if term in self.fetched:
            if term.dtype is torch.float8_e4m3fn:
                word, bit = self._word(term)
                return f"nv::e4m3_in({word}, {bit // 8})"
            words, position = self.fetched[term]
            return f"nv::element<{STORAGE[term.dtype]}>({words}, {position})"
        field = field_of(term) if REGISTER[term.dtype] == "float" else None
        if field is None or field.load not in self.fetched or field.bits > _WIDEST_FIELD:
            return None
        word, bit = self._word(field.load)
        return f"nv::field_to_float<{bit + field.start}, {field.bits}, {int(field.signed)}, {field.addend}>({word})"


def _unrounded(term: Term) -> Term:
    """The operand of a final rounding, which packing repeats anyway."""
    return term.args[0] if term.op in CASTS and term.args[0].dtype is torch.float32 else term


def _unwidened(term: Term) -> Term:
    return term.args[0] if term.op in CASTS and term.dtype is torch.float32 else term


def _halves(first: str, low_bit: int, second: str, high_bit: int) -> str:
    """A word whose halves start with those bits of two words. At least 8 bits of each are kept, or 16 if aligned."""
    if first == second and high_bit == low_bit + 16:
        return f"{first} >> {low_bit}" if low_bit else first
    words = [f"{word} >> {bit % 8}" if bit % 8 else word for word, bit in ((first, low_bit), (second, high_bit))]
    low, high = low_bit // 8, high_bit // 8 + 4
    return f"nv::permute_bytes({words[0]}, {words[1]}, 0x{high | 1}{high}{low | 1}{low})"


def _is_fetched(load: Term) -> bool:
    """Whether its address needs no data, or only indices that it shares with other lanes or steps, as `cos[position]`.

    A lookup that each element makes for itself, as in a codebook, is left until the element is due.
    """
    shared = {index for index in loaded_terms(load.index) if index.axes < load.axes}
    if any(term.op == GIVEN for term in reachable(load.needs)):
        return False
    return not any(term.op == Op.LOAD for term in reachable(load.needs, shared.__contains__))


class Fetches:
    """The fetches behind some terms. Each has `slots` copies, so that as many sets of them can be in flight.

    Those that read only buffers `at_rest` are *early*: they may be issued before the wait for the previous kernel.
    What is read `once` stays out of the L1 cache.
    """

    def __init__(
        self, writer: Writer, terms: Iterable[Term], at_rest: Collection[Node], slots: int = 1, once: bool = False
    ) -> None:
        self.writer, self.slots, self.once = writer, slots, once
        loads = [term for term in reachable(terms) if term.op == Op.LOAD and _is_fetched(term)]
        neighbours: dict[tuple, dict[int, Term]] = defaultdict(dict)
        for load in sorted(loads, key=lambda load: len(loaded_terms(load.index))):
            neighbours[load.detail, load.mask, load.index - load.index.constant][load.index.constant] = load
        resting = {load for load in loads if load.detail in at_rest}

        def is_early(load: Term) -> bool:
            return all(term in resting for term in reachable([load]) if term.op == Op.LOAD)

        runs = [run for group in neighbours.values() for run in self._runs(group)]
        self.all = [Fetch(writer.fresh("words"), run, is_early(run[0])) for run in runs]

    def _runs(self, loads: dict[int, Term]) -> Iterable[tuple[Term, ...]]:
        for start in sorted(loads):
            if start in loads:
                first = loads[start]
                count = self.writer.width(first.detail, first.index, WIDEST // first.dtype.itemsize)
                while any(start + i not in loads for i in range(count)):
                    count //= 2
                yield tuple(loads.pop(start + i) for i in range(count))

    @property
    def registers(self) -> int:
        """That one slot takes."""
        return sum(max(fetch.nbytes // 4, 1) for fetch in self.all)

    def due(self, early: bool | None) -> list[Fetch]:
        """The early fetches, the others, or with None all."""
        return [fetch for fetch in self.all if early in (None, fetch.is_early)]

    def declare(self) -> None:
        for fetch in self.all:
            self.writer.line(f"nv::Words<{fetch.nbytes}> {fetch.name}[{self.slots}];")

    def issue(self, scope: Unpacker, slot: str = "0", early: bool | None = None) -> None:
        """Issues those that are `due`. The others follow the early ones, and may take their indices from them."""
        inner = scope.inner()
        for fetch in self.due(True) if early is False else ():
            inner.fetched |= fetch.places(slot)
        for fetch in self.due(early):
            address, wanted = _place(inner, fetch)
            kind = "ONCE" if self.once and fetch.nbytes == WIDEST else "EARLY" if early else "PLAIN"
            form = f"<{fetch.nbytes}, nv::{kind}>"
            text = f"nv::fetch_if{form}({wanted}, {address})" if wanted else f"nv::fetch{form}({address})"
            self.writer.line(f"{fetch.name}[{slot}] = {text};")
            inner.fetched |= fetch.places(slot)

    def prefetch(self, scope: Unpacker) -> None:
        """Asks for the bytes whose addresses need no data to be brought into the L2 cache."""
        for fetch in self.all:
            if not loaded_terms(fetch.loads[0].index):
                address, wanted = _place(scope, fetch)
                self.writer.line(f"{f'if ({wanted}) ' if wanted else ''}nv::prefetch({address});")

    def arrived(self, scope: Unpacker, slot: str = "0") -> Unpacker:
        """An inner scope in which the terms are computed from that slot."""
        inner = scope.inner()
        for fetch in self.all:
            inner.fetched |= fetch.places(slot)
        return inner


def _place(scope: Unpacker, fetch: Fetch) -> tuple[str, str | None]:
    """C++ for its address, and for the condition under which it happens."""
    first = fetch.loads[0]
    for index in loaded_terms(first.index):
        scope.name(index)
    return scope.address(fetch.buffer, first.index), scope.name(first.mask) if first.mask else None


def pairs(scope: Unpacker, terms: Sequence[Term], dtype: torch.dtype) -> list[str]:
    return [scope.pair(low, high, dtype) for low, high in zip(terms[::2], terms[1::2])]
