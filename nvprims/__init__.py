"""Runs PyTorch code as fused, generated CUDA kernels."""

from nvprims.mode import TorchRefsNvfuserMode as TorchRefsNvfuserMode
