"""Plain data for records that hold graphs. Nodes, specs and origins are shared, so each is written once, in a table."""

from typing import Any, NamedTuple

import torch

from executors.driver import plain_data
from executors.launching.launcher import find_operator
from prims.graph import Node, Origin, ancestors
from prims.prim import PRIMS, Prim, Spec
from prims.sizes import Size, Symbols, larger, smaller
from prims.sizes.polynomial import Atom
from prims.sizes.size import Real, floor_divide, real
from prims.sizes.symint import SYMBOLIC_TYPES, from_torch, to_torch
from refs.torch_hooks import OpOverload

_ATOM_FUNCTIONS = (None, floor_divide, smaller, larger)
_LARGEST_CONSTANT = 4096  # elements


class Tagged(NamedTuple):
    """Stands for a value that is not plain data. `_Reader` has a method of the name `tag`, which takes the `parts`."""

    tag: str
    parts: tuple


class _Writer:
    def __init__(self) -> None:
        self.nodes: set[Node] = set()
        self.specs: dict[str, tuple[int, tuple]] = {}  # by text, since comparing symbolic sizes would guard
        self.origins: dict[Origin, int] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind is Node:
            self.nodes.add(value)
            return Tagged("node", (value.number,))
        if kind is Spec:
            return Tagged("spec", self.specs.setdefault(repr(value), (len(self.specs), tuple(value)))[:1])
        if kind is Origin:
            return Tagged("origin", (self.origins.setdefault(value, len(self.origins)),))
        if kind is Prim:
            return Tagged("prim", (value.name,))
        if kind is OpOverload:
            return Tagged("operator", (str(value),))
        if kind is Size:
            return Tagged("size", tuple(value.terms.items()))
        if kind is Atom:
            function = _ATOM_FUNCTIONS.index(value.function)
            return Tagged("atom", (value.name, value.value, value.low, value.high, function, value.operands))
        if kind is Real:
            return Tagged("real", (value.form, *value.operands))
        if kind in SYMBOLIC_TYPES:
            return Tagged("torch_number", (from_torch(value),))
        if kind is torch.Size:
            return tuple(value)
        if kind is torch.Tensor and value.numel() <= _LARGEST_CONSTANT and value.is_contiguous():
            return Tagged("tensor", (value.tolist(), tuple(value.shape), value.dtype, value.device))
        return value


class _Reader:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.specs: list[Spec] = []
        self.origins: list[Origin] = []
        self.nodes: dict[int, Node] = {}

    def __call__(self, value: Any) -> Any:
        return getattr(self, f"read_{value.tag}")(*value.parts) if type(value) is Tagged else value

    def read_new_node(self, number: int, prim: Prim, args: tuple, spec: Any, origin: Origin | None) -> None:
        self.nodes[number] = Node(prim, args, spec, origin)

    def read_node(self, number: int) -> Node:
        return self.nodes[number]

    def read_spec(self, number: int) -> Spec:
        return self.specs[number]

    def read_origin(self, number: int) -> Origin:
        return self.origins[number]

    def read_size(self, *terms: tuple) -> Size:
        return Size(self.symbols, dict(terms))

    def read_atom(self, name: str, value: int, low: float, high: float, function: int, operands: tuple) -> Atom:
        ((atom,),) = self.symbols.intern(Atom(name, value, low, high, _ATOM_FUNCTIONS[function], operands)).terms
        atom.low, atom.high = low, high
        return atom

    def read_tensor(self, values: Any, shape: tuple, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=device).view(shape)

    read_prim, read_operator = staticmethod(PRIMS.__getitem__), staticmethod(find_operator)
    read_real, read_torch_number = staticmethod(real), staticmethod(to_torch)


def dumps(record: Any) -> bytes:
    """Raises `TypeError` for what has no place in plain data, such as a Python function."""
    writer = _Writer()
    body = plain_data.dumps(record, writer)
    nodes = [Tagged("new_node", (n.number, n.prim, n.args, n.spec, n.origin)) for n in ancestors(writer.nodes)]
    table = plain_data.dumps(nodes, writer)
    origins = [(origin.name, origin.location) for origin in writer.origins]
    shared = plain_data.dumps(([fields for _, fields in writer.specs.values()], origins), writer)
    return b"".join(len(part).to_bytes(8, "little") + part for part in (shared, table, body))


def loads(data: bytes, symbols: Symbols) -> Any:
    """Its sizes are made of `symbols`, which must have the values that the written ones had."""
    reader, parts = _Reader(symbols), []
    while data:
        end = 8 + int.from_bytes(data[:8], "little")
        parts.append(data[8:end])
        data = data[end:]
    shared, table, body = parts
    specs, origins = plain_data.loads(shared, reader)
    reader.specs, reader.origins = [Spec(*fields) for fields in specs], [Origin(*fields) for fields in origins]
    plain_data.loads(table, reader)
    return plain_data.loads(body, reader)
