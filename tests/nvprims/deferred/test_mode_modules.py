"""The mode hands the outermost module calls to `jit`, and the user sees only eager's behaviour."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nvprims
from nvprims.deferred import modules

pytestmark = pytest.mark.filterwarnings("error:nvprims")


class Layer(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.linear, self.p = nn.Linear(8, 8), p

    def forward(self, x):
        return x + F.dropout(self.linear(x).sin().tanh(), self.p)


class Counting(Layer):
    """Only Dynamo can capture it."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        y = super().forward(x)
        self.seen.append(y.detach())
        return y


@pytest.fixture
def fusing(executor):
    return lambda **options: nvprims.TorchRefsNvfuserMode(**{"executor": executor, "min_bytes": 0, **options})


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.randn(6, 8, device=device)


def step(model, x):
    x = x.clone().requires_grad_()
    loss = model(x * 2).square().mean()
    return loss, torch.autograd.grad(loss, [x, *model.parameters()])


def compiled_programs(half):
    """Only `jit` puts a library call into a program, as the mode runs those at once."""
    return [program for program in half._programs if any(fallback.library for fallback in program.fallbacks)]


@pytest.mark.parametrize("kind", [Layer, Counting])
def test_a_model_runs_as_one_program_each_way_and_is_traced_once(kind, x, fusing):
    model = nn.Sequential(kind(), Layer()).to(x.device)
    expected = step(copy.deepcopy(model), x)
    for number in range(3):
        with nvprims.record() as report, fusing() as mode:
            got = step(model, x)
        assert_close(got, expected)
        assert type(got[0]) is torch.Tensor
        assert len(compiled_programs(mode.report.forward)) == len(compiled_programs(mode.report.backward)) == 1
        assert len(mode.report.kernels) == len(report.kernels) > 0
        assert kind is Counting or not number or not report.traces
    assert kind is Layer or len(model[0].seen) == 3


@pytest.mark.parametrize("place", ["outermost", "inner", "global"])
def test_hooks_run_at_every_call_with_the_module_itself(place, x, fusing):
    model, seen = nn.Sequential(Layer(), nn.ReLU()).to(x.device), []
    watched = model[0] if place == "inner" else model
    with fusing():
        model(x)

    def hook(module, args, result):
        if module is watched:
            seen.append(result.detach())

    register = nn.modules.module.register_module_forward_hook if place == "global" else watched.register_forward_hook
    with register(hook), fusing() as mode:
        model(x), model(x + 1)
    with fusing():
        model(x)
    assert_close(seen, [watched(x), watched(x + 1)])
    assert mode.report.kernels


def test_dropout_has_eager_s_masks_and_leaves_the_generator_as_eager_does(x, fusing):
    model = nn.Sequential(Layer(0.5), Layer(0.25)).to(x.device)
    torch.manual_seed(1)
    expected = step(model, x), step(model, x), torch.rand_like(x)
    torch.manual_seed(1)
    with fusing() as mode:
        got = step(model, x), step(model, x)
    assert_close((*got, torch.rand_like(x)), expected)
    assert compiled_programs(mode.report.forward)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_go_backward_outside_the_block(reentrant, x, fusing):
    model, gradients = Layer(0.5).to(x.device), []
    for block in (torch.enable_grad(), mode := fusing(numerics="eager")):
        torch.manual_seed(1)
        a = x.clone().requires_grad_()
        with block:
            y = checkpoint(model, a, use_reentrant=reentrant)
        y.sum().backward()
        gradients.append(a.grad)
    assert_close(*gradients)
    assert mode.report.kernels


def test_a_second_derivative_through_a_module(x, fusing):
    model = Layer().to(x.device)

    def penalty():
        a = x.clone().requires_grad_()
        (force,) = torch.autograd.grad(model(a).sum(), a, create_graph=True)
        return torch.autograd.grad(force.square().sum(), list(model.parameters()))

    with fusing() as mode:
        got = penalty()
    assert_close(got, penalty())
    assert compiled_programs(mode.report.backward)


def test_like_modules_share_their_traces_and_none_is_kept_alive(x, fusing):
    first, second = Layer().to(x.device), Layer().to(x.device)
    with fusing():
        first(x)
        with nvprims.record() as report:
            y = second(x)
    assert_close(y, second(x))
    assert report.kernels and not report.traces
    held = [weakref.ref(first), weakref.ref(first.linear.weight)]
    del first
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_a_module_that_keeps_changing_is_deferred_instead(x, fusing, monkeypatch):
    class Annealed(Layer):
        def forward(self, x):
            return super().forward(x) * self.scale

    monkeypatch.setattr(modules, "PATIENCE", 2)
    model = Annealed().to(x.device)
    for number in range(5):
        model.scale = number + 0.5
        with nvprims.record() as report, fusing() as mode:
            y = model(x)
        assert_close(y, model(x))
    assert report.kernels and not report.traces
    assert "traced again and again" in str(mode.report)


def test_a_module_that_cannot_be_captured_is_deferred_instead(x, fusing):
    class Opaque(Layer):
        @torch.compiler.disable
        def forward(self, x):
            return super().forward(x)

    model = Opaque().to(x.device)
    for _ in range(2):
        with fusing() as mode:
            y = model(x)
        assert_close(y, model(x))
    assert mode.report.kernels and "the Python of Opaque" in str(mode.report)


