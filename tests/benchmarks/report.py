"""Measures the kernels of docs/performance.md, and rewrites their tables and their chart.

python tests/benchmarks/report.py                         measures on this GPU, in about ten minutes
python tests/benchmarks/report.py KERNELS.json MORE.json  uses what `run.py --json` wrote
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
DOCS = HERE.parent.parent / "docs"
ENGINES = {"eager": "Eager", "inductor": "Inductor", "tuned": "Inductor, tuned", "nvprims": "nvprims"}
COLOURS = {"eager": "#b0b0b0", "inductor": "#f0b060", "tuned": "#d07010", "nvprims": "#1f6fb4"}


def measure():
    kernels, more = (Path(tempfile.mkdtemp()) / "results" for _ in range(2))
    subprocess.run([sys.executable, HERE / "run.py", "--json", kernels], check=True)
    further = ["--more", "more_workloads", "--only", "more_", "--engines", "inductor,nvprims"]
    subprocess.run([sys.executable, HERE / "run.py", "--json", more, *further], check=True)
    return kernels, more


def table(heading, rows):
    lines = [heading, ["---", *["--:"] * (len(heading) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def kernel_table(results, engines):
    rows = results["rows"]

    def across(label, cell):
        return [label, "", *map(cell, engines)]

    def share(engine):
        return f"**{statistics.geometric_mean(row['floor_us'] / row[engine]['us'] for row in rows.values()):.1%}**"

    body = [[name, f"{row['floor_us']:.0f}", *(f"{row[e]['us']:.0f}" for e in engines)] for name, row in rows.items()]
    body += [
        across("**Share of the floor's speed, geometric mean**", share),
        across("Median first call, s", lambda e: f"{statistics.median(row[e]['cold_s'] for row in rows.values()):.2f}"),
        across("Small call, µs", lambda engine: f"{results['overhead_us'][engine]:.1f}"),
    ]
    return table(["Workload, µs", "Floor", *(ENGINES[engine] for engine in engines)], body)


def loss_table(results):
    """The workloads more than 5% slower than under Inductor, and the six furthest from the floor."""
    rows = {
        name: (row["floor_us"], row["inductor"]["us"], row["nvprims"]["us"]) for name, row in results["rows"].items()
    }
    by_share = sorted(rows, key=lambda name: rows[name][0] / rows[name][2])
    shown = [name for k, name in enumerate(by_share) if k < 6 or rows[name][2] > 1.05 * rows[name][1]]
    body = [[name.removeprefix("more_"), *(f"{us:.0f}" for us in rows[name])] for name in shown]
    shares = (statistics.geometric_mean(row[0] / row[k] for row in rows.values()) for k in (1, 2))
    body.append([f"**Share of the floor's speed, all {len(rows)}**", "", *(f"**{share:.1%}**" for share in shares)])
    return table(["Workload, µs", "Floor", "Inductor", "nvprims"], body)


def draw(results, engines):
    rows = results["rows"]
    figure, axes = plt.subplots(figsize=(9, 0.42 * len(rows) + 1), layout="constrained")
    for k, engine in enumerate(engines):
        places = [i + (k - (len(engines) - 1) / 2) * 0.8 / len(engines) for i in range(len(rows))]
        shares = [100 * row["floor_us"] / row[engine]["us"] for row in rows.values()]
        axes.barh(places, shares, 0.8 / len(engines), label=ENGINES[engine], color=COLOURS[engine])
    axes.axvline(100, color="black", linestyle="--", linewidth=1, label="Floor")
    axes.set_yticks(range(len(rows)), rows)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"Speed as a percentage of the floor's, on an {results['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engines) + 1, frameon=False)
    figure.savefig(DOCS / "performance.png", dpi=100)


def main(paths):
    kernels, more = (Path(path).read_text() for path in paths or measure())
    results = json.loads(kernels)
    engines = [engine for engine in ENGINES if engine in results["overhead_us"]]
    tables = {"kernels": kernel_table(results, engines), "more": loss_table(json.loads(more))}
    page = DOCS / "performance.md"
    text = page.read_text()
    for name, content in tables.items():
        text = re.sub(rf"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{content}\n\2", text, flags=re.S)
    page.write_text(text)
    draw(results, engines)


if __name__ == "__main__":
    main(sys.argv[1:])
