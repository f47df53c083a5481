"""Two processes on gloo train a jitted module, and get the gradients of one process on the whole batch."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import nvprims
from nvprims.backend import nvprims_backend


def gradients(model):
    return [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()]


class Wide(nn.Module):
    """Each layer fills a bucket, so Dynamo cuts the graph between them."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(600, 600), nn.Linear(600, 600)

    def forward(self, x):
        return self.second(self.first(x).tanh()).tanh()


def train_through_the_backend(rank):
    torch.manual_seed(0)
    plain, x, parts = Wide(), torch.randn(2, 4, 600), []
    twin = copy.deepcopy(plain)

    def backend(graph, examples):
        parts.append(nvprims_backend(graph, examples, options={"executor": "emulator"}))
        return parts[-1]

    torch.compile(DistributedDataParallel(twin, bucket_cap_mb=1), backend=backend)(x[rank]).mean().backward()
    plain(x).mean().backward()
    assert_close(gradients(twin), gradients(plain))
    assert len(parts) > 1 and all(part.jitted.report.backward.graphs for part in parts)


def worker(rank, rendezvous, fast, plain, batches):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    fast, plain = copy.deepcopy(fast), copy.deepcopy(plain)  # what arrives is in memory that both processes share
    sharded, outer = copy.deepcopy(fast), copy.deepcopy(plain)
    for batch in batches:
        plain(batch).square().mean().backward()
    mine = [batch[rank] for batch in batches]

    parallel = DistributedDataParallel(fast)
    with parallel.no_sync():
        parallel(mine[0]).square().mean().backward()
    parallel(mine[1]).square().mean().backward()
    assert_close(gradients(fast), gradients(plain))
    assert fast.forward.report.backward.kernels

    fully_shard(sharded, mesh=init_device_mesh("cpu", (2,)))
    outer = nvprims.jit(DistributedDataParallel(outer), executor="emulator")
    for model in (sharded, outer):
        for batch in mine:
            model(batch).square().mean().backward()
        assert_close(gradients(model), gradients(plain))
    assert sharded.forward.report.backward.kernels
    assert "DistributedDataParallel" in outer.forward.report.fallbacks[0].reason

    ZeroRedundancyOptimizer(fast.parameters(), torch.optim.SGD, lr=0.1).step()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert_close(fast(mine[0]), plain(mine[0]))
    train_through_the_backend(rank)
    dist.destroy_process_group()


def test_data_parallel_training(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh())
    arguments = tmp_path / "rendezvous", nvprims.jit(model, executor="emulator"), model, torch.randn(2, 2, 4, 8)
    torch.multiprocessing.spawn(worker, arguments, nprocs=2)
