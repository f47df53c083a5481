"""Once a size has changed, one trace serves all its values."""

import contextlib
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nvprims

pytestmark = pytest.mark.gpu
compiled = pytest.mark.parametrize("way", ["jit", "backend"], indirect=True)


def traces(way):
    return [report.traces for report in way.reports]


def with_gradient(fn, x, *args):
    result = fn(x, *args)
    return result, torch.autograd.grad(result.square().sum(), x)


def normalized(x):
    """Both a reduced dim and another vary, and a size is used as a number."""
    scores = F.layer_norm(x, x.shape[-1:]) * x.shape[-1] ** -0.5
    return scores.softmax(1) + torch.arange(x.shape[1], device=x.device)[:, None] / x.shape[0]


@compiled
def test_any_dims_may_vary_at_once(way, device):
    fast = way.wrap(normalized)
    for shape in [(2, 5, 24), (3, 9, 40), (7, 3, 33), (4, 8, 17), (2, 11, 32)]:
        x = torch.randn(shape, device=device, requires_grad=True)
        with way.block():
            result = with_gradient(fast, x)
        assert_close(result, with_gradient(normalized, x), rtol=1e-4, atol=1e-4)
    assert traces(way) == [1, 1, 0, 0, 0] and way.backward_kernels and not way.unfused


@pytest.mark.parametrize(("dynamic", "expected"), [(None, [1, 1, 0]), (True, [1, 0, 0]), (False, [1, 1, 1])])
@pytest.mark.parametrize("by_dynamo", [False, True])
def test_dynamic_says_when_sizes_become_symbolic(dynamic, expected, by_dynamo, device, executor):
    torch.compiler.reset()
    if by_dynamo:
        fast = torch.compile(lambda x: x.sin() * 2, backend="nvprims", dynamic=dynamic, options={"executor": executor})
    else:
        fast = nvprims.jit(lambda x: x.sin() * 2, executor=executor, dynamic=dynamic)
    for length, count in zip((8, 12, 20), expected):
        x = torch.randn(length, device=device)
        with nvprims.record() as report:
            assert_close(fast(x), x.sin() * 2)
        assert report.traces == count and len(report.kernels) == 1


@compiled
def test_a_marked_dim_is_symbolic_from_the_first_call(way, device):
    fast, first = way(lambda x: x.cos().sum(1)), torch.randn(5, 8, device=device)
    torch._dynamo.mark_dynamic(first, 0)
    for x in (first, torch.randn(9, 8, device=device)):
        assert_close(fast(x), x.cos().sum(1))
    assert traces(way) == [1, 0]


def test_a_branch_on_a_size_is_guarded_and_sizes_are_returned(device, executor):
    def fn(x):
        n = len(x[0]) + x.shape[0]
        return (x[1:] * 2 if x.shape[0] % 3 else x[: x.shape[0] // 2] + 1), x[-1], n, x.shape

    fast = nvprims.jit(fn, executor=executor, dynamic=True)
    for rows in (4, 5, 6, 9, 7, 1, 3, 2):
        x = torch.randn(rows, 4, device=device)
        assert_close(fast(x), fn(x))
    assert fast.report.kernels


@pytest.mark.parametrize("fn", [lambda x: x * isinstance(x.shape[0], int), lambda x: x * (type(x.shape[0]) is int)])
def test_a_size_is_still_an_int(fn, device, executor):
    fast = nvprims.jit(fn, executor=executor)
    for rows in (4, 5, 6):
        assert fast(torch.ones(rows, device=device)).all()


def test_a_computed_dim_may_be_zero_or_one(device, executor):
    def fn(x):
        return x[: x.shape[0] // 2].amax((0, 1)), x[2:].sum(0) + 1

    fast = nvprims.jit(fn, executor=executor, dynamic=True, strict=True)
    for rows in (3, 2, 8, 3):
        x = torch.randn(rows, 1, device=device)
        assert_close(fast(x), fn(x))


@compiled
def test_sizes_that_depend_on_data_feed_symbolic_programs(way, device):
    def fn(x):
        return (x.tanh()[x[:, 0] > 0] * 3).exp().sum(1)

    fast = way(fn)
    for kept in range(2, 10):
        x = torch.randn(12, 8, device=device)
        x[:, 0] = kept - 0.5 - torch.arange(12)
        assert_close(fast(x), fn(x))
    assert not any(traces(way)[3:]) and len(way.reports[-1].kernels) >= 2


def test_one_warning_names_the_size_and_the_line_that_keep_causing_traces(device, executor):
    fast = nvprims.jit(lambda x: x * int(x.shape[1]), executor=executor)
    with pytest.warns(UserWarning, match=r"args\[0\]\.shape\[1\], which .*test_varying_sizes.py:\d+") as heard:
        for width in range(2, 22):
            assert_close(fast(torch.ones(1, width, device=device))[0, 0].item(), float(width))
    assert len(heard) == 1


def small_llama(device):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 1,
    }
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes)).to(device)


@compiled
def test_a_llama_trains_on_padded_batches_of_any_shape(way, device):
    model, chance = small_llama(device), random.Random(0)
    fast = way.wrap(model)
    for _ in range(23):
        rows, length = chance.randint(2, 7), chance.randint(9, 70)
        ids = torch.randint(3, 99, (rows, length), device=device)
        mask = torch.arange(length, device=device) < torch.linspace(length // 2, length, rows, device=device)[:, None]
        batch = {
            "input_ids": ids,
            "attention_mask": mask.long(),
            "labels": ids.masked_fill(~mask, -100),
            "use_cache": False,
        }
        results = []
        for runner, block in ((fast, way.block), (model, contextlib.nullcontext)):
            with block():
                loss = runner(**batch).loss
                results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
        assert_close(*results, rtol=1e-4, atol=1e-5)
    assert sum(traces(way)[3:]) <= 2 and way.reports[-1].backward.kernels and not way.unfused


@compiled
def test_generate_does_not_trace_for_each_token(way, device):
    model, prompt = small_llama(device).eval(), torch.tensor([[5, 17, 3, 42, 8]], device=device)
    settings = {"max_new_tokens": 33, "min_new_tokens": 33, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, output_logits=True, return_dict_in_generate=True, **settings).logits
    model.forward = functools.wraps(model.forward)(way(model.forward))
    logits = model.generate(prompt, output_logits=True, return_dict_in_generate=True, **settings).logits
    assert_close(logits, expected, rtol=1e-4, atol=1e-5)
    assert len(way.reports) == 33 and sum(traces(way)[3:]) <= 2 and way.reports[-1].kernels
