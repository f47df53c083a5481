"""The `_foreach` operators, and the scalar parameters that change from one optimizer step to the next."""

import contextlib

import pytest
import torch

import refs
from refs.tracing.tracer import Tracer

aten = torch.ops.aten
OVERLOADS = [
    getattr(getattr(aten, name), overload)
    for name in sorted({n[6:].split(".")[0] for n in torch._C._dispatch_get_all_op_names() if "aten::_foreach_" in n})
    if name != "_foreach_mm"
    for overload in getattr(aten, name).overloads()
]


def arguments(op, device):
    torch.manual_seed(0)
    make = {
        "List[Tensor]": lambda: [torch.rand(shape, device=device) + 0.01 for shape in ((3,), (2, 4), ())],
        "List[number]": lambda: [0.25, 2.0, 0.75],
        "number": lambda: 0.75,
        "Tensor": lambda: torch.tensor([0.5, 2, 3]) if "addc" in str(op) else torch.tensor(1.5, device=device),
    }
    given = [a for a in op._schema.arguments if str(a.type) in make]
    named = {a.name: make[str(a.type)]() for a in given}
    if "out" in named and any(reduction in str(op) for reduction in ("norm", "powsum", "foreach_max.")):
        named["out"] = [torch.zeros((), device=device) for _ in range(3)]
    return [named.pop(a.name) for a in given if not a.kwarg_only], named


@pytest.mark.parametrize("op", OVERLOADS, ids=str)
def test_every_overload_agrees_with_eager(op, device):
    (args, kwargs), (our_args, our_kwargs) = arguments(op, device), arguments(op, device)
    expected = op(*args, **kwargs)
    with refs.TorchRefsMode(strict=True):
        actual = op(*our_args, **our_kwargs)
    torch.testing.assert_close((actual, our_args, our_kwargs), (expected, args, kwargs), equal_nan=True)


def test_a_tensor_that_appears_twice_is_updated_twice():
    x = torch.zeros(2)
    with refs.TorchRefsMode(strict=True):
        torch._foreach_add_([x, x], 1)
    assert x.tolist() == [2, 2]


def test_lists_of_different_lengths_change_nothing():
    x = torch.zeros(2)
    with refs.TorchRefsMode(strict=True), pytest.raises(RuntimeError, match="same number"):
        torch._foreach_add_([x, x], [x + 1])
    assert x.tolist() == [0, 0]


def test_unscaling_finds_an_infinity(device):
    gradients = [torch.tensor([2.0, 4.0], device=device), torch.tensor([torch.inf], device=device)]
    found, factor = torch.zeros(1, device=device), torch.full((1,), 0.5, device=device)
    with refs.TorchRefsMode(strict=True):
        torch._amp_foreach_non_finite_check_and_unscale_(gradients[:1], found, factor)
        assert found.item() == 0
        torch._amp_foreach_non_finite_check_and_unscale_(gradients[1:], found, factor)
    assert found.item() == 1 and gradients[0].tolist() == [1, 2]


STEPS = [
    lambda a, b, s: a.add(b, alpha=s),
    lambda a, b, s: a.sub(b, alpha=s),
    lambda a, b, s: a.mul(s),
    lambda a, b, s: a.div(s),
    lambda a, b, s: a.lerp(b, s),
    lambda a, b, s: a.addcmul(b, b, value=s),
    lambda a, b, s: a.addcdiv(a, b, value=s),
]


@pytest.mark.parametrize("step", STEPS)
def test_a_floats_value_does_not_change_the_graph(step):
    def prims_of(number):
        tracer = Tracer()
        result = tracer.run(step, tracer.input(torch.ones(4)), tracer.input(torch.ones(4)), number)
        return [node.prim for node in tracer.graph([result]).nodes]

    assert prims_of(0.1) == prims_of(0.9) == prims_of(1.0) == prims_of(0.0)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weak_value_stands_for_a_float(step, dtype, device):
    def with_weak(a, b, s):
        s.weak = True
        return step(a, b, s)

    torch.manual_seed(0)
    a, b = (torch.rand(2, 9, device=device) + 1).to(dtype)
    actual = refs.core.registry.public(with_weak)(a, b, torch.tensor(0.7, dtype=torch.float64))
    torch.testing.assert_close(actual, step(a.double(), b.double(), 0.7).to(dtype))


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "Adagrad", "NAdam", "RAdam", "Rprop", "Adafactor"])
@pytest.mark.parametrize("foreach", [True, False])
def test_optimizer_steps_with_clipping_need_only_refs(name, foreach, device):
    def train(mode):
        torch.manual_seed(0)
        parameters = [torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 3), (7,))]
        optimizer = getattr(torch.optim, name)(parameters, lr=0.01, foreach=foreach)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = parameter.detach() * 3
            with mode:
                torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=foreach)
                optimizer.step()
        return parameters

    torch.testing.assert_close(train(refs.TorchRefsMode(strict=True)), train(contextlib.nullcontext()))
