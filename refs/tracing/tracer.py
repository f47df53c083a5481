"""The context that records prims as a graph, and turns mutation into dataflow.

A traced value is a strided view of a `Storage`, whose content is a node. A write replaces that node, and each
view finds its elements again by its strides, so aliasing needs no rule for each view operation.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import prims
from prims.graph import INPUT, PICK, Graph, Node, Origin, Update
from prims.layout import is_dense, is_nested, span
from prims.prim import Kind, Prim, Spec, substitute
from prims.sizes import identical
from refs.core.value import Context, Number, Untraceable, Value


def is_dense_memory(tensor: torch.Tensor) -> bool:
    """Whether its `Spec` and its memory say all that there is to say about a tensor."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not special


class Storage:
    """`content` has the elements as they are now. Its first element lies at offset `start`."""

    __slots__ = ("content", "start", "inputs", "size", "writes", "frozen", "owner")

    def __init__(self, content: Node, size: int = 0) -> None:
        self.content, self.start = content, content.spec.offset
        self.inputs: list[Node] = []  # the graph's inputs that lie in it
        self.size = size  # in bytes, if it belongs to the caller
        self.writes: dict[Spec, None] = {}  # the views that were written, if it belongs to the caller
        self.frozen = False  # whether a call that we cannot see into has made a view of it
        self.owner: Storage | None = None  # the storage whose memory this one is, by such a call


class Traced(Value):
    __slots__ = ("storage", "cached", "cached_for")

    def __init__(self, node: Node, storage: Storage, spec: Spec | None = None) -> None:
        super().__init__(spec or node.spec)
        self.storage, self.cached = storage, node
        self.cached_for: Node | None = storage.content


