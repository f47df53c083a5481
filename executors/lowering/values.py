"""`value(node, index)`: one element of a tensor, as a term. All movement semantics are here.

Views substitute addresses, pad, cat and overlay select, and gather loads its index. The walk keeps its own stack,
as chains may be thousands of nodes long: each rule is a generator that yields the elements it needs.
"""

import itertools
from collections.abc import Callable, Generator
from typing import Any

import torch

import prims
from executors.lowering.index import ZERO, Index, Loaded, coordinates, linear
from executors.lowering.terms import Op, Sample, Term, loaded_terms, reachable
from executors.passes.accumulators import FOLDS
from executors.passes.precision import APPROXIMATE_SHARED_DIV, SHARED_DIV
from prims import philox
from prims.graph import Node
from prims.layout import contiguous_strides
from prims.prim import Kind
from prims.sizes import assume_le, surely_le, surely_lt

Point = tuple[Index, ...]
Rule = Generator[tuple[Node, Point, Term | None], Term, Term]
_INDEX_LIMIT = 2**30  # index arithmetic may be done in 32 bits


def address(node: Node, point: Point) -> Index:
    """Where an element lies, counted from the first element of the node's root."""
    return linear(point, node.spec.strides, node.spec.offset - node.root.spec.offset)


def operand_point(point: Point, dims: tuple[int, ...], reduced: Point) -> Point:
    """A reduction's result index, with `reduced` put in at `dims`."""
    kept, given = iter(point), dict(zip(dims, reduced))
    return tuple(given[dim] if dim in given else next(kept) for dim in range(len(point) + len(dims)))


