"""Users see tensors where refs are written on `Value`s."""

import inspect

import torch

import refs


def test_help_shows_tensors():
    assert inspect.signature(refs.add).return_annotation is torch.Tensor
    for namespace in (refs, refs.nn.functional, refs.special, refs.linalg, refs.fft):
        functions = inspect.getmembers(namespace, inspect.isfunction)
        assert [name for name, ref in functions if "Value" in str(inspect.signature(ref))] == []
