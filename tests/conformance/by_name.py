"""Calls refs by their names, with whatever arguments the program gave to the torch function of that name."""

import inspect
from contextlib import nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

import refs

_NAMESPACES = (
    (torch, refs),
    (torch.nn.functional, refs.nn.functional),
    (torch.special, refs.special),
    (torch.linalg, refs.linalg),
    (torch.fft, refs.fft),
)


def _twins():
    found = {}
    for theirs, ours in _NAMESPACES:
        for name, ref in inspect.getmembers(ours, inspect.isfunction):
            if callable(function := getattr(theirs, name, None)):
                found.setdefault(function, ref)
            # `Tensor.where` takes its condition second.
            if ours is refs and name != "where" and callable(method := getattr(torch.Tensor, name, None)):
                found.setdefault(method, ref)
    return found


TWINS = _twins()


def has_ref(op):
    namespace, _, name = op.name.rpartition(".")
    return any(ours.__name__ == f"refs.{namespace}".rstrip(".") and hasattr(ours, name) for _, ours in _NAMESPACES)


class _ByName(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return TWINS.get(func, func)(*args, **(kwargs or {}))


def by_name(function):
    def run(*args, **kwargs):
        # A ref that cannot read or run a call hands it to torch, which here would hide the fault.
        with _ByName(), mock.patch.object(refs.direct, "suppress", lambda *errors: nullcontext()):
            return function(*args, **kwargs)

    return run
