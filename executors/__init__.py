"""Runs a prims graph: prim by prim, as generated CUDA kernels, or as those kernels on an emulator."""
