"""Finds the Python state that a call can reach, each piece with the path that leads to it.

The search starts at the function and its arguments. It follows containers, closures and defaults, and those
globals, attributes and methods whose names occur in code it has met. It reads no code of torch or of Python itself.
"""

import contextvars
import dataclasses
import enum
import functools
import io
import queue
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from nvprims.capture import bytecode, holders
from nvprims.capture.bytecode import count_loads, is_library
from nvprims.capture.holders import ATOMS, MISSING, Access, Holder, Place, lineage

_SPECIAL = (
    "call getattr getattribute get getitem setitem missing contains len iter next enter exit bool int float index "
    "add radd sub rsub mul rmul truediv rtruediv matmul rmatmul pow neg"
)
_IMPLICIT = ["forward", "backward", "setup_context", *(f"__{name}__" for name in _SPECIAL.split())]
_REFLECTION = ("getattr", "hasattr", "vars", "asdict", "astuple", "__dict__")  # they read attributes unnamed
_GLOBAL_HOOKS = [f"_global_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")]
_MODULE = "training _parameters _buffers _modules _forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks"
_LONGEST = 4096  # a longer captured container is data, not configuration: only its length is looked at
_PARTS: list[tuple[Any, tuple[str, ...]]] = [
    (types.MethodType, (".__func__", ".__self__")),
    (types.BuiltinMethodType, (".__name__", ".__self__")),
    (functools.partial, (".func", ".args", ".keywords")),
    ((staticmethod, classmethod), (".__func__",)),
    (property, (".fget",)),
    (slice, (".start", ".stop", ".step")),
    (types.MappingProxyType, (".copy()",)),
    (weakref.ref, ("()",)),
    (contextvars.ContextVar, (".get(...)",)),
]


def _is_consumed(value: Any) -> bool:
    """Whether using it takes something from it, or hands something on, in a way that cannot be undone."""
    is_iterator = isinstance(value, Iterator) and is_library(type(value)) and not isinstance(value, io.IOBase)
    return (is_iterator and type(value) not in weakref.ProxyTypes) or isinstance(
        value, (queue.Queue, queue.SimpleQueue)
    )


def _has_dict(kind: type) -> bool:
    return bool(kind.__dictoffset__) or issubclass(kind, (threading.local, *weakref.ProxyTypes))


def _item(key: Any) -> str:
    return "{}[" + repr(key).replace("{", "{{").replace("}", "}}") + "]"


