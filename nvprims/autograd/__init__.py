"""Runs a compiled forward and backward under PyTorch's autograd."""
