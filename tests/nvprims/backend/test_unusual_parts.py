"""Whatever a model contains, it matches eager, and the norms and activations on both sides of that are in kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops import map as map_rows
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nvprims
from nvprims.autograd.flow import autograd_nodes
from tests.nvprims.ways import Way

both_ways = pytest.mark.parametrize("name", ["jit", "backend"])
pytestmark = pytest.mark.gpu


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.LayerNorm(8), nn.LayerNorm(8), middle
        self.weight = nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x):
        x = F.gelu(self.first(x))
        x = self.middle(x) if isinstance(self.middle, nn.Module) else self.middle(x, self.weight)
        return F.silu(self.last(x))


def operations(kernels):
    return " ".join(operation for kernel in kernels for operation in kernel.operations)


def check(way, model, inputs, trains=True):
    """Returns the operations that kernels computed."""
    ours = copy.deepcopy(model)
    fast = way.wrap(ours)
    for x in inputs:
        rows = []
        for module, run in ((model, model), (ours, fast)):
            given = x.clone().requires_grad_(trains)
            with way.block() if run is fast else torch.enable_grad(), torch.set_grad_enabled(trains):
                y = run(given)
                trained = [given, *(p for p in module.parameters() if p.requires_grad)]
                rows.append((y, trains and torch.autograd.grad(y.sin().sum(), trained, allow_unused=True)))
        assert_close(rows[1], rows[0], rtol=1e-4, atol=1e-4)
    fused, left = operations(way.kernels), [fallback.operation for fallback in way.unfused]
    assert all(name in fused for name in ("layer_norm", "gelu", "silu")), (fused, way.unfused)
    assert not any("norm" in name or "all of" in name for name in left), way.unfused
    assert not trains or all(f"{name}_backward" in fused for name in ("layer_norm", "gelu", "silu"))
    return fused


def branch(x, w):
    return torch.cond(x[0, 0] > 0.3, lambda x: (x @ w).tanh(), lambda x: x.exp(), (x,))


def loop(x, w):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, (x @ w).tanh()), (start, x))[1]


def recurrence(x, w):
    def step(state, row):
        state = (state @ w + row).tanh()
        return state, state * 2

    return scan(step, x[0].cos(), x)[1]


def per_sample_gradients(x, w):
    return vmap(grad(lambda w, row: (row @ w).tanh().square().sum()), (None, 0))(w, x).sum(1)


FUSED_THROUGHOUT = {
    "cond": branch,
    "checkpointed cond": lambda x, w: checkpoint(lambda x: branch(x.tanh(), w), x, use_reentrant=False),
    "while_loop": loop,
    "scan": recurrence,
    "map": lambda x, w: map_rows(lambda row, w: (row @ w).tanh(), x, w),
    "vmap": lambda x, w: vmap(lambda row: (row @ w).tanh() * row.sum())(x),
    "per-sample gradients": per_sample_gradients,
    "jvp": lambda x, w: jvp(lambda x: (x @ w).tanh(), (x,), (x.cos(),))[1],
    "jacfwd": lambda x, w: vmap(jacfwd(lambda row: (row @ w).tanh()))(x).sum(1),
    "jacrev": lambda x, w: vmap(jacrev(lambda row: (row @ w).tanh()))(x).sum(1),
}


@pytest.fixture
def inputs(device):
    torch.manual_seed(0)
    x = torch.randn(5, 8, device=device)
    x[0, 0] = 3
    return [x, -x]


@pytest.mark.parametrize(
    ("name", "part"),
    [
        *(("backend", part) for part in FUSED_THROUGHOUT),
        *(("jit", part) for part in ("cond", "vmap", "per-sample gradients")),
    ],
)
def test_the_inside_of_an_operator_or_a_transform_is_fused_too(name, part, inputs, device, executor):
    way = Way(name, executor, strict="fusible")
    assert "tanh" in check(way, Around(FUSED_THROUGHOUT[part]).to(device), inputs) and not way.unfused


def test_an_associative_scan_is_traced(inputs, device, executor):
    def middle(x, w):
        # The operator exists only on a GPU, and its uncompiled backward is wrong in torch 2.11.
        mode = "pointwise" if x.is_cuda and torch.compiler.is_compiling() else "generic"
        return associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (x, x @ w), 0, combine_mode=mode)[1]

    check(Way("backend", executor, strict="fusible"), Around(middle).to(device), inputs[:1])


@pytest.mark.parametrize("length", [1, 2, 5, 8, 11])
def test_the_scan_of_pairs_gives_every_prefix(length):
    from nvprims.backend.control_flow import associative_scan

    x = torch.randn(length, 3)
    assert_close(associative_scan(lambda a, b: (a + b,), [x], ())[0], x.cumsum(0))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(8, 8)

    def forward(self, x):
        return self.layer(x)[0]


@torch.library.custom_op("nvprims_tests::no_shape_rule", mutates_args=())
def no_shape_rule(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


no_shape_rule.register_autograd(lambda ctx, g: g.flip(0))

LEFT_TO_PYTORCH = {
    "boolean mask": lambda x, w: x[x[:, 0] > -0.1],
    "ifft": lambda x, w: torch.fft.ifft(x).imag + torch.fft.ifft(torch.fft.fft(x) * w[0]).real,
    "recurrent layer": Recurrent(),
}


@both_ways
@pytest.mark.parametrize("part", LEFT_TO_PYTORCH)
def test_the_rest_is_fused_around_what_pytorch_runs(name, part, inputs, device, executor, exact_convolutions):
    check(Way(name, executor), Around(LEFT_TO_PYTORCH[part]).to(device), inputs)


def test_jit_goes_around_an_operator_with_no_shape_rule_at_which_torch_compile_raises(inputs, device, executor):
    check(Way("jit", executor), Around(lambda x, w: no_shape_rule(x)).to(device), inputs[:1])


@pytest.mark.parametrize(("name", "whole"), [("jit", True), ("backend", False)])
def test_sizes_that_depend_on_data_are_not_traced_each(name, whole, device, executor):
    def fn(x, mask):
        return F.layer_norm(x.tanh()[mask], (8,)).sum(0) / mask.sum()

    way, x = Way(name, executor), torch.randn(40, 8, device=device)
    fast = way.wrap(fn)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=whole):
        for count in (3, 4, 5, 7, 9, 12, 17, 30):
            mask = torch.arange(40, device=device) < count
            with way.block():
                assert_close(fast(x, mask), fn(x, mask))
    assert sum(report.traces for report in way.reports[3:]) == 0 and "layer_norm" in operations(way.reports[-1].kernels)


@both_ways
def test_autocast_and_grad_mode_hold_across_a_cut(name, device, executor):
    def fn(x, w):
        with torch.autocast(device, torch.bfloat16):
            y = torch.cond(x.sum() > 0, lambda x: x @ w, lambda x: -x @ w, (x.tanh(),))
            with torch.no_grad():
                frozen = (x[x[:, 0] > 0] @ w).sum(0)
            return (y.float() @ w) * frozen, frozen

    x, w = (torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2))
    way = Way(name, executor)
    got, expected = way(fn)(x, w), fn(x, w)
    assert [(y.dtype, y.requires_grad) for y in got] == [(y.dtype, y.requires_grad) for y in expected]
    assert_close(got, expected, rtol=0.05, atol=0.05)
    assert way.kernels and not torch.is_autocast_enabled(device) and torch.is_grad_enabled()


@both_ways
def test_mamba(name, device, executor, exact_convolutions):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=20, hidden_size=8, state_size=4, num_hidden_layers=1, use_cache=False)
    model, ids = transformers.MambaForCausalLM(config).to(device), torch.randint(20, (2, 4), device=device)
    way = Way(name, executor)
    fast, trained = way.wrap(model), list(model.parameters())
    with way.block():
        loss = fast(input_ids=ids, labels=ids).loss
        got = loss, torch.autograd.grad(loss, trained)
    loss = model(input_ids=ids, labels=ids).loss
    assert_close(got, (loss, torch.autograd.grad(loss, trained)), rtol=1e-4, atol=1e-5)
    assert not way.unfused and all(name in operations(way.kernels) for name in ("rsqrt", "silu", "softplus"))


def test_a_float_that_is_read_from_data_is_not_traced_each(device, executor):
    def fn(x):
        return x.tanh() / (x.abs().max().item() + 1)

    way = Way("backend", executor)
    fast = torch.compile(fn, backend="nvprims", options=way.options, fullgraph=True)
    for x in torch.randn(3, 8, device=device):
        with way.block():
            assert_close(fast(x), fn(x))
    assert way.reports[-1].traces == 0 and "div" in operations(way.reports[-1].kernels)


def test_across_a_cut_an_unused_result_fires_no_hook_and_second_derivatives_are_eager_s(device, executor):
    def fn(x, w, v):
        hidden = (x * w).tanh()
        side, later = (x * v).sin(), hidden.exp()
        return (hidden[x > -9] * later).sum(), side[x > -9].sum()

    rows = []
    for run in (fn, Way("jit", executor).wrap(fn)):
        torch.manual_seed(0)
        x, w, v = (torch.randn(8, device=device, requires_grad=True) for _ in range(3))
        v.register_hook(lambda gradient: pytest.fail("it got a gradient"))
        (slope,) = torch.autograd.grad(run(x, w, v)[0], x, create_graph=True)
        slope.square().sum().backward()
        rows.append((slope, x.grad, w.grad, v.grad))
    assert_close(*rows)


def test_results_that_only_later_steps_take_share_one_node(device, executor):
    def fn(x):
        hidden = x.tanh()
        later = hidden.exp()
        return (x[x > -9].sum() * later * hidden).sum()

    rows = []
    for run in (fn, Way("jit", executor).wrap(fn)):
        x = torch.linspace(-1, 1, 8, device=device, requires_grad=True)
        y = run(x)
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        rows.append((slope, torch.autograd.grad(slope.square().sum(), x)))
    assert_close(*rows)
    assert sum("Fused" in node.name() for node in autograd_nodes([y])) == 2


def test_a_question_about_the_machine_cuts_nothing(device, executor):
    if device == "cpu" and (torch.__version__ < "2.13" or torch.backends.cudnn.is_available()):
        pytest.skip("Dynamo itself breaks the graph there")
    ask = torch.cuda.get_device_capability if device == "cuda" else torch.backends.cudnn.version
    fast, x = Way("backend", executor).wrap(lambda x: (x.sin(), ask())[0].cos()), torch.randn(9, device=device)
    with nvprims.record() as report:
        assert_close(fast(x), x.sin().cos())
    assert len(report.kernels) == 1
