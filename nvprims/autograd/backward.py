"""The backward programs of one compiled function: one for each set of cotangents that really arrives."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import prims
from executors.driver.aten import evaluate
from executors.driver.compile import compile_graph
from executors.options import Options
from executors.partition.cotangents import specialise
from executors.partition.split import is_call
from executors.program import Program, ReplayNote
from nvprims.autograd.saved import in_layout, readable
from nvprims.autograd.symbolic import Sizes, with_values
from prims.graph import PICK, Graph, Node
from prims.layout import Shape, same_strides
from prims.prim import Spec
from refs.tracing.fallback import FALLBACK

_MOST_VARIANTS = 64

Layouts = tuple[tuple[Shape, bool] | None, ...]  # of each cotangent: its strides, and whether it is misaligned
Wanted = tuple[int, ...] | None  # None for all
Gradients = dict[int, Any]  # by the position of an input, or by `of_result`


def of_result(result: int) -> int:
    """Gradients are keyed by the position of an input, or by this for a result. It is its own inverse."""
    return -1 - result


class Variant(NamedTuple):
    """Its graph takes the saved tensors that it `reads`, then the cotangents that are there."""

    graph: Graph
    reads: list[int]
    gives: list[int]  # whose gradient each output is
    is_apart: bool  # whether it leaves out gradients that need other saved tensors, and none of its own
    program: Program | None = None
    unchecked: Sequence[int] = ()  # results of PyTorch's that kernels read, which may not lie as their shape rule said
    specs: Callable[[Sizes], Sequence[Spec]] = lambda sizes: ()  # of those
    hides_inputs: bool = False  # whether no code of the user's is given one. A gradient is never a saved tensor

    def run(self, inputs: list[torch.Tensor], sizes: Sizes) -> Gradients:
        """It empties `inputs`, so that each is freed after its last use."""
        if self.program is None:
            return dict(zip(self.gives, evaluate(self.graph.with_sizes(sizes), inputs)))
        for k, spec in zip(self.unchecked, self.specs(sizes)) if self.unchecked else ():
            inputs[k] = readable(inputs[k], spec)
        return dict(zip(self.gives, self.program.run(inputs, None, sizes)))


class Backward:
    """`graph` takes the saved tensors and the cotangents. `gives` says whose gradient each of its outputs is.

    A variant stops at the results in `cuts` and gives their gradients, and gives only those of the `wanted` inputs.
    `misaligned` and `visible` are places among the saved tensors. The user may hold the memory of the `visible` ones.
    """

    def __init__(
        self,
        graph: Graph,
        saved: Sequence[Node],
        gives: list[int],
        misaligned: Collection[int],
        visible: Collection[int],
        options: Options,
    ) -> None:
        self._private = set(range(len(saved))).difference(visible)
        self._graph, self._gives, self._misaligned, self._options = graph, gives, misaligned, options
        self._from_library = {k for k, node in enumerate(saved) if node.prim is PICK}
        self.cotangents: list[Spec] = [node.spec for node in graph.inputs[len(saved) :]]
        self._sized = graph.symbols and with_values(self.cotangents, graph.symbols)
        self._variants: dict[tuple, Variant] = {}
        self._note = ReplayNote()

    def expected(self, expect_loss: bool) -> Variant:
        """The one for all cotangents in their usual layouts. With `expect_loss`, for the 0-dim ones, if any."""
        has_loss = expect_loss and any(not spec.shape for spec in self.cotangents)
        layouts = tuple([None if has_loss and spec.shape else (spec.strides, False) for spec in self.cotangents])
        return self._variant((layouts, (), None))

    def fused(self, cotangents: list[Any], sizes: Sizes, cuts: tuple[int, ...], wanted: Wanted) -> Variant:
        """It may replace cotangents by copies in another layout."""
        if self._sized:
            layouts = self._layouts_for_any_size(cotangents, self._sized(sizes))
        else:
            layouts = tuple([c if c is None else (c.stride(), c.data_ptr() & 15 != 0) for c in cotangents])
        key = (layouts, cuts, wanted)
        return self._variants.get(key) or self._variant(key)

    def unfused(self, cotangents: list[Any], sizes: Sizes, cuts: tuple[int, ...], wanted: Wanted) -> Variant:
        """As ordinary torch calls, for whatever has to see them: `vmap`, a tensor subclass, a mode."""
        for j, c in enumerate(cotangents):
            if c is not None:  # the graph may view it as reals
                cotangents[j] = (c if c.layout is torch.strided else c.to_dense()).resolve_conj()
        return self._specialise([c if c is None else (0,) * c.ndim for c in cotangents], cuts, wanted)

    def _layouts_for_any_size(self, cotangents: list[Any], specs: Sequence[Spec]) -> Layouts:
        """Strides that arrive as ints cannot be told in symbols, unless they are the usual ones or all zero."""
        layouts: list[Any] = [None] * len(cotangents)
        for j, cotangent in enumerate(cotangents):
            if cotangent is not None and not any(cotangent.stride()):
                layouts[j] = cotangent.stride(), cotangent.data_ptr() & 15 != 0
            elif cotangent is not None:
                cotangents[j], layouts[j] = in_layout(cotangent, specs[j]), (self.cotangents[j].strides, False)
        return tuple(layouts)

    def _variant(self, key: tuple[Layouts, tuple[int, ...], Wanted]) -> Variant:
        if len(self._variants) >= _MOST_VARIANTS + 4 * len(self.cotangents):
            self._variants = {}
        layouts, *rest = key
        if not self._sized:
            layouts = tuple(
                (spec.strides, layout[1]) if layout and same_strides(spec.shape, layout[0], spec.strides) else layout
                for layout, spec in zip(layouts, self.cotangents)
            )
        variant = self._variants.get((layouts, *rest)) or self._compile(layouts, *key[1:])
        self._variants[key] = self._variants[(layouts, *rest)] = variant
        return variant

    def _specialise(self, strides: Sequence[Shape | None], cuts: tuple[int, ...], wanted: Wanted) -> Variant:
        stops = [self._gives.index(of_result(j)) for j in cuts]
        kept = [k for k, i in enumerate(self._gives) if i >= 0 and (wanted is None or i in wanted)]
        graph, reads, remain = specialise(self._graph, strides, [*kept, *stops], stops)
        others = [k for k, i in enumerate(self._gives) if i >= 0 and k not in kept] if wanted is not None else []
        theirs = specialise(self._graph, strides, others).reads if others else []
        return Variant(graph, reads, [self._gives[k] for k in remain], bool(theirs) and set(reads).isdisjoint(theirs))

    def _compile(self, layouts: Layouts, cuts: tuple[int, ...], wanted: Wanted) -> Variant:
        variant = self._specialise([layout and layout[0] for layout in layouts], cuts, wanted)
        reads = variant.reads
        graph = replace(variant.graph, donated=tuple(i for i, k in enumerate(reads) if k in self._private))
        odd = [*(k in self._misaligned for k in reads), *(layout[1] for layout in layouts if layout)]
        program = compile_graph(graph, self._options, [i for i, is_odd in enumerate(odd) if is_odd], note=self._note)
        by_address = (node for node in graph.nodes if not is_call(node) or (self._sized and node.prim is prims.matmul))
        in_kernels = {operand for node in by_address for operand in node.operands}
        unchecked = [i for i, k in enumerate(reads) if k in self._from_library and graph.inputs[i] in in_kernels]
        specs = with_values([graph.inputs[i].spec for i in unchecked], self._graph.symbols)
        hides = not any(node.prim is FALLBACK for node in graph.nodes)
        return variant._replace(program=program, unchecked=unchecked, specs=specs, hides_inputs=hides)
