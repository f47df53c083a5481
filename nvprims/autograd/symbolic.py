"""For what is traced or laid out after the call that had the sizes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from prims.prim import Spec
from prims.sizes import Symbols
from prims.sizes.symbols import evaluator

Sizes = tuple[int, ...]


def with_values(specs: Sequence[Spec], symbols: Symbols | None) -> Callable[[Sizes], Sequence[Spec]]:
    """A function that gives the specs for the values of the symbols."""
    if symbols is None or not specs:
        return lambda sizes: specs
    layouts = evaluator(len(symbols.sizes), repr([(spec.shape, spec.strides) for spec in specs]))
    return lambda sizes: [
        Spec(shape, spec.dtype, spec.device, strides) for spec, (shape, strides) in zip(specs, layouts(*sizes))
    ]


def guard_of(guards: Sequence[str], symbols: Symbols | None) -> Callable[..., bool]:
    """A function that takes the values of the symbols, and tells whether all the guards hold."""
    return evaluator(len(symbols.sizes), " and ".join(guards)) if guards and symbols else lambda *sizes: True


@contextmanager
def further_guards(symbols: Symbols | None) -> Iterator[list[str]]:
    """Collects what the block assumes of the symbols, which then forget it: the entry does not check it."""
    found: list[str] = []
    if symbols is None:
        yield found
        return
    tables = {name: dict(table) for name, table in vars(symbols).items() if isinstance(table, dict)}
    try:
        yield found
        found += [guard for guard in symbols.guards if guard not in tables["guards"]]
    finally:
        vars(symbols).update(tables)
