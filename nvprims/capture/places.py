"""Places that a call can reach, each with the tests that keep a trace valid."""

from typing import Any

import torch

CONSTANT = ""  # the step of a place that is an object itself, and not a way to one


class Unproven(Exception):
    """The quick path cannot show what the call reads and writes. The message says what is in the way."""


class NotYet(Unproven):
    """A lazy module has yet to make its parameters, which one eager call will do."""


class Place:
    """`step` is the expression for `value`, with `{}` for the parent's."""

    __slots__ = ("parent", "step", "value", "name", "argument", "exposed", "twin", "tests")

    def __init__(self, parent: "Place | None", step: str, value: Any, name: str = "") -> None:
        self.parent, self.step, self.value = parent, step, value
        self.name: str = name or (parent.name if parent else "")  # the variable or attribute that code knows it by
        self.argument: bool = parent.argument if parent else step in ("args", "kwargs")
        self.exposed: bool = parent.exposed if parent else True  # whether the user's code can get hold of it
        self.twin: Place | None = None  # an earlier place with the same object
        self.tests: list[tuple[str, Any]] = []  # true of the value `{0}`, given the constant `{1}`

    def __str__(self) -> str:
        """As a user would know it, such as `'scale'` or `args[1]`."""
        if self.name:
            return repr(self.name)
        return self.step.format(self.parent) if self.parent else self.step

    def require(self, test: str, constant: Any = None) -> None:
        self.tests.append((test, constant))

    def require_same(self) -> None:
        if self.step != CONSTANT:
            self.require("{0} is {1}", self.value)

    def require_equal(self) -> None:
        """For an atom. `1`, `1.0` and `True` differ, as do `0.0` and `-0.0`, and NaN equals itself."""
        value, kind = self.value, type(self.value)
        if self.step == CONSTANT or value is None or kind in (bool, torch.dtype):
            self.require_same()
        elif kind is int:
            self.require("type({0}) is int and {0} == {1}", value)
        elif kind is complex or (kind is float and (value != value or value == 0)):
            self.require("{0} is {1} or type({0}) is type({1}) and repr({0}) == repr({1})", value)
        else:
            self.require("{0} is {1} or type({0}) is type({1}) and {0} == {1}", value)

    def require_same_ints(self) -> None:
        """For a tuple. A convolution has four, and they are nearly always the very same objects."""
        types = " and ".join(f"type({{0}}[{i}]) is int" for i in range(len(self.value)))
        alike = f"type({{0}}) is tuple and len({{0}}) == {len(self.value)} and {types} and {{0}} == {{1}}"
        self.require(f"{{0}} is {{1}} or {alike}", self.value)


def literal(key: Any) -> str:
    """A string or a number as it is written in a step or a test."""
    return repr(key).replace("{", "{{").replace("}", "}}")


def constant(value: Any, name: str = "") -> Place:
    return Place(None, CONSTANT, value, name)
