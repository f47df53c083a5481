"""Each way in trains under torch.distributed, and ends with the parameters that eager ends with."""

import contextlib
import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import nvprims
from tests.nvprims.ways import WAYS, Way

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
DDP = nn.parallel.DistributedDataParallel


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


class Layers(nn.Sequential):
    def forward(self, x):  # Dynamo starts only in a function that is not torch's own
        return super().forward(x)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True)


def data_parallel(module):
    return (model := DDP(module)), sgd(model), contextlib.nullcontext


def without_sync(module):
    return (model := DDP(module, gradient_as_bucket_view=True)), sgd(model), model.no_sync


def zero_redundancy(module):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return (model := DDP(module)), ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW), model.no_sync


def averaged(module):
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    return module, PostLocalSGDOptimizer(sgd(module), PeriodicModelAverager(period=2)), contextlib.nullcontext


def fully_sharded(module):
    from torch.distributed.fsdp import fully_shard

    device = next(module.parameters()).device
    fully_shard(module, mesh=dist.init_device_mesh(device.type, (dist.get_world_size(),)), reshard_after_forward=True)
    return module, sgd(module), contextlib.nullcontext


def flat_sharded(module):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(module, device_id=next(module.parameters()).device, use_orig_params=True)
    return model, sgd(model), model.no_sync


def train(setup, way, layers, batches):
    """Each step accumulates the gradients of two batches."""
    module = copy.deepcopy(layers)
    model, optimizer, accumulating = setup(way.wrap(module) if way.name == "jit" else module)
    model = model if way.name == "jit" else way.wrap(model)
    for first, second in batches:
        with way.block():
            optimizer.zero_grad()
            with accumulating():
                model(first).square().mean().backward()
            model(second).square().mean().backward()
            optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in module.parameters()]


def split_at_buckets(name, device, executor):
    """Each layer fills a bucket, so Dynamo cuts the graph between them."""
    layers = Layers(nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh()).to(device)
    ours, theirs = (DDP(copy.deepcopy(layers), bucket_cap_mb=1) for _ in range(2))
    way, x = Way(name, executor), torch.randn(4, 600, device=device) + dist.get_rank()
    for model in (way.wrap(ours), theirs):
        with way.block():
            model(x).mean().backward()
    assert_close(*[[p.grad for p in model.parameters()] for model in (ours, theirs)])
    assert sum(len(program.fallbacks) > 0 for program in way.reports[0].backward._programs) > 1


def block_by_block(layers, batches, executor):
    """Each block is jitted and sharded by itself, so communication can overlap with the others' backward."""
    from torch.distributed.fsdp import fully_shard

    results, mesh = [], dist.init_device_mesh(batches.device.type, (dist.get_world_size(),))
    for way in (Way("jit", executor), Way("eager", None)):
        model = Layers(*[fully_shard(way.wrap(copy.deepcopy(layers)), mesh=mesh) for _ in range(2)])
        fully_shard(model, mesh=mesh)
        for batch in batches:
            with way.block():
                model(batch).pow(3).mean().backward()
        results.append([p.grad.full_tensor() for p in model.parameters()])
        assert way.name == "eager" or way.backward_kernels
    assert_close(*results)


def tensor_parallel(x, executor):
    from torch.distributed.tensor import Shard, distribute_tensor

    sharded = distribute_tensor(x, dist.init_device_mesh(x.device.type, (dist.get_world_size(),)), [Shard(0)])
    for name in WAYS:
        got = Way(name, executor)(lambda a: (a * 2).sin().sum(0))(sharded)
        assert_close(got.full_tensor(), (sharded.full_tensor() * 2).sin().sum(0))


def worker(rank, size, rendezvous, device, sent):
    backend, executor = ("nccl", "nvprims") if device == "cuda" else ("gloo", "emulator")
    dist.init_process_group(backend, init_method=f"file://{rendezvous}", rank=rank, world_size=size)
    torch.manual_seed(0)
    layers = Layers(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh()).to(device)
    batches = torch.randn(size, 3, 2, 4, 8, device=device)[rank]
    assert_close(sent(batches[0, 0].cpu()), batches[0, 0].cpu().tanh())
    assert sent.forward.report.kernels
    for setup in (data_parallel, without_sync, zero_redundancy, averaged, fully_sharded, flat_sharded):
        expected = train(setup, Way("eager", None), layers, batches)
        for name in WAYS:
            way, case = Way(name, executor), f"{setup.__name__} through the {name}"
            assert_close(train(setup, way, layers, batches), expected, msg=lambda text: f"{case}: {text}")  # noqa: B023
            assert way.backward_kernels, case
    for name in ("backend", "mode"):
        split_at_buckets(name, device, executor)
    block_by_block(layers, batches[0], executor)
    tensor_parallel(batches[0, 0], executor)

    outside = nvprims.jit(DDP(layers), executor=executor)
    assert_close(outside(batches[0, 0]), layers(batches[0, 0]))
    assert outside.forward.report.kernels
    gathered = [torch.zeros(4, device=device) for _ in range(size)]
    with Way("mode", executor).block():
        dist.all_gather(gathered, torch.ones(4, device=device) * 2 + rank)
    assert [part[0].item() for part in gathered] == list(range(2, 2 + size))
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("size", "where"), [(2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)], ids=["gloo", "nccl"]
)
def test_training_across_processes(size, where, tmp_path):
    if where == "cuda" and not torch.cuda.is_available():
        pytest.skip("NCCL needs a GPU")
    sent = nvprims.jit(nn.Tanh(), executor="emulator")
    torch.multiprocessing.spawn(worker, (size, tmp_path / "rendezvous", where, sent), nprocs=size)


def test_the_torchrun_example_learns(device, monkeypatch):
    root = Path(__file__).parents[2]
    monkeypatch.setenv("PYTHONPATH", str(root), prepend=":")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "gpu" if device == "cuda" else "2", "examples/train_distributed.py"]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert float(re.findall(r"loss (\S+)", done.stdout)[-1]) < 0.5  # it starts near 2
    assert re.search(r"backward: [1-9]\d* kernels", done.stdout)
