"""The lists of expected failures: reading, judging a test by them, and rewriting. Nothing here imports torch.

A line is `op | device | dtypes | xfail or skip | cause: reason`. It may limit itself to some torch releases by
naming them after the device. docs/testing.md has the rules.
"""

import codecs
import functools
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

DTYPES = {
    **{"b8": "bool", "u8": "uint8", "i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64"},
    **{"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"},
    **{"c32": "complex32", "c64": "complex64", "c128": "complex128"},
}
DEVICES = ("cpu", "cuda")
RELEASES = ("2.11", "2.12", "2.13", "2.14")
RELEASE = ".".join(version("torch").split(".")[:2])
CAUSES = ("gap", "library", "data", "pytorch", "eager")
WRONG = "wrong"  # the cause of a failure that only an `eager` entry excuses, and that is never collected


class ListError(ValueError):
    """A list has a mistake. The message starts with its file and line."""


class Failure(NamedTuple):
    cause: str
    reason: str
    call: str = ""


Outcome = Failure | None  # of one call


class Key(NamedTuple):
    op: str
    device: str
    dtype: str
    release: str = RELEASE


class Entry(NamedTuple):
    kind: str  # "xfail": every call fails. "skip": some may.
    cause: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kind} | {self.cause}: {self.reason}"


class Expectations:
    """One suite's list. A missing file is an empty list."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path)
        self.entries: dict[Key, Entry] = {}
        self.lines: dict[Key, int] = {}  # the line of each key
        # By the op that they stand above; "" for the heading, None for the end.
        self.comments: dict[str | None, list[str]] = defaultdict(list)
        try:
            wide = self.path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = self.path.read_text(encoding="utf-16" if wide else "utf-8-sig")
        except FileNotFoundError:
            text = ""
        except UnicodeDecodeError as error:
            raise ListError(f"{self.path}:{error.object.count(10, 0, error.start) + 1}: not UTF-8") from None
        pending: list[str] = []
        for number, spaced in enumerate(text.split("\n"), 1):
            line = " ".join(spaced.split())
            if line.startswith("#"):
                pending.append(spaced.strip())
            elif line or not self.entries:
                self.comments[self._read(line, number) if line else ""] += pending
                pending = []
        self.comments[None] = pending

    def _read(self, line: str, number: int) -> str:
        def require(condition: object, problem: str) -> None:
            if not condition:
                raise ListError(f"{self.path}:{number}: {problem}")

        fields = [field.strip() for field in line.split("|", 4)]
        require(len(fields) == 5 and all(fields), "expected `op | device | dtypes | xfail or skip | cause: reason`")
        op, where, dtypes, kind, why = fields
        device, *releases = where.split()
        cause, _, reason = (part.strip() for part in why.partition(":"))
        require(device in DEVICES, f"unknown device {device!r}; use one of {', '.join(DEVICES)}")
        require(kind in ("xfail", "skip"), f"unknown kind {kind!r}; use xfail or skip")
        require(cause in CAUSES and reason, f"expected `cause: reason`, with a cause among {', '.join(CAUSES)}")
        for release in releases:
            require(release in RELEASES, f"unknown torch release {release!r}; use {', '.join(RELEASES)}")
        for dtype in re.split("[ ,]+", dtypes):
            require(dtype in DTYPES, f"unknown dtype {dtype!r}; use {' '.join(DTYPES)}")
            for release in releases or RELEASES:
                key = Key(op, device, dtype, release)
                require(key not in self.entries, f"{op} on {device} in {dtype} is on line {self.lines.get(key)} too")
                self.entries[key], self.lines[key] = Entry(kind, cause, reason), number
        return op

    def check_ops(self, known: Collection[str]) -> None:
        for key, number in self.lines.items():
            if key.release == RELEASE and key.op not in known:
                raise ListError(f"{self.path}:{number}: unknown op {key.op!r}")

    def complaint(self, key: Key, outcomes: list[Outcome]) -> str | None:
        """Why the test fails, if it does. An outcome is a `Failure`, or None for a call that passed."""
        entry = self.entries.get(key)
        failures = [outcome for outcome in outcomes if outcome]
        if unexcused := wrong_results(entry, failures) or (failures if entry is None else []):
            shown = "".join(f"\n  {f.cause}: {f.reason}\n    {f.call}" for f in unexcused[:3])
            return f"{len(unexcused)} of {len(outcomes)} calls failed:{shown}"
        if entry and entry.kind == "xfail" and len(failures) < len(outcomes):
            return (
                f"unexpected success: {len(outcomes) - len(failures)} of {len(outcomes)} calls passed, but "
                f"{self.path}:{self.lines[key]} expects all to fail. PYTORCH_COLLECT_EXPECT=1 updates the list"
            )
        return None

    def collect(self, key: Key, outcomes: list[Outcome], this_release_only: bool = False) -> str | None:
        """Makes the list say what happened, and returns the change as text if there was one.

        The other releases follow, unless the list already sets them apart.
        """
        old = self.entries.get(key)
        failures = [outcome for outcome in outcomes if outcome]
        if wrong_results(old, failures) or (old and (old.kind, old.cause) == ("skip", "eager")):
            return None  # a bug to fix, or a result that is free to vary between runs and machines
        new = None
        if failures:
            kind = "xfail" if len(failures) == len(outcomes) else "skip"
            new = (
                old._replace(kind=kind) if old else Entry(kind, failures[0].cause, " ".join(failures[0].reason.split()))
            )
        if new == old:
            return None
        for release in [key.release] if this_release_only else RELEASES:
            if self.entries.get(other := key._replace(release=release)) == old:
                self.entries.pop(other, None)
                self.entries.update({other: new} if new else {})
        sign = "-" if new is None else "+" if old is None else "~"
        return f"{sign} {key.op} | {key.device} | {key.dtype} | {new or old}"

    def text(self) -> str:
        releases, dtypes = defaultdict(list), defaultdict(list)
        for key, entry in sorted(self.entries.items()):
            releases[key.op, key.device, key.dtype, entry].append(key.release)
        for (op, device, dtype, entry), some in releases.items():
            where = device if tuple(some) == RELEASES else " ".join([device, *some])
            dtypes[op, where, entry].append(dtype)
        rows = sorted(
            (op, where, sorted(map(list(DTYPES).index, names)), entry) for (op, where, entry), names in dtypes.items()
        )
        comments = dict(self.comments)
        lines = [*heading, ""] if (heading := comments.pop("", [])) else []
        for op, where, places, entry in rows:
            lines += comments.pop(op, [])
            lines.append(f"{op} | {where} | {' '.join(list(DTYPES)[place] for place in places)} | {entry}")
        return "".join(f"{line}\n" for line in lines + comments[None])

    def save(self) -> None:
        """All or nothing."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=self.path.parent, prefix=".partial-")
        try:
            with open(descriptor, "w", encoding="utf-8", newline="\n") as file:
                file.write(self.text())
            os.chmod(partial, self.path.stat().st_mode if self.path.exists() else 0o644)
            os.replace(partial, self.path)
        finally:
            Path(partial).unlink(missing_ok=True)


@functools.cache
def read_once(path: Path) -> Expectations:
    """The list as it was when this process first asked, though regenerating may have rewritten it since."""
    return Expectations(path)


def wrong_results(entry: Entry | None, failures: list[Failure]) -> list[Failure]:
    return [] if entry and entry.cause == "eager" else [failure for failure in failures if failure.cause == WRONG]
