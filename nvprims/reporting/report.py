"""What was generated for a program, and what was left to PyTorch. A report holds no tensor."""

import html
from dataclasses import dataclass, field

from executors.program import Fallback, Kernel, Program
from nvprims.reporting.drawing import as_dot, as_svg
from prims.graph import Graph


@dataclass
class Pass:
    """The forward or the backward half of a report."""

    graphs: list[Graph] = field(default_factory=list)  # the prims, one graph for each program
    kernels: list[Kernel] = field(default_factory=list)  # in launch order
    fallbacks: list[Fallback] = field(default_factory=list)
    edges: list[tuple[int, int]] = field(default_factory=list)  # (writer, reader), as positions in `kernels`

    _programs: list[Program] = field(default_factory=list, repr=False)

    def add(self, graph: Graph, program: Program) -> None:
        """Appends a program that runs after those already here."""
        first = len(self.kernels)
        self.graphs.append(graph)
        self._programs.append(program)
        self.edges += [(first + j, first + i) for i, kernel in enumerate(program.kernels) for j in kernel.after]
        self.kernels += program.kernels
        self.fallbacks += program.fallbacks


@dataclass(repr=False)
class Report:
    """Print it for a summary. In a notebook it also shows the drawing, the prims and each kernel's source."""

    forward: Pass = field(default_factory=Pass)
    backward: Pass = field(default_factory=Pass)
    saved: list[str] = field(default_factory=list)  # what forward keeps for backward, but for its own inputs
    saved_bytes: int = 0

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
                fresh = Pass()
                for pair in zip(half.graphs, half._programs):
                    fresh.add(*pair)
                vars(half).update(vars(fresh))

    def svg(self) -> str:
        """A drawing of the kernels, what each reads from, and why they were not fused."""
        return as_svg([(name, half.kernels, half.edges) for name, half in self._halves()])

    def dot(self) -> str:
        """The same drawing in Graphviz's language."""
        return as_dot([(name, half.kernels, half.edges) for name, half in self._halves()])

    def _halves(self) -> list[tuple[str, Pass]]:
        trained = self.backward.graphs or self.backward.fallbacks
        return [("forward", self.forward), *([("backward", self.backward)] if trained else [])]

    def __str__(self) -> str:
        lines = []
        for name, half in self._halves():
            if name == "backward" and self.saved:
                lines.append(f"saved for backward: {_size(self.saved_bytes)} in {_tally(self.saved)}")
            moved = _size(sum(kernel.bytes_moved for kernel in half.kernels))
            lines.append(
                f"{name}: {_count(len(half.kernels), 'kernel')} moving {moved}, "
                f"{_count(len(half.fallbacks), 'call')} left to PyTorch"
            )
            for number, kernel in enumerate(half.kernels):
                lines.append(f"  {number}. {kernel.name}  ({_size(kernel.bytes_moved)})")
                lines.append(f"       computes  {_tally(list(kernel.operations))}")
                lines.append(f"       schedule  {kernel.schedule}")
                lines += [f"       from      {location}" for location in kernel.locations[:4]]
                lines += [f"       cut       {cut}" for cut in kernel.cuts]
            calls = [f"{f.operation}: {f.reason}" + (f" ({f.location})" if f.location else "") for f in half.fallbacks]
            lines += [f"  PyTorch runs {call}" for call in _counted(calls)]
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def folded(title: str, text: str) -> str:
            return f"<details><summary>{html.escape(title)}</summary><pre>{html.escape(text)}</pre></details>"

        parts = [f"<pre>{html.escape(str(self))}</pre>", self.svg()]
        for name, half in self._halves():
            parts += [folded(f"{name} prims", str(graph)) for graph in half.graphs]
            parts += [folded(f"{name} kernel {i}: {k.name}", k.source) for i, k in enumerate(half.kernels)]
        return "\n".join(parts)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _counted(items: list[str]) -> list[str]:
    counts = dict.fromkeys(items, 0)
    for item in items:
        counts[item] += 1
    return [item if count == 1 else f"{item} x{count}" for item, count in counts.items()]


def _tally(items: list[str]) -> str:
    return ", ".join(_counted(items))


def _size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"
