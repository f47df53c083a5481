"""promised_names.txt has the public names of `torch._refs` in PyTorch 2.13. Code written for those moves here."""

import functools
import inspect
from pathlib import Path

import pytest

import refs

NAMES = Path(__file__).with_name("promised_names.txt").read_text().split()


def test_each_name_is_a_function_with_a_docstring():
    functions = {name: functools.reduce(getattr, name.split("."), refs) for name in NAMES}
    assert len(functions) == 461
    assert [
        name for name, function in functions.items() if not (inspect.isfunction(function) and function.__doc__)
    ] == []


@pytest.mark.parametrize("namespace", [refs, refs.nn.functional, refs.special, refs.linalg, refs.fft])
def test_every_other_public_ref_has_a_docstring_too(namespace):
    assert [name for name, function in inspect.getmembers(namespace, inspect.isfunction) if not function.__doc__] == []
