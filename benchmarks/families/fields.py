"""The values that make a config of transformers tiny."""

VOCABULARY = 128

_NAMES_BY_SIZE = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size
        max_position_embeddings n_positions n_ctx max_seq_len max_target_positions shape_vocab_size
        pronunciation_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base""",
    96: """intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff dff
        decoder_ffn_dim encoder_ffn_dim ffn_hidden_size shared_intermediate_size dim_ff d_inner
        shared_experts_intermediate_size intermediate_size_mlp first_dense_intermediate_size
        mlp_only_intermediate_size dense_intermediate_size expert_ffn_hidden_size mlp_dim
        moe_shared_expert_intermediate_size feed_forward_size""",
    64: """hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim out_hidden_size
        attention_hidden_size input_embedding_size output_embedding_size lru_width embedding_dim
        ple_embed_dim adapter_in_dim adapter_out_dim adapter_input_size hidden_size_global
        pronunciation_embed_dim shape_embed_dim ext_pw_out_channel nemo_conv_channels
        depthwise_separable_out_channel""",
    32: """head_dim kv_lora_rank q_lora_rank v_head_dim qk_head_dim linear_key_head_dim d_head
        linear_value_head_dim linear_head_dim index_head_dim indexer_head_dim swa_head_dim dim_head
        kv_channels hidden_size_per_layer_input hc_lowrank o_lora_rank laurel_rank global_head_dim
        attention_head_size mamba_dt_rank time_step_rank router_hidden_size loop_gate_rank
        downsample_hidden_size""",
    16: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size rel_extent sliding_window_size""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num""",
    2: """num_attention_heads num_key_value_heads decoder_attention_heads encoder_attention_heads
        n_head n_heads num_heads num_kv_heads attention_heads linear_num_value_heads
        linear_num_key_heads linear_num_heads index_n_heads indexer_n_heads index_num_heads
        swa_num_attention_heads swa_num_key_value_heads num_decoder_attention_heads
        num_encoder_attention_heads num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts
        num_hidden_layers decoder_layers encoder_layers n_layer n_layers num_layers depth
        num_decoder_layers num_encoder_layers num_blocks""",
    1: """n_group topk_group first_k_dense_replace num_dense_layers""",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
"""The value of each field, in any config that has it and has not turned it off."""

_MAMBA_HEADS = {"mamba_n_heads": 4, "mamba_d_head": 32}
_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
_LATENT_ATTENTION = """num_attention_heads num_key_value_heads q_lora_rank kv_lora_rank head_dim
    qk_nope_head_dim qk_rope_head_dim v_head_dim"""
_ROTARY = {"rope_type": "default", "rope_theta": 10000.0}

OWN_FIELDS: dict[str, dict[str, object]] = {
    "BambaConfig": {"attn_layer_indices": [1], **_MAMBA_HEADS},
    "BigBirdConfig": {"attention_type": "original_full"},
    "BltConfig": {"num_hidden_layers": 2},
    "BltLocalEncoderConfig": {"intermediate_size": 96},
    "CohereCompassTextConfig": {
        "rope_parameters": {"full_attention": _ROTARY | {"mrope_section": [6, 5, 5]}}
    },
    "DbrxAttentionConfig": {"rope_theta": 10000.0, "clip_qkv": 8.0},
    "DeepseekV2Config": {"num_experts_per_tok": 2},
    "DeepseekV4Config": {"n_routed_experts": 8},
    "Dots1Config": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "Dots3NoteTextConfig": {f"swa_{name}": SIZES[name] for name in _LATENT_ATTENTION.split()},
    "FalconMambaConfig": {"hidden_size": 128, "intermediate_size": 256},
    "FlintConfig": {"mlp_only_layers": [0]},
    "Gemma3nTextConfig": {
        "num_hidden_layers": 4,
        "layer_types": 2 * _SLIDING_THEN_FULL,
        "num_kv_shared_layers": 2,
        "intermediate_size": 96,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    },
    "Gemma4TextConfig": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 96,
    },
    "GPTNeoConfig": {"attention_types": [[["global", "local"], 1]]},
    "GraniteMoeHybridConfig": {"layer_types": ["mamba", "attention"], **_MAMBA_HEADS},
    "HunYuanDenseV1Config": {"head_dim": 32},
    "HunYuanMoEV1Config": {"head_dim": 32},
    "Inkling2LoopTextConfig": {
        "num_hidden_layers": 4,
        "layer_types": None,
        "mlp_layer_types": None,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
    },
    "JambaConfig": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "Kolibri1_1Config": {"kv_source_layers": None, "mlp_only_layers": [0], "index_num_heads": 1},
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"]},
    "LongcatFlashConfig": {"head_dim": 16},
    "Mamba2Config": {"num_heads": 4, "n_groups": 1},
    "MambaConfig": {"hidden_size": 128, "intermediate_size": 256},
    "MiMoV2FlashConfig": {"num_key_value_heads": 1},
    "MinistralConfig": {"head_dim": 32},
    "MusicgenDecoderConfig": {"num_codebooks": 1},
    "MusicgenMelodyDecoderConfig": {"num_codebooks": 1},
    "NemotronConfig": {"num_key_value_heads": 2},
    "Qwen4ExpTextConfig": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 64,
        "indexer_compress_ratio": 4,
    },
    "RecurrentGemmaConfig": {"block_types": ["recurrent", "attention"]},
    "ReformerConfig": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_embds": False,
        # It seeds these itself, from the system's entropy.
        "hash_seed": 0,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "XmodConfig": {"default_language": "en_XX"},
    "ZambaConfig": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "mamba_dt_rank": 4,
        "mamba_d_state": 4,
    },
    "ZayaConfig": {"num_experts_per_tok": 1},
    "xLSTMConfig": {"hidden_size": 256, "embedding_dim": 256, "chunk_size": 64},
}
"""By a config's class, the fields to set where `SIZES` is not enough."""
