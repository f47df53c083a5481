import functools
import gc
import operator
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import executors
import nvprims
import prims
import refs
from executors.options import parse_options

aten = torch.ops.aten


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.randn(4, 3, 5, device=device)


def targets(gm):
    calls = [node.target for node in gm.graph.nodes if node.op == "call_function"]
    return [str(target) for target in calls if target is not operator.getitem]


def left_as_aten(gm):
    return [name for name in targets(gm) if not name.startswith("nvprims.") and name != "aten.detach.default"]


def lowered(function, *args, tracing_mode="real", **options):
    with nvprims.TorchRefsNvfuserCapabilityMode(**options):
        return make_fx(function, tracing_mode=tracing_mode)(*args)


FUSIBLE = {
    "sigmoid": torch.sigmoid,
    "promotion": lambda a: a.half() * 2 + a.int(),
    "relu of NaN": lambda a: a.log().relu(),
    "softmax": lambda a: a.softmax(1),
    "gelu": F.gelu,
    "layer norm": lambda a: F.layer_norm(a, (5,)),
    "views": lambda a: a.permute(2, 0, 1).exp().reshape(5, 12).unsqueeze(0).expand(2, 5, 12) + 1,
    "cpu scalar": lambda a: a * torch.full((), 2.0),
    "var_mean": lambda a: torch.var_mean(a, 1, keepdim=True)[0] + a,
    "sign and remainder": lambda a: a.sign() + a % 0.5 + a.isfinite(),
}


@pytest.mark.parametrize("name", FUSIBLE)
@pytest.mark.parametrize("tracing_mode", ["real", "fake"])
def test_a_fusible_operation_becomes_nvprims(name, x, tracing_mode):
    gm = lowered(FUSIBLE[name], x, tracing_mode=tracing_mode)
    assert left_as_aten(gm) == []
    for result in (gm(x * 2), executors.execute(gm, x * 2)):
        assert_close(result, FUSIBLE[name](x * 2), equal_nan=True, check_stride=True)


def test_other_operations_stay_whole(x):
    gm = lowered(lambda a: torch.sigmoid(a.cumsum(0)).sort().values, x)
    assert left_as_aten(gm) == ["aten.cumsum.default", "aten.sort.default"]


@pytest.mark.parametrize("name", ["torch.sin", "prims.sin.default"])
def test_skip_ops_stay_as_they_are(x, name):
    assert left_as_aten(lowered(lambda a: torch.sin(a).cos(), x, skip_ops=[name])) == ["aten.sin.default"]


SPELLINGS = [torch.native_batch_norm, aten.native_batch_norm, aten.cudnn_batch_norm, nvprims.native_batch_norm]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_batch_norm_becomes_the_nvprim_and_keeps_its_update(spelling, x, executor):
    def state():
        return [torch.full((3,), value, device=x.device) for value in (2.0, 0.5, 0.0, 1.0)]

    gm = lowered(lambda *a: spelling(*a, True, 0.1, 1e-5)[0], x, *state())
    assert "nvprims.native_batch_norm.default" in targets(gm)
    assert left_as_aten(gm) == []
    ours, theirs = state(), state()
    assert_close(
        executors.execute(gm, x, *ours, executor=executor), torch.native_batch_norm(x, *theirs, True, 0.1, 1e-5)[0]
    )
    assert_close(ours, theirs)


def test_both_batch_norm_backwards_lower_completely(x):
    weight, grad = torch.rand(3, device=x.device), torch.randn_like(x)
    _, mean, invstd = torch.native_batch_norm(x, weight, weight, None, None, True, 0.1, 1e-5)

    def native(grad, x, weight, mean, invstd):
        return aten.native_batch_norm_backward(grad, x, weight, None, None, mean, invstd, True, 1e-5, [True] * 3)

    def cudnn(grad, x, weight, mean, invstd):
        return aten.cudnn_batch_norm_backward(x, grad, weight, None, None, mean, invstd, 1e-5, mean)

    args = grad, x, weight, mean, invstd
    for spelling in (native, cudnn):
        gm = lowered(spelling, *args)
        assert left_as_aten(gm) == []
        assert_close(gm(*args), native(*args))


def test_the_prims_mode_swaps_each_prim(x):
    with nvprims.NvfuserPrimsMode(skip_ops=["prims.cos.default"]), refs.TorchRefsMode():
        gm = make_fx(lambda a: prims.sin(a).cos().exp())(x)
    assert targets(gm) == ["nvprims.sin.default", "aten.cos.default", "nvprims.exp.default"]
    assert targets(make_fx(prims.sin.aten)(x)) == ["aten.sin.default"]


def test_execute_checks_the_executors_name(x):
    gm = make_fx(lambda a: a @ a.mT)(x)
    assert_close(executors.execute(gm, x, executor="nvfuser", executor_parameters={"unknown": 1}), x @ x.mT)
    with pytest.raises(ValueError, match="unknown executor"):
        executors.execute(gm, x, executor="fast")
    with pytest.raises(ValueError, match="strict"):
        executors.execute(gm, x, executor="strictly_nvfuser")


