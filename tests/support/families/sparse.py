"""The families with attention and a mixture of experts."""

from family_case import FAMILY_SHAPE, FamilyCase

SPARSE = {**FAMILY_SHAPE, "intermediate_size": 22, "router_aux_loss_coef": 0.3}
QWEN3_MOE = {**SPARSE, "model_type": "qwen3_moe", "intermediate_size": 70, "moe_intermediate_size": 19}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "truncate": False}
GPT_OSS = {**SPARSE, "model_type": "gpt_oss", "head_dim": 16, "sliding_window": 9}
BOTH = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}

CASES = {
    "qwen3_moe": FamilyCase(
        {**QWEN3_MOE, "num_hidden_layers": 3, "mlp_only_layers": [1], "head_dim": 20}
        | {"num_experts": 7, "num_experts_per_tok": 3}
    ),
    "qwen3_moe-packed": FamilyCase(
        {**QWEN3_MOE, "num_hidden_layers": 4, "decoder_sparse_step": 2, "norm_topk_prob": True, "attention_bias": True}
        | {"num_local_experts": 40, "num_experts_per_tok": 2, "use_sliding_window": True, "sliding_window": 11},
        pack=True,
        long=True,
    ),
    "mixtral": FamilyCase({**SPARSE, "model_type": "mixtral", "sliding_window": 13}, pack=True),
    "mixtral-all-chosen": FamilyCase(
        {**SPARSE, "model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 3, "head_dim": 8}
        | {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True, "rope_theta": 500.0},
        long=True,
    ),
    "granitemoe": FamilyCase(
        {**SPARSE, **GRANITE, "model_type": "granitemoe", "tie_word_embeddings": True}
        | {"num_local_experts": 12, "num_experts_per_tok": 4},
        lora={"target_parameters": [*BOTH["target_parameters"], "router.weight"], "rank_pattern": {"down_proj": 2}},
    ),
    "granitemoe-packed": FamilyCase(
        {**SPARSE, "model_type": "granitemoe", "attention_bias": True, "num_key_value_heads": 4},
        pack=True,
        long=True,
    ),
    "gpt_oss": FamilyCase(
        {**GPT_OSS, "num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.0, "swiglu_alpha": 1.3}
        | {"rope_scaling": YARN, "rope_theta": 900.0},
        lora=BOTH,
    ),
    "gpt_oss-packed": FamilyCase(
        {**GPT_OSS, "num_local_experts": 9, "attention_bias": False, "num_hidden_layers": 3}
        | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
        pack=True,
        long=True,
    ),
}
