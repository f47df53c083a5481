"""Draws kernels as boxes, with an arrow wherever one reads what another wrote. No drawing program is needed."""

import html
import json
import textwrap
from collections.abc import Sequence

from executors.program import Kernel

Half = tuple[str, Sequence[Kernel], Sequence[tuple[int, int]]]  # a title, its kernels, and (writer, reader) pairs

_COLUMNS, _WIDTH, _LINE, _GAP, _MARGIN = 72, 540, 16, 14, 110


def _label(kernel: Kernel) -> list[str]:
    paragraphs = [kernel.name, ", ".join(dict.fromkeys(kernel.operations)), *(f"cut: {cut}" for cut in kernel.cuts)]
    return [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, _COLUMNS)]


def as_dot(halves: Sequence[Half]) -> str:
    lines = ["digraph kernels {", "  node [shape=box, fontname=monospace];"]
    for title, kernels, edges in halves:
        lines.append(f'  subgraph cluster_{title} {{ label="{title}";')
        labels = [json.dumps("\n".join(_label(kernel)), ensure_ascii=False) for kernel in kernels]
        lines += [f"    {title}{i} [label={label}];" for i, label in enumerate(labels)]
        lines += [f"    {title}{writer} -> {title}{reader};" for writer, reader in edges]
        lines.append("  }")
    return "\n".join([*lines, "}"])


def as_svg(halves: Sequence[Half]) -> str:
    """One column in launch order. Arrows curve through the left margin, wider the further they reach."""
    shapes, y = [], 0
    for title, kernels, edges in halves:
        shapes.append(f'<text x="{_MARGIN}" y="{y + _LINE}" font-weight="bold" fill="currentColor">{title}</text>')
        y += _LINE + _GAP
        middles = []
        for kernel in kernels:
            label = _label(kernel)
            height = _LINE * len(label) + 8
            shapes.append(
                f'<rect x="{_MARGIN}" y="{y}" width="{_WIDTH}" height="{height}" rx="5" fill="#eef5e6" stroke="#567"/>'
            )
            for row, line in enumerate(label, 1):
                shapes.append(f'<text x="{_MARGIN + 8}" y="{y + row * _LINE}" fill="#111">{html.escape(line)}</text>')
            middles.append(y + height // 2)
            y += height + _GAP
        for writer, reader in edges:
            start, end, bend = middles[writer] + 4, middles[reader] - 4, max(0, _MARGIN - 25 * (reader - writer))
            shapes.append(
                f'<path d="M{_MARGIN},{start} C{bend},{start} {bend},{end} {_MARGIN},{end} m-7,-4 l7,4 l-7,4" '
                'fill="none" stroke="#789"/>'
            )
    size = f'width="{_MARGIN + _WIDTH + 2}" height="{y}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">'
    return "\n".join([opening, *shapes, "</svg>"])
