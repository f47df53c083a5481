"""`record`, and what a compile shows while it runs."""

import io
import time

import pytest
import torch

import nvprims
from executors import events
from executors.events import progress


def test_it_counts_launches_and_compiles_by_any_way_in(way, device):
    fast, x = way.wrap(lambda a: (a.acosh() @ a).asinh()), torch.full((5, 5), 2.0, device=device, requires_grad=True)
    reports = []
    for _ in range(3):
        with nvprims.record() as report, way.block():
            y = fast(x)
            gradients = torch.autograd.grad(y, x, torch.ones_like(y))
        reports.append(report)
    first, _, last = reports
    assert first.traces and first.compile_seconds > 0 and "compiling took" in str(first)
    assert (last.traces, last.builds, last.compile_seconds) == (0, 0, 0) and gradients
    assert last.forward.kernels and last.backward.kernels and not events.listeners
    assert [(each.operation, each.library) for each in last.fallbacks] == [("aten.mm.default", True)] * 3


def test_a_report_of_thirty_layers_is_short_and_begins_with_what_is_not_fused(device, executor):
    x = torch.ones(4, 4, device=device)
    with nvprims.TorchRefsNvfuserMode(executor=executor, min_bytes=0, skip_ops=["aten.cos"]) as mode:
        for _ in range(30):
            x = (x @ x).sin().cos()
    lines = str(mode.report).splitlines()
    assert lines[:2] == ["not fused: 30 calls", "  PyTorch runs aten.cos.default x30: it is in skip_ops"]
    assert "30 kernels (1 distinct)" in lines[2] and len(lines) < 12


def test_stages_are_spans_in_the_profiler(device, executor):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        nvprims.jit(lambda a: a.sin() + 1, executor=executor)(torch.ones(3, device=device))
    assert {"nvprims: trace", "nvprims: plan", "nvprims: build"} <= {event.name for event in profile.events()}


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_compile_shows_progress_only_on_a_terminal(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    with events.stage("plan"):
        for _ in range(200 if terminal else 10):
            if not screen.getvalue():
                time.sleep(0.05)
    shown = [text for text in screen.getvalue().split("\r") if text]
    assert (shown[0].startswith("nvprims: planning") and shown[-1].isspace()) if terminal else not shown
