"""The suites' options, the `judge` fixture, and PYTORCH_COLLECT_EXPECT.

A project asks for it with `pytest_plugins = ["refs.testing.plugin"]`. It has no entry point, so no other project's
run pays for it or meets its options. Outcomes travel in test reports, so that under xdist only the controlling process
writes the lists.
"""

import argparse
import os
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from refs.testing.expectations import DTYPES, Expectations, Failure, Key, ListError, Outcome, read_once, wrong_results

SAVE_EVERY = 5  # seconds


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("conformance", "conformance of refs and kernels").addoption
    add("--all-ops", action="store_true", help="run every op, and not a seeded slice")
    add("--ops", metavar="REGEX", help="run every op whose whole name matches")
    add("--dtypes", type=_dtypes, metavar="LIST", help="such as f32,bf16,i64, or all")
    add("--samples", type=int, metavar="N", help="at most N samples a test, 0 for all")
    add("--slice-seed", type=int, default=0, metavar="N", help="choose another slice")
    add("--expectations", type=Path, metavar="FOLDER", help="where the lists are")


def _dtypes(text: str) -> list[str]:
    names = list(DTYPES) if text == "all" else text.replace(",", " ").split()
    if unknown := [name for name in names if name not in DTYPES]:
        raise argparse.ArgumentTypeError(f"unknown dtype {unknown[0]!r}; use all, or some of {' '.join(DTYPES)}")
    return names


def pytest_configure(config: pytest.Config) -> None:
    if _collecting() and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Collector())


def _collecting() -> bool:
    return os.environ.get("PYTORCH_COLLECT_EXPECT", "0") not in ("", "0")


@pytest.fixture
def judge(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Passes or fails the test by the list at `path`, given the outcome of each call that it made."""

    def judge(path: Path, op: str, device: str, dtype: str, outcomes: list[Outcome]) -> None:
        if not outcomes:
            pytest.skip("eager accepts none of the samples")
        listed, key = read_once(path), Key(op, device, dtype)
        entry, failures = listed.entries.get(key), [outcome for outcome in outcomes if outcome]
        if _collecting():
            plain = [outcome and tuple(outcome[:2]) for outcome in outcomes]
            request.node.user_properties.append(("outcomes", (str(path), tuple(key), plain)))
            if not wrong_results(entry, failures):
                return
        if complaint := listed.complaint(key, outcomes):
            pytest.fail(complaint, pytrace=False)
        if entry and len(failures) == len(outcomes):
            pytest.xfail(f"{entry.cause}: {entry.reason}")

    return judge


class Collector:
    """Saves as the run goes, so one that is killed keeps most of what it learnt."""

    def __init__(self) -> None:
        self.results: dict[str, dict[Key, list[Outcome]]] = defaultdict(dict)  # by the list's path
        self.changes: list[str] = []
        self.errors: list[str] = []
        self.saved_at = time.monotonic()

    def pytest_runtest_logreport(self, report: Any) -> None:
        for name, value in report.user_properties:
            if name == "outcomes":
                path, key, outcomes = value
                self.results[path][Key(*key)] = [outcome and Failure(*outcome) for outcome in outcomes]
        if time.monotonic() > self.saved_at + SAVE_EVERY:
            self.save()

    def save(self) -> None:
        this_release_only = os.environ["PYTORCH_COLLECT_EXPECT"] == "release"
        self.errors = []
        for path, results in list(self.results.items()):
            try:
                listed = Expectations(path)  # as it is now: a run can be long
                changes = [listed.collect(key, results[key], this_release_only) for key in sorted(results)]
                if any(changes):
                    listed.save()
                    self.changes += [f"{listed.path.name}: {change}" for change in changes if change]
                del self.results[path]
            except (ListError, OSError) as error:
                self.errors.append(f"{Path(path).name} was not rewritten: {error}")
        self.saved_at = time.monotonic()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.save()
        if self.errors:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("expectation lists")
        for line in [*sorted(self.changes), *self.errors] or ["nothing changed"]:
            terminalreporter.line(line)
