import copy

import pytest
import torch
from torch.testing import assert_close

import nvprims
from nvprims.deferred import interceptor, queue

pytestmark = pytest.mark.filterwarnings("error:nvprims")
transformers = pytest.importorskip("transformers")

LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "GPT2": ("LMHeadModel", {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 37, "n_positions": 8,
                             "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "Bert": ("ForMaskedLM", {**LAYERS, **NO_DROPOUT, "vocab_size": 37, "max_position_embeddings": 8}),
    "Llama": ("ForCausalLM", {**LAYERS, "vocab_size": 37, "num_key_value_heads": 1}),
    "T5": ("ForConditionalGeneration", {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2,
                                        "vocab_size": 37, "dropout_rate": 0.0, "decoder_start_token_id": 0}),
    "ViT": ("ForImageClassification", {**LAYERS, **NO_DROPOUT, "image_size": 16, "patch_size": 8}),
    "ResNet": ("ForImageClassification", {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}),
}  # fmt: skip


def build(family, device):
    head, settings = MODELS[family]
    torch.manual_seed(0)
    model = getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**settings)).to(device)
    if "Image" in head:
        batch = {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 1, 1])}
    else:
        batch = dict.fromkeys(["input_ids", "labels"], torch.randint(37, (3, 8)))
    return model.train(), {name: tensor.to(device) for name, tensor in batch.items()}


@pytest.mark.parametrize("family", MODELS)
def test_a_model_trains_as_in_eager_and_only_library_calls_fall_back(family, device, executor, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    eager, batch = build(family, device)
    fused = copy.deepcopy(eager)
    expected = eager(**batch).loss
    expected.backward()
    with nvprims.TorchRefsNvfuserMode(executor=executor, min_bytes=0) as mode:
        loss = fused(**batch).loss
        loss.backward()
    assert_close(loss, expected)
    assert_close(*[{name: p.grad for name, p in m.named_parameters()} for m in (fused, eager)], rtol=1e-4, atol=1e-5)
    assert_close(fused.state_dict(), eager.state_dict())
    assert [fallback for fallback in mode.report.fallbacks if not fallback.library] == []
    assert mode.report.forward.kernels
    assert mode.report.backward.kernels


OPTIMIZERS = {
    "AdamW": lambda parameters, foreach: torch.optim.AdamW(parameters, lr=0.1, foreach=foreach),
    "SGD": lambda parameters, foreach: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1, foreach=foreach),
}


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_changing_learning_rate_and_step_trace_nothing(name, foreach, device, executor, monkeypatch):
    torch.manual_seed(0)
    eager = [torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 8), (5, 8), (8,)]]
    fused = copy.deepcopy(eager)
    optimizers = [OPTIMIZERS[name](parameters, foreach) for parameters in (eager, fused)]

    def step(optimizer, parameters, rate):
        optimizer.param_groups[0]["lr"] = rate
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=foreach)
        optimizer.step()

    for number in range(5):
        if number == 2:  # the first step also makes the optimizer's state
            monkeypatch.setattr(interceptor, "probe", None)
            monkeypatch.setattr(queue, "build_plan", None)
        for a, b in zip(eager, fused):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step(optimizers[0], eager, 0.1 / (number + 1))
        with nvprims.TorchRefsNvfuserMode(executor=executor, min_bytes=0) as mode:
            step(optimizers[1], fused, 0.1 / (number + 1))
        assert_close(fused, eager)
    assert not mode.report.fallbacks
    assert mode.report.kernels
