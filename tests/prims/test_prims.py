import pytest
import torch

import prims
from executors.driver.aten import evaluate
from prims import philox
from refs.tracing.tracer import Tracer


def test_the_set_stays_small():
    assert len(prims.__all__) <= 110


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_prims_run_on_real_and_meta_tensors(device):
    x = torch.ones(2, 3, device=device)
    y = prims.sum(prims.add(prims.transpose(x, (1, 0)), 2), (1,))
    assert (y.shape, y.device.type) == ((3,), device)


@pytest.mark.parametrize(("other", "cause"), [(torch.ones(3), "broadcast"), (torch.ones(2, 3).double(), "one dtype")])
def test_prims_neither_broadcast_nor_promote(other, cause):
    with pytest.raises(RuntimeError, match=cause):
        prims.add(torch.ones(2, 3), other)


def test_a_library_prim_is_no_door_to_other_operators():
    with pytest.raises(ValueError, match="stands for"):
        prims.matmul(torch.ops.aten.sin.default, (torch.ones(1),), ())


def test_a_graph_prints_as_python_that_computes_it():
    x, tracer = torch.randn(4, 5), Tracer()
    graph = tracer.graph([tracer.run(lambda x: x.softmax(1).clamp(max=float("inf")), tracer.input(x))])
    scope = {"prims": prims, "torch": torch}
    exec(str(graph), scope)
    torch.testing.assert_close([*scope["graph"](x), *evaluate(graph, [x])], [x.softmax(1)] * 2)


def test_philox_gives_the_published_answer_for_zeros():
    zero = torch.tensor(0)
    assert philox.words(zero, zero, zero[None]).tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]
