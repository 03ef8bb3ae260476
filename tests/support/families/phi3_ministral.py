"""Phi-3, Ministral and Ministral 3. Their RoPE changes past the original context, so that is set where texts cross it:
records have from a few tokens to nearly 70, and in `generate` the text grows from 34 tokens to 46."""

from family_case import FAMILY_SHAPE, FamilyCase


def factors(pairs):
    return {
        "short_factor": [1 + 0.1 * pair for pair in range(pairs)],
        "long_factor": [1.5 + 0.9 * pair for pair in range(pairs)],
    }


PHI = {**FAMILY_SHAPE, "model_type": "phi3"}
MINISTRAL = {**FAMILY_SHAPE, "model_type": "ministral", "head_dim": 10, "rope_theta": 300.0}
MINISTRAL_3 = {**FAMILY_SHAPE, "model_type": "ministral3"}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}

CASES = {
    # As Phi-4-mini is published: grouped heads, a partial longrope in transformers 4's spelling, and a tied head.
    "phi3": FamilyCase(
        PHI
        | {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "partial_rotary_factor": 0.75}
        | {"original_max_position_embeddings": 38, "rope_scaling": {"type": "longrope", **factors(6)}}
        | {"rope_theta": 200.0, "tie_word_embeddings": True, "rms_norm_eps": 1e-2},
        pack=True,
    ),
    "phi3_long_and_windowed": FamilyCase(
        PHI
        | {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 37}
        | {"sliding_window": 9, "original_max_position_embeddings": 20, "pad_token_id": 3}
        | {"rope_parameters": {"rope_type": "su", "rope_theta": 90.0, "attention_factor": 1.3, **factors(4)}},
        long=True,
    ),
    "ministral": FamilyCase(
        MINISTRAL | {"sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}, pack=True, long=True
    ),
    "ministral_all_sliding": FamilyCase(
        MINISTRAL | {"sliding_window": 12, "num_hidden_layers": 3, "tie_word_embeddings": True}, long=True
    ),
    "ministral3": FamilyCase(
        MINISTRAL_3
        | {"head_dim": 16, "tie_word_embeddings": True}
        | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.6, "mscale": 1.0, "mscale_all_dim": 0.5}},
        pack=True,
        long=True,
    ),
    "ministral3_windowed": FamilyCase(
        MINISTRAL_3
        | {"head_dim": 6, "sliding_window": 11}
        | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 5}},
        long=True,
    ),
}
