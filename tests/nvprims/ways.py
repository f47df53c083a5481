"""The three ways in behind one interface, so that a test can hold each to the same behaviour."""

import contextlib
import functools

import torch

import nvprims
from nvprims.backend.entry_points import nvprims_backend

WAYS = ["jit", "backend", "mode"]


class Way:
    """`wrap` a function or a module, and use it in `block()`. Each way needs only one of the two."""

    def __init__(self, name, executor, **options):
        self.name, self.options, self._reporters = name, {"executor": executor, **options}, []
        if name == "backend":
            torch.compiler.reset()

    def wrap(self, fn):
        if self.name == "jit":
            fn = nvprims.jit(fn, **self.options)
            self._reporters.append(getattr(fn, "forward", fn))
        return torch.compile(fn, backend=self._backend) if self.name == "backend" else fn

    def block(self):
        if self.name != "mode":
            return contextlib.nullcontext()
        self._reporters.append(nvprims.TorchRefsNvfuserMode(min_bytes=0, **self.options))
        return self._reporters[-1]

    def __call__(self, fn):
        """A function that does both."""
        return functools.partial(self._call, self.wrap(fn))

    @property
    def kernels(self):
        return [kernel for each in self._reporters for kernel in each.report.kernels]

    @property
    def backward_kernels(self):
        return [kernel for each in self._reporters for kernel in each.report.backward.kernels]

    @property
    def unfused(self):
        """What was left to PyTorch, other than library calls."""
        return [fallback for each in self._reporters for fallback in each.report.fallbacks if not fallback.library]

    def _call(self, fn, *args, **kwargs):
        with self.block():
            return fn(*args, **kwargs)

    def _backend(self, graph, examples):
        compiled = nvprims_backend(graph, examples, options=self.options)
        self._reporters.append(compiled.jitted)
        return compiled
