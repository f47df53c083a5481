"""Compiles and keeps the backwards of one function that autograd derives from its tape."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from executors import events
from executors.driver.compile import compile_graph
from executors.options import Options
from executors.program import Fallback, Unsupported
from nvprims.autograd.double_backward import Replayer, Request, Source, cut_at_inputs
from nvprims.autograd.joint import Joint
from nvprims.autograd.symbolic import Sizes, further_guards, guard_of, with_values
from nvprims.reporting.fallbacks import warn
from nvprims.reporting.report import Report
from prims.graph import Node
from prims.prim import Spec
from prims.sizes import Symbols
from refs.core.value import Untraceable

_MOST_REPLAYS = 64

Run = Callable[[list[Any], Sizes, list[Any]], Sequence[Any]]  # takes values, sizes and histories


@dataclass(frozen=True, eq=False)
class Derivative:
    """A backward under `create_graph=True`, whose history leads only to the inputs of its function."""

    request: Request
    seeds: list[Node]  # the cotangents in its trace
    gradients: list[int]  # the function's input whose gradient each of its results is
    to_function: dict[int, int]  # the function's input that each of its own leads to


class Replay(NamedTuple):
    run: Run
    sources: list[Source]
    gives: dict[int, int]  # the output for each gradient's key
    specs: Callable[[Sizes], Sequence[Spec]]  # of the values
    derivative: Derivative | None = None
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
        is_derivative: bool,
        compile_joint: Callable[[Joint, list[int]], Run],
    ) -> None:
        self.replayer, self.misaligned, self.is_derivative = replayer, misaligned, is_derivative
        self.symbols, self.options, self.report, self._compile_joint = symbols, options, report, compile_joint
        self._known: dict[Request, Replay | None] = {}
        self.combined: dict[Any, Any] = {}  # the backwards that it has together with its derivatives
        self.lock = threading.RLock()
        self._heard: set[str] = set()

    def get(self, request: Request) -> Replay | None:
        """None if it cannot be traced."""
        known = self._known
        if request in known:
            return known[request]
        with self.lock:
            if len(self._known) >= _MOST_REPLAYS + 4 * len(self.replayer.cotangents):
                self._known = {}
            replay = self._known[request] = self._known.get(request) or self._try(request)
        return replay

    def _try(self, request: Request) -> Replay | None:
        try:
            with further_guards(self.symbols) as guards:
                replay = self._compile(request)
        except Untraceable as refusal:
            if self.options.strict:
                raise Unsupported(f"a strict run cannot trace this backward: {refusal}") from refusal
            name = "backward with create_graph=True" if request.create_graph else "backward from some of the results"
            self.report.backward.fallbacks.append(fallback := Fallback(f"all of {name}", str(refusal)))
            warn(fallback, self._heard)
            return None
        return replay._replace(holds=guard_of(guards, self.symbols))

    def _compile(self, request: Request) -> Replay:
        with events.stage("trace"):
            graph, joint, sources, gives = self.replayer.trace(request)
        values = [source for source in sources if source.has_value]
        misaligned = [i for i, source in enumerate(values) if source.saved in self.misaligned]
        specs = with_values([node.spec for node in graph.inputs[: len(values)]], self.symbols)
        if joint is not None:
            joint.histories_only = len(sources) - len(values)
            derivative = self._as_derivative(request, joint, sources, gives)
            return Replay(self._compile_joint(joint, misaligned), sources, gives, specs, derivative)
        graph = cut_at_inputs(graph)
        program = compile_graph(graph, self.options, misaligned)
        self.report.backward.add(graph, program)

        def run(inputs: list[Any], sizes: Sizes, histories: list[Any]) -> Sequence[Any]:
            with torch.no_grad():
                return program.run(inputs, None, sizes)

        return Replay(run, sources, gives, specs)

    def _as_derivative(
        self, request: Request, joint: Joint, sources: list[Source], gives: dict[int, int]
    ) -> Derivative | None:
        to_function = {i: key for i in joint.reached_by if (key := sources[i].history) is not None and key >= 0}
        if request.cuts or any(request.tracked) or len(to_function) < len(joint.reached_by):
            return None
        if self.replayer.mutated or (self.replayer.tape.real_tensors is not None and not self.is_derivative):
            return None  # a custom Function would be applied once more, and need not compute the same
        seeds = [node for node, source in zip(joint.graph.inputs, sources) if source.cotangent is not None]
        keys = {k: key for key, k in gives.items()}
        return Derivative(request, seeds, [keys[k] for k in joint.differentiable], to_function)
