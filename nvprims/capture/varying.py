"""Chooses which sizes of a call are symbolic, and says where each call has their values."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from nvprims import torch_hooks
from nvprims.capture.places import CONSTANT, Place, Unproven
from nvprims.capture.state import State
from prims.prim import Spec
from prims.sizes import Size, Symbols, hint, is_symbolic
from prims.sizes.symbols import LEAST, MOST
from prims.sizes.symint import to_torch

Path = tuple[str, ...]


class Varying(NamedTuple):
    """The dims of one tensor whose sizes vary, and those whose strides do."""

    sizes: set[int]
    strides: set[int]


class History:
    """The layouts that a function's traces have met, by the path to each tensor."""

    def __init__(self) -> None:
        self.failure = ""  # why the function cannot be traced with symbolic sizes, if that has turned out
        self._first: dict[tuple[Path, int], Spec] = {}
        self._varying: dict[tuple[Path, int], Varying] = defaultdict(lambda: Varying(set(), set()))

    def note(self, path: Path, tensor: torch.Tensor) -> Varying:
        key, now = (path, tensor.ndim), Spec.of(tensor)
        first, varying = self._first.setdefault(key, now), self._varying[key]
        varying.sizes.update(dim for dim, n in enumerate(now.shape) if n != first.shape[dim])
        varying.strides.update(dim for dim, n in enumerate(now.strides) if n != first.strides[dim])
        return varying


def _path(place: Place | None) -> Path:
    if place is None:
        return ()
    return (*_path(place.parent), str(id(place.value)) if place.step == CONSTANT else place.step)


def _with_paths(path: Path, example: Any) -> Iterator[tuple[Path, Any]]:
    """An argument may be a tuple, such as the indices that `torch.where(mask)` gives."""
    yield path, example
    for i, item in enumerate(example if isinstance(example, (tuple, list)) else ()):
        yield from _with_paths((*path, f"{{}}[{i}]"), item)


class Origin(NamedTuple):
    """Where a symbol's value is read: `step` is Python for it, with `{}` for the place."""

    place: Place
    step: str

    def __str__(self) -> str:
        return self.step.format(self.place)


class SymbolicSizes:
    """The symbols of one trace. Without any, the trace is for plain sizes."""

    def __init__(self) -> None:
        self.symbols = Symbols()
        self.origins: list[Origin] = []  # for each symbol
        self.specs: dict[int, Spec] = {}  # of the tensors that have symbolic sizes, by id
        self.integers: dict[int, tuple[Place, Size]] = {}  # the arguments that are symbolic, by position
        self._shared: dict[str, Size] = {}  # by Dynamo's name for a size

    def __bool__(self) -> bool:
        return bool(self.origins)

    @staticmethod
    def choose(state: State, history: History, dynamic: bool | None, examples: Sequence[Any]) -> "SymbolicSizes":
        """`examples` has Dynamo's for each positional argument, if Dynamo captured the function."""
        chosen = SymbolicSizes()
        if dynamic is False or history.failure:
            return chosen
        positions: dict[Path, int] = {("args", f"{{}}[{i}]"): i for i in range(len(examples))}
        by_path = dict(_with_paths(("args",), examples))
        for place in dict.fromkeys(state.places):
            value = place.value
            if type(value) is torch.Tensor and not place.twin:
                path = _path(place)
                everything = bool(dynamic) and place.argument and not examples
                chosen._add_tensor(place, history.note(path, value), by_path.get(path), everything)
            elif type(value) is int and examples and LEAST <= value <= MOST:
                position = positions.get(_path(place))
                if position is not None and isinstance(examples[position], torch.SymInt):
                    chosen.integers[position] = place, chosen._symbol(value, Origin(place, "{}"), examples[position])
        if chosen and state.tests_numbers:
            raise Unproven("its sizes vary, and it may ask whether one is an int, or use `is` on one")
        return chosen

    def _symbol(self, value: int, origin: Origin, example: Any) -> Size:
        name = torch_hooks.name_of_size(example) if isinstance(example, torch.SymInt) else ""
        if name in self._shared and self._shared[name].value == value:
            return self._shared[name]
        self.origins.append(origin)
        symbol = self.symbols.new(value)
        return self._shared.setdefault(name, symbol) if name and name not in self._shared else symbol

    def _add_tensor(self, place: Place, varying: Varying, example: Any, everything: bool) -> None:
        tensor = place.value
        like = example if isinstance(example, torch.Tensor) and example.ndim == tensor.ndim else tensor
        marked = varying.sizes | torch_hooks.dims_marked_dynamic(tensor)
        shape: list[Any] = list(tensor.shape)
        for dim, n in enumerate(shape):
            if n >= LEAST and (everything or dim in marked or isinstance(like.shape[dim], torch.SymInt)):
                shape[dim] = self._symbol(n, Origin(place, f"{{}}.shape[{dim}]"), like.shape[dim])
        strides: list[Any] = list(tensor.stride())
        spans: dict[int, Any] = {}  # how far each finer dim reaches, by the present value of that
        for dim in sorted(range(tensor.ndim), key=lambda dim: (strides[dim], hint(shape[dim]) > 1)):
            stride = strides[dim]
            if stride in spans:
                strides[dim] = spans[stride]
            elif stride >= LEAST and (dim in varying.strides or isinstance(like.stride(dim), torch.SymInt)):
                strides[dim] = self._symbol(stride, Origin(place, f"{{}}.stride({dim})"), None)
            if stride and hint(shape[dim]) > 1:
                spans[stride * hint(shape[dim])] = strides[dim] * shape[dim]
        if is_symbolic((shape, strides)):
            self.specs[id(tensor)] = Spec.of(tensor)._replace(shape=tuple(shape), strides=tuple(strides))

    def arguments(self, args: tuple) -> tuple:
        """What the traced function is given."""
        return tuple([to_torch(self.integers[i][1]) if i in self.integers else a for i, a in enumerate(args)])

    def is_general(self) -> bool:
        """Whether the trace holds for other values of any symbol."""
        return any(is_symbolic(self.symbols.simplified(size)) for size in self.symbols.sizes)
