"""Runs a prims graph: prim by prim, as generated CUDA kernels, or as those kernels on an emulator."""

from executors.forwarding import execute as execute
from executors.forwarding import make_traced as make_traced
