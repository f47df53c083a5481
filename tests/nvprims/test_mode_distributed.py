import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import nvprims


@pytest.fixture
def process_group(device, tmp_path, monkeypatch):
    if not dist.is_available() or sys.platform != "linux":
        pytest.skip("needs torch.distributed")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("bucket_views", [False, True])
def test_ddp_with_gradient_accumulation_trains_as_in_eager(process_group, device, bucket_views):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.GELU()).to(device)
    models = [DistributedDataParallel(copy.deepcopy(layers), gradient_as_bucket_view=bucket_views) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True) for model in models]

    def step(model, optimizer, x):
        optimizer.zero_grad()
        with model.no_sync():
            model(x * 2).square().mean().backward()
        model(x).square().mean().backward()
        optimizer.step()

    for x in torch.randn(3, 5, 4, device=device):
        step(models[0], optimizers[0], x)
        with nvprims.TorchRefsNvfuserMode(executor="aten", min_bytes=0):
            step(models[1], optimizers[1], x)
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


def test_a_collective_sees_finished_results(process_group, device):
    x, gathered = torch.arange(4.0, device=device), [torch.zeros(4, device=device)]
    with nvprims.TorchRefsNvfuserMode(executor="aten", min_bytes=0):
        dist.all_gather(gathered, x * 2)
    assert gathered[0].tolist() == [0, 2, 4, 6]
