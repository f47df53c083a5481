"""A kernel's parameter struct: what goes in it, and how the launcher packs it.

Floats and symbolic sizes are parameters. A plain size is a literal, unless the jobs of one launch differ in it.
"""

import ctypes
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from executors.cuda.expressions import NARROW, REGISTER, STORAGE
from executors.torch_hooks import outside_modes
from prims.elementwise import number
from prims.graph import Node
from prims.sizes import is_symbolic

_SIZE = re.compile("§([0-9]+)§")
_FORMATS = {
    "bool": "?", "signed char": "b", "unsigned char": "B", "short": "h", "unsigned short": "H", "int": "i",
    "unsigned": "I", "long long": "q", "unsigned long long": "Q", "float": "f", "double": "d",
}  # fmt: skip


class Parameter(NamedTuple):
    """`kind` says where the value comes from: a buffer's pointer, a host tensor's element, a seed, or a number."""

    name: str
    type: str
    format: str  # for the `struct` module
    kind: str
    source: Any


def as_dtype(value: Any, dtype: torch.dtype) -> Any:
    """A Python number, rounded or wrapped as that dtype holds it."""
    if dtype is torch.float64:
        return float(value)
    if dtype is torch.float32:
        return ctypes.c_float(value).value
    if type(value) in (int, bool) and value in (0, 1):
        return value
    with outside_modes():
        held = number(value, dtype, torch.device("cpu"))
        return (held.float() if dtype in NARROW else held).item()


@dataclass
class Parameters:
    index_type: str
    fields: list[Parameter] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    _names: dict[Any, str] = field(default_factory=dict)

    def _add(self, key: Any, prefix: str, type: str, format: str, kind: str, source: Any) -> str:
        if key not in self._names:
            name = f"{prefix}{sum(p.name.rstrip('0123456789') == prefix for p in self.fields)}"
            self.fields.append(Parameter(name, type, format, kind, source))
            self._names[key] = f"p.{name}"
        return self._names[key]

    def pointer(self, buffer: Node, written: bool) -> str:
        type = f"{'' if written else 'const '}{STORAGE[buffer.dtype]}*"
        return self._add(buffer, "out" if written else "in", type, "Q", "pointer", buffer)

    def host(self, buffer: Node, offset: int) -> str:
        type = REGISTER[buffer.dtype]
        return self._add((buffer, offset), "host", type, _FORMATS[type], "host", (buffer, offset))

    def seed(self, buffer: Node) -> str:
        return self._add((buffer, "seed"), "seed", "nv::Seed", "qqQ", "seed", buffer)

    def number(self, key: Any, value: Any, dtype: torch.dtype) -> str:
        return self._add(key, "c", REGISTER[dtype], _FORMATS[REGISTER[dtype]], "number", value)

    def count(self, name: str, value: int) -> str:
        """A size that is always a parameter, as a literal would gain nothing."""
        return self._add(name, name, self.index_type, _FORMATS[self.index_type], "number", value)

    def size(self, value: int) -> str:
        """For a plain size, a mark in the text, which `resolve` replaces."""
        if is_symbolic(value):
            return self._add(value, "size", self.index_type, _FORMATS[self.index_type], "number", value)
        self.sizes.append(value)
        return f"§{len(self.sizes) - 1}§"

    def resolve(self, text: str, varying: Sequence[bool]) -> tuple[str, list[Parameter]]:
        """The text with its sizes filled in, and the struct's fields in an order that needs no padding."""
        fields, suffix = list(self.fields), "" if self.index_type == "int" else "ll"

        def fill(mark: re.Match) -> str:
            slot = int(mark[1])
            if not varying[slot]:
                return f"{self.sizes[slot]}{suffix}"
            if all(known.name != f"n{slot}" for known in fields):
                fields.append(
                    Parameter(f"n{slot}", self.index_type, _FORMATS[self.index_type], "number", self.sizes[slot])
                )
            return f"p.n{slot}"

        text = _SIZE.sub(fill, text)
        return text, sorted(fields, key=lambda parameter: -_alignment(parameter))


def _alignment(parameter: Parameter) -> int:
    return {"q": 8, "d": 8, "i": 4, "f": 4, "h": 2}.get(parameter.format[0].lower(), 1)
