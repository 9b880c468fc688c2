"""Small transformers models of the kinds that exports must get right."""

import torch
import transformers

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
        _TEXT | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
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
