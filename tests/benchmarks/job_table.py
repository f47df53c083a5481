"""The whole-job table of docs/performance.md, from the figures of field.py."""

import json
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
PEERS = {
    "inductor": "Inductor",
    "inductor+graphs": "Inductor, CUDA graphs",
    "inductor+gemv": "Inductor, tuned",
    "liger": "Liger",
}
MOST_OFF = 0.05
HEADING = (
    *("Job, ms a step", "Eager", "Fastest peer", "Its time", "nvprims", "Speed beside eager", "Beside the peer"),
    *("The mode", "First 4 steps, s: peer / nvprims", "Peak GiB: peer / nvprims"),
)
NOTES = {
    "†": "Nothing was fused.",
    "‡": f"The result is more than {MOST_OFF:.0%} from eager's.",
    "?": "The run did not record whether anything was fused.",
}


def read(paths):
    jobs = {}
    for path in paths:
        for name, engines in json.loads(Path(path).read_text()).items():
            jobs.setdefault(name, {}).update(engines)
    return jobs


def _time(row, ours=False):
    if "ms" not in row:
        return "fails" if row else ""
    marks = "‡" if not row.get("off", 0) <= MOST_OFF else ""
    if ours and "fused" not in row and "kinds" not in row:
        marks += "?"
    elif ours and not row.get("fused", row.get("kinds", {}).get("generated")):
        marks += "†"
    return f"{row['ms']:.{2 if row['ms'] < 10 else 1}f} {marks}".rstrip()


def _cells(name, engines):
    eager = engines.get("eager", {})
    ours = next((row for engine, row in engines.items() if engine.startswith("nvprims")), {})
    peers = [engine for engine in engines if engine in PEERS]
    fastest = min(peers, key=lambda engine: engines[engine].get("ms", float("inf")), default=None)
    peer = engines.get(fastest, {})

    def speed(other):
        return f"{other['ms'] / ours['ms']:.2f}×" if "ms" in other and "ms" in ours else ""

    def pair(key):
        return " / ".join(f"{row[key]:.1f}" if key in row else "-" for row in (peer, ours))

    times = [_time(eager), PEERS.get(fastest, ""), _time(peer), _time(ours, ours=True)]
    return [name, *times, speed(eager), speed(peer), _time(engines.get("mode", {}), True), pair("warm_s"), pair("gib")]


def render(jobs):
    rule = ["---", "--:", "---", *["--:"] * (len(HEADING) - 3)]
    rows = [HEADING, rule, *(_cells(name, engines) for name, engines in jobs.items())]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    notes = " ".join(f"{mark} {note}" for mark, note in NOTES.items() if mark in table)
    return f"{table}\n\n{notes}" if notes else table


def write(table, page=PAGE):
    place = re.compile(r"(<!-- jobs -->\n).*?(<!-- end -->)", re.S)
    text, found = place.subn(lambda match: f"{match[1]}{table}\n{match[2]}", page.read_text(encoding="utf-8"))
    if not found:
        raise SystemExit(f"{page} has no lines <!-- jobs --> and <!-- end --> to put the table between")
    page.write_text(text, encoding="utf-8")
