"""Logits that go only into a loss are never in memory whole. The limits are scaled down to tiny tensors."""

from math import prod

import pytest
import torch
import torch.nn.functional as F

import nvprims
import refs
from executors.driver import generated
from executors.launching.executable import Allocate, Call, Free
from executors.passes import matmul_padding
from executors.passes.chunking import sizing

BATCH, LENGTH, WIDTH, CLASSES, CHUNK = 4, 15, 4, 104, 20


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    made, plan = [], generated.plan_graph
    monkeypatch.setattr(sizing, "LIMITS", sizing.Limits(rows=CHUNK, chunk_bytes=0, multiple=4, recomputed_bytes=0))
    monkeypatch.setattr(generated, "plan_graph", lambda *args: made.append(plan(*args)) or made[-1])
    return made


def assert_one_chunk_at_a_time(plans):
    """No buffer is larger than a chunk, and none of that size is alive when the next chunk's product is made."""
    chunk, count = CHUNK * CLASSES, 0
    for plan in plans:
        live = {}
        for step in plan.steps:
            if isinstance(step, Allocate):
                live[step.buffer] = prod(step.layout.shape)
            elif isinstance(step, Call):
                size = prod(step.layouts[0].shape)
                assert size < chunk or chunk not in live.values()
                live[step.results[0]], count = size, count + (size == chunk)
            elif isinstance(step, Free):
                live = {buffer: size for buffer, size in live.items() if buffer not in step.buffers}
            assert max(live.values(), default=0) <= chunk
    assert count >= 3


def products(plan):
    return [step for step in plan.steps if isinstance(step, Call) and step.prim == "matmul"]


def arguments(device, dtype=torch.float32, length=LENGTH, classes=CLASSES):
    torch.manual_seed(length)
    shapes = (BATCH, length, WIDTH), (classes, WIDTH), (classes,)
    labels = torch.randint(classes, (BATCH, length), device=device)
    labels[1, 3:7] = -100
    return *(torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes), labels


def trained(fn, *args, scale=0.3):
    loss = fn(*args)
    cotangent = torch.linspace(scale, 2 * scale, loss.numel()).view(loss.shape).to(loss)
    return loss, torch.autograd.grad(loss, [a for a in args if a.requires_grad], cotangent, allow_unused=True)


def plain(x, w, b, labels, **options):
    return F.cross_entropy(F.linear(x, w).flatten(0, 1).float(), labels.flatten(), **options)


def capped_smoothed_and_shifted(x, w, b, labels):
    logits = 3 * torch.tanh(F.linear(x, w, b) / 3)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), label_smoothing=0.1)


def classes_in_the_middle(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w).transpose(1, 2), labels, b.detach().abs())


def gathered_with_z_loss(x, w, b, labels):
    logits = F.linear(x, w) * b[0]
    z = logits.logsumexp(-1)
    losses = z - logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0] + 0.01 * z**2
    return ((losses * (labels >= 0)).sum() / 40).exp()


def focal(x, w, b, labels):
    losses = plain(x, w, b, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def soft_targets(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w).flatten(0, 1), (labels.view(-1, 1) * b.detach()).sin().abs())


def each_token(x, w, b, labels):
    return plain(x, w, b, labels, reduction="none")


def weighted_by_other_tokens(x, w, b, labels):
    losses = each_token(x, w, b, labels)
    return (losses.softmax(0) * losses).sum()


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def clipped_gradient(x, w, b, labels):
    return F.cross_entropy(Clipped.apply(F.linear(x, w)).flatten(0, 1), labels.flatten())


EARLY = [plain, capped_smoothed_and_shifted, classes_in_the_middle, gathered_with_z_loss, focal, soft_targets]
RECOMPUTED = [each_token, weighted_by_other_tokens, clipped_gradient]


@pytest.mark.parametrize("fn", EARLY + RECOMPUTED)
def test_loss_and_gradients_are_eager_s_from_a_third_of_the_logits(fn, plans, device, executor):
    args = arguments(device)
    got = trained(nvprims.jit(fn, executor=executor, strict="fusible"), *args)
    torch.testing.assert_close(got, trained(fn, *args), rtol=1e-4, atol=1e-5)
    assert_one_chunk_at_a_time(plans)
    assert [len(products(plan)) for plan in plans] == ([9, 0] if fn in EARLY else [3, 9])


def test_gradients_are_written_over_the_logits_and_summed_in_place(plans, device, executor):
    nvprims.jit(plain, executor=executor)(*arguments(device))
    chunks = [step for step in plans[0].steps if isinstance(step, Allocate) and step.layout.shape == (CHUNK, CLASSES)]
    assert len(chunks) == 3 and all(step.reuses for step in chunks)
    assert sum(step.operator == "aten.addmm.out" for step in products(plans[0])) == 2


