"""Takes two real blocks from prims to kernels, runs them, and checks them against eager PyTorch."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from executors.runtime.nvrtc import compile_cubin
from nvprims.function.api import jit
from nvprims.tools.benchmarking import benchmark


def batch_norm_relu(x: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any) -> torch.Tensor:
    return F.batch_norm(x, running_mean, running_var, weight, bias, training=True).relu()


def add_layer_norm(x: Any, residual: Any, weight: Any, bias: Any) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    return total, F.layer_norm(total, weight.shape, weight, bias)


def _blocks(device: str) -> list[tuple[str, Callable[..., Any], list[torch.Tensor]]]:
    """A GPU gets the sizes of real models, and the emulator small ones."""
    images, tokens = ((64, 256, 28, 28), (16384, 2048)) if device == "cuda" else ((4, 8, 6, 6), (16, 128))
    generator = torch.Generator(device).manual_seed(0)

    def random(*shapes: Any) -> list[torch.Tensor]:
        return [torch.rand(shape, generator=generator, device=device) for shape in shapes]

    return [
        ("batch norm + ReLU", batch_norm_relu, random(images, *[images[1]] * 4)),
        ("a transformer's add + layer norm", add_layer_norm, random(tokens, tokens, tokens[1], tokens[1])),
    ]


def run_demo(show_source: bool = False) -> bool:
    """Returns whether every block agreed with eager."""
    on_gpu, agreed = torch.cuda.is_available(), True
    if on_gpu:
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        print("No GPU found: the kernels are compiled with NVRTC, and run on the emulator.")
    for title, block, args in _blocks("cuda" if on_gpu else "cpu"):
        fused = jit(block, executor="nvprims" if on_gpu else "emulator", strict=True)
        copies = [tensor.clone() for tensor in args]
        got, expected = fused(*args), block(*copies)
        report = fused.report
        print(f"\n=== {title}, on {list(args[0].shape)} ===\n\n{inspect.getsource(block).rstrip()}")
        if show_source:
            print(f"\n--- prims ---\n{report.graphs[0]}")
            for kernel in report.kernels:
                print(f"\n--- kernel {kernel.name} ---\n{kernel.source}")
        print(f"\n{report}")
        for kernel in () if on_gpu else report.kernels:
            cubin, _ = compile_cubin(kernel.source, (9, 0))
            print(f"NVRTC compiled {kernel.name} for sm_90: {len(cubin)} bytes")
        try:
            torch.testing.assert_close((got, args), (expected, copies), rtol=1e-4, atol=1e-4)
        except AssertionError as mismatch:
            agreed = False
            print(f"The results DIFFER from eager PyTorch's: {mismatch}")
            continue
        print("The results match eager PyTorch's.")
        if on_gpu:
            print(f"\n{benchmark(fused, *args)}")
    if not show_source:
        print("\nWith --source, the demo also prints the prims and the kernels.")
    return agreed
