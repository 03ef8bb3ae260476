"""The encoders that follow BERT. Each family's first case is spelt as its published checkpoints are."""

from family_case import VOCABULARY, EncoderCase

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 74,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
OTHER_SHAPE = {**SHAPE, "hidden_size": 30, "num_attention_heads": 2, "num_hidden_layers": 3, "intermediate_size": 33}
PUBLISHED = {"position_embedding_type": "absolute", "gradient_checkpointing": False, "hidden_act": "gelu"}
ROBERTA = {**PUBLISHED, "type_vocab_size": 1, "layer_norm_eps": 1e-5, "pad_token_id": 1}
DISTILBERT = {
    "model_type": "distilbert",
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 70,
    "dropout": 0.0,
    "attention_dropout": 0.0,
    "seq_classif_dropout": 0.0,
}

CASES = {
    "bert": EncoderCase({**SHAPE, **PUBLISHED, "model_type": "bert", "pad_token_id": 3}),
    "bert-relu": EncoderCase(
        {**OTHER_SHAPE, "model_type": "bert", "hidden_act": "relu", "layer_norm_eps": 1e-2, "pad_token_id": None},
        long=True,
    ),
    "distilbert": EncoderCase(
        {**DISTILBERT, "dim": 48, "hidden_dim": 70, "n_layers": 2, "n_heads": 4, "tie_weights_": True}, long=True
    ),
    "distilbert-sinusoids": EncoderCase(
        {
            **DISTILBERT,
            "hidden_size": 30,
            "hidden_dim": 33,
            "num_hidden_layers": 3,
            "num_attention_heads": 2,
            "activation": "gelu_new",
            "sinusoidal_pos_embds": True,
        },
        long=True,
    ),
    "roberta": EncoderCase({**SHAPE, **ROBERTA, "model_type": "roberta"}, long=True),
    "roberta-other-padding": EncoderCase({**OTHER_SHAPE, "model_type": "roberta", "pad_token_id": 3}, long=True),
    "xlm-roberta": EncoderCase({**SHAPE, **ROBERTA, "model_type": "xlm-roberta", "output_past": True}, long=True),
    "xlm-roberta-defaults": EncoderCase({**OTHER_SHAPE, "model_type": "xlm-roberta"}, long=True),
}
