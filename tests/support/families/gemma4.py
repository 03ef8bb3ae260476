"""Gemma 4, in the shapes of its published sizes."""

from family_case import FAMILY_SHAPE, VOCABULARY, FamilyCase

SLIDING, FULL = "sliding_attention", "full_attention"
# Gemma 4 does not scale its scores down. With random weights and a small epsilon its softmax is so sharp that PyTorch's
# own fp32 and fp64 runs part within two steps.
SHAPE = {**FAMILY_SHAPE, "head_dim": 8, "sliding_window": 9, "rms_norm_eps": 0.3}
GEMMA4 = {**SHAPE, "model_type": "gemma4_text", "global_head_dim": 16}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
NO_INPUTS = {"hidden_size_per_layer_input": 0}
ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    FULL: {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.5, "factor": 2.0},
}
CASES = {
    # Like E2B and E4B. Two layers reuse layer 2's keys and values, and one layer 1's. The count of key-value heads is
    # for full layers whose keys are their values, so it must not apply.
    "gemma4": FamilyCase(
        GEMMA4
        | {
            "num_hidden_layers": 6,
            "layer_types": [SLIDING, FULL, SLIDING, SLIDING, SLIDING, FULL],
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 6,
            "vocab_size_per_layer_input": VOCABULARY + 3,
            "num_global_key_value_heads": 1,
            "final_logit_softcapping": 3.0,
            "pad_token_id": 32,
        },
        refuses={"remote": ["per-layer inputs"]},
    ),
    # Like 26B-A4B.
    "gemma4_experts": FamilyCase(
        GEMMA4
        | TWO_LAYERS
        | NO_INPUTS
        | {
            "num_key_value_heads": 4,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 2,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 12,
            "use_bidirectional_attention": "vision",
        },
        pack=True,
    ),
    # In transformers' own spelling. The last layer is full by force, and the keys that it reuses are also values.
    "gemma4_by_layer": FamilyCase(
        GEMMA4
        | NO_INPUTS
        | {
            "num_hidden_layers": 3,
            "layer_types": [FULL, SLIDING, SLIDING],
            "per_layer_config": {key: {"head_dim": 12, "num_key_value_heads": 1} for key in ("00", "02")},
            "attention_k_eq_v": True,
            "num_kv_shared_layers": 1,
            "attention_bias": True,
            "hidden_activation": "silu",
            "rope_parameters": ROPE,
            "tie_word_embeddings": False,
        },
        pack=True,
        long=True,
        refuses={"remote": ["shared keys and values"], "tensor_parallel": ["1 key-value heads"]},
    ),
    # Like 12B, and with the published width of a full layer's heads.
    "gemma4_unified": FamilyCase(
        SHAPE | TWO_LAYERS | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True, "rms_norm_eps": 1.0},
        long=True,
    ),
}
