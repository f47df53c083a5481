"""The lists' machinery, on a miniature suite whose outcomes are known."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from refs.testing.expectations import RELEASE, RELEASES, WRONG, Expectations, Failure, Key, ListError

GAP, BAD = Failure("gap", "no ref"), Failure(WRONG, "3, not 4")
KEY = Key("add", "cpu", "f32")
# The lists need no torch, and each of these runs would spend seconds on importing it for the packages around them.
CONFTEST = """
import importlib.util, sys

for name in ("refs", "refs.testing"):
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
pytest_plugins = ["refs.testing.plugin"]
"""
SUITE = """
import os, pathlib, pytest
from refs.testing import plugin
from refs.testing.expectations import Failure

GAP = Failure("gap", "no ref")
OUTCOMES = {"add": [None, None], "fft": [GAP, GAP], "sort": [None, GAP], "zeta": [GAP]}

@pytest.mark.parametrize("dtype", ["f32", "b8"])
@pytest.mark.parametrize("op", OUTCOMES)
def test_op(judge, op, dtype):
    if op == os.environ.get("INTERRUPT_AT"):
        raise KeyboardInterrupt
    plugin.SAVE_EVERY = -1 if "KILL_AT" in os.environ else plugin.SAVE_EVERY
    if op == os.environ.get("KILL_AT"):
        os._exit(9)
    judge(pathlib.Path(__file__).with_name("mini.txt"), op, "cpu", dtype, OUTCOMES[op])
"""
RIGHT = """\
# A heading.

fft | cpu | b8 f32 | xfail | gap: no ref
sort | cpu | b8 f32 | skip | gap: no ref
zeta | cpu | b8 f32 | xfail | gap: no ref
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mini.txt"


@pytest.fixture
def listed(path):
    def listed(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Expectations(path)

    return listed


@pytest.fixture
def run(tmp_path):
    (tmp_path / "test_mini.py").write_text(SUITE)
    (tmp_path / "conftest.py").write_text(CONFTEST)

    def run(*options, collect="0", **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        search = os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
        variables |= {"PYTORCH_COLLECT_EXPECT": collect, "PYTHONPATH": search, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", *options]
        return subprocess.run(command, cwd=tmp_path, env=inherited | variables, capture_output=True, text=True)

    return run


def test_a_true_list_passes_and_a_stale_entry_fails(run, path):
    path.write_text(RIGHT)
    assert run().returncode == 0
    path.write_text(RIGHT + "add | cpu | f32 | xfail | gap: long since closed\n")
    result = run()
    assert result.returncode == 1 and "unexpected success" in result.stdout and "mini.txt:6" in result.stdout


def test_deleted_entries_come_back_under_xdist_and_then_nothing_changes(run, path):
    path.write_text("# A heading.\n")
    assert run().returncode == 1
    assert "mini.txt: + fft | cpu | f32 | xfail | gap: no ref" in run("-n", "2", collect="1").stdout
    assert path.read_text() == RIGHT
    assert "nothing changed" in run("-n", "2", collect="1").stdout
    assert path.read_text() == RIGHT


def test_collecting_touches_only_what_ran_and_keeps_reasons(run, path):
    path.write_text(
        "add | cpu | b8 f32 | xfail | gap: stale\nadd | cuda | f32 | xfail | gap: stale\n"
        "# See the manual.\nsort | cpu | f32 | xfail | library: in my own words\n"
    )
    assert run("-k", "f32 and (add or sort)", collect="1").returncode == 0
    assert path.read_text() == (
        "add | cpu | b8 | xfail | gap: stale\nadd | cuda | f32 | xfail | gap: stale\n"
        "# See the manual.\nsort | cpu | f32 | skip | library: in my own words\n"
    )


def test_an_interrupted_run_leaves_the_list_whole(run, path):
    path.write_text(RIGHT.replace("fft | cpu | b8 f32 | xfail | gap: no ref\n", ""))
    assert run(collect="1", INTERRUPT_AT="sort").returncode == pytest.ExitCode.INTERRUPTED
    assert path.read_text() == RIGHT


def test_a_killed_run_keeps_what_it_found(run, path):
    path.write_text(RIGHT.replace("fft | cpu | b8 f32 | xfail | gap: no ref\n", ""))
    assert run(collect="1", KILL_AT="sort").returncode == 9
    assert path.read_text() == RIGHT


def test_an_interrupted_write_leaves_the_list_whole(listed, path, monkeypatch):
    def interrupt(*paths):
        raise KeyboardInterrupt

    expectations = listed(RIGHT)
    expectations.collect(KEY, [GAP])
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        expectations.save()
    assert path.read_text() == RIGHT and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("entry", "outcomes", "passes"),
    [
        ("", [None, None], True),
        ("", [None, GAP], False),
        ("xfail | gap: x", [GAP, GAP], True),
        ("xfail | gap: x", [GAP, None], False),
        ("skip | gap: x", [GAP, None], True),
        ("skip | gap: x", [GAP, BAD], False),
        ("xfail | pytorch: x", [BAD], False),
        ("skip | eager: x", [None, BAD], True),
    ],
)
def test_each_call_is_judged(listed, entry, outcomes, passes):
    assert (listed(entry and f"add | cpu | f32 | {entry}").complaint(KEY, outcomes) is None) == passes


def test_a_wrong_value_is_never_collected(listed):
    expectations = listed("")
    assert expectations.collect(KEY, [GAP, BAD]) is None and not expectations.entries


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(" | ", "|").rstrip(),
        lambda text: text.replace(" | ", " \t|\u00a0 ").replace("\n", "  \n\n "),
        lambda text: text.replace("b8 f32", "f32, b8"),
    ],
)
def test_line_ends_marks_and_spacing_read_the_same(listed, edit):
    assert listed(edit(RIGHT)).text() == RIGHT


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b"ad | cpu | f32 | skip | gap: x", "unknown op 'ad'"),
        (b"add | cpu | f33 | skip | gap: x", "unknown dtype 'f33'"),
        (b"add | gpu | f32 | skip | gap: x", "unknown device 'gpu'"),
        (b"add | cpu 1.9 | f32 | skip | gap: x", "unknown torch release"),
        (b"add | cpu | f32 | maybe | gap: x", "unknown kind"),
        (b"add | cpu | f32 | skip | gap:", "expected `cause: reason`"),
        (b"add | cpu | f32", "expected `op "),
        (b"fft | cpu | f32 | skip | gap: x", "fft on cpu in f32 is on line 3 too"),
        (b"add | cpu | f32 | skip | gap: \xe9", "not UTF-8"),
    ],
)
def test_a_mistake_is_reported_with_its_line(listed, line, problem):
    with pytest.raises(ListError, match=f"mini.txt:6: {problem}"):
        listed(RIGHT.encode() + line).check_ops({"add", "fft", "sort", "zeta"})


def test_one_release_can_differ_from_the_others(listed):
    expectations = listed("add | cpu | f32 | xfail | gap: no ref")
    expectations.collect(KEY, [None], this_release_only=True)
    others = f"add | cpu {' '.join(r for r in RELEASES if r != RELEASE)} | f32 | xfail | gap: no ref\n"
    assert expectations.text() == others
    assert listed(others).complaint(KEY, [None]) is None and listed(others).collect(KEY, [None]) is None
