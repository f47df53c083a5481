"""Records as compressed JSON. Reading makes only tuples, lists, dicts, torch's constants and our own record types.

A tuple is a JSON array. All else that JSON lacks is an object with one key, which names its type.
"""

import dataclasses
import json
import sys
import zlib
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch

_OURS = ("prims.", "refs.", "executors.", "nvprims.")
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def _same(value: Any) -> Any:
    return value


def dumps(record: Any, convert: Callable[[Any], Any] = _same) -> bytes:
    """Raises `TypeError` for what is not plain data, unless `convert` makes a record of it."""
    texts: dict[str, int] = {}  # each is stored once, as many launches share a source

    def encode(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float):
            return value
        if kind is str:
            return str(texts.setdefault(value, len(texts)))
        if kind is tuple or type(value := convert(value)) is tuple:
            return [encode(item) for item in value]
        name, parts = _parts(value)
        return {name: [encode(part) for part in parts]}

    encoded = encode(record)
    return zlib.compress(json.dumps([list(texts), encoded]).encode(), 1)


def loads(data: bytes, restore: Callable[[Any], Any] = _same) -> Any:
    """`restore` undoes what `convert` did."""
    texts, encoded = json.loads(zlib.decompress(data))

    def decode(value: Any) -> Any:
        if type(value) is str:
            return texts[int(value)]
        if type(value) is list:
            return tuple([decode(item) for item in value])
        if type(value) is dict:
            ((name, parts),) = value.items()
            return restore(_whole(name, decode(parts)))
        return value

    return decode(encoded)


def _parts(value: Any) -> tuple[str, Any]:
    kind = type(value)
    if kind in (list, dict):
        return kind.__name__, value.items() if kind is dict else value
    if kind is complex:
        return "complex", (value.real, value.imag)
    if kind is torch.device or kind in _TORCH_CONSTANTS:
        return "device" if kind is torch.device else "torch", [str(value).removeprefix("torch.")]
    if kind.__module__.startswith(_OURS):
        name = f"{kind.__module__}:{kind.__name__}"
        if isinstance(value, Enum):
            return name, [value.value]
        if isinstance(value, tuple):
            return name, value
        if dataclasses.is_dataclass(value):
            return name, [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
    raise TypeError(f"a {kind.__name__} is not plain data")


def _whole(name: str, parts: tuple) -> Any:
    if name in ("list", "dict"):
        return list(parts) if name == "list" else dict(parts)
    if name == "complex":
        return complex(*parts)
    if name in ("device", "torch"):
        return torch.device(*parts) if name == "device" else getattr(torch, *parts)
    module, _, kind_name = name.partition(":")
    kind = getattr(sys.modules[module], kind_name) if module.startswith(_OURS) else None
    if not (isinstance(kind, type) and (issubclass(kind, (tuple, Enum)) or dataclasses.is_dataclass(kind))):
        raise TypeError(f"{name} is not one of our record types")
    return kind(*parts)
