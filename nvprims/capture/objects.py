"""Follows the attributes of instances and classes, and finds the methods that a call may run."""

import abc
import dataclasses
import enum
import types
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nvprims import torch_hooks
from nvprims.capture import allowed, bytecode
from nvprims.capture.places import NotYet, Place, Unproven, constant, literal
from nvprims.capture.search import Search, refusal

_METACLASSES = (type, abc.ABCMeta, enum.EnumMeta, type(torch.autograd.Function))
_INERT = (object, tuple, int, str, types.SimpleNamespace, abc.ABC, typing.Generic)  # bases with nothing to follow
_MAKING = {"__init__", "__post_init__"}
_TEXT = {"__repr__", "__str__", "__format__"}
_COPYING = {"__new__", "__del__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__setattr__"}
_NEVER_RUN = {"__init_subclass__", "__class_getitem__", "__set_name__", "__deepcopy__", "__copy__", "__dir__"}
_NEVER_RUN |= {"__delattr__", "__delitem__", "__getnewargs__", "__replace__", "__annotate_func__", "__annotate__"}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_FIELDS = ("member_descriptor", "_tuplegetter", "getset_descriptor")


class Objects:
    """`function(place, owns_first)` proves a method. With `owns_first`, its first argument is new in the call."""

    def __init__(self, search: Search, function: Callable[[Place, bool], None]) -> None:
        self._search, self._function = search, function
        self._classes: dict[type, Place] = {}  # with the place of each one's namespace
        self._made: set[type] = set()
        self._followed: set[tuple[int, str, bool]] = set()
        self.modules: list[Place] = []  # the `__dict__` of each
        self.may_be_written: list[Place] = []  # containers among them, which keep no watch on their own items

    def _is_new(self, owner: Any, name: str, by_user: bool) -> bool:
        key = id(owner), name, by_user
        new = key not in self._followed
        self._followed.add(key)
        return new

    # Classes

    def kind(self, place: Place, kind: type) -> None:
        """Follows all that an instance's class may do for it."""
        if type(kind) not in _METACLASSES:
            raise refusal(place, f"a {kind.__name__}, whose class has a metaclass")
        for base in kind.__mro__:
            if base not in self._classes and not _is_inert(base):
                self._class(place, base)

    def _class(self, place: Place, base: type) -> None:
        if not base.__flags__ & 512 or base.__module__ == "builtins":  # written in C
            raise refusal(place, f"a {base.__name__}")
        members, own = vars(base), not (base is nn.Module or allowed.is_layer(base))
        namespace = self._classes[base] = self._search.keep(constant(members, base.__name__))
        if own:
            namespace.require("[*{0}] == {1}", [*members])
            self._search.keep(constant(base)).require("{0}.__bases__ is {1}", base.__bases__)
        else:
            namespace.require("len({0}) == {1}", len(members))
        if base is nn.Module:
            self._search.learn(["forward"], by_user=False)
        for name in () if base is nn.Module else _implicit(base):
            self._member(namespace, name, own)

        def follow(name: str, by_user: bool) -> None:
            if name in members and self._is_new(base, name, by_user):
                if own:
                    self._member(namespace, name, by_user)
                else:
                    self._library_member(namespace, name, by_user)

        self._search.watch(follow)

    def _member(self, namespace: Place, name: str, by_user: bool) -> None:
        member = namespace.value[name]
        if allowed.is_layer_method(member):
            self._library_member(namespace, name, False)
        elif type(member).__name__ not in _FIELDS:
            if not isinstance(member, _METHODS) and hasattr(type(member), "__get__") and not _is_ours(member):
                raise Unproven(f"{namespace.name}.{name} is a {type(member).__name__}")
            self._search.item(namespace, name, exposed=by_user or isinstance(member, _METHODS))

    def _library_member(self, namespace: Place, name: str, by_user: bool) -> None:
        member, of_module = namespace.value[name], namespace is self._classes.get(nn.Module)
        if not callable(member):
            self._search.item(namespace, name, exposed=by_user)
        elif by_user and name not in ("forward", "_call_impl", *allowed.MODULE_READERS, *allowed.MODULE_CONVERSIONS):
            raise Unproven(f"the function may call {namespace.name}.{name}")
        elif allowed.is_layer_method(member):
            self._search.keep(Place(namespace, f"{{}}[{literal(name)}]", member, name)).require_same()
            self._search.learn(_names_in(member.__code__), by_user=False)
            self._functionals(member.__code__)
        elif not of_module:
            self._search.item(namespace, name, exposed=True)  # a patch

    def _functionals(self, code: types.CodeType) -> None:
        """Follows what a layer calls in `torch.nn.functional`, where it may be patched."""
        for chain in bytecode.read(code).chains:
            name = chain.attributes[0] if chain.name == "F" and chain.attributes else ""
            if name in vars(nn.functional) and self._is_new(nn.functional, name, False):
                self._search.item(constant(vars(nn.functional)), name, exposed=True)

    def texts(self) -> None:
        """Follows the methods that turn instances into text."""
        for base, namespace in list(self._classes.items()):
            for name in _TEXT.intersection(vars(base)) if base is not nn.Module and not allowed.is_layer(base) else ():
                if not allowed.is_generated(vars(base)[name]) and self._is_new(base, name, True):
                    self._member(namespace, name, True)

    def callable_class(self, place: Place) -> None:
        """A class that the function holds, and so may make instances of."""
        kind = place.value
        if kind in self._made:
            return
        self._made.add(kind)
        if isinstance(kind, abc.ABCMeta):  # a class may be registered with it later
            self._search.keep(constant(abc.get_cache_token)).require("{0}() == {1}", abc.get_cache_token())
        if issubclass(kind, nn.Module):
            raise refusal(place, "a class of modules, which the function may make")
        self.kind(place, kind)
        for base in kind.__mro__:
            if not _is_inert(base):
                self._constructor(place, base)

    def _constructor(self, place: Place, base: type) -> None:
        members, record = vars(base), _is_record(base)
        for name, member in members.items():
            generated = record and allowed.is_generated(getattr(member, "__func__", member))
            if (name in _COPYING and not generated) or (isinstance(member, property) and member.fset):
                raise refusal(place, f"a class that defines {name}, and that the function may make instances of")
            if name in _MAKING or name == "__new__":
                method = self._search.keep(Place(self._classes[base], f"{{}}[{literal(name)}]", member, name))
                if generated:
                    method.require_same()
                else:
                    self._function(method, True)
        for field in dataclasses.fields(base) if dataclasses.is_dataclass(base) else ():
            for source in (field.default, field.default_factory):
                if source is not dataclasses.MISSING:
                    self._search.queue.append(constant(source, field.name))
        for default in getattr(base, "_field_defaults", {}).values():
            self._search.queue.append(constant(default))

    def autograd_function(self, place: Place) -> None:
        """Its methods may set attributes on the context, which each call makes anew."""
        bases = place.value.__mro__[: place.value.__mro__.index(torch.autograd.Function)]
        separate = any("setup_context" in vars(base) for base in bases)
        for base in bases:
            if "apply" in vars(base):
                raise refusal(place, "a custom Function with an `apply` of its own")
            namespace = self._search.keep(constant(vars(base), base.__name__))
            namespace.require("[*{0}] == {1}", [*vars(base)])
            for name in {"forward", "backward", "setup_context", "vjp"}.intersection(vars(base)):
                method = self._search.keep(Place(namespace, f"{{}}[{name!r}]", vars(base)[name], name))
                if isinstance(method.value, staticmethod):
                    method = self._search.keep(Place(method, "{}.__func__", method.value.__func__))
                self._function(method, not (separate and name == "forward"))

    # Instances

    def instance(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if isinstance(value, nn.modules.lazy.LazyModuleMixin) and value.has_uninitialized_params():  # type: ignore[misc]
            raise NotYet(f"a {kind.__name__} has yet to make its parameters")
        place.require("type({0}) is {1}", kind)
        if isinstance(value, torch.fx.GraphModule):
            self._graph_module(place)
        else:
            self.kind(place, kind)
        if dataclasses.is_dataclass(kind):  # its generated methods read them all
            self._search.learn((field.name for field in dataclasses.fields(kind)), by_user=False)
        elif kind is types.SimpleNamespace:
            self._search.learn(vars(value), by_user=False)
        if kind.__dictoffset__:
            self.attributes(place)
        slots = {n for base in kind.__mro__ for n, m in vars(base).items() if type(m) is types.MemberDescriptorType}
        if slots - {"__dict__", "__weakref__"}:
            self._search.watch(lambda name, by_user: self._slot(place, name, by_user) if name in slots else None)

    def _slot(self, place: Place, name: str, by_user: bool) -> None:
        if not hasattr(place.value, name):
            raise refusal(place, f"an object whose slot {name!r} is empty")
        if self._is_new(place.value, name, by_user):
            self._search.add(place, f"{{}}.{name}", getattr(place.value, name), name, by_user)

    def _graph_module(self, place: Place) -> None:
        """Each has a class of its own, whose `forward` is replaced when the graph is edited."""
        own, *bases = type(place.value).__mro__
        if bases[0] is not torch.fx.GraphModule or "forward" not in vars(own):
            raise refusal(place, "a subclass of GraphModule")
        self.kind(place, nn.Module)
        self._search.item(self._search.keep(constant(vars(own), "GraphModule")), "forward", exposed=True)

    def attributes(self, place: Place) -> None:
        """Follows those in its `__dict__`, and for a module those in its registries."""
        value, search = place.value, self._search
        namespace = search.keep(Place(place, "{}.__dict__", vars(value)))
        is_module = isinstance(value, nn.Module)
        registries = self._module(place, namespace) if is_module else []
        inherited = _inherited(type(value))
        computes = getattr(type(value), "__getattr__", None) not in (None, nn.Module.__getattr__)

        def follow(name: str, by_user: bool) -> None:
            if name in namespace.value:
                internal = is_module and not by_user and name in allowed.REGISTRIES
                if not internal and self._is_new(value, name, by_user):
                    search.item(namespace, name, exposed=by_user)
                return
            holder = next((registry for registry in registries if name in registry.value), None)
            if holder is not None and self._is_new(value, name, by_user):
                search.item(holder, name, exposed=True)
            probed = computes or name in search.probed
            if (name in inherited or probed) and self._is_new(namespace, name, probed):
                namespace.require(f"{literal(name)} not in {{0}}")
                for registry in registries if holder is None and probed else ():
                    registry.require(f"{literal(name)} not in {{0}}")
            if is_module and by_user and name in allowed.MODULE_READERS and self._is_new(place, "all", True):
                self._all_of(registries)

        search.watch(follow)

    def _module(self, place: Place, namespace: Place) -> list[Place]:
        """Returns its registries of parameters, buffers and submodules."""
        module = place.value
        if torch_hooks.is_compiled_in_place(module):
            raise refusal(place, "a module on which `compile` was called")
        self.modules.append(namespace)
        registries = [Place(namespace, f"{{}}[{name!r}]", vars(module)[name]) for name in allowed.REGISTRIES]
        self._search.places += registries
        if isinstance(module, (nn.ParameterList, nn.ParameterDict)):
            self.may_be_written.append(place)
            self._all_of(registries)
        elif isinstance(module, _CONTAINERS):
            self._all_of(registries[2:])
        return registries

    def _all_of(self, registries: list[Place]) -> None:
        for registry in registries:
            registry.require("[*{0}] == {1}", [*registry.value])
            for name in registry.value:
                self._search.item(registry, name, exposed=True)


def _is_inert(base: type) -> bool:
    return base in _INERT or base.__module__ == "enum"


def _is_ours(member: Any) -> bool:
    return isinstance(member, allowed.Transparent)


def _is_record(kind: type) -> bool:
    return "__dataclass_fields__" in vars(kind) or "_fields" in vars(kind)


def _implicit(base: type) -> list[str]:
    """The special methods that Python may run without any code naming them."""
    skipped = _MAKING | _TEXT | _COPYING | _NEVER_RUN
    if allowed.is_layer(base):  # these only register modules or parameters, which a trace refuses
        skipped |= {"__setitem__", "__iadd__", "__imul__", "__add__", "__mul__", "__rmul__", "__or__", "__ior__"}
    return [
        name
        for name, member in vars(base).items()
        if name.startswith("__") and name.endswith("__") and name not in skipped
        if callable(member) or isinstance(member, _METHODS)
        if not (_is_record(base) and allowed.is_generated(member))
    ]


def _inherited(kind: type) -> set[str]:
    """The names that an attribute of an instance would hide."""
    return {name for base in kind.__mro__[:-1] for name in vars(base)} - allowed.MODULE_CONVERSIONS


def _names_in(code: types.CodeType) -> list[str]:
    reading = bytecode.read(code)
    return [*reading.attributes, *(name for chain in reading.chains for name in chain.attributes[-1:])]
