"""promised_names.txt has the public names of `torch._refs` in PyTorch 2.13. Code written for those moves here."""

import functools
import inspect
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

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


def _same(name, *args, **kwargs):
    """A ref beside the function or method of its name."""
    eager = (
        getattr(F, name[3:]) if name.startswith("nn.") else getattr(torch, name, None) or getattr(torch.Tensor, name)
    )
    ours = getattr(refs.nn.functional, name[3:]) if name.startswith("nn.") else getattr(refs, name)
    return lambda x: ours(x, *args, **kwargs), lambda x: eager(x, *args, **kwargs)


def _with(ours, eager):
    return lambda x: ours(x, x.cos()), lambda x: eager(x, x.cos())


def _per_channel(function):
    return lambda x: function(x, x[0].abs() + 0.1, x[0].int(), 1, -8, 7)


# The refs that no OpInfo entry calls by name, so that the `direct` suite does not see them.
OUTSIDE_OPINFO = {
    **{name: _same(name) for name in ("relu_", "nn.relu_", "nn.celu_", "nn.elu_", "nn.selu_", "nn.hardtanh_")},
    "T": (refs.T, lambda x: x.T),
    "alias": (refs.alias, torch.ops.aten.alias),
    "copy_": _with(refs.copy_, torch.Tensor.copy_),
    "copy_to": _with(refs.copy_to, torch.Tensor.copy_),
    "fake_quantize_per_channel_affine": tuple(_per_channel(t.fake_quantize_per_channel_affine) for t in (refs, torch)),
    "fake_quantize_per_tensor_affine": _same("fake_quantize_per_tensor_affine", 0.1, 1, -8, 7),
    "rfloordiv": _with(refs.rfloordiv, torch.Tensor.__rfloordiv__),
    "rpow": (lambda x: refs.rpow(x, 2), lambda x: 2**x),
    "rtruediv": _with(refs.rtruediv, torch.Tensor.__rtruediv__),
    "swap_axes": (lambda x: refs.swap_axes(x, 0, 1), lambda x: x.swapaxes(0, 1)),
    "trunc_divide": _with(refs.trunc_divide, functools.partial(torch.div, rounding_mode="trunc")),
    "zero": (refs.zero, torch.zeros_like),
    "nn.fold": _same("nn.fold", (2, 5), (1, 3), stride=(1, 2)),
    "nn.leaky_relu_": _same("nn.leaky_relu_", 0.2),
    "nn.log_softmax": _same("nn.log_softmax", 1),
    "nn.mish_": (refs.nn.functional.mish_, lambda x: F.mish(x, inplace=True)),
    "nn.softmax": _same("nn.softmax", 0, dtype=torch.float64),
    "nn.threshold_": _same("nn.threshold_", 0.3, 7),
    "fftfreq": tuple(lambda x, t=t: t.fft.fftfreq(5, 0.1, device=x.device) for t in (refs, torch)),
    "rfftfreq": tuple(lambda x, t=t: t.fft.rfftfreq(5, 0.1, device=x.device) for t in (refs, torch)),
}


@pytest.mark.parametrize("name", OUTSIDE_OPINFO)
def test_a_ref_outside_opinfo_agrees_with_eager_and_runs_on_meta_tensors(name, device):
    (ours, eager), x = OUTSIDE_OPINFO[name], torch.linspace(-3, 3, 12, device=device).view(3, 4)
    given, expected = x.clone(), eager(x)
    torch.testing.assert_close((ours(given), given), (expected, x), check_stride=True)
    meta = ours(x.to("meta"))
    assert (meta.is_meta, meta.shape, meta.dtype) == (True, expected.shape, expected.dtype)


@pytest.mark.parametrize("name", ["bernoulli_", "cauchy", "exponential", "log_normal", "rand_like"])
def test_random_refs_run_on_meta_tensors(name):
    assert getattr(refs, name)(torch.empty(3, 4, device="meta")).shape == (3, 4)
