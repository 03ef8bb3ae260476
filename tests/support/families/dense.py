"""Gemma 2 and 3, Granite 3 and 4, and OLMo 2 and 3. Each family's first case has transformers 4's spelling."""

from family_case import FAMILY_SHAPE, FamilyCase

SLIDING, FULL = "sliding_attention", "full_attention"
OTHER_SHAPE = {
    **FAMILY_SHAPE,
    "hidden_size": 60,
    "intermediate_size": 37,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "rms_norm_eps": 1e-3,
    "attention_bias": True,
    "pad_token_id": 7,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "attention_factor": 1.2}
GRANITE_4 = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 51, "mamba_n_heads": 4}


def first(model_type, **keys):
    return FamilyCase({**FAMILY_SHAPE, "model_type": model_type, **keys}, pack=True)


def other(model_type, **keys):
    return FamilyCase({**OTHER_SHAPE, "model_type": model_type, **keys}, long=True)


CASES = {
    "gemma2": first(
        "gemma2",
        head_dim=20,
        query_pre_attn_scalar=9,
        sliding_window=7,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
        rope_theta=300.0,
    ),
    "gemma2-untied": other(
        "gemma2",
        head_dim=8,
        sliding_window=11,
        layer_types=[FULL, SLIDING, SLIDING],
        attn_logit_softcapping=None,
        hidden_activation="silu",
        tie_word_embeddings=False,
    ),
    "gemma3": first(
        "gemma3_text",
        head_dim=20,
        query_pre_attn_scalar=9,
        sliding_window=7,
        sliding_window_pattern=2,
        rope_theta=5000.0,
        rope_local_base_freq=100.0,
        rope_scaling={"rope_type": "linear", "factor": 2.0},
    ),
    "gemma3-capped": other(
        "gemma3_text",
        head_dim=8,
        sliding_window=11,
        layer_types=[FULL, SLIDING, SLIDING],
        attn_logit_softcapping=0.1,  # which transformers does not apply
        final_logit_softcapping=2.0,
        tie_word_embeddings=False,
        rope_parameters={FULL: {"rope_type": "default"}, SLIDING: {"rope_type": "default", "rope_theta": 50.0}},
    ),
    "granite": first(
        "granite",
        embedding_multiplier=3.0,
        attention_multiplier=0.4,
        residual_multiplier=0.6,
        logits_scaling=2.5,
        rope_theta=300.0,
        tie_word_embeddings=True,
    ),
    "granite-biased": other(
        "granite",
        attention_multiplier=0.2,
        mlp_bias=True,
        residual_multiplier=0.3,
        logits_scaling=0.8,
        hidden_act="gelu_new",
        pad_token_id=None,
    ),
    # With the default of unscaled scores, rounding doubles at each step, also between PyTorch's float32 and float64.
    "granite-exact-gelu": other("granite", hidden_act="gelu", attention_multiplier=0.25),
    "granite4": first(
        "granitemoehybrid",
        **GRANITE_4,
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        embedding_multiplier=3,
        attention_multiplier=0.4,
        residual_multiplier=0.6,
        logits_scaling=2,
        rope_theta=300,
        tie_word_embeddings=True,
    ),
    "granite4-without-rope": other("granitemoehybrid", **GRANITE_4, layer_types=[FULL] * 3, attention_multiplier=0.2),
    "olmo2": first("olmo2", rope_theta=300.0),
    "olmo2-tied": other("olmo2", head_dim=16, num_key_value_heads=2, tie_word_embeddings=True, hidden_act="sigmoid"),
    "olmo3": first("olmo3", sliding_window=7, layer_types=[SLIDING, FULL], rope_theta=500000, rope_scaling=YARN),
    "olmo3-patterned": other(
        "olmo3",
        num_hidden_layers=4,
        sliding_window=11,
        rope_parameters={FULL: {**YARN, "rope_theta": 900.0}, SLIDING: {"rope_type": "default", "rope_theta": 50.0}},
    ),
}
