"""Qwen3.5 and LFM2, in which some layers have another mixer than attention."""

from family_case import FAMILY_SHAPE, FamilyCase

QWEN3_5 = {
    **FAMILY_SHAPE,
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "head_dim": 16,
    "rms_norm_eps": 0.01,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "attn_output_gate": True,
    "output_gate_type": "swish",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
# The keys that are missing take their defaults, and the records span several chunks of the delta rule.
QWEN3_5_LONG = {
    **FAMILY_SHAPE,
    "model_type": "qwen3_5_text",
    "max_position_embeddings": 256,
    "head_dim": 24,
    "attention_bias": True,
    "tie_word_embeddings": True,
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 6,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 17,
    "linear_value_head_dim": 7,
}
MIXTURE = {
    "model_type": "qwen3_5_moe_text",
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 27,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.3,
}
LFM2 = {
    **FAMILY_SHAPE,
    "model_type": "lfm2",
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "norm_eps": 0.01,
    "conv_bias": True,
    "conv_L_cache": 4,
    "block_auto_adjust_ff_dim": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}
# As the first published models spell it.
LFM2_OLDER = {
    **FAMILY_SHAPE,
    "model_type": "lfm2",
    "full_attn_idxs": [0],
    "block_ff_dim": 100,
    "block_ffn_dim_multiplier": 0.7,
    "block_multiple_of": 9,
    "hidden_act": "gelu_pytorch_tanh",  # which LFM2 does not heed
    "tie_embedding": False,
    "rope_theta": 500.0,
    "pad_token_id": 5,
}

CASES = {
    "qwen3_5": FamilyCase(QWEN3_5, pack=True),
    "qwen3_5_chunks": FamilyCase(QWEN3_5_LONG, record_lengths=3, long=True),
    "qwen3_5_moe": FamilyCase(QWEN3_5_LONG | MIXTURE, record_lengths=3),
    "qwen3_5_moe_packed": FamilyCase(
        QWEN3_5 | MIXTURE | {"num_experts": 20, "num_experts_per_tok": 5},
        pack=True,
        long=True,
        lora={"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    "lfm2": FamilyCase(LFM2, pack=True),
    "lfm2_older": FamilyCase(LFM2_OLDER, long=True),
}
