"""ModernBERT, as its published checkpoints are spelt and as transformers 5 saves it."""

from family_case import VOCABULARY, EncoderCase

SHAPE = {
    "model_type": "modernbert",
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 37,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 74,
    "pad_token_id": 3,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"]),
}

CASES = {
    "modernbert": EncoderCase(
        {
            **SHAPE,
            "classifier_pooling": "mean",
            "global_attn_every_n_layers": 2,
            "global_rope_theta": 500.0,
            "local_rope_theta": 20.0,
            "local_attention": 10,
            "layer_norm_eps": 0.1,  # which is not read
            "position_embedding_type": "absolute",
        }
    ),
    "modernbert-cls-biases": EncoderCase(
        {
            **SHAPE,
            "hidden_size": 36,
            "num_attention_heads": 2,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "local_attention": 7,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0},
                "sliding_attention": {"rope_type": "default"},
            },
            "norm_eps": 0.01,
            "hidden_activation": "silu",
            "classifier_activation": "tanh",
            **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True),
        },
        long=True,
    ),
}
