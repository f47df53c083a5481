"""Small models from `transformers` train as in eager, and only library calls are left to PyTorch."""

import contextlib
import copy

import pytest
import torch
from torch.testing import assert_close

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:a kernel failed to compile", "error:nvprims")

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


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.gpu
def test_training_matches_eager(family, way, device, exact_convolutions):
    model, batch = build(family, device)
    twin, results = copy.deepcopy(model), []
    for runner, owner, block in ((way.wrap(twin), twin, way.block), (model, model, contextlib.nullcontext)):
        for _ in range(2):
            with block():
                output = runner(**batch)
                output.loss.backward()
        results.append((output.loss, output.logits, [p.grad for p in owner.parameters()], list(owner.buffers())))
    assert_close(*results, rtol=1e-3 if device == "cuda" else 1e-4, atol=1e-4 if device == "cuda" else 2e-5)
    assert way.backward_kernels and way.unfused == []


@pytest.fixture(scope="module")
def pretrained(device):
    """Its first two layers: the others would only take as long again to trace."""
    try:
        return transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", n_layer=2).to(device).eval()
    except OSError as failure:
        pytest.skip(f"the model cannot be downloaded: {failure}")


@pytest.mark.parametrize("way", ["mode"], indirect=True)  # test_generate_example.py has the backend
def test_a_pretrained_model_generates_eager_s_tokens(way, pretrained, device):
    prompt, model = torch.tensor([[464, 3139, 286, 4881, 318]], device=device), copy.copy(pretrained)
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **settings)
    model.forward = way.wrap(model.forward)
    with way.block():
        tokens = model.generate(prompt, **settings)
    assert torch.equal(tokens, expected)
    assert way.kernels and way.unfused == []


def test_the_grouped_products_of_transformers_are_library_calls(device, executor):
    pytest.importorskip("transformers.integrations.moe")
    if not hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        pytest.skip("this release of transformers has no such operator")

    def experts(x, weights):
        return torch.ops.transformers.grouped_mm_fallback(x.relu(), weights, ends).tanh()

    ends = torch.tensor([1, 4], device=device)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 8), (2, 8, 3))]
    compiled = torch.compile(experts, backend="nvprims", options={"executor": executor, "strict": "fusible"})
    assert_close(*(torch.autograd.grad(fn(*inputs).sum(), inputs) for fn in (compiled, experts)))
