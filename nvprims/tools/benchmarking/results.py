"""What `benchmark` returns: a table for a terminal, and a chart for a notebook."""

import html
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nvprims.reporting.report import Report
from nvprims.reporting.summary import size, unfused_lines

_MOST_KERNELS = 12  # shown
_NAME_WIDTH = 48
_HOST_BOUND = 1.5  # times the GPU's time, beyond which a step is said to wait for the host
_EAGER, _OURS = "#8c959f", "#2a78d6"


@dataclass(frozen=True)
class Timing:
    """Seconds for one call, with its backward if it has one. The GPU's figures are None on the emulator."""

    step: float  # in a run of calls
    host: float  # until the call returns
    first: float  # of the first call
    gpu: float | None = None  # in kernels
    launches: int | None = None
    peak_bytes: int | None = None


@dataclass(frozen=True)
class KernelTime:
    """All of one call's launches of the kernels with this name."""

    name: str
    launches: int
    seconds: float | None
    bytes_moved: int | None = None  # None for PyTorch's kernels
    share: float | None = None  # of a large copy's bandwidth; over 1 if its data is in the L2 cache


@dataclass(frozen=True, repr=False)
class Benchmark:
    device: str
    eager: Timing
    fused: Timing
    kernels: list[KernelTime]  # of the fused call, longest first
    report: Report

    @property
    def speedup(self) -> float:
        return self.eager.step / self.fused.step

    def __str__(self) -> str:
        totals = [[title, show(eager), show(fused)] for title, show, eager, fused in self._rows()]
        kernels = [_kernel_cells(kernel) for kernel in self.kernels[:_MOST_KERNELS]]
        lines = [*self._verdict(), "", *_table(["", "eager", "nvprims"], totals)]
        if kernels:
            lines += ["", *_table(["kernel", "launches", "time", "moves", "bandwidth"], kernels)]
        if len(self.kernels) > _MOST_KERNELS:
            lines.append(f"and {len(self.kernels) - _MOST_KERNELS} more, in .kernels")
        return "\n".join(lines)

    __repr__ = __str__

    def _verdict(self) -> list[str]:
        fused, lines = self.fused, unfused_lines(self.report.fallbacks)
        if fused.gpu is None:
            return [*lines, "The emulator ran the kernels, so these times say nothing about a GPU."]
        backward = " with its backward" if self.report.backward.kernels else ""
        lines.append(f"On {self.device}, a call{backward} runs at {self.speedup:.2f} times eager's speed.")
        if (saved := self.eager.step - fused.step) > 0:
            lines.append(f"The first call's {_time(fused.first)} is repaid after {fused.first / saved:,.0f} calls.")
        if fused.step > _HOST_BOUND * fused.gpu:
            lines.append("The GPU waits for the host: compile more of the step at once, or use a larger batch.")
        return lines

    def _rows(self) -> list[tuple[str, Callable[[Any], str], float, float]]:
        shown: dict[str, tuple[str, Callable[[Any], str]]] = {
            "step": ("a call", _time),
            "host": ("on the host", _time),
            "gpu": ("on the GPU", _time),
            "launches": ("launches", str),
            "peak_bytes": ("peak memory", size),
            "first": ("first call", _time),
        }
        rows = [(*shown[name], getattr(self.eager, name), getattr(self.fused, name)) for name in shown]
        return [row for row in rows if row[2] is not None]

    def svg(self) -> str:
        """Each figure beside eager's, and then the longest kernels."""
        groups = [
            [(f"{title}, eager", eager, show(eager), _EAGER), (f"{title}, nvprims", fused, show(fused), _OURS)]
            for title, show, eager, fused in self._rows()
        ]
        groups.append([_kernel_bar(kernel) for kernel in self.kernels[:_MOST_KERNELS]])
        return _bars([group for group in groups if group])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(chr(10).join(self._verdict()))}</pre>\n{self.svg()}"


Bar = tuple[str, float, str, str]  # label, length, the text at its end, colour


def _kernel_bar(kernel: KernelTime) -> Bar:
    name, _, time, moved, share = _kernel_cells(kernel)
    colour = _EAGER if kernel.bytes_moved is None else _OURS
    if kernel.seconds is None:
        return name, kernel.bytes_moved or 0, moved, colour
    return name, kernel.seconds, f"{time}, {share} of a copy's bandwidth" if share else time, colour


def _bars(groups: list[list[Bar]], left: int = 340, longest: int = 260, row: int = 18) -> str:
    """Each group has a scale of its own."""
    parts, y = [], row // 2
    for group in groups:
        scale = longest / (max(length for _, length, _, _ in group) or 1)
        for label, length, text, colour in group:
            width = max(length * scale, 1)
            parts += [
                f'<text x="{left - 8}" y="{y + 11}" text-anchor="end">{html.escape(label)}</text>',
                f'<rect x="{left}" y="{y}" width="{width:.1f}" height="{row - 4}" fill="{colour}"/>',
                f'<text x="{left + width + 6:.1f}" y="{y + 11}">{html.escape(text)}</text>',
            ]
            y += row
        y += row // 2
    frame = f'width="{left + longest + 240}" height="{y}" font-family="sans-serif" font-size="12" fill="currentColor"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>{"".join(parts)}</svg>'


def _kernel_cells(kernel: KernelTime) -> list[str]:
    return [
        kernel.name.removeprefix("void ")[:_NAME_WIDTH],
        str(kernel.launches),
        "" if kernel.seconds is None else _time(kernel.seconds),
        "" if kernel.bytes_moved is None else size(kernel.bytes_moved),
        "" if kernel.share is None else f"{kernel.share:.0%}",
    ]


def _table(head: list[str], rows: list[list[str]]) -> list[str]:
    """Columns with nothing in them are left out."""
    first, *rest = [column for column in zip(head, *rows) if any(column[1:])]
    columns = [[cell.ljust(max(map(len, first))) for cell in first]]
    columns += [[cell.rjust(max(map(len, column))) for cell in column] for column in rest]
    return ["   ".join(cells).rstrip() for cells in zip(*columns)]


def _time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
