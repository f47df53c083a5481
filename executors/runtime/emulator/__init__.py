"""Runs the GPU's kernels on CPU tensors."""
