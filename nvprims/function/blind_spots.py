"""Covers the Python state that Dynamo's guards miss, so that `jit` is right where `torch.compile` may not be.

Dynamo shows each frame's guards before it keeps them. Tests of our own are added for the values that they name, and the
classes among those are watched from then on. A frame that uses something which Dynamo models wrongly is refused, so
Python runs it, and Dynamo goes on with what it calls.
"""

import abc
import collections
import enum
import functools
import inspect
import math
import operator
import os
import random
import sys
import sysconfig
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nvprims import torch_hooks
from nvprims.capture import bytecode
from nvprims.capture.allowed import ATOMS
from nvprims.capture.places import Unproven, literal
from nvprims.capture.state import State
from refs.core.value import Untraceable

_GET = types.MappingProxyType.get
_CACHED = type(functools.cache(len))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_STEADY_PACKAGES = ("torch", "nvprims", "typing", "abc", "enum")
_CONTAINERS = (list, dict, set, collections.OrderedDict, collections.defaultdict, collections.deque)
# How the paths to the dicts end that Dynamo guards with their owners.
_OWNED = ("_modules", "_parameters", "_buffers", "_hooks", "_with_kwargs", "_called", "__dict__", "__globals__")
_FAIL_ON_DATA = {
    *("cholesky", "cholesky_inverse", "inv", "inverse", "tensorinv", "solve", "tensorsolve", "lu_factor", "ldl_factor"),
    *("eig", "eigh", "eigvals", "eigvalsh", "svd", "svdvals", "pinv", "pinverse", "lstsq", "multinomial"),
}

Test = tuple[str, tuple[str, ...]]  # Python with a `{}` for each of some paths, whose value must stay as it is


class BlindSpots:
    def __init__(self) -> None:
        self._counts: dict[type, int] = {}  # of the members of each class that is watched
        self._methods: dict[tuple[type, str], Any] = {}  # those that a frame may have called
        self._watched: tuple[list, ...] = ([], [], [], [], [])  # the same as flat lists, to be compared on each call
        self._hooks = torch_hooks.global_module_hooks()
        self._hooks_before = [hooks.copy() for hooks in self._hooks]
        self.refused = ""  # why the latest frame was refused

    def is_stale(self) -> bool:
        """Whether something has changed that every frame so far may have assumed."""
        namespaces, counts, owners, names, methods = self._watched
        if list(map(len, namespaces)) != counts or self._hooks != self._hooks_before:
            return True
        return any(map(operator.is_not, map(_GET, owners, names), methods))

    def review(self, guards: Sequence[Any]) -> list[bool]:
        """Dynamo's `guard_filter_fn`. It keeps every guard."""
        paths = torch_hooks.guarded_values(guards)
        paths |= {f"{path}.__self__": value.__self__ for path, value in paths.items() if _is_class_method(value)}
        values = list({id(value): value for value in paths.values()}.values())
        codes = [
            code for code in torch_hooks.traced_code() if not code.co_filename.startswith(torch_hooks.TORCH_FOLDER)
        ]
        kinds = {value if isinstance(value, type) else type(value) for value in values}
        names = {name for code in codes for name in code.co_names}
        misread = next(filter(None, (_misread(value, names) for value in values)), None)
        if reason := misread or _miswritten() or _uncaught(codes):
            self.refused = f"Dynamo does not follow {reason}"
            torch_hooks.leave_to_python(self.refused)
        self._watch(kinds, names, set(codes))
        tests = [*_distinctness(paths), *_signs_and_settings(paths), *_class_constants(paths, names)]
        tests += _probes(paths, {name for code in codes for name in bytecode.read(code).probed})
        if any(bytecode.read(code).catches for code in codes):
            tests += _absences(paths)
        torch_hooks.add_guard(guards, [text.format(*places) for text, places in tests], _HELPERS)
        torch_hooks.forget_guarded_objects(guards)
        return [True] * len(guards)

    def _watch(self, kinds: set[type], names: set[str], codes: set[types.CodeType]) -> None:
        for base in filter(_may_be_patched, {base for kind in kinds for base in kind.__mro__}):
            self._counts.setdefault(base, len(vars(base)))
            for name, member in vars(base).items():
                if hasattr(type(member), "__get__") and (name in names or _may_have_run(name, member, codes)):
                    self._methods.setdefault((base, name), member)
        self._watched = (
            *(list(map(vars, self._counts)), list(self._counts.values())),
            *([vars(base) for base, _ in self._methods], [name for _, name in self._methods]),
            list(self._methods.values()),
        )


