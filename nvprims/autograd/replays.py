"""Compiles and keeps the backwards of one function that autograd derives from its tape."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from executors import events
from executors.driver.compile import compile_graph
from executors.options import Options
from executors.program import Fallback, Unsupported
from nvprims.autograd.double_backward import Replayer, Request, Source, cut_at_inputs
from nvprims.autograd.joint import Joint
from nvprims.autograd.symbolic import Sizes, further_guards, with_values
from nvprims.reporting.fallbacks import warn
from nvprims.reporting.report import Report
from prims.prim import Spec
from prims.sizes import Symbols
from prims.sizes.symbols import evaluator
from refs.core.value import Untraceable

_MOST_REPLAYS = 64

Run = Callable[[list[Any], Sizes, list[Any]], Sequence[Any]]  # takes values, sizes and histories


class Replay(NamedTuple):
    run: Run
    sources: list[Source]
    gives: dict[int, int]  # the output for each gradient's key
    specs: Callable[[Sizes], Sequence[Spec]]  # of the values
    holds: Callable[..., bool] = lambda *sizes: True


class Replays:
    """`compile_joint(joint, misaligned)` makes an autograd function. `misaligned` is of the saved tensors."""

    def __init__(
        self,
        replayer: Replayer,
        symbols: Symbols | None,
        misaligned: Collection[int],
        options: Options,
        report: Report,
        compile_joint: Callable[[Joint, list[int]], Run],
    ) -> None:
        self.replayer, self.misaligned = replayer, misaligned
        self._symbols, self._options, self._report, self._compile_joint = symbols, options, report, compile_joint
        self._known: dict[Request, Replay | None] = {}
        self._lock = threading.RLock()
        self._heard: set[str] = set()

    def get(self, request: Request) -> Replay | None:
        """None if it cannot be traced."""
        known = self._known
        if request in known:
            return known[request]
        with self._lock:
            if len(self._known) >= _MOST_REPLAYS + 4 * len(self.replayer.cotangents):
                self._known = {}
            replay = self._known[request] = self._known.get(request) or self._try(request)
        return replay

    def _try(self, request: Request) -> Replay | None:
        try:
            with further_guards(self._symbols) as guards:
                replay = self._compile(request)
        except Untraceable as refusal:
            if self._options.strict:
                raise Unsupported(f"a strict run cannot trace this backward: {refusal}") from refusal
            name = "backward with create_graph=True" if request.create_graph else "backward from some of the results"
            self._report.backward.fallbacks.append(fallback := Fallback(f"all of {name}", str(refusal)))
            warn(fallback, self._heard)
            return None
        if guards and self._symbols is not None:
            return replay._replace(holds=evaluator(len(self._symbols.sizes), " and ".join(guards)))
        return replay

    def _compile(self, request: Request) -> Replay:
        with events.stage("trace"):
            graph, joint, sources, gives = self.replayer.trace(request)
        values = [source for source in sources if source.has_value]
        misaligned = [i for i, source in enumerate(values) if source.saved in self.misaligned]
        specs = with_values([node.spec for node in graph.inputs[: len(values)]], self._symbols)
        if joint is not None:
            joint.histories_only = len(sources) - len(values)
            return Replay(self._compile_joint(joint, misaligned), sources, gives, specs)
        graph = cut_at_inputs(graph)
        program = compile_graph(graph, self._options, misaligned)
        self._report.backward.add(graph, program)

        def run(inputs: list[Any], sizes: Sizes, histories: list[Any]) -> Sequence[Any]:
            with torch.no_grad():
                return program.run(inputs, None, sizes)

        return Replay(run, sources, gives, specs)