def test_one_of_torch_s_layers_fuses_with_the_calls_around_it(x, fusing):
    with fusing() as mode:
        y = nn.GELU()(x + 1) * 2
    assert_close(y, F.gelu(x + 1) * 2)
    assert len(mode.report.kernels) == 1


@pytest.mark.parametrize("options", [{"strict": "fusible"}, {"skip_ops": ["torch.cos"]}])
def test_strictness_and_skips_see_each_operation_of_a_module(options, x, fusing):
    model = Layer().to(x.device)
    with fusing(**options) as mode:
        y = model(x)
    assert_close(y, model(x))
    assert mode.report.kernels and not compiled_programs(mode.report.forward)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [torch.jit.script, torch.fx.symbolic_trace, copy.deepcopy, nn.DataParallel])
def test_modules_that_are_made_of_others_in_the_block(make, x, fusing):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(x.device)
    with fusing() as mode:
        y = make(model)(x)
    assert_close(y, model(x))
    assert mode.report.kernels


def test_another_mode_sees_each_operation_of_a_module(x, fusing):
    model = Layer().to(x.device)
    with fusing(), FlopCounterMode(display=False) as counter:
        model(x)
    assert counter.get_total_flops() == 2 * 6 * 8 * 8


def test_another_thread_s_modules_run_eagerly(x, fusing):
    model, results = Layer().to(x.device), []
    with fusing() as mode:
        thread = threading.Thread(target=lambda: results.append(model(x)))
        thread.start()
        thread.join()
    assert_close(results, [model(x)])
    assert not mode.report.kernels


@pytest.mark.parametrize("wrap", ["jit", "jit a function", "compile"])
def test_what_the_user_has_compiled_runs_compiled(wrap, x, fusing, executor):
    model = Layer().to(x.device)
    if wrap == "compile":
        fast = torch.compile(model, backend="nvprims", options={"executor": executor})
    else:
        fast = nvprims.jit(model if wrap == "jit" else lambda a: model(a), executor=executor)
    with fusing() as mode:
        y = fast(x + 1)
    with nvprims.record() as report:
        assert_close(y, fast(x + 1))
    assert compiled_programs(mode.report.forward) and report.kernels and not report.traces


def test_a_bad_call_raises_eager_s_error_and_the_block_goes_on(x, fusing):
    model, before = Layer().to(x.device), dict(vars(nn.Module))
    with fusing() as mode:
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(x.t())
        y = model(x).cos().sin()
    assert_close(y, model(x).cos().sin())
    assert compiled_programs(mode.report.forward) and len(mode.report.kernels) == 2
    assert dict(vars(nn.Module)) == before


def test_a_module_that_opens_a_block_of_its_own(x, fusing):
    class Fusing(Layer):
        def forward(self, x):
            with fusing():
                return super().forward(x).cos()

    model = Fusing().to(x.device)
    with nvprims.record() as report, fusing():
        y = model(x)
    assert_close(y, Layer.forward(model, x).cos())
    assert report.kernels


@pytest.mark.parametrize(
    "members",
    [
        {"forward": staticmethod(lambda *args: args[-1].sin() * len(args))},
        {"forward": lambda self, x: x.sin(), "_call_impl": lambda self, x: self.forward(x) * 2},
    ],
)
def test_a_module_that_is_called_in_a_way_of_its_own(members, x, fusing):
    model = type("Unusual", (nn.Module,), members)()
    with fusing() as mode:
        y = model(x)
    assert_close(y, model(x))
    assert mode.report.kernels


def test_a_draw_whose_result_is_not_used_moves_the_generator(x, fusing):
    class Branching(Layer):
        def forward(self, x):
            return [super(Branching, self).forward(x + k) for k in range(3)][1]

    model = Branching(0.5).to(x.device)
    torch.manual_seed(1)
    expected = step(model, x), torch.rand_like(x)
    torch.manual_seed(1)
    with fusing() as mode:
        got = step(model, x)
    assert_close((got, torch.rand_like(x)), expected)
    assert compiled_programs(mode.report.forward)


def test_attention_draws_once_though_its_mask_is_dropped(x, fusing):
    class Attending(Layer):
        def forward(self, x):
            q = self.linear(x)[None, None]
            return F.scaled_dot_product_attention(q, q, q, q.new_ones(1, 1, 6, 6, dtype=torch.bool), dropout_p=0.5)

    model, after = Attending().to(x.device), []
    for block in (torch.enable_grad(), mode := fusing()):
        torch.manual_seed(1)
        with block:
            model(x)
        after.append(torch.rand_like(x))
    assert_close(*after)
    assert compiled_programs(mode.report.forward)


def test_a_checkpoint_may_update_its_buffers(x, fusing):
    class Normalized(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x.sin(), use_reentrant=False).exp()

    model = Normalized(nn.BatchNorm1d(8)).to(x.device)
    twin = copy.deepcopy(model)
    with fusing() as mode:
        got = step(model, x)
    assert_close((got, model.state_dict()), (step(twin, x), twin.state_dict()), rtol=1e-4, atol=1e-4)
    assert mode.report.kernels
