"""Takes a traced result apart into its tensors, and writes the code that puts a real one together."""

import enum
import types
from collections.abc import Callable
from typing import Any

import torch

from nvprims.capture.allowed import ATOMS
from nvprims.capture.guards import Source
from nvprims.capture.state import State
from prims.sizes.symint import SYMBOLIC_TYPES, from_torch
from refs.core.value import Untraceable

_CONSTANTS = (type, enum.Enum, types.ModuleType, types.BuiltinFunctionType)


def _rebuild(make: Callable, args: tuple, state: Any = None, items: Any = None, pairs: Any = None) -> Any:
    """Builds an object from the parts that the pickle protocol takes it into."""
    result = make(*args)
    if state is not None and hasattr(result, "__setstate__"):
        result.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(result).update(attributes)
        for name, value in slots.items():
            object.__setattr__(result, name, value)
    for item in items or ():
        result.append(item)
    for key, value in pairs or ():
        result[key] = value
    return result


class Result:
    """`lines` ends in a return statement, and expects `tensors[i]` in the variable `r{i}`."""

    def __init__(self, result: Any, source: Source, state: State, originals: dict[int, Any]) -> None:
        """`originals` has the caller's container for each copy that the function was given, by the copy's id."""
        self.tensors: list[torch.Tensor] = []
        self.lines: list[str] = []
        self._source, self._state, self._originals = source, state, originals
        self._seen: dict[int, tuple[str | None, Any]] = {}  # each object is held, so that its id stays its own
        self.lines.append(f"return {self._express(result)}")
        self._seen.clear()

    def _express(self, value: Any) -> str:
        value = self._originals.get(id(value), value)
        if isinstance(value, SYMBOLIC_TYPES):
            return f"({from_torch(value)!r})"
        if type(value) is torch.Size and any(isinstance(n, torch.SymInt) for n in value):
            return f"{self._source.constant(torch.Size)}({self._construct(list(value))})"
        closed = isinstance(value, types.FunctionType) and not value.__closure__
        if type(value) in ATOMS or isinstance(value, _CONSTANTS) or closed:
            return self._source.constant(value)
        if id(value) in self._seen:
            if (name := self._seen[id(value)][0]) is None:
                raise Untraceable("the result contains itself")
            return name
        if isinstance(value, torch.Tensor):
            name = f"r{len(self.tensors)}"
            self.tensors.append(value)
        elif id(value) in self._state.found:
            name = self._source.variable(self._state.found[id(value)])
        else:
            self._seen[id(value)] = None, value
            expression = self._construct(value)
            name = f"p{len(self.lines)}"
            self.lines.append(f"{name} = {expression}")
        self._seen[id(value)] = name, value
        return name

    def _construct(self, value: Any) -> str:
        if type(value) in (tuple, list):
            items = "".join(f"{self._express(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) is dict:
            return "{" + ", ".join(f"{self._express(key)}: {self._express(item)}" for key, item in value.items()) + "}"
        try:
            make, args, *rest = value.__reduce_ex__(4)
        except Exception as failure:
            raise Untraceable(f"the result has a {type(value).__name__}, which cannot be copied") from failure
        parts = [args, *rest[:1], *(None if part is None else list(part) for part in rest[1:3])]
        arguments = [self._source.constant(make), *map(self._express, parts)]
        return f"{self._source.constant(_rebuild)}({', '.join(arguments)})"
