"""Data-parallel training of a jitted model.

    torchrun --standalone --nproc-per-node gpu examples/train_distributed.py

With no GPU, give a number of processes instead of `gpu`. They then use gloo and the emulator.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import nvprims


def main() -> None:
    if torch.cuda.is_available():
        device, executor = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nvprims"
        torch.cuda.set_device(device)
    else:
        device, executor = torch.device("cpu"), "emulator"
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 1)).to(device)
    model = DistributedDataParallel(nvprims.jit(layers, executor=executor))  # jit goes inside
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

    for step in range(30):
        x = torch.randn(32, 16, device=device)
        loss = nn.functional.mse_loss(model(x), x[:, :1] - x[:, 1:2])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 9 and dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss.item():.3f}")

    if dist.get_rank() == 0:
        print(model.module.forward.report)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
