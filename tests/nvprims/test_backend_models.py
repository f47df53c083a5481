"""Small models from `transformers` train as in eager, and only library calls are left to PyTorch."""

import copy

import pytest
import torch
from torch.testing import assert_close

import nvprims
import nvprims.jitted
from nvprims.backend import nvprims_backend

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:a kernel failed to compile")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False, **SIZES}
IMAGES = {"problem_type": "single_label_classification"}
MODELS = {
    "GPT2": ("LMHeadModel", {**TEXT, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "Bert": (
        "ForMaskedLM",
        {**TEXT, "intermediate_size": 32, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    ),
    "Llama": ("ForCausalLM", {**TEXT, "intermediate_size": 32, "num_key_value_heads": 1}),
    "T5": (
        "ForConditionalGeneration",
        {**TEXT, "d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "dropout_rate": 0, "decoder_start_token_id": 0},
    ),
    "ViT": ("ForImageClassification", {**SIZES, **IMAGES, "intermediate_size": 32, "image_size": 16, "patch_size": 8}),
    "ResNet": (
        "ForImageClassification",
        {**IMAGES, "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
    ),
}


def build(family, device):
    torch.manual_seed(0)
    head, settings = MODELS[family]
    model = getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**settings))
    if "problem_type" in settings:
        batch = {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.tensor([0, 1, 1, 0])}
    else:
        batch = {"input_ids": torch.randint(50, (2, 8)), "labels": torch.randint(50, (2, 8))}
    return model.to(device).train(), {name: tensor.to(device) for name, tensor in batch.items()}


@pytest.mark.parametrize("way", ["backend", "jit"])
@pytest.mark.parametrize("family", MODELS)
def test_training_matches_eager(family, way, device, executor, monkeypatch):
    reports, original = [], nvprims.jitted.compile_call

    def spy(*args):
        compiled = original(*args)
        reports.append(compiled.report)
        return compiled

    monkeypatch.setattr(nvprims.jitted, "compile_call", spy)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    model, batch = build(family, device)
    twin, results = copy.deepcopy(model), []
    if way == "jit":
        fast = nvprims.jit(twin, executor=executor)
    else:
        fast = torch.compile(twin, backend="nvprims", options={"executor": executor})
    for runner, owner in ((fast, twin), (model, model)):
        for _ in range(2):
            output = runner(**batch)
            output.loss.backward()
        results.append((output.loss, output.logits, [p.grad for p in owner.parameters()], list(owner.buffers())))
    assert_close(*results, rtol=1e-3, atol=1e-4)
    assert reports[0].backward.kernels
    assert [fallback for report in reports for fallback in report.fallbacks if not fallback.library] == []
    assert way == "backend" or len(reports) == 1


def test_a_pretrained_model_generates_eager_s_tokens(device, executor):
    try:
        model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").to(device).eval()
    except OSError as failure:
        pytest.skip(f"the model cannot be downloaded: {failure}")
    prompt = torch.tensor([[464, 3139, 286, 4881, 318]], device=device)
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected, compiles = model.generate(prompt, **settings), []

    def backend(graph, examples):
        compiles.append(nvprims_backend(graph, examples, options={"executor": executor}))
        return compiles[-1]

    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend=backend)
    assert torch.equal(model.generate(prompt, **settings), expected)
    assert any(compiled.jitted.report.kernels for compiled in compiles)
    assert all(fallback.library for compiled in compiles for fallback in compiled.jitted.report.fallbacks)
