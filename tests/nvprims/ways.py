"""The three ways in behind one interface, so that a test can hold each to the same behaviour."""

import contextlib
import functools

import torch

import nvprims

WAYS = ["jit", "backend", "mode"]


class Way:
    """`wrap` a function or a module, and use it in `block()`, which records what runs."""

    def __init__(self, name, executor, **options):
        self.name, self.options, self.reports = name, {"executor": executor, **options}, []
        self.must_fuse = True
        if name == "backend":
            torch.compiler.reset()

    def wrap(self, fn):
        if self.name == "jit":
            return nvprims.jit(fn, **self.options)
        return torch.compile(fn, backend="nvprims", options=self.options) if self.name == "backend" else fn

    @contextlib.contextmanager
    def block(self):
        mode = nvprims.TorchRefsNvfuserMode if self.name == "mode" else lambda **options: contextlib.nullcontext()
        with nvprims.record() as report, mode(min_bytes=0, **self.options):
            self.reports.append(report)
            yield

    def __call__(self, fn):
        """A function that does both."""
        return functools.partial(self._call, self.wrap(fn))

    @property
    def kernels(self):
        """Every launch so far."""
        return [kernel for report in self.reports for kernel in report.kernels]

    @property
    def backward_kernels(self):
        return [kernel for report in self.reports for kernel in report.backward.kernels]

    @property
    def unfused(self):
        """What was left to PyTorch, other than library calls."""
        return [fallback for report in self.reports for fallback in report.fallbacks if not fallback.library]

    def _call(self, fn, *args, **kwargs):
        with self.block():
            return fn(*args, **kwargs)