class State:
    """With `follow_function` false only the arguments are searched, for a caller who guards the rest."""

    def __init__(self, fn: Any, args: tuple, kwargs: dict[str, Any], follow_function: bool = True) -> None:
        self.places: list[Place] = []
        self.found: dict[int, Place] = {}  # by the id of the value
        self.names = set(_IMPLICIT)
        self.stores: list[tuple[Place, str, Any]] = []  # the attributes that every call sets, and their values
        self._holders: list[Holder] = []
        self._generators: list[Holder] = []
        self._consumed: list[Place] = []
        self._module_kinds: set[type] = set()
        self._modules = Place(None, "modules", sys.modules)
        self._code: set[types.CodeType] = set()
        self._waiting: dict[str, list[tuple[Place, Holder | None]]] = defaultdict(list)  # until code names them
        self._released: set[int] = set()  # a place may wait for several names
        self._queue = deque([Place(None, "args", args), Place(None, "kwargs", kwargs)])
        if follow_function:
            self._queue.append(Place(None, "fn", fn))
        self._search()
        if "random" in self.names:  # as an attribute of NumPy, which is not searched
            self._watch_generator(self._modules, sys.modules.get("numpy.random"))

    def obstacle(self) -> str | None:
        """Names something that a trace would use up or get wrong."""
        own = [code for code in self._code if not bytecode.is_installed(code)]
        for place in self._consumed:
            direct = not any("__dict__" in step.step or "__globals__" in step.step for step in lineage(place))
            if direct or count_loads(own, place.name):
                return f"the function uses a {type(place.value).__name__}, whose items come only once"
        for code in filter(bytecode.compares_tensor_type, own):
            return f"{code.co_name} compares a type with Tensor; use isinstance ({code.co_filename})"
        return None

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

        A counter or a log, which the function adds to and never reads, does not matter. An attribute that it only
        sets goes to `stores`.
        """
        if any(holder.changed_keys() for holder in self._generators):
            return "the function draws random numbers from Python or NumPy"
        in_use = {place for i in tensors if i in self.found for place in lineage(self.found[i])}
        for holder in self._holders:
            for key in holder.changed_keys():
                child = holder.children.get(key)
                name = child.name if child else key if isinstance(key, str) else holder.place.name
                consumed = key not in holder.read()
                loads, unseen = count_loads(self._code, name), key in holder.read_unseen
                stored = holder.attributes and not loads and type(holder.read().get(key, MISSING)) in ATOMS
                if holder.place.argument or consumed or child in in_use or loads > 1 or (key == "training" and loads):
                    return f"the function changes {name or 'an argument'!r}, a Python object that outlives the call"
                if stored:
                    self.stores.append((holder.place, key, holder.read()[key]))
                holder.place.tests = holder.place.tests[:1]
                if child and not (stored and unseen):
                    child.unsteady = True
        return None

    def restore(self) -> None:
        """Undoes the function's changes, so that it can be run again as if for the first time."""
        for holder in (*self._holders, *self._generators):
            if holder.changed_keys():
                holder.write(holder.before)

    def put_back(self, place: Place, name: str) -> None:
        """Undoes one of `stores`."""
        before = next(holder.before for holder in self._holders if holder.place is place)
        place.value[name] = before.get(name, place.value[name])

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
            elif isinstance(value, torch.Tensor):
                self._tensor(place)
            else:
                self._composite(place)

    def _learn(self, names: Iterable[str]) -> None:
        for name in names:
            self.names.add(name)
            for place, _ in self._waiting.pop(name, ()):
                if id(place) not in self._released:
                    self._released.add(id(place))
                    self._queue.append(place)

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
            if type(value) is str:
                self._learn([value])  # it may be given to `getattr`

    def _tensor(self, place: Place) -> None:
        """Its layout is guarded elsewhere. These are the attributes that a user has put on it."""
        attributes = vars(place.value) if type(place.value) in (torch.Tensor, torch.nn.Parameter) else {}
        count = Place(place, "len(getattr({}, '__dict__', ()))", len(vars(place.value)), "hasattr")
        self._when_named(count, None, also=["getattr"])
        if attributes:
            own = Place(place, "{}.__dict__", attributes)
            self._attributes(own, "{}", attributes, self._hold(own, holders.mapping_access(attributes)))

    def _composite(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if issubclass(kind, (types.ModuleType, type, enum.Enum)):
            place.tests.append(("{0} is {1}", value))
            self._watch_generator(place, value)
            if not isinstance(value, enum.Enum) and not is_library(value):
                self._attributes(place, "{}.__dict__", vars(value), None)
                for i, base in enumerate(getattr(value, "__bases__", ())):
                    if not is_library(base):
                        self._add(place, f"{{}}.__bases__[{i}]", base)
            return
        if kind is types.FunctionType:
            return self._function(place)
        if kind is types.BuiltinFunctionType and isinstance(value.__self__, (types.ModuleType, type, type(None))):
            return place.tests.append(("{0} == {1}", value))
        if place.parent or place.step == "fn":
            place.tests.append(("type({0}) is {1}", kind))
        for kinds, parts in _PARTS:
            if issubclass(kind, kinds):
                for part in parts:
                    self._add(place, "{}" + part, eval("value" + part))
                return
        if str(kind.__module__).startswith("torch.fx.") and not isinstance(value, (torch.nn.Module, list, dict)):
            return None  # a graph's records, such as its symbolic shapes: vast, and not read by the code that runs
        if _is_consumed(value):
            return self._consumed.append(place)
        self._watch_generator(place, value)
        if isinstance(value, (tuple, list, deque)):
            self._sequence(place)
        elif isinstance(value, dict):
            self._mapping(place)
        elif isinstance(value, (set, frozenset)):
            self._set(place)
        elif hasattr(kind, "tobytes") and hasattr(kind, "shape"):  # NumPy's arrays and scalars
            contents = (value.dtype, value.shape, value.tobytes())
            place.tests.append(("({0}.dtype, {0}.shape, {0}.tobytes()) == {1}", contents))
            if value.shape and not value.dtype.hasobject:
                self._hold(place, holders.array_access(value))
        elif isinstance(value, (int, float, complex, str)):
            place.tests.append(("{0} == {1}", value))
        elif isinstance(value, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)) or not (
            _has_dict(kind) or hasattr(kind, "__slots__")
        ):
            return place.tests.append(("{0} is {1} or {0} == {1}", value))
        if kind not in (tuple, list, dict):
            self._object(place)

    def _function(self, place: Place) -> None:
        fn = place.value
        place.tests.append(("{0}.__code__ is {1}", fn.__code__))
        for i, (name, cell) in enumerate(zip(fn.__code__.co_freevars, fn.__closure__ or ())):
            holder = self._hold(place, holders.cell_access(name, cell))
            if holder.before[name] is not MISSING:
                holder.children[name] = self._add(
                    place, f"{{}}.__closure__[{i}].cell_contents", cell.cell_contents, name
                )
        if is_library(fn):
            return
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(fn, part):
                self._add(place, f"{{}}.{part}", getattr(fn, part))
        if vars(fn):
            own = Place(place, "{}.__dict__", vars(fn))
            self._attributes(own, "{}", vars(fn), self._hold(own, holders.mapping_access(vars(fn))))
        codes = list(bytecode.nested_code(fn.__code__))
        self._code.update(codes)
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        self._learn([*names, *(text for code in codes for text in code.co_consts if type(text) is str)])
        for module, name in bytecode.imported_data(codes):
            self._add(self._modules, f"{{}}[{module!r}].__dict__[{name!r}]", vars(sys.modules[module])[name], name)
        holder = self._hold(place, holders.mapping_access(fn.__globals__, bytecode.global_names(codes, fn.__globals__)))
        for name, value in holder.before.items():
            holder.children[name] = child = self._add(place, "{}.__globals__" + _item(name)[2:], value, name)
            child.argument = False

    def _sequence(self, place: Place) -> None:
        items = place.value
        place.tests.append(("len({0}) == {1}", len(items)))
        if len(items) <= _LONGEST or place.argument:
            children = {i: self._add(place, f"{{}}[{i}]", item) for i, item in enumerate(items)}
            if not isinstance(items, tuple):
                self._hold(place, holders.sequence_access(items)).children = children

    def _set(self, place: Place) -> None:
        items = place.value
        place.tests.append(("len({0}) == {1}", len(items)))
        if len(items) <= _LONGEST:
            if all(type(item) in ATOMS or isinstance(item, (type, enum.Enum)) for item in items):
                place.tests.append(("{0} == {1}", frozenset(items)))
            else:
                self._add(place, "tuple({})", tuple(items))
            if isinstance(items, set):
                self._hold(place, holders.set_access(items))

    def _mapping(self, place: Place) -> None:
        items = place.value
        if len(items) > _LONGEST and not place.argument:
            return place.tests.append(("len({0}) == {1}", len(items)))
        holder = self._hold(place, holders.mapping_access(items))
        computes = type(items).__getitem__ is not dict.__getitem__  # then the search reads that code instead
        stored, view = (holder.before, "dict(dict.items({}))") if computes else (items, "{}")
        if all(type(key) in (str, int) for key in stored):
            same_keys = f"[*{view.format('{0}')}] == {{1}}"
            place.tests.append((same_keys, [*stored]) if stored or computes else ("not {0}", None))
            for key, value in holder.before.items():
                step = f"dict.__getitem__({{}}, {_item(key)[3:-1]})" if computes else _item(key)
                holder.children[key] = self._add(place, step, value, key if type(key) is str else "")
        else:
            self._add(place, f"tuple({view})", tuple(stored))
            values = self._add(place, f"tuple({view}.values())", tuple(stored.values()))
            holder.children = dict.fromkeys(stored, values)

    def _object(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if not is_library(kind):
            self._add(place, "type({})", kind).argument = False
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    self._when_named(Place(place, f"{{}}.{name}", getattr(value, name), name), None)
        if not _has_dict(kind) or not isinstance(attributes := getattr(value, "__dict__", None), dict):
            return
        always: list[str] = ["__wrapped__"]
        if isinstance(value, torch.nn.Module):
            always += _MODULE.split()
            self._module_kind(place)
        if any(base.__module__ == "collections" for base in kind.__mro__):
            always += ["data", "maps"]
        bases = [base for base in kind.__mro__ if is_library(base) and base.__module__.startswith("torch.")]
        bare = bases == [torch.nn.Module]  # so none of torch's code reads its numbers, such as a step that a loop sets
        for name, attribute in attributes.items() if bases else ():  # code that is not searched may use any other
            if (not name.startswith("_") or name == "_module") and not (bare and type(attribute) in (int, float)):
                always.append(name)
        own = self._add(place, "{}.__dict__", attributes)
        self._queue.pop()
        self.places.append(own)
        own.tests += [("", None), ("len({0}) == {1}", len(attributes))]
        holder = self._hold(own, holders.mapping_access(attributes))
        holder.attributes, holder.read_unseen = True, always if is_library(kind) else ["training"]
        is_record = dataclasses.is_dataclass(kind) or kind.__name__ in ("SimpleNamespace", "Namespace")
        self._attributes(own, "{}", attributes, holder, always, _REFLECTION if is_record or bare else ())

    def _module_kind(self, place: Place) -> None:
        """What torch itself runs for a module: the hooks on all modules, and a `forward` that may be patched."""
        kind = type(place.value)
        for name in () if self._module_kinds else _GLOBAL_HOOKS:
            step = f"{{}}['torch.nn.modules.module'].{name}"
            self._add(self._modules, step, getattr(torch.nn.modules.module, name), name)
        if (
            kind not in self._module_kinds
            and is_library(kind)
            and type(vars(kind).get("forward")) is types.FunctionType
        ):
            self._add(place, "type({}).forward", kind.forward).argument = False
        self._module_kinds.add(kind)

    def _attributes(
        self, owner: Place, step: str, attributes: Any, holder: Holder | None, always: Any = (), also: Any = ()
    ) -> None:
        """An attribute is followed if it is in `always`, or once code names it. For a number, `also` names it too."""
        for name, value in list(attributes.items()):
            if type(name) is str and (not name.startswith("__") or name in self.names or name in always):
                place = Place(owner, step + _item(name)[2:], value, name)
                if holder:
                    holder.children[name] = place
                self._when_named(place, holder, name in always, also if type(value) in ATOMS else ())

    def _when_named(self, place: Place, holder: Holder | None, now: bool = False, also: Any = ()) -> None:
        if now or place.name in self.names or not self.names.isdisjoint(also):
            self._queue.append(place)
        else:
            self._waiting[place.name].append((place, holder))
            for name in also:
                self._waiting[name].append((place, None))

    def _hold(self, place: Place, access: Access) -> Holder:
        self._holders.append(Holder(place, *access))
        return self._holders[-1]

    def _watch_generator(self, place: Place, value: Any) -> None:
        if access := holders.generator_access(value):
            self._generators.append(Holder(place, *access))
