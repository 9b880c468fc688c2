"""Small transformers models of the kinds that exports must get right."""

import torch
import transformers

import mxtensor as mx
from tests.support import language_models

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_TEXT = _SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "pad_token_id": 0}
_VISION = _SIZES | {"image_size": 28, "patch_size": 14}
_MODELS = {
    "bert": ("BertForSequenceClassification", _SIZES | {"vocab_size": 64, "num_labels": 32}),
    "vit": ("ViTForImageClassification", _VISION | {"num_labels": 32}),
    "lfm2": (
        "Lfm2ForCausalLM",
        _TEXT
        | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
        | {"conv_dim": 64, "block_dim": 64, "block_ff_dim": 96},
    ),
    "qwen3_5": (
        "Qwen3_5ForCausalLM",
        _TEXT
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 32},
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": _TEXT | {"model_type": "mistral", "head_dim": 32},
            "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 32},
        },
    ),
    "untied_llama": ("LlamaForCausalLM", _TEXT | {"tie_word_embeddings": False}),
    # Float8's blocks need wider layers.
    "wide_moe": (
        "Qwen3MoeForCausalLM",
        _TEXT
        | {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 128}
        | {"num_experts": 2, "num_experts_per_tok": 1},
    ),
}


def build(name):
    if name not in _MODELS:
        return language_models.small(name, torch.bfloat16)
    class_name, fields = _MODELS[name]
    cls = getattr(transformers, class_name)
    return cls(cls.config_class(**fields)).to(torch.bfloat16).eval()


def packed(name, *args, only=None, **options):
    """That model, packed. `only` lists the endings of the names of the layers to take."""
    filter_fn = only and (lambda _, layer: layer.endswith(only))
    return mx.quantize_weights(build(name), *args, filter_fn=filter_fn, **options)


def with_scales_apart():
    model = packed("llama", "nvfp4")
    state = build("llama").state_dict()
    state["model.layers.0.self_attn.k_proj.weight"] *= 3
    model.load_state_dict(state)
    return model


BOTH = ("vllm", "sglang")
REFUSED = {
    "a sibling is skipped": (
        lambda: packed("llama", "nvfp4", skip="*.v_proj"),
        BOTH,
        "v_proj', which is unpacked; pack them alike",
    ),
    "siblings differ in format": (
        lambda: packed("llama", {"*.up_proj": "mxfp4", "*": "nvfp4"}),
        BOTH,
        "up_proj', which is mxfp4; pack them alike",
    ),
    "siblings differ in scale": (with_scales_apart, BOTH, "theirs differ.* quantize_weights again"),
    "the inputs don't suit": (
        lambda: packed("llama", "nvfp4", "mxfp8"),
        BOTH,
        "choose from nvfp4 without activations, nvfp4 with nvfp4 activations",
    ),
    "the inputs have no scale": (lambda: packed("llama", "nvfp4", "nvfp4"), BOTH, "calibration="),
    "no engine has the format": (lambda: packed("llama", "mxfp6_e2m3"), BOTH, "choose from mxfp8"),
    "experts in mxfp4": (
        lambda: packed("qwen3_moe", "mxfp4"),
        ("sglang",),
        "no experts in mxfp4.*choose from nvfp4",
    ),
    "joined rows are not whole blocks": (
        lambda: packed("llama", "float8_blockwise", "float8", only="proj"),
        BOTH,
        "64 outputs must be whole blocks of 128",
    ),
    "a tied head": (lambda: packed("llama", "nvfp4", only="lm_head"), BOTH, "tied to; skip it"),
    "a head in square blocks": (
        lambda: packed("wide_moe", "float8_blockwise", "float8", only="lm_head"),
        BOTH,
        "it is the output head; skip it",
    ),
    "Conv1D": (lambda: packed("gpt2", "nvfp4"), BOTH, "transposed; skip"),
    "stacked experts": (lambda: packed("granitemoe", "nvfp4"), BOTH, "one layer's matrix; skip"),
    "a projector": (
        lambda: packed("mistral3", "nvfp4", only=("merging_layer", "linear_1")),
        BOTH,
        "projector; skip it",
    ),
    "a pooler": (lambda: packed("bert", "nvfp4", only="dense"), ("vllm",), "head; skip it"),
}
"""Models that `save` refuses for some engines: how to make one, those engines, and the message."""