def _is_class_method(value: Any) -> bool:
    """Some releases of Dynamo guard its function, and not its class."""
    return type(value) is types.MethodType and isinstance(value.__self__, type)


def _may_have_run(name: str, member: Any, codes: set[types.CodeType]) -> bool:
    """For a method that no code names: Python or a module may call it, or code may compute its name."""
    function = getattr(member, "__func__", None) or getattr(member, "fget", member)
    return name.startswith("__") or name == "forward" or getattr(function, "__code__", None) in codes


def _may_be_patched(kind: type) -> bool:
    if issubclass(kind, torch.fx.GraphModule):  # editing its graph replaces its `forward`
        return "forward" in vars(kind)
    in_python = kind.__flags__ & 512 and not issubclass(kind, torch.Tensor)
    return bool(in_python) and str(kind.__module__).partition(".")[0] not in _STEADY_PACKAGES


# Tests that Dynamo leaves out

_HELPERS = {
    "copysign_": math.copysign,
    "environ_": os.environ,
    "abc_token_": abc.get_cache_token,
}


def _mutable(paths: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The containers and instances. Of modules, only those that hold no tensor, as Dynamo tells tensors apart."""
    for path, value in paths.items():
        if type(value) in _CONTAINERS:
            if not path.rstrip("'])").endswith(_OWNED) and "__builtins" not in path and path != "L['kwargs']":
                yield path, value
        elif isinstance(value, torch.nn.Module):
            if _may_be_patched(type(value)) and next(value.parameters(), None) is None:
                yield path, value
        elif not isinstance(value, (type, tuple, enum.Enum)) and (
            _may_be_patched(type(value)) or type(value) is types.SimpleNamespace
        ):
            yield path, value


def _distinctness(paths: dict[str, Any]) -> Iterator[Test]:
    """Dynamo checks that one object is still one, but not that two are still two."""
    kinds: dict[type, dict[int, str]] = collections.defaultdict(dict)
    for path, value in _mutable(paths):
        kinds[type(value)].setdefault(id(value), path)
    for objects in kinds.values():
        if len(objects) > 1:
            yield f"len({{{{{'id({}), ' * len(objects)}}}}})", tuple(objects.values())


def _class_constants(paths: dict[str, Any], names: set[str]) -> Iterator[Test]:
    """Some releases of Dynamo do not guard a number or a string that is read from a class."""
    for path, kind in paths.items():
        bases = filter(_may_be_patched, kind.__mro__) if isinstance(kind, type) else ()
        members = (item for base in bases for item in vars(base).items())
        for name in {name for name, member in members if name in names and type(member) in ATOMS}:
            yield f"repr({{}}.{name})", (path,)


def _absences(paths: dict[str, Any]) -> Iterator[Test]:
    """An `except` clause may have learnt that an attribute or a key is missing."""
    for path, value in _mutable(paths):
        if isinstance(value, dict):
            yield "len({})", (path,)
        elif hasattr(value, "__dict__"):
            yield "len(vars({}))", (path,)


def _probes(paths: dict[str, Any], probed: set[str]) -> Iterator[Test]:
    """`getattr` or `hasattr` may have learnt that a Python module or a function lacks a name, as `__getattr__` does
    of an instance.
    """
    for path, value in paths.items():
        if type(value) in (types.ModuleType, types.FunctionType) and _is_users(value):
            yield from ((f"{literal(name)} in vars({{}})", (path,)) for name in probed)
        elif _is_users(inspect.getattr_static(type(value), "__getattr__", None)):
            yield "len(vars({}))", (path,)


def _signs_and_settings(paths: dict[str, Any]) -> Iterator[Test]:
    for path, value in paths.items():
        if type(value) is float and value == 0:
            yield "copysign_(1, {})", (path,)
        elif isinstance(value, type) and path.endswith(".__self__"):
            yield "id({})", (path,)
        elif value is os.getenv or value is os.environ:
            yield "environ_._data.copy()", ()
        elif type(value) is abc.ABCMeta and _is_users(value):  # a class may be registered with it later
            yield "abc_token_()", ()


# What Dynamo models wrongly


def _is_users(value: Any) -> bool:
    """Installed packages are written with Dynamo's ways in mind, and use these idioms harmlessly."""
    if isinstance(value, types.ModuleType):
        is_built_in = value.__name__.partition(".")[0] in (*sys.builtin_module_names, "torch")
        file = "<frozen" if is_built_in else vars(value).get("__file__") or ""
    elif isinstance(value, type):
        file = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
    else:
        file = getattr(getattr(value, "__code__", None), "co_filename", "<frozen")
    return _is_users_file(file)


def _is_users_file(file: str) -> bool:
    return not ("-packages" in file or file.startswith((_STANDARD_LIBRARY, "<frozen")))


def _misread(value: Any, names: set[str]) -> str | None:
    """`names` has the globals and attributes that the frame's code names."""
    kind = type(value)
    for member in _members(value, names):
        if type(member) is _CACHED and _is_users(member.__wrapped__) and not _is_pure(member.__wrapped__):
            return f"the cache of {member.__wrapped__.__qualname__}"
    if kind is collections.deque and value.maxlen is not None:
        return "a deque that drops its oldest items"
    if kind is collections.OrderedDict and value and "move_to_end" in names:
        return "move_to_end"
    if isinstance(value, random.Random) and value is not random.random.__self__:  # type: ignore[attr-defined]
        return "a generator of Python's random numbers"
    if value is globals:
        return "globals()"
    if kind is dict and any(type(key) is torch.Tensor for key in value):
        return "a dict whose keys are tensors"
    if isinstance(value, dict) and _is_users(kind.__getitem__):
        return "a dict that computes its items"
    return None


def _miswritten() -> str | None:
    """After a write to a class, instances would go on seeing the old value. Some releases skip a property's setter."""
    for owner, name in torch_hooks.written_attributes():
        if isinstance(owner, type):
            return f"a write to {owner.__name__}.{name}"
        member = inspect.getattr_static(type(owner), name, None)
        if isinstance(member, property) or isinstance(getattr(type(member), "__set__", None), types.FunctionType):
            return f"the setter of {type(owner).__name__}.{name}"
    return None


def _uncaught(codes: list[types.CodeType]) -> str | None:
    """An error that depends on data comes from a graph as a whole, and so would pass an `except` clause by."""
    own = [code for code in codes if _is_users_file(code.co_filename)]
    catching = [code for code in own if bytecode.read(code).catches or "suppress" in code.co_names]
    if any("IndexError" in code.co_names for code in catching):
        return "an except clause for an index out of range"
    called = _FAIL_ON_DATA.intersection(name for code in torch_hooks.traced_code() for name in code.co_names)
    return f"a try statement around {min(called)}" if catching and called else None


def _members(value: Any, names: set[str]) -> list[Any]:
    """The value, and the members of its class that have these names."""
    bases = filter(_may_be_patched, type(value).__mro__)
    return [value, *(vars(base)[name] for base in bases for name in names.intersection(vars(base)))]


def _is_from_torch(value: Any) -> bool:
    return str(value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__).startswith("torch")


def _is_pure(function: Any) -> bool:
    """Dynamo ignores a cache and calls the function. That is the same if it makes plain values of its arguments."""
    try:
        state = State(function, (), {})
    except (Unproven, Untraceable):
        return False
    reached = [place.value for place in state.places if place.name]
    reads = any(type(value) in ATOMS or _is_from_torch(value) for value in reached)
    return not reads and len(state.found) <= 2 and function.__code__.co_varnames[:1] != ("self",)
