"""A ref that is called by name has eager's derivative and reads torch's spellings, yet computes its own values."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nvprims
import refs
from refs.core import registry

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 100.0, -100.0, 1e-30, math.inf]
FUNCTIONS = {
    "i0": lambda t, f, x: t.i0(x),
    "log_ndtr": lambda t, f, x: t.special.log_ndtr(x),
    "softplus": lambda t, f, x: f.softplus(x),
    "elu": lambda t, f, x: f.elu(x),
    "sign": lambda t, f, x: t.sign(x),
    "sinc": lambda t, f, x: t.sinc(x),
    "clamp": lambda t, f, x: t.clamp(x, -1, 1),
    "xlogy": lambda t, f, x: t.xlogy(x, x.abs()),
    "tied maximum": lambda t, f, x: t.max(x[:2], 0)[0],
    "norm of zeros": lambda t, f, x: t.linalg.vector_norm(x[:2], 3),
    "in place": lambda t, f, x: t.relu_(x * 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_at_kinks_ties_and_overflows(name, device):
    x = torch.tensor(EDGES, device=device, requires_grad=True)
    ours, eager = (FUNCTIONS[name](*names, x).sum() for names in ((refs, refs.nn.functional), (torch, F)))
    torch.testing.assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(eager, x), equal_nan=True)


def test_forward_mode_and_transforms(device):
    x = torch.tensor(EDGES[:-1], device=device)
    torch.testing.assert_close(*(torch.func.jvp(f.softplus, (x,), (x,)) for f in (refs.nn.functional, F)))
    torch.testing.assert_close(*(torch.vmap(torch.func.grad(f.elu))(x) for f in (refs.nn.functional, F)))


def test_the_values_still_come_from_the_ref(monkeypatch):
    monkeypatch.setitem(registry._BY_OPERATOR, "aten.sin", lambda a: a + 1)
    registry.lookup.cache_clear()
    try:
        assert refs.sin(torch.zeros((), requires_grad=True)).item() == 1
    finally:
        registry.lookup.cache_clear()


def test_what_torch_does_not_take_is_differentiated_through_its_prims():
    x = torch.tensor([1.0, 3.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(refs.maximum(x, 2.0).sum(), x)[0].tolist() == [0, 1]


def test_the_gradient_of_beta():
    a = torch.tensor([0.3, 1, 2, 15, -0.4, -2.7], dtype=torch.float64, requires_grad=True)
    b = torch.tensor([[0.3], [2], [40], [-1.25]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(refs.special.beta, (a, b))


def test_a_sparse_table_gradient():
    table = torch.ones(5, 2, requires_grad=True)
    refs.nn.functional.embedding(torch.tensor([1, 1]), table, sparse=True).sum().backward()
    assert table.grad.is_sparse and table.grad.to_dense()[1].tolist() == [2, 2]


def test_a_jitted_function_may_call_refs_and_be_differentiated(device, executor):
    def function(x):
        with refs.TorchRefsMode(strict=True):
            y = x.sin()
        return refs.sum(refs.nn.functional.gelu(y) * refs.special.beta(x, 2))

    x = torch.tensor([0.5, 1.0, 3.0], device=device, requires_grad=True)
    fused = nvprims.jit(function, executor=executor, strict=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (fused, function)))


def test_a_strict_mode_allows_forward_mode(device):
    x = torch.ones(2, 3, device=device)
    with refs.TorchRefsMode(strict=True):
        found = torch.func.jvp(lambda a: a.T.sin(), (x,), (x.mT.contiguous().mT,))
    torch.testing.assert_close(found, (x.T.sin(), x.T.cos()))


SPELLINGS = {
    "NumPy's keywords": lambda t, x: t.sum(x, axis=0, keepdims=True),
    "a NumPy dim": lambda t, x: t.sum(x, np.int64(0)),
    "a NumPy float": lambda t, x: t.add(x, np.float32(2)),
    "sizes by keyword": lambda t, x: t.reshape(x, shape=(3, 2)),
    "a tensor for a size": lambda t, x: t.zeros(torch.tensor(2), 3),
    "a tensor for a dim": lambda t, x: t.amax(x, torch.tensor(0)),
    "a result whose shape is data": lambda t, x: t.where(x > 1),
    "a sparse tensor": lambda t, x: t.neg(x.to_sparse()),
}
MISTAKES = {
    "None": lambda t, x: t.sin(None),
    "None beside a tensor": lambda t, x: t.add(x, None),
    "a list": lambda t, x: t.sum([1, 2]),
    "a float for a dim": lambda t, x: t.sum(x, 0.0),
    "a number among tensors": lambda t, x: t.cat([x, 1]),
    "a number for a matrix": lambda t, x: t.matmul(x, 2),
    "an unknown keyword": lambda t, x: t.sin(x, fast=True),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_what_torch_reads_a_ref_reads(name):
    x = torch.arange(6.0).view(2, 3)
    torch.testing.assert_close(SPELLINGS[name](refs, x), SPELLINGS[name](torch, x))


@pytest.mark.parametrize("name", MISTAKES)
def test_an_argument_of_the_wrong_type_is_a_type_error(name):
    with pytest.raises(TypeError, match="argument"):
        MISTAKES[name](refs, torch.ones(2, 3))
