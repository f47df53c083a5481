"""No kernel asks for more shared memory than its device has."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import nvprims
from executors.driver import autotune, jobs
from executors.driver.plan import make_plan
from executors.options import Options
from executors.runtime.emulator.target import emulator_target
from executors.scheduling.heuristics import candidates
from executors.target import BuildError, Properties

KB = 1024
DEVICES = {
    "H100": Properties(),
    "4090": Properties((8, 9), 128, 1536, shared_per_multiprocessor=100 * KB, shared_per_block=99 * KB, max_cluster=1),
    "T4": Properties((7, 5), 40, 1024, shared_per_multiprocessor=64 * KB, shared_per_block=64 * KB, max_cluster=1),
}


def norms(x, *affine):
    for weight, bias in zip(affine[::2], affine[1::2]):
        x = F.layer_norm(x, weight.shape, weight, bias)
    return x


def arguments(rows, width, count, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(rows, width), *[(width,)] * 2 * count]]


def written_jobs(monkeypatch, properties, tunes=False):
    """Makes the emulator imitate a device. The list fills with each job that is written for it."""
    written, fit = [], jobs.JobWriter._write_to_fit

    def recording(self, problem, in_memory, schedule):
        for candidate in [*(candidates(problem, properties) if tunes else ()), schedule]:
            written.append((candidate, fit(self, problem, in_memory, candidate)))
        return written[-1][1]

    monkeypatch.setattr(jobs.JobWriter, "_write_to_fit", recording)
    monkeypatch.setattr("executors.driver.compile.emulator_target", lambda: emulator_target(properties))
    return written


@pytest.mark.parametrize("name", DEVICES)
def test_stacked_norms_fit_with_every_schedule_that_tuning_would_try(name, monkeypatch):
    written = written_jobs(monkeypatch, DEVICES[name], tunes=True)
    monkeypatch.setattr(type(emulator_target()), "build", lambda self, code: None)
    for width, count in ((14336, 3), (4096, 2)):
        for dtype in (torch.float32, torch.bfloat16):
            assert nvprims.explain(norms, *arguments(512, width, count, dtype), executor="emulator").kernels
    assert max(job.template.shared_bytes for _, job in written) <= DEVICES[name].shared_per_block
    assert name == "T4" or any(job.schedule != wanted for wanted, job in written)  # there the estimate suffices


@pytest.mark.parametrize("shared_per_block", [40 * KB, KB])
def test_a_leaner_schedule_computes_the_same(shared_per_block, monkeypatch):
    """The heuristics are told of an H100's memory, so what they choose is too much."""
    choose, device = jobs.choose, replace(Properties(), multiprocessors=2)
    monkeypatch.setattr(jobs, "choose", lambda problem, properties: choose(problem, device))
    written = written_jobs(monkeypatch, replace(device, shared_per_block=shared_per_block))
    args = arguments(96, 2048, 1)
    got, expected = (
        torch.autograd.grad(fn(*args), args, args[0].cos())
        for fn in (nvprims.jit(norms, executor="emulator", strict=True), norms)
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert any(job.schedule != wanted for wanted, job in written)
    assert max(job.template.shared_bytes for _, job in written) <= shared_per_block


def test_tuning_passes_over_a_candidate_that_the_device_will_not_load(monkeypatch, tmp_path):
    def refuse():
        raise BuildError("it needs too much")

    def build(code):
        return refuse if texts.setdefault(code.text, len(texts)) == 1 else lambda: None

    def measure(jobs, target):
        timed.extend(jobs)
        return [2.0, 1.0]

    monkeypatch.setenv("NVPRIMS_CACHE_DIR", str(tmp_path))
    texts, timed, target = {}, [], SimpleNamespace(properties=Properties(), build=build)
    (graph,) = nvprims.explain(lambda x: x.amax(1), torch.empty(3000, 520), executor="aten").graphs
    chooser = autotune.tuner(target, 3, measure)
    (launch,) = make_plan(graph, Options("emulator"), torch.device("cpu"), Properties(), (), chooser).steps
    assert len(timed) == 2 and launch.jobs[0].schedule == timed[1].schedule and len(texts) == 3
