"""What the templates share: a kernel while it is written, and the finished ones by the structure of their graph."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

import prims
from executors.cache import BoundedCache
from executors.cuda.kernel import Template as Statements
from executors.cuda.parameters import Parameters
from executors.cuda.scope import Writer
from executors.cuda.source import KernelSource, complete
from executors.lowering.index import ZERO, Axis, Index, coordinates
from executors.lowering.terms import Op, Term
from executors.lowering.values import Lowering, Point, Rule, address
from executors.passes.precision import CASTS
from executors.products.fetches import GIVEN, WIDEST, Fetches, Unpacker
from executors.scheduling.schedule import Schedule
from executors.target import Properties
from prims.fingerprint import structure
from prims.graph import INPUT, Graph, Node
from prims.layout import span
from prims.prim import Kind
from prims.sizes import ceil_div

WARP = 32
_REMEMBERED = 256  # kernels
_NARROW_INDEX = 2**30  # elements of a buffer that 32-bit indices reach, with room for the sums on the way


class Declined(Exception):
    """The template cannot compute this graph, or would be slower than the library."""


@dataclass(frozen=True)
class Grid:
    """How a kernel is launched, and in words how it divides its work."""

    blocks: int
    warps: int
    cluster: int
    blocks_per_sm: int  # that must fit, which bounds the registers
    description: str


@dataclass(frozen=True, eq=False)
class GeneratedKernel:
    """The source of each pointer parameter is a position among the inputs of `graph`, followed by its outputs."""

    graph: Graph
    source: KernelSource
    grid: Grid

    def __repr__(self) -> str:
        return repr(self.source.code.name)


class Inputs(NamedTuple):
    """What is known of a graph's inputs, by their positions."""

    misaligned: tuple[int, ...]  # no wide access may read them
    at_rest: tuple[int, ...]  # no kernel that may still be running writes them


class _Lowering(Lowering):
    def __init__(self, inputs: Collection[Node], device: torch.device) -> None:
        super().__init__(inputs.__contains__, device)
        self.supplied: dict[Node, Term] = {}  # nodes that are only needed at the one element which the template has
        self.stored_in: dict[Node, Node] = {}  # nodes that the kernel first stores in an input, and then reads there

    def term(self, op: str, dtype: torch.dtype, *args: Term, index: Index | None = None, **details: Any) -> Term:
        """Loads of one address are one term, whatever bounds were promised on the way to it."""
        if op == Op.LOAD and index is not None:
            index = index.replace({})
        return super().term(op, dtype, *args, index=index, **details)

    def _read(self, node: Node, point: Point, mask: Term | None) -> Rule:
        if node in self.supplied:
            return self.supplied[node]
        if node.root in self.stored_in:
            return self.term(
                Op.LOAD, node.dtype, detail=self.stored_in[node.root], index=address(node, point), mask=mask
            )
        root = node.root
        if root is not node and root.prim is not INPUT and node.prim is not prims.broadcast_in_dim:
            flat = address(node, point).replace({})  # without promised bounds, a split into groups cancels again
            if flat.is_affine and flat.low >= 0 and flat.high < root.numel:
                return (yield root, coordinates(flat, root.shape, root.spec.strides), mask)
        return (yield from super()._read(node, point, mask))

    def _unroll(self, node: Node, point: Point, mask: Term | None) -> Rule:
        raise Declined("it needs a reduction that the kernel does not hold")


def has_tensor_cores(dtype: torch.dtype, properties: Properties) -> bool:
    return properties.capability >= ((7, 5) if dtype is torch.float16 else (8, 0))


def variable(name: str, extent: int) -> Index:
    """The C++ variable of that name, which the template defines and keeps below `extent`."""
    return Axis(name, extent).index if extent > 1 else ZERO