def test_execute_takes_empty_graphs_and_captured_tensors(x, executor):
    assert executors.execute(make_fx(lambda a: a)(x), x, executor=executor) is x
    captured = x.clone()
    gm = make_fx(lambda a: a + captured)(x)
    for _ in range(2):
        assert_close(executors.execute(gm, x, executor=executor), x + captured)
        captured += 1


def test_execute_traces_once_unless_told_not_to_cache(x):
    gm = make_fx(torch.Tensor.tan)(x)
    with nvprims.record() as report:
        for cache in (True, True, False):
            assert_close(executors.execute(gm, x, executor_parameters={"use_python_fusion_cache": cache}), x.tan())
    assert report.traces == 2


def test_make_traced_takes_containers_and_traces_once(x, executor):
    @executors.make_traced
    def function(pair, *, scale):
        return {"sum": [(pair[0] + pair[1]["b"]) * scale], "count": 2}

    with nvprims.record() as report:
        for a in (x, x + 1):
            result = function((a, {"b": x * 2}), scale=3, executor=executor)
            assert_close(result, {"sum": [(a + x * 2) * 3], "count": 2})
    assert report.traces == 1 and len(report.kernels) == 2


def test_the_prims_mode_leaves_the_prims_as_they_were(x):
    own = prims.sin.aten
    with nvprims.NvfuserPrimsMode():
        assert "nvprims.sin" in make_fx(lambda a: prims.sin(a))(x).code
    assert prims.sin.aten is own and "nvprims" not in make_fx(lambda a: prims.sin(a))(x).code


def test_make_traced_sees_what_the_function_captures(x):
    module, scale = torch.nn.Dropout(1.0), 2.0
    offset = torch.zeros_like(x)
    function = executors.make_traced(lambda a: module(a) * scale + offset)
    assert_close(function(x), x * 0)
    module.eval()
    assert_close(function(x), x * 2)
    scale, offset = 3.0, torch.ones_like(x)
    assert_close(function(x), x * 3 + 1)


def test_make_traced_is_differentiable_and_updates_in_place(x, executor):
    def function(a, weight, state):
        y = (a * state).matmul(weight).softmax(-1)
        state.mul_(2)
        return y, y.argmax()

    results = []
    for run in (function, lambda *a: executors.make_traced(function)(*a, executor=executor)):
        a, weight, state = x.clone(), x[0].t().clone().requires_grad_(), x.clone()
        y, index = run(a, weight, state)
        results.append((y, index, torch.autograd.grad(y.square().sum(), weight), state))
    assert_close(*results)


def test_make_traced_uses_forwards_random_numbers_in_backward(x):
    y = executors.make_traced(lambda a: F.dropout(a, 0.5))(x.requires_grad_())
    y.sum().backward()
    assert 0 < (y == 0).sum() < y.numel()
    assert_close(x.grad, (y != 0) * 2.0)


def test_make_traced_runs_what_depends_on_data_eagerly_unless_strict(x):
    function = executors.make_traced(lambda a: a + 1 if a.sum() > 0 else a - 1)
    assert_close([function(x.abs()), function(-x.abs())], [x.abs() + 1, -x.abs() - 1])
    with pytest.raises(nvprims.Unsupported, match="data"):
        function(x, executor="strictly_nvfuser")


def test_make_traced_is_as_faithful_as_jit(x):
    class Halved(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a: a.clone())
        backward = staticmethod(lambda ctx, gradient: gradient / 2)

    state = {"total": torch.zeros_like(x)}
    function = executors.make_traced(lambda a: state.update(total=state["total"] + a))
    function(x), function(x)
    assert_close(state["total"], x * 2)
    executors.make_traced(lambda a: Halved.apply(a).sum())(x.requires_grad_()).backward()
    assert_close(x.grad, torch.full_like(x, 0.5))


def test_execute_follows_an_edited_graph_and_keeps_none_alive(x):
    captured = x.clone()
    gm = make_fx(functools.partial(operator.add, captured))(x)
    assert_close(executors.execute(gm, x), x * 2)
    gm.graph.find_nodes(op="call_function", target=aten.add.Tensor)[0].target = aten.mul.Tensor
    gm.recompile()
    assert_close(executors.execute(gm, x), x * x)
    reference = weakref.ref(captured)
    del gm, captured
    gc.collect()
    assert reference() is None


def test_execute_fuses_a_graph_with_symbolic_shapes(x, executor):
    gm = make_fx(lambda a: a.sin().view(a.shape[0], -1), tracing_mode="symbolic")(x)
    for a in (x, x[:2]):
        assert_close(executors.execute(gm, a, executor=executor), a.sin().flatten(1))
        assert nvprims.primtorch.execute._RUNNERS[gm][parse_options(executor)].report.kernels
