"""Finds the Python state that a call can reach, each piece with the path that leads to it.

The search starts at the function and its arguments. It follows containers, closures and defaults, and those
globals, attributes and methods whose names occur in code it has met. It reads no code of torch or of Python itself.
"""

import dis
import enum
import functools
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

ATOMS = {
    type(None), type(...), bool, int, float, complex, str, bytes, range, torch.Size,
    torch.dtype, torch.device, torch.layout, torch.memory_format,
}  # fmt: skip
MISSING = object()

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "prims", "refs", "executors", "nvprims"} - {"test"}
_IMPLICIT = "forward backward setup_context __call__ __getattr__ __getattribute__ __getitem__ __iter__ __enter__"
_MODULE = "training _parameters _buffers _modules _forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks"
_LONGEST = 4096  # a longer captured container is data, not configuration: only its length is looked at


class Place:
    """`step` is the expression for `value`, with `{}` for the parent's."""

    __slots__ = ("parent", "step", "value", "name", "argument", "twin", "tests", "unsteady")

    def __init__(self, parent: "Place | None", step: str, value: Any, name: str = "") -> None:
        self.parent, self.step, self.value = parent, step, value
        self.name: str = name or (parent.name if parent else "")  # the variable or attribute that code knows it by
        self.argument: bool = parent.argument if parent else step != "fn"
        self.twin: Place | None = None  # an earlier place with the same object
        self.tests: list[tuple[str, Any]] = []  # true of the value `{0}`, given the constant `{1}`
        self.unsteady = False  # whether the function itself changes it


