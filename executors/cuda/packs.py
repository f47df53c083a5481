"""Where memory runs along the rows, a thread takes a *pack* of neighbouring rows, and moves an element of each at once.

The rows of a pack are written out one by one, so here their accesses are only found again by their addresses.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from executors.cuda.expressions import REGISTER
from executors.cuda.scope import Scope
from executors.lowering.terms import Store, Term
from prims.sizes import hint

Transfer = TypeVar("Transfer", Term, Store)


def find_packs(accesses: Iterable[Transfer], size: int) -> list[list[Transfer]]:
    """Runs of `size` that are neighbours in memory. No access is in two."""

    def place(access: Transfer, shift: int = 0) -> tuple:
        if isinstance(access, Term):
            return access.index + shift, access.detail, access.mask
        return access.index + shift, access.buffer

    free = {place(access): access for access in accesses} if size > 1 else {}
    packs = []
    for first in sorted(free.values(), key=lambda access: hint(access.index.constant)):
        places = [place(first, k) for k in range(size)]
        if all(other in free for other in places):
            packs.append([free.pop(other) for other in places])
    return packs


def read_pack(pack: list[Term], scope: Scope) -> str:
    """C++ for the vector of its elements."""
    first = scope.place(pack[0].index)
    return scope.read(pack[0], first, len(pack), scope.writer.width(pack[0].detail, first, len(pack)))


def write_elements(stores: list[Store], scope: Scope, size: int) -> Iterator[str]:
    """The statements that make these stores of one element each, whose terms are computed."""

    def value(store: Store) -> str:
        return scope.names[scope.stored_value(store.value, store.buffer.dtype)]

    packs = {pack[0]: pack for pack in find_packs((store for store in stores if store.combine == "set"), size)}
    followers = {store for pack in packs.values() for store in pack[1:]}
    for store in (store for store in stores if store not in followers):
        first = scope.place(store.index)
        address = scope.address(store.buffer, first)
        if store in packs:
            type, width = REGISTER[store.buffer.dtype], scope.writer.width(store.buffer, first, size)
            values = ", ".join(f"({type}){value(other)}" for other in packs[store])
            yield f"{{ const {type} pack[] = {{{values}}}; nv::write<{width}>({address}, pack); }}"
        else:
            function = "write_one" if store.combine == "set" else f"atomic_{store.combine}"
            yield f"nv::{function}({address}, {value(store)});"
