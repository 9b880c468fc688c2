"""Small random-weight mixtures of experts from transformers."""

import transformers

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 96},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 96,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32},
}


def small_moe(family, **options):
    config = transformers.AutoConfig.for_model(family, **_COMMON, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.02)
    return model
