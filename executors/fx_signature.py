"""Describes a call by all that its trace may depend on: its arguments, and what the function can reach.

A description holds no tensor. Two calls with equal descriptions list their tensors in the same order.
"""

import functools
import types
from collections.abc import Hashable
from typing import Any

import torch

from prims.prim import Spec
from refs.core.value import Untraceable
from refs.tracing.recorder import is_plain

_MOST_OBJECTS = 100_000
_BY_VALUE = (int, str, bytes, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_BY_IDENTITY = (type, types.ModuleType, types.BuiltinFunctionType)


def describe(fn: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Hashable, list[torch.Tensor]]:
    """The description, and each distinct tensor that the call can reach."""
    key: list[Any] = [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()]
    key += [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    key += [torch.get_default_device(), torch.cuda.is_initialized() and torch.cuda.current_device()]
    tensors: list[torch.Tensor] = []
    seen: dict[int, tuple[int, Any]] = {}  # which keeps each object alive, so that no id is reused
    stack = [kwargs, args, fn]
    while stack:
        item = stack.pop()
        if isinstance(item, (float, complex)):
            key.append((type(item), repr(item)))  # which tells -0.0 from 0.0, and equals itself for NaN
        elif isinstance(item, _BY_VALUE + _BY_IDENTITY):
            key.append((type(item), item))
        elif id(item) in seen:
            key.append(seen[id(item)][0])
        elif len(seen) > _MOST_OBJECTS:
            raise Untraceable(f"the function can reach more than {_MOST_OBJECTS} objects")
        else:
            seen[id(item)] = len(seen), item
            if isinstance(item, torch.Tensor):
                tensors.append(item)
            else:
                label, parts = _open(item)
                key.append((label, len(parts)))
                stack += reversed(parts)
    return (*key, *_describe_tensors(tensors)), tensors


def _describe_tensors(tensors: list[torch.Tensor]) -> list[Hashable]:
    if not all(map(is_plain, tensors)):
        raise Untraceable("the function can reach a tensor that is not plain dense memory")
    storages = [tensor.untyped_storage() for tensor in tensors]
    first: dict[int, int] = {}
    return [
        (Spec.of(a), a.requires_grad, a.is_leaf, a.data_ptr() % 16, memory.nbytes(), first.setdefault(id(memory), i))
        for i, (a, memory) in enumerate(zip(tensors, storages))
    ]


def _open(item: Any) -> tuple[Any, list[Any]]:
    """What kind of object this is, and the objects that it leads to."""
    if isinstance(item, (tuple, list, set, frozenset)):
        return type(item), list(item)
    if isinstance(item, dict):
        return type(item), [*item, *item.values()]
    if isinstance(item, types.MethodType):
        return types.MethodType, [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return functools.partial, [item.func, item.args, item.keywords]
    if isinstance(item, types.FunctionType):
        return item.__code__, _captured(item)
    if isinstance(item, torch.fx.Graph):
        return torch.fx.Graph, []  # its module has the code that runs
    if callable(item) and type(item).__module__.startswith("torch.") and not isinstance(item, torch.nn.Module):
        return item, []  # an operator
    if hasattr(item, "__dict__"):
        return type(item), [vars(item), getattr(type(item), "forward", None)]
    if isinstance(item, slice):
        return slice, [item.start, item.stop, item.step]
    if not isinstance(item, Hashable):
        raise Untraceable(f"the function can reach a {type(item).__name__}, in which a change would go unseen")
    return (type(item), item), []


def _captured(function: types.FunctionType) -> list[Any]:
    found: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        found += [] if cell == types.CellType() else [cell.cell_contents]
    if not (function.__module__ or "").startswith(("torch.", "nvprims.", "refs.", "prims.")):
        found += [function.__globals__.get(name) for name in _names(function.__code__)]
    return found


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = [name for const in code.co_consts if isinstance(const, types.CodeType) for name in _names(const)]
    return (*code.co_names, *inner)
