"""Replays a program through CUDA graphs, so that the host launches one graph in place of many kernels."""
