"""The graph that prims form. Nodes never change, and every node comes after its operands.

A node has the strides that eager would give it, so a graph is an ordinary eager program, and a view is fully
described by its own `Spec` and the node whose storage it looks into.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch

from prims.layout import span
from prims.prim import Kind, Prim, Spec, substitute
from prims.printing import describe
from prims.sizes import Real, Size, Symbolic, Symbols


def _given(*args: Any) -> Any:
    raise TypeError("an input is given to a graph, not computed by it")


INPUT = Prim("input", Kind.GRAPH, lambda spec, storage: spec, _given, "An argument, and the number of its storage.")
PICK = Prim("pick", Kind.GRAPH, lambda all, i: all[i], lambda all, i: all[i], "One of a library call's results.")


@dataclass(frozen=True, eq=False)
class Origin:
    """The torch call that a node came from. Nodes of one call share the object."""

    name: str
    location: str = ""


class Node:
    """One application of a prim. `spec` is a tuple of specs for a library call, whose results `PICK` selects."""

    __slots__ = ("prim", "args", "spec", "operands", "origin", "number", "root", "__weakref__")
    _numbers = itertools.count()

    def __init__(self, prim: Prim, args: tuple, spec: Any = None, origin: Origin | None = None) -> None:
        operands: list[Node] = []

        def spec_of(node: Node) -> Any:
            operands.append(node)
            return node.spec

        specs = substitute(args, Node, spec_of)
        self.prim, self.args, self.origin = prim, args, origin
        self.spec: Any = prim.meta(*specs) if spec is None else spec
        self.operands = tuple(operands)
        self.number = next(Node._numbers)
        self.root: Node = operands[0].root if prim.kind is Kind.VIEW else self  # the owner of the storage

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype

    @property
    def numel(self) -> int:
        return prod(self.spec.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of its distinct elements: a broadcast dim counts once."""
        spec = self.spec
        return prod([n if stride else min(n, 1) for n, stride in zip(spec.shape, spec.strides)]) * spec.dtype.itemsize

    @property
    def exceeds_root(self) -> bool:
        """Whether it is a view that reaches other parts of an input's storage."""
        start, root = self.spec.offset - self.root.spec.offset, self.root
        return start < 0 or start + span(self.shape, self.spec.strides) > span(root.shape, root.spec.strides)

    def copied(self, new: Mapping["Node", "Node"]) -> "Node":
        """A later node of the same operation on the `new` operands, which must have the specs of the old ones."""
        copy = Node.__new__(Node)
        copy.prim, copy.spec, copy.origin, copy.number = self.prim, self.spec, self.origin, next(Node._numbers)
        copy.operands = operands = tuple([new[operand] for operand in self.operands])
        count = len(operands)
        if all(map(is_, self.args, self.operands)) and count <= len(self.args):  # as for most prims, they come first
            copy.args = operands + self.args[count:]
        else:
            copy.args = substitute(self.args, Node, new.__getitem__)
        copy.root = copy.operands[0].root if self.prim.kind is Kind.VIEW else copy
        return copy

    def with_operands(self, new: Callable[["Node"], "Node"]) -> "Node":
        """The same operation on other operands, which must have the specs of the old ones."""
        if all(new(operand) is operand for operand in self.operands):
            return self
        return Node(self.prim, substitute(self.args, Node, new), self.spec, self.origin)

    def __repr__(self) -> str:
        return f"<{self.prim.name} #{self.number}>"


class Update(NamedTuple):
    """After everything is computed from the inputs as they were, `value` is copied into `target`."""

    target: Node  # an input, or a view of one
    value: Node


