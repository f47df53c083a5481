"""Tensor subclasses are traced through to their plain tensors."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from tests.nvprims.backend.test_unusual_parts import operations
from tests.nvprims.ways import Way

both_ways = pytest.mark.parametrize("name", ["jit", "backend"])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = nn.LayerNorm(width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return self.last(x + self.down(nn.functional.gelu(self.up(self.first(x))))).tanh()


def pair(device, requires_grad):
    torch.manual_seed(0)
    return TwoTensor(*(torch.randn(4, 8, device=device) for _ in "ab")).requires_grad_(requires_grad)


@both_ways
@pytest.mark.gpu
def test_a_subclass_goes_in_and_out_with_its_gradient(name, device, executor):
    def fn(x, scale):
        y = (x * scale).tanh()
        return y, y.square().sum(1), x

    way, rows = Way(name, executor, strict=True), []
    for run in (fn, way.wrap(fn)):
        x, scale = pair(device, True), torch.full((8,), 2.0, device=device)
        with way.block():
            y, total, same = run(x, scale)
            y.retain_grad()
            (y.sum() + total.sin().sum()).backward()
            run(x, scale)[1].sum().backward()
        assert same is x
        rows.append([(each.a, each.b) for each in (y, total, x.grad, y.grad)])
    assert_close(*rows)
    assert "tanh_backward" in operations(way.backward_kernels)


class Softened(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.abs()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].tanh()


def with_constant_parts(x):
    with torch.no_grad():
        scale = x.cos()
    return (x * 2).mul_(x.detach()).sin() * scale


@both_ways
@pytest.mark.parametrize(
    "fn", [lambda x: (x @ x.t()).tanh().softmax(1), with_constant_parts, lambda x: Softened.apply(x * 2).exp()]
)
def test_higher_derivatives_through_a_subclass_run_eagerly_and_say_so_once(name, fn, device):
    def derivatives(fn):
        x = pair(device, False).double().requires_grad_()
        found = [fn(x * 0.5)]
        for _ in range(3):
            found += torch.autograd.grad(found[-1].sin().sum(), x, create_graph=True)
        return [(each.a, each.b) for each in found]

    fast = Way(name, "aten").wrap(fn)
    with pytest.warns(UserWarning, match="create_graph=True eagerly: .* tensor subclass") as heard:
        for _ in range(2):
            assert_close(derivatives(fast), derivatives(fn))
    assert sum("create_graph" in str(each.message) for each in heard) == 1


@pytest.mark.filterwarnings("ignore:nvprims runs")
def test_a_second_derivative_through_a_subclass_sees_the_same_dropout(device, executor):
    x = pair(device, True)
    y = Way("backend", executor).wrap(lambda x: nn.functional.dropout(x**3))(x)
    (curvature,) = torch.autograd.grad(torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum(), x)
    assert_close((curvature.a, curvature.b), (12 * x.a * (y.a != 0), 12 * x.b * (y.b != 0)))


def test_an_update_in_place_reaches_the_subclass(device, executor):
    way, x = Way("backend", executor, strict=True), pair(device, False)
    expected, version = x * 2 + 1, x._version
    assert way(lambda x: x.mul_(2).add_(1))(x) is x
    assert_close((x.a, x.b), (expected.a, expected.b))
    assert way.kernels and x._version > version


@pytest.mark.parametrize(
    ("name", "kind"), [("jit", "int8"), ("backend", "int8"), ("backend", "int4"), ("backend", "float8")]
)
@pytest.mark.gpu
def test_a_model_quantised_by_torchao(name, kind, device, executor):
    quantization = pytest.importorskip("torchao.quantization")
    configs = {
        "int8": quantization.Int8WeightOnlyConfig,
        "int4": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
        "float8": quantization.Float8WeightOnlyConfig,
    }
    torch.manual_seed(0)
    model, x = Block(256).to(device, torch.bfloat16), torch.randn(2, 256, device=device, dtype=torch.bfloat16)
    quantization.quantize_(model, configs[kind]())
    way = Way(name, executor, strict=True)  # so the products are generated too
    with torch.no_grad():
        assert_close(way(model)(x), model(x), rtol=0.02, atol=0.03)
    assert all(name in operations(way.kernels) for name in ("layer_norm", "gelu", "tanh"))


def parallel_block(mesh, sequence_parallel):
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

    torch.manual_seed(0)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if sequence_parallel:  # the norms' weights are replicated, and their gradients are partial sums
        plan = {"up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel(output_layouts=Shard(1))}
        plan |= {norm: SequenceParallel(use_local_output=True) for norm in ("first", "last")}
    return parallelize_module(Block(8).to(mesh.device_type), mesh, plan)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor


def trained(model, way, x):
    """The result, the gradients and their placements."""
    x, fast = x.clone().requires_grad_(), way.wrap(model)
    for _ in range(2):
        with way.block():
            (y := fast(x)).sin().sum().backward()
    gradients = [p.grad for p in model.parameters()]
    return (y, x.grad, list(map(whole, gradients))), [getattr(each, "placements", None) for each in gradients]


def penalised(model, way, x):
    """The gradients of a penalty on the gradients."""
    inputs = [x.clone().requires_grad_(), *model.parameters()]
    first = torch.autograd.grad(way.wrap(model)(inputs[0]).sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(whole(each).square().sum() for each in first), inputs)
    return [whole(each) for each in second]


def worker(rank, size, rendezvous, device):
    from torch.distributed.fsdp import fully_shard

    backend, executor = ("nccl", "nvprims") if device == "cuda" else ("gloo", "emulator")
    dist.init_process_group(backend, init_method=f"file://{rendezvous}", rank=rank, world_size=size)
    mesh = dist.init_device_mesh(device, (1, size), mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    x = torch.randn(2, 4, 8, device=device)
    for name, sequence_parallel, sharded in [
        ("jit", False, False),
        ("backend", False, False),
        ("backend", True, False),
        ("jit", False, True),
    ]:
        rows, way = [], Way(name, executor, strict="fusible")
        for each in (way, Way("eager", None)):  # ours first, while DTensor's caches are cold
            model = parallel_block(mesh["tensor"], sequence_parallel)
            if sharded:
                model, each = fully_shard(each.wrap(model), mesh=mesh["data"]), copy.copy(each)
                each.wrap = lambda model: model
            rows.append(trained(model, each, x + rank * sequence_parallel))
        (got, placements), (expected, placed) = rows
        assert_close(got, expected, rtol=1e-4, atol=1e-5)
        assert placements == placed and not way.unfused
        assert all(f"{name}_backward" in operations(way.kernels) for name in ("layer_norm", "gelu", "tanh"))
    if torch.__version__ >= "2.13":  # in 2.11, eager's DTensor has no second derivative through `to_local`
        model, ways = parallel_block(mesh["tensor"], True).double(), (Way("eager", None), Way("backend", "aten"))
        assert_close(*(penalised(model, way, x.double() + rank) for way in ways))
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
@pytest.mark.parametrize(
    ("size", "where"), [(2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)], ids=["gloo", "nccl"]
)
def test_tensor_parallelism(size, where, tmp_path, monkeypatch):
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("NCCL needs a GPU")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (size, tmp_path / "rendezvous", where), nprocs=size)