class Lowering:
    """`in_memory` tells which nodes are read rather than computed. Equal terms are one object."""

    def __init__(self, in_memory: Callable[[Node], bool], device: torch.device) -> None:
        self.in_memory, self.device = in_memory, device
        self.reductions: dict[tuple[Node, Index], Term] = {}  # results that the kernel holds, by their address
        self._terms: dict[tuple, Term] = {}
        self._positions: dict[Term, Index] = {}  # with the bounds that the term itself drops
        self._values: dict[tuple, Term] = {}

    def term(
        self,
        op: str,
        dtype: torch.dtype,
        *args: Term,
        detail: Any = None,
        index: Index | None = None,
        mask: Term | None = None,
        key: Any = None,
    ) -> Term:
        identity = (op, dtype, args, detail, index, mask, key)
        if identity not in self._terms:
            plain = index.replace({}) if index else None
            self._terms[identity] = Term(len(self._terms), op, dtype, args, detail, plain, mask)
        return self._terms[identity]

    def number(self, value: Any, dtype: torch.dtype, site: Any = None) -> Term:
        """Floats are kernel arguments. Those of two sites stay apart, so the source never depends on their values."""
        return self.term(Op.NUMBER, dtype, detail=value, key=(repr(value), site if isinstance(value, float) else None))

    def position(self, index: Index) -> Term:
        term = self.term(Op.INDEX, torch.int64, index=index)
        self._positions[term] = index
        return term

    def value(self, node: Node, point: Point, mask: Term | None = None) -> Term:
        return self._drive(self._ask(node, point, mask))

    def compute(self, node: Node, point: Point) -> Term:
        """The element by its definition, even if the node is in memory."""
        return self._drive(self._define(node, point, None))

    def scatter_address(self, node: Node, point: Point) -> Index:
        target = self._drive(self._indices(node, point, None))
        return linear(target, node.spec.strides).replace({})

    def _ask(self, node: Node, point: Point, mask: Term | None) -> Rule:
        return (yield node, point, mask)

    def _drive(self, rule: Generator[Any, Any, Any]) -> Any:
        stack: list[tuple[Any, Generator[Any, Any, Any]]] = [(None, rule)]
        answer: Any = None
        while stack:
            try:
                request = stack[-1][1].send(answer)
            except StopIteration as done:
                answer = self._values[stack.pop()[0]] = done.value
                continue
            answer = self._values.get(request)
            if answer is None:
                stack.append((request, self._read(*request)))
        return answer

    def _read(self, node: Node, point: Point, mask: Term | None) -> Rule:
        root = node.root
        if self.in_memory(root):
            if root.spec.device != self.device:
                return self.term(Op.HOST, node.dtype, detail=(root, address(node, point).constant))
            return self.term(Op.LOAD, node.dtype, detail=root, index=address(node, point), mask=mask)
        if self.reductions and root.prim.kind is Kind.REDUCTION:
            held = self.reductions.get((root, address(node, point).replace({})))
            if held is not None:
                return held
        if root is node:
            return (yield from self._define(node, point, mask))
        if node.prim is prims.broadcast_in_dim:
            source, _, dims = node.args
            return (yield source, tuple([point[d] if n > 1 else ZERO for d, n in zip(dims, source.shape)]), mask)
        return (yield root, coordinates(address(node, point), root.shape, root.spec.strides), mask)

    def _define(self, node: Node, point: Point, mask: Term | None) -> Rule:
        prim, args = node.prim, node.args
        if prim.kind is Kind.ELEMENTWISE:
            dtype = node.operands[-1].dtype
            terms = []
            for place, arg in enumerate(args):
                if isinstance(arg, Node):
                    terms.append((yield arg, point if arg.shape else (), mask))
                elif not isinstance(arg, torch.dtype):
                    terms.append(self.number(arg, dtype, (node, place)))
            if hasattr(prim, "cuda_source"):
                return self.term(Op.CUSTOM, node.dtype, *terms, detail=prim)
            if prim in (SHARED_DIV, APPROXIMATE_SHARED_DIV):
                scale = self.term("divisor_scale", dtype, terms[1])
                a, b = (self.term("mul", dtype, term, scale) for term in terms)
                if prim is APPROXIMATE_SHARED_DIV:
                    return self.term("mul", dtype, a, self.term("quick_reciprocal", dtype, b))
                return self.term("divide_by", dtype, a, b, self.term("div", dtype, self.number(1, dtype), b))
            return self._fold_index(prim.name, node.dtype, terms) or self.term(prim.name, node.dtype, *terms)
        if prim is prims.clone:
            return (yield args[0], point, mask)
        if prim is prims.full:
            return self.number(args[1], node.dtype, node)
        if prim is prims.iota:
            return self.position(point[0])
        if prim is prims.uniform:
            return self._random(address(node, point), node.dtype, args[0].root, *args[4:])
        if prim is prims.gather:
            source = yield from self._indices(node, point, mask)
            return self._after_checks((yield args[0], source, mask), source)
        if prim.kind is Kind.REDUCTION:
            return (yield from self._unroll(node, point, mask))
        return (yield from self._select(node, point, mask))

    def _random(self, position: Index, dtype: torch.dtype, seed: Node, layout: tuple = ()) -> Term:
        if layout in ((), philox.SHORT):
            return self.term(
                Op.RANDOM, dtype, detail=Sample(seed, 16 if layout else 8 * dtype.itemsize), index=position
            )
        stream, word = philox.dropout_place(position, *layout[1:3])
        return self.term(Op.RANDOM, dtype, self.position(word), detail=Sample(seed, 32), index=stream)

    def _as_index(self, term: Term) -> Index | None:
        if term.op == Op.NUMBER and isinstance(term.detail, int) and type(term.detail) is not bool:
            return ZERO + term.detail
        return self._positions.get(term)

    def _fold_index(self, op: str, dtype: torch.dtype, terms: list[Term]) -> Term | None:
        """Integer arithmetic on `iota` stays in the index algebra, where a gather can see through it."""
        if dtype is not torch.int64 or op not in ("add", "sub", "mul", "div", "fmod", "neg"):
            return None
        a, b = self._as_index(terms[0]), self._as_index(terms[-1])
        if a is None or b is None:
            return None
        if op in ("add", "sub", "neg"):
            result = a + b if op == "add" else a - b if op == "sub" else a * -1
        elif op == "mul" and not (a.terms and b.terms):
            result = a * b.constant if a.terms else b * a.constant
        elif op != "mul" and not b.terms and assume_le(1, b.constant) and assume_le(0, a.low):
            result = a // b.constant if op == "div" else a % b.constant
        else:
            return None
        fits = assume_le(1 - _INDEX_LIMIT, result.low) and assume_le(result.high, _INDEX_LIMIT - 1)
        return self.position(result) if fits else None

    def _indices(self, node: Node, point: Point, mask: Term | None) -> Generator[Any, Term, Point]:
        target = []
        for size, tensor in zip(node.args[0].shape, node.args[1]):
            term = yield tensor, point, mask
            index = self._as_index(term)
            if index is None or not (assume_le(0, index.low) and assume_le(index.high, size - 1)):
                index = Index({Loaded(self.term(Op.CHECKED, torch.int64, term, detail=size, mask=mask), size): 1})
            target.append(index)
        return tuple(target)

    def _after_checks(self, value: Term, source: Point) -> Term:
        """An index is checked even where the element does not depend on it, as along a broadcast dim."""
        checks = [check for index in source for check in loaded_terms(index)]
        if not checks:
            return value
        oldest = min(check.number for check in checks)
        used = reachable([value], lambda term: term.number <= oldest)
        unused = [check for check in checks if check not in used]
        return self.term(Op.AFTER, value.dtype, value, *unused) if unused else value

    def _unroll(self, node: Node, point: Point, mask: Term | None) -> Rule:
        source, dims = node.args
        from_zero = node.prim is prims.sum and node.dtype.is_floating_point  # so that a sum is never -0.0
        total = self.number(0, node.dtype) if from_zero else None
        for at in itertools.product(*(range(source.shape[dim]) for dim in dims)):
            term = yield source, operand_point(point, dims, tuple(ZERO + i for i in at)), mask
            total = term if total is None else self.term(FOLDS[node.prim.name].name, node.dtype, total, term)
        assert total is not None
        return total

    def _select(self, node: Node, point: Point, mask: Term | None) -> Rule:
        """Pad, cat and overlay: the element comes from the first region whose bounds hold the point."""
        regions: list[tuple[Node, Point, list[tuple[Index, int]]]] = []  # each index must lie below its size
        if node.prim is prims.overlay:
            otherwise, source, strides, shift = node.args
            rest, inner, tests = linear(point, node.spec.strides, -shift), [ZERO] * len(source.shape), []
            for dim in sorted((d for d, n in enumerate(source.shape) if n > 1), key=lambda d: -strides[d]):
                inner[dim] = rest // strides[dim]
                rest = (rest - inner[dim] * strides[dim]).below(strides[dim]) if strides[dim] > 1 else ZERO
                tests.append((inner[dim], source.shape[dim]))
            regions.append((source, tuple(inner), [*tests, (rest, 1)]))
        elif node.prim is prims.pad:
            source, widths, otherwise = node.args
            moved = tuple(index - low for index, (low, _) in zip(point, widths))
            regions.append((source, moved, list(zip(moved, source.shape))))
        else:
            (parts, dim), otherwise, start = node.args, 0, 0
            for part in parts:
                moved = (*point[:dim], point[dim] - start, *point[dim + 1 :])
                regions.append((part, moved, [(moved[dim], part.shape[dim])]))
                start += part.shape[dim]
        choices: list[tuple[Term, Term]] = []
        for source, at, tests in regions:
            if 0 in source.shape or any(surely_lt(i.high, 0) or surely_le(size, i.low) for i, size in tests):
                continue
            condition = None
            for index, size in tests:
                if not index.lies_below(size):
                    condition = self._both(condition, self.term(Op.INSIDE, torch.bool, detail=size, index=index))
            at = tuple(index.below(size) for index, size in zip(at, source.shape))
            term = yield source, at, self._both(mask, condition)
            if condition is None:
                result = term
                break
            choices.append((condition, term))
        else:
            if isinstance(otherwise, Node):
                result = yield otherwise, point, mask
            else:
                result = self.number(otherwise, node.dtype, node)
        for condition, term in reversed(choices):
            result = self.term("where", node.dtype, condition, term, result)
        return result

    def _both(self, a: Term | None, b: Term | None) -> Term | None:
        return self.term("bitwise_and", torch.bool, a, b) if a and b else a or b


def flat_position(point: Point, shape: tuple[int, ...], dims: tuple[int, ...]) -> Index:
    """The row-major position of a point among `dims` alone."""
    return linear([point[dim] for dim in dims], contiguous_strides(tuple(shape[dim] for dim in dims)))
