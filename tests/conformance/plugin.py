"""The suites' options, the `judge` fixture, and PYTORCH_COLLECT_EXPECT.

Outcomes travel in test reports, so that under xdist only the controlling process writes the lists.
"""

import functools
import os
import time
from collections import defaultdict
from pathlib import Path

import pytest

from tests.conformance.expectations import DTYPES, Expectations, Failure, Key, ListError, wrong_results

LISTS = Path(__file__).parents[1] / "expectations"
SAVE_EVERY = 5  # seconds


def pytest_addoption(parser):
    add = parser.getgroup("conformance", "conformance over OpInfo").addoption
    add("--all-ops", action="store_true", help="run every op, and not a seeded slice")
    add("--ops", metavar="REGEX", help="run every op whose whole name matches")
    add("--dtypes", metavar="LIST", help="such as f32,bf16,i64, or all; each suite has its own default")
    add("--samples", type=int, metavar="N", help="at most N samples a test, 0 for all; each suite has its own default")
    add("--slice-seed", type=int, default=0, metavar="N", help="choose another slice")
    add("--expectations", type=Path, default=LISTS, metavar="FOLDER", help="where the lists are")


def pytest_configure(config):
    if unknown := [name for name in chosen_dtypes(config) or () if name not in DTYPES]:
        raise pytest.UsageError(f"--dtypes: unknown dtype {unknown[0]!r}; use all, or some of {' '.join(DTYPES)}")
    if collecting() and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Collector(config.getoption("expectations")))


def collecting():
    return os.environ.get("PYTORCH_COLLECT_EXPECT", "0") not in ("", "0")


def chosen_dtypes(config):
    text = config.getoption("dtypes")
    return list(DTYPES) if text == "all" else text and text.replace(",", " ").split()


@functools.cache
def expectations(folder, suite):
    return Expectations(folder / f"{suite}.txt")


@pytest.fixture
def judge(request):
    """Passes or fails the test, given the outcome of each call that it made."""

    def judge(suite, op, device, dtype, outcomes):
        if not outcomes:
            pytest.skip("eager accepts none of the samples")
        listed, key = expectations(request.config.getoption("expectations"), suite), Key(op, device, dtype)
        entry, failures = listed.entries.get(key), [outcome for outcome in outcomes if outcome]
        if collecting():
            plain = [outcome and tuple(outcome[:2]) for outcome in outcomes]
            request.node.user_properties.append(("outcomes", (suite, tuple(key), plain)))
            if not wrong_results(entry, failures):
                return
        if complaint := listed.complaint(key, outcomes):
            pytest.fail(complaint, pytrace=False)
        if len(failures) == len(outcomes):
            pytest.xfail(f"{entry.cause}: {entry.reason}")

    return judge


class Collector:
    """Saves as the run goes, so one that is killed keeps most of what it learnt."""

    def __init__(self, folder):
        self.folder, self.results, self.changes, self.errors = folder, defaultdict(dict), [], {}
        self.saved_at = time.monotonic()

    def pytest_runtest_logreport(self, report):
        for name, value in report.user_properties:
            if name == "outcomes":
                suite, key, outcomes = value
                self.results[suite][Key(*key)] = [outcome and Failure(*outcome) for outcome in outcomes]
        if time.monotonic() > self.saved_at + SAVE_EVERY:
            self.save()

    def save(self):
        this_release_only = os.environ["PYTORCH_COLLECT_EXPECT"] == "release"
        self.errors = {}
        for suite, results in list(self.results.items()):
            try:
                listed = Expectations(self.folder / f"{suite}.txt")  # as it is now: a run can be long
                changes = [listed.collect(key, results[key], this_release_only) for key in sorted(results)]
                if any(changes):
                    listed.save()
                    self.changes += [f"{listed.path.name}: {change}" for change in changes if change]
                del self.results[suite]
            except (ListError, OSError) as error:
                self.errors[suite] = f"{suite}.txt was not rewritten: {error}"
        self.saved_at = time.monotonic()

    def pytest_sessionfinish(self, session):
        self.save()
        if self.errors:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section("expectation lists")
        for line in [*sorted(self.changes), *self.errors.values()] or ["nothing changed"]:
            terminalreporter.line(line)
