"""Covers the Python state that Dynamo's guards miss, so that `jit` is right where `torch.compile` may not be.

Dynamo shows each frame's guards before it keeps them. The classes among their values are watched from then on. A frame
that uses something which Dynamo models wrongly is refused, so Python runs it, and Dynamo goes on with what it calls.
"""

import collections
import enum
import functools
import random
import sysconfig
import types
from collections.abc import Sequence
from typing import Any

import torch

from nvprims import torch_hooks
from nvprims.capture import bytecode
from nvprims.capture.allowed import ATOMS
from nvprims.capture.places import Unproven
from nvprims.capture.state import State
from refs.core.value import Untraceable

_CACHED = type(functools.cache(len))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class BlindSpots:
    def __init__(self) -> None:
        self._classes: dict[type, tuple[Any, int, Any]] = {}  # each one's members, their number, and the methods
        self.refused = ""  # why the latest frame was refused

    def classes_changed(self) -> bool:
        for members, count, methods in tuple(self._classes.values()):
            if len(members) != count or not methods <= members.items():
                return True
        return False

    def review(self, guards: Sequence[Any]) -> list[bool]:
        """Dynamo's `guard_filter_fn`. It keeps every guard."""
        values = list({id(guard.value): guard.value for guard in guards if guard.has_value}.values())
        if reason := next(filter(None, map(_misread, values)), None) or _identity_test(values):
            self.refused = f"Dynamo does not follow {reason}"
            torch_hooks.skip_frame(self.refused)
        for value in values:
            for base in (value if isinstance(value, type) else type(value)).__mro__:
                if base not in self._classes and _may_be_patched(base):
                    methods = {name: member for name, member in vars(base).items() if hasattr(type(member), "__get__")}
                    self._classes[base] = vars(base), len(vars(base)), methods.items()
        return [True] * len(guards)


def _may_be_patched(kind: type) -> bool:
    if issubclass(kind, torch.fx.GraphModule):  # editing its graph replaces its `forward`
        return "forward" in vars(kind)
    in_python = kind.__flags__ & 512 and not issubclass(kind, torch.Tensor)
    return bool(in_python) and str(kind.__module__).partition(".")[0] not in (
        "torch",
        "nvprims",
        "typing",
        "abc",
        "enum",
    )


def _is_users(function: Any) -> bool:
    """Installed packages are written with Dynamo's ways in mind, and use these idioms harmlessly."""
    code = getattr(function, "__code__", function)
    return isinstance(code, types.CodeType) and not (
        "-packages" in code.co_filename or code.co_filename.startswith((_STANDARD_LIBRARY, "<frozen"))
    )


def _misread(value: Any) -> str | None:
    kind = type(value)
    if kind is _CACHED and _is_users(value.__wrapped__) and _reads_state(value.__wrapped__):
        return f"the cache of {value.__wrapped__.__qualname__}"
    if kind is collections.deque and value.maxlen is not None:
        return "a deque that drops its oldest items"
    if isinstance(value, random.Random) and value is not random.random.__self__:  # type: ignore[attr-defined]
        return "a generator of Python's random numbers"
    if value is globals:
        return "globals()"
    if kind is dict and any(type(key) is torch.Tensor for key in value):
        return "a dict whose keys are tensors"
    if isinstance(value, dict) and _is_users(kind.__getitem__):
        return "a dict that computes its items"
    return None


def _reads_state(function: Any) -> bool:
    """Dynamo ignores a cache and calls the function, which is the same only if it depends on its arguments alone."""
    try:
        state = State(function, (), {})
    except (Unproven, Untraceable):
        return True
    captures = any(type(place.value) in ATOMS and place.name for place in state.places)
    return captures or len(state.found) > 2 or function.__code__.co_varnames[:1] == ("self",)


def _identity_test(values: list[Any]) -> str | None:
    """Dynamo does not notice when two objects that were distinct have become one."""
    instances = [value for value in values if not isinstance(value, (type, enum.Enum)) and _may_be_patched(type(value))]
    if len(set(map(type, instances))) < len(instances):
        for code in filter(_is_users, torch_hooks.traced_code()):
            if bytecode.read(code).tests_identity:
                return f"a test with `is` in {code.co_name}"
    return None
