"""`explain`, and the forms that a report takes."""

from xml.etree import ElementTree

import pytest
import torch

import nvprims


@pytest.fixture(scope="module")
def report(device, executor):
    def fn(x, count):
        count += 1
        return (x.sin() @ x).relu()

    count = torch.zeros((), device=device)
    result = nvprims.explain(fn, torch.ones(4, 4, device=device, requires_grad=True), count, executor=executor)
    assert count == 0  # nothing ran
    return result


def test_it_lists_kernels_and_library_calls_with_their_lines(report):
    assert [fallback.operation for fallback in report.fallbacks] == ["aten.mm.default"] * 3
    assert all(fallback.library and __file__ in fallback.location for fallback in report.fallbacks)
    assert all(kernel.name in kernel.source and kernel.bytes_moved for kernel in report.kernels)
    assert "prims.sin" in str(report.forward.graphs[0]) and "prims.cos" in str(report.backward.graphs[0])


def test_it_reads_in_a_terminal(report):
    text = str(report)
    assert text.index("forward:") < text.index("saved for backward") < text.index("\nbackward:")
    assert all(kernel.name in text for kernel in report.kernels) and "PyTorch runs aten.mm.default" in text


def test_it_draws_a_box_for_each_kernel(report):
    boxes = ElementTree.fromstring(report.svg()).findall("{http://www.w3.org/2000/svg}rect")
    assert len(boxes) == len(report.kernels) == report.dot().count("[label=")
    assert report.svg() in report._repr_html_()


def test_cpu_tensors_are_left_to_pytorch_with_the_reason():
    (fallback,) = nvprims.explain(torch.sin, torch.ones(3)).fallbacks
    assert "not on a GPU" in fallback.reason