class Tracer(Context):
    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self.tensors: list[torch.Tensor] = []  # the example for each input
        self.constants: list[int] = []  # the inputs whose tensors belong to the graph
        self.effects: list[Node] = []
        self.collectives: dict[bool, Node] = {}  # the result of the latest one, by whether it is in backward
        self.origin: Origin | None = None  # the torch call being traced
        self.pinned = False  # whether the graph holds only for these storage offsets and sizes
        self._storages: dict[int, Storage] = {}
        self._spare_numbers = itertools.count(-1, -1)
        self._known: dict[tuple[Prim, str], Node] = {}

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """For calls of whose results only the metadata is wanted."""
        effects, collectives = list(self.effects), dict(self.collectives)
        yield
        self.effects, self.collectives = effects, collectives

    def input(self, tensor: torch.Tensor, spec: Spec | None = None) -> Traced:
        """Adds an input, whose `spec` may have symbolic sizes. Inputs that share storage see each other's writes."""
        if not is_dense_memory(tensor):
            raise Untraceable("an input is a sparse, quantised, nested or lazily conjugated tensor")
        memory = tensor.untyped_storage()
        storage = self._storages.get(memory._cdata)
        number = storage.inputs[0].args[1] if storage else len(self._storages)
        node = Node(INPUT, (spec or Spec.of(tensor), number))
        if storage is None:
            storage = self._storages[memory._cdata] = Storage(node, memory.nbytes())
        storage.inputs.append(node)
        self.inputs.append(node)
        self.tensors.append(tensor)
        value = Traced(node, storage)
        if storage.writes:
            self._cover(storage)
            value.cached_for = None
        return value

    def placeholder(self, spec: Spec) -> Traced:
        """An input of which there is no example. It has its storage to itself, and the caller adds it to a graph."""
        node = Node(INPUT, (spec, next(self._spare_numbers)))
        return Traced(node, Storage(node))

    def constant(self, tensor: torch.Tensor) -> Traced:
        self.constants.append(len(self.inputs))
        return self.apply(prims.clone, (self.input(tensor), tensor.stride()))

    @property
    def mutated(self) -> list[int]:
        """The inputs whose storage is written. The graph then holds only while the same inputs share it."""
        written = {node for storage in self._storages.values() if storage.writes for node in storage.inputs}
        return [i for i, node in enumerate(self.inputs) if node in written]

    def node(self, value: Any) -> Node:
        """The node that has the value's elements as they are now."""
        storage = value.storage
        if value.cached_for is not storage.content:
            value.cached, value.cached_for = self._look(storage, value.spec), storage.content
        return value.cached

    def add(self, prim: Prim, args: tuple) -> Node:
        """The node for a prim on nodes. The same computation is recorded once."""
        if prim is prims.seed or (prim.kind in (Kind.LIBRARY, Kind.GRAPH) and prim is not PICK):
            return Node(prim, args, origin=self.origin)
        key = (prim, repr(args))  # the text tells 1 from 1.0 and True, and 0.0 from -0.0
        node = self._known.get(key)
        if node is None:
            node = self._known[key] = Node(prim, args, origin=self.origin)
        return node

    def apply(self, prim: Prim, args: tuple) -> Any:
        node = self.add(prim, substitute(args, Traced, self.node))
        if prim.kind is Kind.VIEW:
            base = args[0]
            spec = node.spec._replace(offset=base.spec.offset + node.spec.offset - node.operands[0].spec.offset)
            if prim is prims.as_strided:
                return self._strided_view(base, spec)
            return Traced(node, base.storage, spec)
        if isinstance(node.spec, Spec):
            return Traced(node, Storage(node))
        results = [self.add(PICK, (node, i)) if isinstance(leaf, Spec) else leaf for i, leaf in enumerate(node.spec)]
        values = tuple(Traced(leaf, Storage(leaf)) if isinstance(leaf, Node) else leaf for leaf in results)
        if prim is prims.reinterpret:
            if args[0].overloadpacket.__name__ in ("_conj", "_neg_view"):
                raise Untraceable("a lazily conjugated or negated view is made")
            self.alias(args[1][0], values[0])
        return values

    def alias(self, source: Any, view: Any) -> None:
        """Notes that these share memory in a way that strides do not describe."""
        self.freeze(source, view)
        view.storage.owner = source.storage.owner or source.storage

    def freeze(self, *values: Any) -> None:
        """Refuses every write to these values, before or after."""
        for value in values:
            if value.storage.writes:
                raise Untraceable("an argument is both updated in place and viewed as another dtype")
            value.storage.frozen = True

    def write(self, target: Any, source: Value) -> None:
        storage, spec = target.storage, target.spec
        if 0 in spec.shape:
            return
        if storage.frozen:
            raise Untraceable("a tensor is both updated in place and viewed as another dtype")
        if not is_nested(spec.shape, spec.strides):
            raise Untraceable("a tensor whose elements overlap is updated in place")
        if storage.inputs:
            if len(storage.inputs) > 1 or not is_nested(storage.content.shape, storage.content.spec.strides):
                self._cover(storage)
            storage.writes[spec] = None
        self._overwrite(storage, spec, self.node(source))

    def resize(self, target: Any, like: Value) -> None:
        if target.storage.inputs:
            raise Untraceable("an argument is resized by out=")
        fresh = self.apply(prims.full, (like.shape, 0, target.dtype, target.device))
        fresh = self.apply(prims.clone, (fresh, like.strides))
        target.describe(fresh.spec)
        target.storage, target.cached, target.cached_for = fresh.storage, fresh.cached, fresh.cached_for

    def item(self, value: Value) -> Number:
        raise Untraceable("a tensor's data is read, so what follows may depend on it")

    def storage_offset(self, value: Any) -> int:
        self.pinned |= bool(value.storage.inputs)
        return value.spec.offset

    def graph(self, outputs: Sequence[Any]) -> Graph:
        """The graph that computes `outputs` and makes all writes so far to the inputs."""
        owners: dict[Node, Storage] = {}
        own_content: dict[Storage, Node] = {}

        def output(value: Any) -> Node:
            storage = value.storage
            if storage.inputs:
                return self._in_input(storage, value.spec)
            base = storage.owner or storage
            if owners.setdefault(base.content, base) is base:
                return self.node(value)
            if base is not storage:
                raise Untraceable("two results are computed alike, and one of them is viewed as another dtype")
            if storage not in own_content:  # computed once for two tensors, which must not share memory
                own_content[storage] = Node(prims.clone, (storage.content, storage.content.spec.strides))
            return self._view(own_content[storage], value.spec, value.spec.offset - storage.start)

        updates = [
            Update(self._in_input(storage, spec), self._look(storage, spec))
            for storage in self._storages.values()
            for spec in self._regions(storage)
        ]
        return Graph(list(self.inputs), [output(value) for value in outputs], updates, list(self.effects))

    def _regions(self, storage: Storage) -> list[Spec]:
        """The views to write back: the whole input if that was written, else each written view."""
        whole = storage.inputs[0].spec
        return [whole] if whole in storage.writes and storage.content.shape == whole.shape else list(storage.writes)

    def _view(self, base: Node, spec: Spec, shift: int) -> Node:
        if identical((base.shape, base.spec.strides, shift), (spec.shape, spec.strides, 0)):
            return base
        return self.add(prims.as_strided, (base, spec.shape, spec.strides, shift))

    def _look(self, storage: Storage, spec: Spec) -> Node:
        return self._view(storage.content, spec, spec.offset - storage.start)

    def _in_input(self, storage: Storage, spec: Spec) -> Node:
        """The view of an input, as it was given, that lies where `spec` does."""
        alike = [node for node in storage.inputs if node.dtype is spec.dtype]
        base = next((node for node in alike if node.spec == spec), alike[0])
        self.pinned |= len(alike) > 1
        return self._view(base, spec, spec.offset - base.spec.offset)

    def _overwrite(self, storage: Storage, spec: Spec, source: Node) -> None:
        content, shift = storage.content, spec.offset - storage.start
        if identical((content.shape, content.spec.strides, shift), (spec.shape, spec.strides, 0)):
            storage.content = self.add(prims.clone, (source, spec.strides))
        else:
            storage.content = self.add(prims.overlay, (content, source, spec.strides, shift))

    def _cover(self, storage: Storage) -> None:
        """Widens the content of a caller's storage from its first input to all of its memory."""
        first = storage.inputs[0]
        if any(node.dtype is not first.dtype for node in storage.inputs):
            raise Untraceable("arguments of different dtypes share memory that is updated in place")
        self.pinned = True
        count = storage.size // first.dtype.itemsize
        if (storage.content.shape, storage.content.spec.strides, storage.start) != ((count,), (1,), 0):
            written = {spec: self._look(storage, spec) for spec in storage.writes}
            storage.content = self.add(prims.as_strided, (first, (count,), (1,), -first.spec.offset))
            storage.start = 0
            for spec, node in written.items():
                self._overwrite(storage, spec, node)

    def _strided_view(self, base: Traced, spec: Spec) -> Traced:
        """A view that may reach any element of the storage, in `base` or not."""
        storage, content = base.storage, base.storage.content
        if len(storage.inputs) == 1 and is_dense(content.shape, content.spec.strides):
            shift = spec.offset - storage.start
            if shift >= 0 and shift + span(spec.shape, spec.strides) <= content.numel:  # as a diagonal's are
                return Traced(self._look(storage, spec), storage, spec)  # its elements are all the input's own
        size = storage.size // spec.dtype.itemsize if storage.inputs else span(content.shape, content.spec.strides)
        if 0 not in spec.shape and spec.offset + span(spec.shape, spec.strides) > size:
            raise RuntimeError(f"as_strided: {spec} is out of bounds for storage of {size} elements")
        if storage.inputs:
            self._cover(storage)
        return Traced(self._look(storage, spec), storage, spec)
