"""Architectures of transformers, timm and diffusers, tiny and with random weights. Each gives a model and inputs."""

from functools import partial
from importlib import import_module

import torch

VOCABULARY, WIDTH, LENGTH = 96, 32, 12

# Configurations name the same sizes in many ways. Each takes those that it has.
_SIZES = {
    VOCABULARY: "vocab_size",
    WIDTH: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size",
    48: "intermediate_size ffn_dim d_ff d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size",
    16: "moe_intermediate_size shared_expert_intermediate_size",
    8: "head_dim d_kv d_head",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads rotary_dim "
    "num_experts num_local_experts n_routed_experts state_size",
    2: "num_key_value_heads num_experts_per_tok num_hidden_layers n_layer n_layers num_layers num_decoder_layers "
    "encoder_layers decoder_layers",
}
_CAUSAL = [
    "gpt2",
    "gptj",
    "gpt_neox",
    "gpt_bigcode",
    "opt",
    "bloom",
    "falcon",
    "mpt",
    "codegen",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen2_moe",
    "qwen3_moe",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi",
    "phi3",
    "olmo",
    "olmo2",
    "olmoe",
    "granite",
    "cohere",
    "stablelm",
    "starcoder2",
    "glm",
    "gpt_oss",
    "mamba",
]
_MASKED = [
    "bert",
    "roberta",
    "distilbert",
    "albert",
    "electra",
    "deberta-v2",
    "modernbert",
    "mpnet",
    "convbert",
    "roformer",
]
_SEQUENCE_TO_SEQUENCE = ["t5", "mt5", "bart", "pegasus", "m2m_100"]
_VISION = ["vit", "deit", "beit", "dinov2", "clip_vision_model", "siglip_vision_model"]
_TIMM = {
    **dict.fromkeys(
        ["test_resnet", "test_efficientnet", "test_convnext", "test_byobnet", "test_nfnet", "test_mambaout"], {}
    ),
    **dict.fromkeys(["resnet10t", "mobilenetv2_035", "mobilenetv3_small_050", "regnety_002", "ghostnet_050"], {}),
    "vit_tiny_patch16_224": dict(img_size=64, depth=2, embed_dim=48),
    "eva02_tiny_patch14_224": dict(img_size=64, patch_size=16, depth=2, embed_dim=48),
    "swin_tiny_patch4_window7_224": dict(img_size=64, window_size=4, embed_dim=16, depths=(2, 1), num_heads=(2, 4)),
    "MlpMixer": dict(img_size=64, num_blocks=2, embed_dim=32),
    "MetaFormer": dict(depths=(1, 1), dims=(16, 32)),
}


def _config(name, **more):
    default = import_module("transformers").AutoConfig.for_model(name)
    known = default.to_dict()
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split() if key in known}
    tokens = {key: 1 for key in known if key.endswith("_token_id") and (known[key] is not None or "start" in key)}
    return type(default)(**sizes | tokens | more)


def _language(head, name):
    config = _config(name, **({"decoder_start_token_id": 1} if head == "Seq2SeqLM" else {}))
    config.use_cache = False
    model = getattr(import_module("transformers"), f"AutoModelFor{head}").from_config(config)
    ids, mask = torch.randint(2, VOCABULARY, (2, LENGTH)), torch.ones(2, LENGTH, dtype=torch.long)
    mask[0, -3:] = 0
    return model, dict(input_ids=ids, attention_mask=mask, labels=ids.clone())


def _vision(name):
    model = import_module("transformers").AutoModel.from_config(_config(name, image_size=32, patch_size=8))
    return model, dict(pixel_values=torch.randn(2, 3, 32, 32))


def _whisper():
    config = _config("whisper", num_mel_bins=8, max_source_positions=16)
    model = import_module("transformers").WhisperForConditionalGeneration(config)
    labels = torch.randint(2, VOCABULARY, (2, LENGTH))
    return model, dict(input_features=torch.randn(2, 8, 32), labels=labels, use_cache=False)


def _wav2vec2():
    convolutions = dict(conv_dim=(16, 16), conv_stride=(4, 2), conv_kernel=(8, 3), num_conv_pos_embedding_groups=2)
    config = _config("wav2vec2", **convolutions, num_conv_pos_embeddings=8, apply_spec_augment=False)
    return import_module("transformers").Wav2Vec2Model(config), dict(input_values=torch.randn(2, 128))


def _timm(name):
    """By a model's name, or by its class where the named ones have fixed sizes."""
    timm = import_module("timm")
    make = getattr(timm.models, name) if name[0].isupper() else partial(timm.create_model, name)
    return make(num_classes=10, **_TIMM[name]), dict(x=torch.randn(4, 3, 64, 64))


def _diffusers():
    """Each class's settings, and its inputs."""
    latents, text, steps = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 16), torch.tensor([3, 700])
    unet = dict(sample_size=8, in_channels=4, out_channels=4, block_out_channels=(16, 32), layers_per_block=1)
    unet |= dict(norm_num_groups=4)
    blocks = dict(num_attention_heads=2, attention_head_dim=8, num_layers=1)
    joint = dict(encoder_hidden_states=text, pooled_projections=torch.randn(2, 16), timestep=steps)
    return {
        "UNet2DModel": (
            unet
            | dict(down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D")),
            dict(sample=latents, timestep=steps),
        ),
        "UNet2DConditionModel": (
            unet
            | dict(down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), cross_attention_dim=16)
            | dict(up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), attention_head_dim=2),
            dict(sample=latents, timestep=steps, encoder_hidden_states=text),
        ),
        "AutoencoderKL": (
            unet | dict(down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2),
            dict(sample=latents),
        ),
        "DiTTransformer2DModel": (
            blocks | dict(in_channels=4, sample_size=8),
            dict(hidden_states=latents, timestep=steps, class_labels=torch.tensor([1, 2])),
        ),
        "SD3Transformer2DModel": (
            blocks
            | dict(in_channels=4, out_channels=4, sample_size=8, pos_embed_max_size=8)
            | dict(joint_attention_dim=16, caption_projection_dim=16, pooled_projection_dim=16),
            joint | dict(hidden_states=latents),
        ),
        "FluxTransformer2DModel": (
            blocks
            | dict(in_channels=4, num_single_layers=1, axes_dims_rope=(2, 2, 4))
            | dict(joint_attention_dim=16, pooled_projection_dim=16),
            joint
            | dict(hidden_states=torch.randn(2, 16, 4), img_ids=torch.rand(16, 3), txt_ids=torch.zeros(5, 3))
            | dict(timestep=torch.rand(2)),
        ),
    }


def _diffusion(name):
    settings, inputs = _diffusers()[name]
    return getattr(import_module("diffusers"), name)(**settings), inputs


ARCHITECTURES = {
    **{f"transformers/{name}": partial(_language, "CausalLM", name) for name in _CAUSAL},
    **{f"transformers/{name}": partial(_language, "MaskedLM", name) for name in _MASKED},
    **{f"transformers/{name}": partial(_language, "Seq2SeqLM", name) for name in _SEQUENCE_TO_SEQUENCE},
    **{f"transformers/{name}": partial(_vision, name) for name in _VISION},
    "transformers/whisper": _whisper,
    "transformers/wav2vec2": _wav2vec2,
    **{f"timm/{name}": partial(_timm, name) for name in _TIMM},
    **{f"diffusers/{name}": partial(_diffusion, name) for name in _diffusers()},
}
