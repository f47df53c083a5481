"""Proves that a call writes no Python state, and finds all the state that it can read, each piece with its path.

The search starts at the function and its arguments, and runs none of their code. It follows closures, defaults,
containers, and the globals and attributes that the code it has met names. Everything that it reaches must be of a kind
listed here or in `allowed.py`, and all code must pass `bytecode.py`. At anything else it raises `Unproven`.
"""

import builtins
import enum
import functools
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from nvprims import torch_hooks
from nvprims.capture import allowed, bytecode
from nvprims.capture.allowed import ATOMS
from nvprims.capture.bytecode import Chain
from nvprims.capture.objects import Objects
from nvprims.capture.places import NotYet, Place, Unproven, constant, literal
from nvprims.capture.search import Search, refusal
from refs.core.value import Untraceable
from refs.tracing.recorder import is_plain

_LONGEST = 4096  # items of a captured container, each of which is tested on every call
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    slice: ("start", "stop", "step"),
}
_ESCAPES = {"gi_frame", "grad_fn", "_version", "_backward_hooks", "_cdata", "_make", "_replace", "_asdict"}
_ESCAPES |= {"format", "format_map"}  # their text may name attributes


class State:
    """With `follow_function` false only the arguments are searched, for a caller who answers for the function."""

    def __init__(self, fn: Any, args: tuple, kwargs: dict[str, Any], follow_function: bool = True) -> None:
        self._search = Search()
        self._objects = Objects(self._search, self._function)
        self.places = self._search.places
        self.found: dict[int, Place] = {}  # by the id of the value
        self.compares = False  # whether the code may ask if two objects are the same
        self._formats = self._identifies = self._writes_containers = self._passes_first = False
        self._namespaces: dict[int, Place] = {}  # the globals of functions, by id
        self._steps: dict[tuple[int, str], Place] = {}
        self._containers: list[Place] = []  # those that the function would be given themselves, and not copies of
        self._tensors: list[Place] = []
        self._search.queue += [Place(None, "args", args), Place(None, "kwargs", kwargs)]
        if follow_function:
            self._search.queue.append(Place(None, "fn", fn))
        try:
            self._prove(getattr(fn, "__self__", None))
            self.has_modules = bool(self._objects.modules)
        finally:  # these lead back here, and a cycle would keep the caller's tensors alive
            self._search.close()
            del self._objects

    def _prove(self, outermost: Any) -> None:
        self._run()
        if self._formats:
            self._objects.texts()
            self._run()
        self._check_names()
        self._check_containers()
        self._check_hooks(outermost)

    @property
    def tests_numbers(self) -> bool:
        """Whether the code may ask if something is an int, a float or a certain number, as no symbolic size is."""
        reached = {id(place.value) for place in self.places}
        asks = id(isinstance) in reached or id(type) in reached
        return self._identifies or (asks and (id(int) in reached or id(float) in reached))

    @property
    def captured(self) -> set[int]:
        """The ids of all that the function may reach otherwise than in the copies of its arguments."""
        given = (place for place in self.places if place.parent and _is_copied(place.parent) and "[" in place.step)
        return {id(place.value) for place in set(self.places).difference(given) if place.parent}

    def _run(self) -> None:
        while (place := self._search.next_place()) is not None:
            self.places.append(place)
            value, kind = place.value, type(place.value)
            if kind in ATOMS:
                place.require_equal()
            elif kind in _PARTS or (kind is types.BuiltinMethodType and _is_function_apply(value)):
                # Some are made afresh all the time, so their identity means nothing.
                self._parts(place)
            elif kind is tuple and _is_shape(value) and not _is_copied(place):
                place.require_same_ints()
            elif kind is tuple:
                self._sequence(place)
            elif allowed.is_trusted(value):
                place.require_same()
                self._formats |= any(value is each for each in allowed.FORMATTERS)
                for device in ("cpu", "cuda") if value is torch.get_autocast_dtype else ():  # even while it is off
                    place.require(f"{{0}}({device!r}) is {{1}}", value(device))
            elif (first := self.found.setdefault(id(value), place)) is not place:
                self._twin(place, first)
            else:
                self._visit(place)

    def _twin(self, place: Place, first: Place) -> None:
        place.twin = first
        if type(place.value) in (list, dict, OrderedDict, set):
            self._containers.append(place)
        if place.exposed and not first.exposed and not isinstance(place.value, (torch.Tensor, nn.Module)):
            self.found[id(place.value)] = place  # so that its items count as exposed too
            self._visit(place)

    def _visit(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if isinstance(value, torch.Tensor):
            self._tensor(place)
        elif kind is types.FunctionType:
            self._function(place, False)
        elif isinstance(value, allowed.Transparent):
            place.require("type({0}) is {1}", kind)
            self._search.add(place, f"{{}}.{value._inner}", getattr(value, value._inner))
        elif isinstance(value, type):
            place.require_same()
            self._objects.callable_class(place)
        elif kind is list:
            self._sequence(place)
        elif kind in (dict, OrderedDict):
            self._mapping(place)
        elif kind in (set, frozenset):
            self._set(place)
        elif kind in allowed.CONTEXTS or kind is nn.attention.SDPBackend:
            place.require_same()
        elif isinstance(value, enum.Enum):
            place.require_same()
            self._objects.kind(place, kind)
            self._search.add(place, "{}._value_", value._value_)
            self._objects.attributes(place)
        elif isinstance(value, (int, str, types.ModuleType)) or kind.__module__ == "builtins":
            raise refusal(place, f"a {kind.__name__}")
        else:
            self._object(place)

    def _parts(self, place: Place) -> None:
        value = place.value
        place.require("type({0}) is {1}", type(value))
        if _is_function_apply(value):
            kind = self._search.keep(Place(place, "{}.__self__", value.__self__))
            kind.require_same()
            place.require("{0}.__name__ == {1}", "apply")
            self._objects.autograd_function(kind)
        elif type(value) is types.MethodType and type(value.__self__) in allowed.CONTEXTS:
            self._search.add(place, "{}.__self__", value.__self__)
        else:
            for part in _PARTS[type(value)]:
                self._search.add(place, f"{{}}.{part}", getattr(value, part))

    def _object(self, place: Place) -> None:
        if isinstance(place.value, tuple):
            self._sequence(place)
        self._objects.instance(place)

    def _tensor(self, place: Place) -> None:
        """Its layout is guarded elsewhere."""
        tensor = place.value
        if nn.parameter.is_lazy(tensor):
            raise NotYet("a parameter has yet to be made")
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            raise refusal(place, f"a {type(tensor).__name__}, which is a subclass of Tensor")
        if not is_plain(tensor):
            raise Untraceable("a tensor is sparse, quantised, nested or lazily conjugated")
        self._tensors.append(place)

    # Containers

    def _container(self, place: Place) -> None:
        items = place.value
        if place.parent or place.step == "fn":
            place.require("type({0}) is {1}", type(items))
        if len(items) > _LONGEST and not place.argument:
            raise refusal(place, f"a container of more than {_LONGEST} items")
        if not isinstance(items, (tuple, frozenset)) and not _is_copied(place):
            self._containers.append(place)

    def _sequence(self, place: Place) -> None:
        self._container(place)
        place.require("len({0}) == {1}", len(place.value))
        for i in range(len(place.value)):
            self._search.item(place, i)

    def _mapping(self, place: Place) -> None:
        self._container(place)
        keys = [*place.value]
        if all(type(key) is str for key in keys):
            place.require("[*{0}] == {1}" if keys else "not {0}", keys)
            for key in keys:
                self._search.item(place, key)
        else:
            self._check_keys(place)
            self._search.add(place, "tuple({})", tuple(keys))
            self._search.add(place, "tuple({}.values())", tuple(place.value.values()))

    def _set(self, place: Place) -> None:
        self._container(place)
        self._check_keys(place)
        self._search.add(place, "tuple({})", tuple(place.value))

    def _check_keys(self, place: Place) -> None:
        if not all(map(_is_plain_key, place.value)):
            raise refusal(place, "a container whose keys are objects")

    # Code

    def _function(self, place: Place, owns_first: bool) -> None:
        fn = place.value
        if type(fn) is not types.FunctionType:
            raise refusal(place, f"a {type(fn).__name__}")
        if allowed.is_layer_method(fn):  # a module's `forward`, which is followed from its class
            if fn.__name__ != "forward":
                raise refusal(place, f"the method {fn.__qualname__}")
            return place.require_same()
        place.require("{0}.__code__ is {1}", fn.__code__)
        if allowed.is_context_decorator(fn):
            for name in fn.__code__.co_freevars:
                self._search.queue.append(self._cell(place, name))
            return None
        reading = self._read(fn.__code__, owns_first)
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(fn, part):
                self._search.add(place, f"{{}}.{part}", getattr(fn, part), exposed=True)
        if vars(fn) or reading.probed:
            self._objects.attributes(place)
        for chain in reading.chains:
            self._chain(place, chain)
        return None

    def _read(self, code: types.CodeType, owns_first: bool) -> bytecode.Reading:
        reading = bytecode.read(code)
        if reading.obstacle:
            raise Unproven(reading.obstacle)
        if reading.sets_on_first and not owns_first:
            raise Unproven(f"{code.co_name} sets the attribute {reading.sets_on_first!r} ({code.co_filename})")
        self.compares |= reading.compares
        self._formats |= reading.formats
        self._identifies |= reading.identifies
        self._writes_containers |= reading.writes_containers
        self._passes_first |= reading.passes_first and code.co_varnames[0] == "self"
        self._search.learn(reading.attributes)
        self._search.learn(reading.probed, probed=True)
        return reading

    def _cell(self, function: Place, name: str) -> Place:
        number = function.value.__code__.co_freevars.index(name)
        try:
            value = function.value.__closure__[number].cell_contents
        except ValueError:
            raise Unproven(f"the variable {name!r} has no value yet") from None
        return _exposed(Place(function, f"{{}}.__closure__[{number}].cell_contents", value, name))

    def _global(self, function: Place, name: str) -> Place:
        variables = function.value.__globals__
        if function.step == "fn" or function.argument or id(variables) not in self._namespaces:
            self._namespaces[id(variables)] = self._step(function, "{}.__globals__", variables, "")
        elif self._steps.get((id(function), "{}.__globals__")) is None:
            self._step(function, "{}.__globals__", variables, "").twin = self._namespaces[id(variables)]
        namespace = self._namespaces[id(variables)]
        if name in variables:
            return self._step(namespace, f"{{}}[{literal(name)}]", variables[name], name)
        if not hasattr(builtins, name):
            raise Unproven(f"the name {name!r} is not defined")
        if (test := (f"{literal(name)} not in {{0}}", None)) not in namespace.tests:
            namespace.tests.append(test)
        return constant(getattr(builtins, name), name)

    def _step(self, parent: Place, step: str, value: Any, name: str) -> Place:
        """The one place for this step. It is listed, and not searched."""
        if (id(parent), step) not in self._steps:
            place = self._steps[id(parent), step] = self._search.keep(_exposed(Place(parent, step, value, name)))
            place.argument = False
        return self._steps[id(parent), step]

    def _chain(self, function: Place, chain: Chain) -> None:
        """Goes through Python modules and classes by the attributes as written, so that it never holds one whole."""
        if chain.is_global:
            place = self._global(function, chain.name)
        else:
            cell = self._cell(function, chain.name)
            place = self._step(function, cell.step, cell.value, chain.name)
        rest = list(chain.attributes)
        while rest and _is_namespace(place.value, rest[0]):
            name = rest.pop(0)
            place = self._step(place, f"{{}}.{name}", getattr(place.value, name), name)
        self._search.learn(rest)
        if chain.only_named and isinstance(place.value, type) and type(place.value) is type:
            place.require_same()
        elif (id(place), "") not in self._steps:
            self._steps[id(place), ""] = place
            self._search.queue.append(place)

    # What can only be judged at the end

    def _check_names(self) -> None:
        names = [name for name, by_user in self._search.names.items() if by_user]
        for name in names:
            patch = vars(torch.Tensor).get(name)
            if name.startswith("__") or name in _ESCAPES or (callable(patch) and not allowed.is_trusted(patch)):
                raise Unproven(f"the function uses the attribute {name!r}")
        if inherited := {name for name in names if hasattr(torch.Tensor, name)} - vars(torch.Tensor).keys():
            self._search.keep(constant(vars(torch.Tensor).keys(), "Tensor")).require("{0}.isdisjoint({1})", inherited)
        for place in self._tensors:
            attributes = vars(place.value)
            if own := [name for name in names if name in attributes or name in self._search.probed]:
                self._tensor_attributes(place, own)

    def _tensor_attributes(self, place: Place, names: list[str]) -> None:
        attributes = self._search.keep(Place(place, "{}.__dict__", vars(place.value)))
        for name in names:
            if name == "value" or type(attributes.value.get(name)) not in ATOMS:  # a proxy has a `value` of its own
                raise refusal(place, f"a tensor whose attribute {name!r} the function may read")
            if name in attributes.value:
                self._search.keep(
                    Place(attributes, f"{{}}[{literal(name)}]", attributes.value[name], name)
                ).require_equal()
            else:
                attributes.require(f"{literal(name)} not in {{0}}")

    def _check_containers(self) -> None:
        """Which object an instruction writes to is not known, so no code may write while any container is in reach."""
        names = (name for name, by_user in self._search.names.items() if by_user)
        if self._writes_containers or any(map(bytecode.may_write_container, names)):
            for place in (*self._containers, *self._objects.may_be_written):
                if place.exposed and place.step not in ("{}.keywords", "{}.__kwdefaults__"):
                    raise refusal(place, f"a {type(place.value).__name__}, which the function may write to")

    def _check_hooks(self, outermost: Any) -> None:
        """The hooks of the module whose method this is have run before the call, unless it calls itself."""
        twins = {id(place.value) for place in self.places if place.twin}
        for namespace in self._objects.modules:
            module = namespace.parent and namespace.parent.value
            if module is outermost and not self._passes_first and id(module) not in twins:
                continue
            if any(namespace.value[name] for name in allowed.HOOKS) or any(torch_hooks.global_module_hooks()):
                raise refusal(namespace, f"a {type(module).__name__} that has hooks")
            namespace.require(f"not ({' or '.join(f'{{0}}[{name!r}]' for name in allowed.HOOKS)})")
        if self._objects.modules:
            for hooks in torch_hooks.global_module_hooks():
                self._search.keep(constant(hooks)).require("(not {0}) is {1}", not hooks)


def _exposed(place: Place) -> Place:
    place.exposed = True
    return place


def _is_copied(place: Place) -> bool:
    """Whether it is an argument, or lies in one behind plain containers only. A trace is given copies of those."""
    parent = place.parent
    plain = type(place.value) in (tuple, list, dict) or hasattr(place.value, "_fields")
    return plain and (place.argument if parent is None else place.step.startswith("{}[") and _is_copied(parent))


def _is_shape(items: tuple) -> bool:
    return 0 < len(items) <= 8 and all(type(item) is int for item in items)


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in ATOMS or isinstance(key, enum.Enum)


def _is_function_apply(value: Any) -> bool:
    kind = getattr(value, "__self__", None)
    is_function = isinstance(kind, type) and issubclass(kind, torch.autograd.Function)
    return is_function and value.__name__ == "apply" and value == kind.apply  # type: ignore[union-attr]


def _is_namespace(value: Any, name: str) -> bool:
    """Whether it is a Python module or a class that has this attribute, and gives it without running a user's code."""
    if isinstance(value, type):
        members = [vars(base)[name] for base in value.__mro__ if name in vars(base)]
        plain = type(value).__module__.partition(".")[0] in ("builtins", "abc", "enum", "torch", "pybind11_builtins")
        special = members and hasattr(type(members[0]), "__get__") and type(members[0]).__module__ != "builtins"
        return plain and hasattr(value, name) and (not special or isinstance(getattr(value, name), enum.Enum))
    if torch_hooks.is_operator_namespace(value):
        return hasattr(value, name)
    return isinstance(value, types.ModuleType) and name in vars(value)