class Draft:
    """A kernel for `graph` that is being written."""

    def __init__(self, graph: Graph, inputs: Inputs, properties: Properties) -> None:
        self.graph, self.properties = graph, properties
        misaligned, self.at_rest = ({graph.inputs[position] for position in positions} for positions in inputs)
        self.device = graph.outputs[0].spec.device
        extents = (span(node.shape, node.spec.strides) for node in graph.nodes if hasattr(node.spec, "shape"))
        self.writer = Writer(
            Parameters("int" if max(extents) < _NARROW_INDEX else "long long"),
            {*graph.outputs, *(update.target for update in graph.updates)},
            frozenset(),
            lambda buffer: 1 if buffer in misaligned else WIDEST // buffer.dtype.itemsize,
        )
        self.lowering = _Lowering(set(graph.inputs), self.device)
        self.overlaps = properties.capability >= (9, 0)  # whether it may start while the kernel before it runs
        self.line, self.block, self.loop = self.writer.line, self.writer.block, self.writer.loop
        self.shared_bytes = 0
        self._placed = 0

    def scope(self) -> Unpacker:
        return Unpacker(self.writer)

    def given(self, name: str, dtype: torch.dtype = torch.float32) -> Term:
        """A term that stands for a C++ variable of the template's. A scope that uses it must name it."""
        return self.lowering.term(GIVEN, dtype, detail=name)

    def fetches(self, terms: Iterable[Term], slots: int = 1, once: bool = False) -> Fetches:
        return Fetches(self.writer, terms, self.at_rest, slots, once)

    def define(self, **values: str) -> None:
        self.line(f"const Index {', '.join(f'{name} = {value}' for name, value in values.items())};")

    def shared(self, type: str, name: str, nbytes: int) -> None:
        """Declares an array in shared memory."""
        self.line(f"{type}* const {name} = ({type}*)(shared + {self._placed});")
        self._placed += ceil_div(nbytes, WIDEST) * WIDEST
        self.shared_bytes = max(self.shared_bytes, self._placed)

    @contextmanager
    def branch(self, opening: str) -> Iterator[None]:
        """A block of the grid takes one branch only, so all branches use the same shared memory."""
        self._placed = 0
        with self.block(opening):
            yield

    @contextmanager
    def only_if(self, *conditions: str | None) -> Iterator[None]:
        """A block under those conditions that are not None."""
        needed = [condition for condition in conditions if condition]
        with self.block(f"if ({' && '.join(needed)})" if needed else ""):
            yield

    def finish(self, grid: Grid) -> GeneratedKernel:
        writer, graph = self.writer, self.graph
        if self.shared_bytes > self.properties.shared_per_block:
            raise Declined("it needs too much shared memory")
        if max(writer.reaches, default=0) >= 2**31 and writer.parameters.index_type == "int":
            raise Declined("its indices overflow")
        text, headers = "\n".join(writer.lines), frozenset({*writer.headers, "fragments"})
        statements = Statements(text, writer.parameters, writer.custom, grid.blocks, self.shared_bytes, headers)
        schedule = Schedule(threads_x=WARP * grid.warps, cluster=grid.cluster, blocks_per_sm=grid.blocks_per_sm)
        source = complete(_name(graph), schedule, [statements])
        code = replace(source.code, overlaps=self.overlaps)
        positions = {node: position for position, node in enumerate((*graph.inputs, *graph.outputs))}
        parameters = [p._replace(source=positions[p.source]) if p.kind == "pointer" else p for p in source.parameters]
        return GeneratedKernel(graph, replace(source, code=code, parameters=parameters), grid)


def _name(graph: Graph) -> str:
    """After the operators that it fuses. Nothing but letters and digits of their names gets through."""
    calls = [node for node in graph.nodes if node.prim.kind is Kind.LIBRARY]
    work = [node for node in graph.nodes if node.prim.kind in (Kind.ELEMENTWISE, Kind.REDUCTION)]
    names = [node.origin.name for node in work if node.origin and node.prim not in CASTS]
    names = ["attention" if call.prim is prims.attention else str(call.args[0]) for call in calls] + names
    words = (re.sub("[^a-z0-9]+", "_", name.lower().removeprefix("aten.").split(".")[0]).strip("_") for name in names)
    return "_".join(["fused", *list(dict.fromkeys(filter(None, words)))[:6]])[:96]


Template = Callable[[Draft], Grid]
_written = BoundedCache(_REMEMBERED)  # each kernel in a tuple, with None where the template declined


def write_once(template: Template, graph: Graph, inputs: Inputs, properties: Properties) -> GeneratedKernel | None:
    """The kernel for this graph, or None if the template declines."""
    nodes = [node for node in graph.nodes if node.prim is not INPUT]
    origins = [node.origin for node in nodes if node.prim.kind is Kind.REDUCTION]
    key = (
        *(template, inputs, properties, _name(graph)),
        tuple(structure(nodes, graph.inputs)),
        tuple(node.prim for node in nodes),  # users' prims may share a name
        tuple(map(origins.index, origins)),  # which reductions come from one call
        tuple(nodes.index(node) for node in (*graph.outputs, *(value for _, value in graph.updates))),
    )
    (kernel,) = _written.get(key) or _written.store(key, (_write(template, Draft(graph, inputs, properties)),))
    return kernel and replace(kernel, graph=graph)


def _write(template: Template, draft: Draft) -> GeneratedKernel | None:
    try:
        return draft.finish(template(draft))
    except Declined:
        return None
