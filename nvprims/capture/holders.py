"""Places that a call can reach, and the means to see and to undo a change to one."""

import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

ATOMS = {
    type(None), type(...), bool, int, float, complex, str, bytes, range, torch.Size,
    torch.dtype, torch.device, torch.layout, torch.memory_format,
}  # fmt: skip
MISSING = object()

Access = tuple[Callable[[], dict], Callable[[dict], Any]]  # reads the contents, and puts earlier ones back


class Place:
    """`step` is the expression for `value`, with `{}` for the parent's."""

    __slots__ = ("parent", "step", "value", "name", "argument", "twin", "tests", "unsteady")

    def __init__(self, parent: "Place | None", step: str, value: Any, name: str = "") -> None:
        self.parent, self.step, self.value = parent, step, value
        self.name: str = name or (parent.name if parent else "")  # the variable or attribute that code knows it by
        self.argument: bool = parent.argument if parent else step in ("args", "kwargs")
        self.twin: Place | None = None  # an earlier place with the same object
        self.tests: list[tuple[str, Any]] = []  # true of the value `{0}`, given the constant `{1}`
        self.unsteady = False  # whether the function itself changes it


def lineage(place: Place | None) -> Iterator[Place]:
    while place is not None:
        yield place
        place = place.parent


class Holder:
    """Something mutable, and what it held when it was found."""

    def __init__(self, place: Place, read: Callable[[], dict], write: Callable[[dict], Any]) -> None:
        self.place, self.read, self.write = place, read, write
        self.before = read()
        self.children: dict[Any, Place] = {}
        self.attributes = False  # whether it is an object's `__dict__`
        self.read_unseen: Any = ()  # the keys that code which is not searched may read

    def changed_keys(self) -> list[Any]:
        now, before = self.read(), self.before
        return [key for key in before | now if not _same(now.get(key, MISSING), before.get(key, MISSING))]


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b) or type(a) not in ATOMS:
        return a is b
    return repr(a) == repr(b) if type(a) in (float, complex) else a == b


def cell_access(name: str, cell: Any) -> Access:
    def read() -> dict:
        try:
            return {name: cell.cell_contents}
        except ValueError:
            return {name: MISSING}

    def write(old: dict) -> None:
        if old[name] is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = old[name]

    return read, write


def sequence_access(items: Any) -> Access:
    def write(old: dict) -> None:
        items.clear()
        items.extend(old.values())

    return lambda: dict(enumerate(items)), write


def set_access(items: set) -> Access:
    def write(old: dict) -> None:
        items.clear()
        items.update(old.values())

    return lambda: {id(item): item for item in items}, write


def mapping_access(items: dict, keys: list[str] | None = None) -> Access:
    def read() -> dict:
        # A subclass may compute its items, so only those that it stores are looked at.
        return dict(dict.items(items)) if keys is None else {key: items[key] for key in keys if key in items}

    def write(old: dict) -> None:
        for key in read().keys() - old.keys():
            del items[key]
        for key, value in old.items():
            if items.get(key, MISSING) is not value:
                items[key] = value

    return read, write


def array_access(array: Any) -> Access:
    def write(old: dict) -> None:
        array[...] = sys.modules["numpy"].frombuffer(old[0], array.dtype).reshape(array.shape)

    return lambda: {0: array.tobytes()}, write


def generator_access(generator: Any) -> Access | None:
    """For a source of random numbers of Python's or NumPy's, be it an object or one of their modules."""
    numpy_random = sys.modules.get("numpy.random")
    if generator is random or (isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom)):
        get, put = generator.getstate, generator.setstate
    elif numpy_random and (generator is numpy_random or isinstance(generator, numpy_random.RandomState)):
        get, put = generator.get_state, generator.set_state
    elif numpy_random and isinstance(generator, numpy_random.Generator):
        bits = generator.bit_generator
        get, put = lambda: bits.state, lambda state: setattr(bits, "state", state)
    else:
        return None
    first = get()
    return lambda: {0: repr(_listed(get()))}, lambda old: put(first)


def _listed(state: Any) -> Any:
    """NumPy abbreviates a long array's text, and is slow to make it."""
    if isinstance(state, dict):
        return [_listed(part) for part in state.values()]
    if isinstance(state, tuple) and len(state) < 16:
        return [_listed(part) for part in state]
    return state.tobytes() if hasattr(state, "tobytes") else state
