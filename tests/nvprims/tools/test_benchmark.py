"""`benchmark` measures what ran, shows it, and changes nothing. No test depends on how long anything takes."""

from xml.etree import ElementTree

import pytest
import torch

from nvprims import Report, benchmark
from nvprims.tools.benchmarking.results import Benchmark, KernelTime, Timing


@pytest.mark.gpu
def test_a_training_call_is_measured_and_left_as_it_was(device):
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout()
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(64, 32, device=device)
    before, state = [tensor.clone() for tensor in model.state_dict().values()], torch.get_rng_state()
    result = benchmark(model, x)
    assert all(map(torch.equal, before, model.state_dict().values())) and torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())

    assert result.report.forward.kernels and result.report.backward.kernels and not result.report.traces
    ours = [kernel for kernel in result.kernels if kernel.bytes_moved is not None]
    assert sum(kernel.launches for kernel in ours) == len(result.report.kernels)
    assert sum(kernel.bytes_moved for kernel in ours) == sum(k.bytes_moved for k in result.report.kernels)
    assert result.speedup == result.eager.step / result.fused.step > 0
    if device == "cuda":
        assert all(kernel.share > 0 for kernel in ours) and len(ours) < len(result.kernels)
        assert result.fused.gpu == pytest.approx(sum(kernel.seconds for kernel in result.kernels))
        assert result.eager.peak_bytes > 0 and "times eager's speed" in str(result)
    else:
        assert "say nothing about a GPU" in str(result) and "peak memory" not in str(result)
    assert ours[0].name[:40] in str(result) and ours[0].name[:40] in result._repr_html_()


def test_a_tensor_with_a_history_keeps_it(device):
    leaf = torch.ones(8, device=device, requires_grad=True)
    x = leaf.exp()
    assert benchmark(lambda given: given.sin() * x, x).report.backward.kernels
    x.sum().backward()
    assert torch.equal(leaf.grad, x)


def test_a_compiled_function_keeps_its_settings(device, executor):
    def source(numerics):
        compiled = torch.compile(lambda x: x.sin() * x, backend="nvprims", options={"numerics": numerics})
        (kernel,) = benchmark(
            compiled, torch.ones(8, device=device, dtype=torch.half), executor=executor
        ).report.kernels
        return kernel.source

    assert source("eager") != source("default")


def test_the_table_and_the_chart_show_a_gpus_figures():
    kernels = [KernelTime("fused_add", 2, 30e-6, 2**26, 0.75), KernelTime("void gemm<a & b>", 1, 20e-6)]
    eager, fused = Timing(3e-4, 2e-4, 0.01, 2.5e-4, 9, 2**27), Timing(1e-4, 9e-5, 0.5, 5e-5, 3, 2**26)
    result = Benchmark("a GPU", eager, fused, kernels, Report())
    rows = [" ".join(line.split()) for line in str(result).splitlines()]
    assert "3.00 times eager's speed" in rows[0] and "2,500 calls" in rows[1] and "waits for the host" in rows[2]
    assert {"peak memory 128 MiB 64 MiB", "fused_add 2 30.0 us 64 MiB 75%", "gemm<a & b> 1 20.0 us"} <= set(rows)
    chart = ElementTree.fromstring(result.svg())
    assert "gemm<a & b>" in [element.text for element in chart]
    widths = [float(element.get("width")) for element in chart if element.tag.endswith("rect")]
    assert widths[0] == pytest.approx(3 * widths[1], rel=0.01)