@pytest.mark.parametrize("dtype, scale, in_backward", [(torch.bfloat16, 0.3, 0), (torch.float16, 1024, 9)])
def test_half_precision_is_as_accurate_as_eager(dtype, scale, in_backward, plans, device, executor):
    args = arguments(device, dtype)
    exact = trained(plain, *(a.detach().double().requires_grad_() for a in args[:3]), args[3], scale=scale)[1]
    ours, eager = (trained(fn, *args, scale=scale)[1] for fn in (nvprims.jit(plain, executor=executor), plain))
    for got, theirs, expected in list(zip(ours, eager, exact))[:2]:
        assert (got - expected).norm() <= 1.15 * (theirs - expected).norm()
    assert len(products(plans[1])) == in_backward


def test_all_tokens_ignored_gives_zero_gradients(device, executor):
    *args, labels = arguments(device)
    args.append(torch.full_like(labels, -100))
    got = trained(nvprims.jit(plain, executor=executor), *args)
    torch.testing.assert_close(got, trained(plain, *args), equal_nan=True)


@pytest.mark.parametrize("fn", [plain, capped_smoothed_and_shifted])
def test_token_counts_may_vary(fn, plans, device, executor):
    fast = nvprims.jit(fn, executor=executor, dynamic=True)
    with nvprims.record() as report:
        for length in (13, 11, 15, 21, 3):
            args = arguments(device, length=length)
            torch.testing.assert_close(trained(fast, *args), trained(fn, *args), rtol=1e-4, atol=1e-5)
    assert report.traces == 1
    assert [count for plan in plans if (count := len(products(plan)))] == [3 * 4, 3 * 8, 3]


def test_a_padded_vocabulary(monkeypatch, plans, device, executor):
    monkeypatch.setattr(matmul_padding, "_LEAST_SIDE", 1)
    monkeypatch.setattr(matmul_padding, "_LEAST_WORK", 1)
    args = arguments(device, torch.bfloat16, classes=101)
    got = trained(nvprims.jit(plain, executor=executor), *args)
    torch.testing.assert_close(got, trained(plain, *args), rtol=2e-2, atol=2e-3)
    assert_one_chunk_at_a_time(plans)


def test_evaluation_with_accuracy(plans, device, executor):
    def evaluate(x, w, b, labels):
        logits = F.linear(x, w, b)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits.argmax(-1), logits.mean()

    with torch.no_grad():
        args = arguments(device)
        torch.testing.assert_close(nvprims.jit(evaluate, executor=executor)(*args), evaluate(*args))
    assert_one_chunk_at_a_time(plans)


def test_second_derivative_and_second_backward(device, executor):
    def use(fn):
        x, w, b, labels = arguments(device)
        loss = fn(x, w, b, labels)
        first = [torch.autograd.grad(k * loss, w, retain_graph=True) for k in (2, 3)]
        return first, torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(), w)

    torch.testing.assert_close(use(nvprims.jit(plain, executor=executor)), use(plain), rtol=1e-4, atol=1e-5)


def returned(x, w, b, labels):
    logits = F.linear(x, w).flatten(0, 1)
    return logits + F.cross_entropy(logits, labels.flatten())


def both_ways(x, w, b, labels):
    logits = F.linear(x, w).flatten(0, 1)
    return logits.logsumexp(0).sum() + logits.logsumexp(1).sum()


def centred(x, w, b, labels):
    logits = F.linear(x, w).flatten(0, 1)
    return F.cross_entropy(logits - logits.sum(0) / len(logits), labels.flatten())


@pytest.mark.parametrize("fn", [returned, both_ways, centred])
def test_logits_that_are_needed_whole_are_computed_once(fn, plans, device, executor):
    nvprims.jit(fn, executor=executor)(*arguments(device))
    assert [len(products(plan)) for plan in plans] == [1, 2]


@pytest.mark.parametrize("scores, batch", [((5,), (3,)), ((5,), ()), ((5, 2), (3,))])
def test_the_ref_of_linear_cross_entropy(scores, batch):
    x, w, b, weight = torch.randn(*batch, 4), torch.randn(*scores, 4), torch.randn(scores), torch.rand(5)
    labels, options = torch.randint(5, (*batch, *scores[1:])), {"weight": weight, "label_smoothing": 0.2}
    logits = (F.linear(x, w.flatten(0, -2)) + b.flatten()).view(*batch, *scores)
    got = refs.nn.functional.linear_cross_entropy(x, w, labels, linear_bias=b, **options)
    torch.testing.assert_close(got, F.cross_entropy(logits, labels, **options))
