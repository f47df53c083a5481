"""Runs PyTorch code as fused, generated CUDA kernels."""