def _is_library(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return isinstance(name, str) and name.partition(".")[0] in _LIBRARIES


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_code(constant)


def _item(key: Any) -> str:
    return "{}[" + repr(key).replace("{", "{{").replace("}", "}}") + "]"


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class Holder:
    """Something mutable, and what it held when it was found."""

    def __init__(self, place: Place, read: Callable[[], dict], write: Callable[[dict], Any]) -> None:
        self.place, self.read, self.write = place, read, write
        self.before = read()
        self.children: dict[Any, Place] = {}

    def changed_keys(self) -> list[Any]:
        now, before = self.read(), self.before
        return [key for key in before | now if now.get(key, MISSING) is not before.get(key, MISSING)]


class State:
    """With `follow_function` false only the arguments are searched, for a caller who guards the rest."""

    def __init__(self, fn: Any, args: tuple, kwargs: dict[str, Any], follow_function: bool = True) -> None:
        self.places: list[Place] = []
        self.found: dict[int, Place] = {}  # by the id of the value
        self.names = set(_IMPLICIT.split())
        self._holders: list[Holder] = []
        self._code: set[types.CodeType] = set()
        self._waiting: dict[str, list[tuple[Place, Holder | None]]] = defaultdict(list)  # until code names them
        self._queue = deque([Place(None, "args", args), Place(None, "kwargs", kwargs)])
        if follow_function:
            self._queue.append(Place(None, "fn", fn))
        self._search()

    def place_of(self, value: Any) -> Place | None:
        """As a last resort, this looks under attributes that no code names: `getattr` may have built the name."""
        while id(value) not in self.found:
            names = [name for name, waiting in self._waiting.items() if any(holder for _, holder in waiting)]
            if not names or len(self.places) > 16 * _LONGEST:
                return None
            self._learn(names)
            self._search()
        return self.found[id(value)]

    def side_effect(self, tensors: Collection[int]) -> str | None:
        """Names a change that the function made and that matters to a later call. `tensors` has the ids it used.

        A counter or a log, which the function adds to and never reads, does not matter.
        """
        in_use = {place for i in tensors if i in self.found for place in lineage(self.found[i])}
        for holder in self._holders:
            for key in holder.changed_keys():
                child = holder.children.get(key)
                name = child.name if child else key if isinstance(key, str) else holder.place.name
                consumed = key not in holder.read()
                if holder.place.argument or consumed or child in in_use or self._loads(name) > 1:
                    return f"the function changes {name or 'an argument'!r}, a Python object that outlives the call"
                holder.place.tests = holder.place.tests[:1]
                if child:
                    child.unsteady = True
        return None

    def restore(self) -> None:
        """Undoes the function's changes, so that it can be run again as if for the first time."""
        for holder in self._holders:
            if holder.changed_keys():
                holder.write(holder.before)

    def _loads(self, name: str) -> int:
        """How often the code reads a variable, attribute or key of this name."""
        reads = ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
        users = [code for code in self._code if name in (*code.co_names, *code.co_freevars, *code.co_consts)]
        return sum(i.opname in reads and i.argval == name for code in users for i in dis.get_instructions(code))

    def _search(self) -> None:
        while self._queue:
            place = self._queue.popleft()
            self.places.append(place)
            value = place.value
            if type(value) in ATOMS:
                self._atom(place)
            elif isinstance(value, (tuple, types.MethodType, types.BuiltinMethodType, slice)):
                self._composite(place)  # these are made afresh all the time, so their identity means nothing
            elif (first := self.found.setdefault(id(value), place)) is not place:
                place.twin = first
            elif not isinstance(value, torch.Tensor):
                self._composite(place)

    def _learn(self, names: Iterable[str]) -> None:
        for name in names:
            self.names.add(name)
            self._queue.extend(place for place, _ in self._waiting.pop(name, ()))

    def _add(self, parent: Place, step: str, value: Any, name: str = "") -> Place:
        self._queue.append(Place(parent, step, value, name))
        return self._queue[-1]

    def _atom(self, place: Place) -> None:
        value = place.value
        if value is None or type(value) in (bool, torch.dtype):
            place.tests.append(("{0} is {1}", value))
        elif type(value) in (float, complex):  # the text tells 0.0 from -0.0, and finds NaN equal to itself
            exact = type(value) is float and value == value and value != 0
            place.tests.append(("type({0}) is {1}", type(value)))
            place.tests.append(("{0} == {1}", value) if exact else ("repr({0}) == {1}", repr(value)))
        else:
            place.tests += [("type({0}) is {1}", type(value)), ("{0} == {1}", value)]

    def _composite(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if isinstance(value, (types.ModuleType, type, enum.Enum)):
            place.tests.append(("{0} is {1}", value))
            if not isinstance(value, enum.Enum) and not _is_library(value):
                self._attributes(place, "{}.__dict__", vars(value), None)
                for i, base in enumerate(getattr(value, "__bases__", ())):
                    if not _is_library(base):
                        self._add(place, f"{{}}.__bases__[{i}]", base)
            return
        if kind is types.FunctionType:
            return self._function(place)
        if kind is types.BuiltinFunctionType and isinstance(value.__self__, (types.ModuleType, type, type(None))):
            return place.tests.append(("{0} == {1}", value))
        if place.parent or place.step == "fn":
            place.tests.append(("type({0}) is {1}", kind))
        for kinds, parts in _PARTS:
            if isinstance(value, kinds):
                for part in parts:
                    self._add(place, f"{{}}.{part}", getattr(value, part))
                return
        if isinstance(value, (tuple, list, deque)):
            self._sequence(place)
        elif isinstance(value, dict):
            self._mapping(place)
        elif isinstance(value, (set, frozenset)):
            if len(value) <= _LONGEST and all(type(item) in ATOMS for item in value) and place.argument:
                place.tests.append(("{0} == {1}", frozenset(value)))
        elif hasattr(kind, "tobytes") and hasattr(kind, "shape"):  # NumPy's arrays and scalars
            contents = (value.dtype, value.shape, value.tobytes())
            place.tests.append(("({0}.dtype, {0}.shape, {0}.tobytes()) == {1}", contents))
        elif isinstance(value, (int, float, complex, str)):
            place.tests.append(("{0} == {1}", value))
        elif isinstance(value, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)) or not (
            kind.__dictoffset__ or hasattr(kind, "__slots__")
        ):
            return place.tests.append(("{0} is {1} or {0} == {1}", value))
        if kind not in (tuple, list, dict):
            self._object(place)

    def _function(self, place: Place) -> None:
        fn = place.value
        place.tests.append(("{0}.__code__ is {1}", fn.__code__))
        for i, (name, cell) in enumerate(zip(fn.__code__.co_freevars, fn.__closure__ or ())):
            holder = self._hold(place, *_cell_access(name, cell))
            if holder.before[name] is not MISSING:
                holder.children[name] = self._add(
                    place, f"{{}}.__closure__[{i}].cell_contents", cell.cell_contents, name
                )
        if _is_library(fn):
            return
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(fn, part):
                self._add(place, f"{{}}.{part}", getattr(fn, part))
        codes = list(_nested_code(fn.__code__))
        self._code.update(codes)
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        self._learn([*names, *(text for code in codes for text in code.co_consts if type(text) is str)])
        if not all(
            callable(v) or type(v) is types.ModuleType for n in names if (v := fn.__globals__.get(n)) is not None
        ):
            # An attribute may be named like a global that changes all the time. Telling them apart is slow.
            instructions = [instruction for code in codes for instruction in dis.get_instructions(code)]
            names = list(dict.fromkeys(i.argval for i in instructions if i.opname.endswith(("_GLOBAL", "_NAME"))))
        holder = self._hold(place, *_mapping_access(fn.__globals__, names))
        for name, value in holder.before.items():
            holder.children[name] = child = self._add(place, "{}.__globals__" + _item(name)[2:], value, name)
            child.argument = False

    def _sequence(self, place: Place) -> None:
        items = place.value
        place.tests.append(("len({0}) == {1}", len(items)))
        if len(items) <= _LONGEST or place.argument:
            children = {i: self._add(place, f"{{}}[{i}]", item) for i, item in enumerate(items)}
            if not isinstance(items, tuple):
                self._hold(place, *_sequence_access(items)).children = children

    def _mapping(self, place: Place) -> None:
        items = place.value
        if len(items) > _LONGEST and not place.argument:
            return place.tests.append(("len({0}) == {1}", len(items)))
        holder = self._hold(place, *_mapping_access(items))
        if all(type(key) in (str, int) for key in items):
            place.tests.append(("[*{0}] == {1}", [*items]) if items else ("not {0}", None))
            for key, value in holder.before.items():
                holder.children[key] = self._add(place, _item(key), value, key if type(key) is str else "")
        else:
            self._add(place, "tuple({})", tuple(items))
            values = self._add(place, "tuple({}.values())", tuple(items.values()))
            holder.children = dict.fromkeys(items, values)

    def _object(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if not _is_library(kind):
            self._add(place, "type({})", kind).argument = False
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    self._when_named(Place(place, f"{{}}.{name}", getattr(value, name), name), None)
        if not kind.__dictoffset__ or not isinstance(attributes := getattr(value, "__dict__", None), dict):
            return
        always: list[str] = ["__wrapped__"]
        if isinstance(value, torch.nn.Module):
            always += _MODULE.split()
        if any(_is_library(base) and base.__module__.startswith("torch.") for base in kind.__mro__[:-2]) or (
            _is_library(kind) and kind.__module__.startswith("torch.")
        ):  # code that is not read may use any of them
            always += [name for name in attributes if not name.startswith("_") or name == "_module"]
        own = self._add(place, "{}.__dict__", attributes)
        self._queue.pop()
        self.places.append(own)
        own.tests += [("", None), ("len({0}) == {1}", len(attributes))]
        self._attributes(own, "{}", attributes, self._hold(own, *_mapping_access(attributes)), always)

    def _attributes(self, owner: Place, step: str, attributes: Any, holder: Holder | None, always: Any = ()) -> None:
        for name, value in list(attributes.items()):
            if type(name) is str and (not name.startswith("__") or name in self.names or name in always):
                place = Place(owner, step + _item(name)[2:], value, name)
                if holder:
                    holder.children[name] = place
                self._when_named(place, holder, name in always)

    def _when_named(self, place: Place, holder: Holder | None, now: bool = False) -> None:
        if now or place.name in self.names:
            self._queue.append(place)
        else:
            self._waiting[place.name].append((place, holder))

    def _hold(self, place: Place, read: Callable[[], dict], write: Callable[[dict], Any]) -> Holder:
        self._holders.append(Holder(place, read, write))
        return self._holders[-1]


_PARTS: list[tuple[Any, tuple[str, ...]]] = [
    (types.MethodType, ("__func__", "__self__")),
    (types.BuiltinMethodType, ("__name__", "__self__")),
    (functools.partial, ("func", "args", "keywords")),
    ((staticmethod, classmethod), ("__func__",)),
    (property, ("fget",)),
    (slice, ("start", "stop", "step")),
]


def lineage(place: Place | None) -> Iterator[Place]:
    while place is not None:
        yield place
        place = place.parent


def _cell_access(name: str, cell: Any) -> tuple[Callable, Callable]:
    def write(old: dict) -> None:
        if old[name] is MISSING:
            del cell.cell_contents
        else:
            cell.cell_contents = old[name]

    return lambda: {name: _cell_contents(cell)}, write


def _sequence_access(items: Any) -> tuple[Callable, Callable]:
    def write(old: dict) -> None:
        items.clear()
        items.extend(old.values())

    return lambda: dict(enumerate(items)), write


def _mapping_access(items: dict, keys: list[str] | None = None) -> tuple[Callable, Callable]:
    def read() -> dict:
        return dict(items) if keys is None else {key: items[key] for key in keys if key in items}

    def write(old: dict) -> None:
        for key in read().keys() - old.keys():
            del items[key]
        for key, value in old.items():
            if items.get(key, MISSING) is not value:
                items[key] = value

    return read, write
