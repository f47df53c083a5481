"""What was generated for a program, and what was left to PyTorch. A report holds no tensor."""

import html
from dataclasses import dataclass, field

from executors.program import Fallback, Kernel, Program, ReplayNote
from nvprims.reporting import summary
from nvprims.reporting.drawing import as_dot, as_svg
from prims.graph import Graph


@dataclass
class Pass:
    """The forward or the backward half of a report."""

    graphs: list[Graph] = field(default_factory=list)  # the prims of its programs
    kernels: list[Kernel] = field(default_factory=list)  # in launch order
    fallbacks: list[Fallback] = field(default_factory=list)
    edges: list[tuple[int, int]] = field(default_factory=list)  # (writer, reader), as positions in `kernels`
    cuda_graphs: list[ReplayNote] = field(default_factory=list, init=False)  # of its programs that are on a GPU

    _programs: list[Program] = field(default_factory=list, repr=False)

    def add(self, graph: Graph | None, program: Program) -> None:
        """Appends a program that runs after those already here."""
        first = len(self.kernels)
        if graph is not None:
            self.graphs.append(graph)
        self._programs.append(program)
        self.edges += [(first + j, first + i) for i, kernel in enumerate(program.kernels) for j in kernel.after]
        self.kernels += program.kernels
        self.fallbacks += program.fallbacks
        if program.replay:
            self.cuda_graphs.append(program.replay)


@dataclass(repr=False)
class Report:
    """Print it for a summary. In a notebook it also shows the drawing, the prims and each kernel's source."""

    forward: Pass = field(default_factory=Pass)
    backward: Pass = field(default_factory=Pass)
    saved: list[str] = field(default_factory=list)  # what forward keeps for backward, but for its own inputs
    saved_bytes: int = 0
    traces: int = field(default=0, init=False)  # this and the next two count only in `record`
    builds: int = field(default=0, init=False)  # of kernels that no cache had
    compile_seconds: float = field(default=0.0, init=False)  # that calls waited for tracing, planning and building

    @property
    def kernels(self) -> list[Kernel]:
        """In launch order, forward then backward."""
        return self.forward.kernels + self.backward.kernels

    @property
    def fallbacks(self) -> list[Fallback]:
        """Every operation that PyTorch runs instead, each with the reason."""
        return self.forward.fallbacks + self.backward.fallbacks

    @property
    def graphs(self) -> list[Graph]:
        """The prims graphs, forward then backward. Each prints as Python."""
        return self.forward.graphs + self.backward.graphs

    def refresh(self) -> None:
        """Reads the programs again. One whose kernel has failed to build since then is now run by PyTorch."""
        for half in (self.forward, self.backward):
            if sum(len(program.kernels) for program in half._programs) != len(half.kernels):
                fresh = Pass(half.graphs)
                for program in half._programs:
                    fresh.add(None, program)
                vars(half).update(vars(fresh))

    def svg(self) -> str:
        """A drawing of the kernels, what each reads from, and why they were not fused."""
        return as_svg([(name, half.kernels, half.edges) for name, half in self._halves()])

    def dot(self) -> str:
        """The same drawing in Graphviz's language."""
        return as_dot([(name, half.kernels, half.edges) for name, half in self._halves()])

    def _halves(self) -> list[tuple[str, Pass]]:
        trained = self.backward._programs or self.backward.fallbacks
        return [("forward", self.forward), *([("backward", self.backward)] if trained else [])]

    def __str__(self) -> str:
        lines = summary.unfused_lines(self.fallbacks)
        if self.traces or self.builds:
            traces, builds = summary.count(self.traces, "trace"), summary.count(self.builds, "kernel")
            lines.append(f"compiling took {self.compile_seconds:.2f} s: {traces}, {builds} built")
        for name, half in self._halves():
            if name == "backward" and self.saved:
                lines.append(f"saved for backward: {summary.size(self.saved_bytes)} in {summary.tally(self.saved)}")
            lines += summary.half_lines(name, half.kernels, half.fallbacks)
            lines += summary.replay_lines(half.cuda_graphs)
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def folded(title: str, text: str) -> str:
            return f"<details><summary>{html.escape(title)}</summary><pre>{html.escape(text)}</pre></details>"

        parts = [f"<pre>{html.escape(str(self))}</pre>", self.svg()]
        for name, half in self._halves():
            distinct = {id(graph): graph for graph in half.graphs}
            parts += [folded(f"{name} prims", str(graph)) for graph in distinct.values()]
            sources = {kernel.source: kernel.name for kernel in half.kernels}
            parts += [folded(f"{name} kernel {title}", source) for source, title in sources.items()]
        return "\n".join(parts)
