"""Finds the results that a kernel could store over a buffer which it reads.

That is safe if each element of the buffer is read only by the thread that overwrites it, and never afterwards. Threads
beyond the end, which repeat the last one's loads, may then see either value. So the buffer's values must lead to
nothing but guarded effects: to no address, no check of an index and no code of a user's.
"""

from collections import defaultdict
from collections.abc import Collection

from executors.fusion.domain import Domain
from executors.lowering.index import Index
from executors.lowering.terms import Coverage, Op, Store, Term, loaded_terms, reachable
from prims.graph import Node
from prims.layout import span
from prims.sizes import identical


def overwritable(
    domain: Domain, terms: list[Term], stores: list[Store], last_stores: Collection[Store]
) -> list[tuple[Node, Node]]:
    """Pairs of a result and a buffer. `last_stores` are those that are made in the last phase."""
    axes = {*domain.batch, *domain.rows, *domain.inner}

    def is_own(store: Store) -> bool:
        """Whether each point of the domain makes it at an address of its own, once nothing is loaded any more."""
        is_plain = store.combine == "set" and store.coverage in (None, Coverage.SCAN)
        return is_plain and store in last_stores and store.index.is_affine and store.index.axes >= axes

    stored: dict[Node, set[Index]] = defaultdict(set)
    for store in stores:
        stored[store.buffer].add(store.index)
    loaded: dict[Node, set[Index]] = defaultdict(set)
    for term in terms:
        if term.op == Op.LOAD and term.detail not in stored:
            loaded[term.detail].add(term.index)
    unfit = {store.buffer for store in stores if not is_own(store)} | _steering(terms, stores)
    return [
        (result, buffer)
        for result, places in stored.items()
        for buffer, reads in loaded.items()
        if result not in unfit and buffer not in unfit and reads <= places and _same_room(result, buffer)
    ]


def _steering(terms: list[Term], stores: list[Store]) -> set[Node]:
    """The buffers whose values matter even in a thread that has no effects."""
    indices = [term.index for term in terms if term.index] + [store.index for store in stores]
    ends = [term for term in terms if term.op in (Op.CHECKED, Op.CUSTOM)]
    ends += [term.mask for term in terms if term.mask]
    ends += [term for index in indices for term in loaded_terms(index)]
    return {term.detail for term in reachable(ends) if term.op == Op.LOAD}


def _same_room(first: Node, second: Node) -> bool:
    spans = (span(node.shape, node.spec.strides) for node in (first, second))
    return first.dtype is second.dtype and identical(*spans)
