"""Every way in gives eager's results beside the rest of PyTorch, unfused where need be."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nvprims
from executors.runtime.builds import compile_count, forget_binaries
from tests.nvprims.ways import WAYS, Way


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        return self.norm(F.gelu(self.linear(x)) + x)


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def model(device):
    torch.manual_seed(0)
    return Block().to(device)


@pytest.fixture
def x(device):
    return torch.linspace(-1, 1, 12, device=device).view(3, 4)


def test_per_sample_gradients_and_forward_mode(way, model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample).pow(3).sum()

    def transformed(x):
        parameters = {name: p.detach() for name, p in model.named_parameters()}
        per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
        return per_sample, torch.func.jvp(lambda a: F.gelu(a).softmax(-1), (x,), (x.cos(),))

    way.must_fuse = way.name == "mode"
    assert_close(way(transformed)(x), transformed(x), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [False, True])
def test_export_sees_the_original_operations(way, model, x, strict):
    fast = way.wrap(model)
    with way.block():
        assert_close(fast(x), model(x))
        exported = torch.export.export(fast, (x,), strict=strict)
    assert_close(exported.module()(x * 2), model(x * 2))
    assert "aten.layer_norm" in str(exported.graph) and "nvprims" not in str(exported.graph)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("way", ["jit", "mode"], indirect=True)
def test_onnx_export(way, model, x, dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    fast, path = way.wrap(model.eval()), str(tmp_path / "model.onnx")
    with way.block():
        assert_close(fast(x), model(x))
        torch.onnx.export(fast, (x,), path, dynamo=dynamo, input_names=["x"], verbose=False)
    (y,) = ReferenceEvaluator(path).run(None, {"x": (x * 2).cpu().numpy()})
    assert_close(torch.from_numpy(y), model(x * 2).cpu(), rtol=1e-4, atol=1e-5)


UNUSUAL = {
    "subclass": (lambda x: x.as_subclass(Tagged), lambda a: (a * 2).sin()),
    "sparse": (lambda x: x.relu().to_sparse(), lambda a: ((a * 2) @ (a.to_dense().t() + 1)).sin()),
    "quantised": (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), lambda a: a.dequantize().sin()),
    "quantised inside": (lambda x: x, lambda a: torch.quantize_per_tensor(a * 2, 0.13, 0, torch.qint8).dequantize()),
    "nested": (
        lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged),
        lambda a: (a * 2).sin().values() + 1,
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_tensors(kind, way, x):
    make, fn = UNUSUAL[kind]
    way.must_fuse = way.name == "mode"
    got, expected = way(fn)(make(x)), fn(make(x))
    assert type(got) is type(expected)
    assert_close(got, expected)
    assert way.kernels or way.unfused or way.name == "backend"  # which Dynamo may give no graph


@pytest.mark.gpu
def test_autocast_checkpointing_and_hooks_train_as_in_eager(way, model, x, device):
    def loss(module, x):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(module, module(x), use_reentrant=False).float().pow(3).mean()

    model.linear.register_forward_hook(lambda module, args, out: out * 2)
    twin, fast = copy.deepcopy(model), way.wrap(loss)
    with way.block():
        (got := fast(twin, x)).backward()
    (expected := loss(model, x)).backward()
    gradients = [torch.cat([p.grad.view(-1) for p in each.parameters()]) for each in (twin, model)]
    assert_close((got, gradients[0]), (expected, gradients[1]), rtol=0.05, atol=0.05)
    assert way.backward_kernels and way.unfused == []


@pytest.mark.gpu
def test_a_user_s_cuda_function_fuses_with_its_neighbours(way, x):
    f = nvprims.elementwise("template <typename T> T f(T x, T y, T alpha) { return x * y + alpha; }", alpha=0)
    assert_close(way(lambda a: f(a.sin(), a, alpha=1.5).sum(1))(x), (x.sin() * x + 1.5).sum(1))
    assert len(way.kernels) == 1 and way.unfused == []


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.gpu
def test_eager_numerics_have_eager_s_bits_in_one_kernel(name, device, executor):
    def fn(a, b, c):
        return (a * b + c) / b - a * c

    torch.manual_seed(0)
    way, args = Way(name, executor, numerics="eager"), torch.randn(3, 4096, device=device).bfloat16().unbind()
    assert torch.equal(way(fn)(*args), fn(*args)) and len(way.kernels) == 1


def test_no_cache_keeps_a_tensor_alive(way, x):
    fast, references = way(lambda a, b: (a.sin() @ b.t()).exp()), []
    for _ in range(2):
        a, b = x.clone().requires_grad_(), x.clone()
        (y := fast(a, b)).sum().backward()
        references += [weakref.ref(tensor.untyped_storage()) for tensor in (a, b, y, a.grad)]
    del a, b, y
    gc.collect()
    assert [reference() for reference in references] == [None] * 8 and way.kernels


def test_fifty_row_counts_through_a_layer_norm_build_at_most_four_kernels(way, device):
    weight, sources = torch.ones(328, device=device), set()
    fast = way(lambda x: F.layer_norm(x, (328,), weight))
    for rows in [*range(1, 26), *range(30, 780, 30)]:
        x = torch.randn(rows, 328, device=device)
        assert_close(fast(x), F.layer_norm(x, (328,)))
        sources |= {kernel.source for kernel in way.kernels}
    assert 1 <= len(sources) <= 4


OPTIMIZERS = {
    "AdamW": lambda parameters, **settings: torch.optim.AdamW(parameters, lr=0.1, **settings),
    "SGD": lambda parameters, **settings: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1, **settings),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("way", ["backend", "mode"], indirect=True)
@pytest.mark.gpu
def test_an_optimizer_takes_few_launches_and_a_new_rate_compiles_nothing(way, name, device, monkeypatch, tmp_path):
    def step(optimizer):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
        optimizer.step()

    torch.manual_seed(0)
    eager = [torch.randn(8, 4 * (1 + n % 3), device=device, requires_grad=True) for n in range(12)]
    fused = copy.deepcopy(eager)
    theirs, ours = (OPTIMIZERS[name](parameters, foreach=True) for parameters in (eager, fused))
    fast = way(step)
    for number in range(8):
        if number == 4:  # by now there is state, and Dynamo knows which floats change
            monkeypatch.setenv("NVPRIMS_CACHE_DIR", str(tmp_path))
            forget_binaries()
            compiles = compile_count()
        for a, b in zip(eager, fused):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 0.1 / (number + 1)
        before = len(way.kernels)
        step(theirs), fast(ours)
        assert_close(fused, eager)
    assert compile_count() == compiles and way.unfused == []
    assert way.name == "backend" or 0 < len(way.kernels) - before < len(eager)


def test_matrix_rank_writes_its_destination(way, device):
    def rank_into(a, out):
        torch.linalg.matrix_rank(a * 2, out=out)

    out = torch.tensor(0, device=device)
    way(rank_into)(torch.eye(3, device=device), out)
    assert out.item() == 3