def walk_back(ends: Iterable[Any], stop: Callable[[Any], bool], sources: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """`ends` and all behind them, in the order of their `number`. The search does not go beyond a `stop` item."""
    seen = set(ends)
    stack = list(seen)
    for item in stack:
        if not stop(item):
            for source in sources(item):
                if source not in seen:
                    seen.add(source)
                    stack.append(source)
    return sorted(seen, key=attrgetter("number"))


def ancestors(ends: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """`ends` and all that they are computed from, operands first. The search does not go beyond a `stop` node."""
    return walk_back(ends, stop, attrgetter("operands"))


def interpret(
    ends: Sequence[Node], known: dict[Node, Any], compute: Callable[[Node, tuple], Any] | None = None
) -> list[Any]:
    """The values of `ends`, from those that are `known`. It empties `known`, and drops a value after its last use.

    `compute(node, args)` gives a node's value from its arguments' values. By default it runs the prim.
    """
    nodes = [node for node in ancestors(ends, known.__contains__) if node not in known]
    values, kept = dict(known), set(ends)
    known.clear()
    last_user = {operand: node for node in nodes for operand in node.operands if operand not in kept}
    for node in nodes:
        args = substitute(node.args, Node, values.__getitem__)
        values[node] = compute(node, args) if compute else node.prim.run(args)
        del args
        for operand in node.operands:
            if last_user.get(operand) is node:
                values.pop(operand, None)
    return [values[node] for node in ends]


def _symbols_in(items: Iterable[Any]) -> Symbols | None:
    pending = list(items)
    for item in pending:
        kind = type(item)
        if kind is tuple or kind is Spec:
            pending += item
        elif kind is Size or kind is Real:
            return item.symbols
    return None


@dataclass(frozen=True, eq=False)
class Graph:
    """Outputs with one `root` share storage. An output whose root is an input is a view of that input."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    updates: Sequence[Update] = ()
    effects: Sequence[Node] = ()  # calls that must run though nothing uses their results
    optimized: bool = False  # whether the passes for whole graphs have run on it
    donated: tuple[int, ...] = ()  # inputs that the user never sees, which a run may overwrite if it alone holds them
    fences: Sequence[Node] = ()  # calls that wait for all earlier nodes, so that those can free their memory first
    lineage: Mapping[Node, Node] | None = None  # if it is wanted: what rewrites have made of some earlier nodes

    @cached_property
    def nodes(self) -> list[Node]:
        """All that its results, updates and effects need, operands first."""
        return ancestors([*self.outputs, *self.effects, *(node for update in self.updates for node in update)])

    @cached_property
    def symbols(self) -> Symbols | None:
        """Those that its sizes are made of, if any is symbolic."""
        return _symbols_in([node.args for node in (*self.inputs, *self.nodes)])

    def with_sizes(self, sizes: Sequence[Any]) -> "Graph":
        """The same graph with these ints, or sizes in other symbols, in the place of its symbols."""
        if self.symbols is None:
            return self
        convert = self.symbols.converter(sizes)
        new: dict[Node, Node] = {}

        def converted(leaf: Any) -> Any:
            if isinstance(leaf, Node):
                return new[leaf]
            return Spec(*substitute(tuple(leaf), Symbolic, convert)) if type(leaf) is Spec else convert(leaf)

        for node in (*self.inputs, *self.nodes):
            if node not in new:
                args, spec = substitute((node.args, node.spec), (Node, Spec, Symbolic), converted)
                new[node] = Node(node.prim, args, spec, node.origin)
        return self.of(new)

    def of(self, new: Mapping[Node, Node]) -> "Graph":
        """The same graph, made of the `new` nodes."""
        return replace(
            self,
            inputs=[new[node] for node in self.inputs],
            outputs=[new[node] for node in self.outputs],
            updates=[Update(new[target], new[value]) for target, value in self.updates],
            effects=[new[node] for node in self.effects],
            fences=[new[node] for node in self.fences],
            lineage=self.lineage and {first: new[node] for first, node in self.lineage.items() if node in new},
        )

    def rewrite(self, rule: Callable[[Node, Node], Node]) -> "Graph":
        """Replaces each node by `rule(old, copy)`, where `copy` is `old` on the replaced operands, or itself.

        The order of nodes is kept, as the order of random draws and other effects depends on it.
        """
        new: dict[Node, Node] = {node: node for node in self.inputs}
        changed = False
        for node in self.nodes:
            if node not in new:
                new[node] = rule(node, node.copied(new) if changed else node)
                changed = changed or new[node] is not node
        return self.of(new) if changed else self

    def __str__(self) -> str:
        return _as_python(self)


def _as_python(graph: Graph) -> str:
    """The Python function that computes it."""
    names = {node: f"x{i}" for i, node in enumerate(graph.inputs)}

    def show(arg: Any) -> str:
        if isinstance(arg, Node):
            return names[arg]
        if isinstance(arg, tuple):
            return f"({', '.join(map(show, arg))}{',' if len(arg) == 1 else ''})"
        if isinstance(arg, torch.device):
            return f"torch.device({str(arg)!r})"
        if isinstance(arg, float) and not math.isfinite(arg):
            return f"float({str(arg)!r})"
        return f"torch.ops.{arg}" if isinstance(arg, torch._ops.OpOverload) else repr(arg)

    parameters = ", ".join(f'{names[node]}: "{describe(node.spec)}"' for node in graph.inputs)
    lines = [f"def graph({parameters}):"]
    for number, node in enumerate(node for node in graph.nodes if node.prim is not INPUT):
        names[node] = f"t{number}"
        if node.prim is PICK:
            call = f"{show(node.args[0])}[{node.args[1]}]"
        else:
            call = f"{node.prim!r}({', '.join(map(show, node.args))})"
        lines.append(f"    t{number} = {call}" + (f"  # {describe(node.spec)}" if isinstance(node.spec, Spec) else ""))
    lines += [f"    {show(target)}.copy_({show(value)})" for target, value in graph.updates]
    return "\n".join([*lines, f"    return {show(tuple(graph.outputs))}"])
