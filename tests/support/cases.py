"""The training cases that gradpipe and PyTorch both run, from the same weights and rows."""

import random
from dataclasses import dataclass, field

import pytest

from harness import Run, write_json, write_records, write_safetensors

STEPS, BATCH, VOCABULARY = 12, 6, 101
TOLERANCE = 1e-4  # relative, for the loss and the gradient's norm

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
}
ADAMW = {"optimizer": "adamw", "lr": 3e-3, "schedule": "cosine", "warmup": 3, "weight_decay": 0.1, "clip": 1.0}
SGD = {"optimizer": "sgd", "lr": 0.3, "schedule": "linear", "warmup": 0, "weight_decay": 0.01, "clip": 0.2}
# The keys' part of a fused bias has no gradient but for rounding, which the usual epsilon would blow up to whole steps.
CALM_ADAMW = {**ADAMW, "eps": 1e-5}
NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
GPT2 = {"model_type": "gpt2", "tie_word_embeddings": True, "bos_token_id": 100, "eos_token_id": 100, **NO_DROPOUT}
BLOOM = {"model_type": "bloom", "tie_word_embeddings": True}
SMOLLM3 = {"model_type": "smollm3", "tie_word_embeddings": True, "pad_token_id": 3}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@dataclass
class Case:
    config: dict
    trainer: dict = field(default_factory=lambda: ADAMW)
    pack: bool = False

    def __post_init__(self):
        self.config = {**SHAPE, **self.config}


CASES = {
    "llama": Case({"model_type": "llama", "tie_word_embeddings": True}),
    "llama-biases-padding-linear-rope": Case(
        {
            "model_type": "llama",
            "num_key_value_heads": 4,
            "attention_bias": True,
            "mlp_bias": True,
            "pad_token_id": 3,
            "rope_scaling": {"type": "linear", "factor": 2.0},
        },
        {**SGD, "momentum": 0.9},
    ),
    "llama3-rope": Case(
        {
            "model_type": "llama",
            "num_key_value_heads": 1,
            "rope_theta": 500.0,
            "rope_scaling": {"rope_type": "llama3", **LLAMA3},
        },
        {**ADAMW, "schedule": "wsd", "clip": 0},
    ),
    "mistral-window": Case({"model_type": "mistral", "sliding_window": 9, "head_dim": 16}),
    "qwen2-yarn-late-window": Case(
        {
            "model_type": "qwen2",
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 20,
            "max_window_layers": 1,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
        {**SGD, "momentum": 0.9, "nesterov": True},
    ),
    "qwen2": Case({"model_type": "qwen2"}),
    "qwen3": Case({"model_type": "qwen3", "head_dim": 20, "tie_word_embeddings": True}),
    "qwen3-plain-sgd": Case(
        {"model_type": "qwen3", "head_dim": 8, "attention_bias": True}, {**SGD, "schedule": "constant"}
    ),
    "smollm3": Case({**SMOLLM3, "num_hidden_layers": 4, "use_sliding_window": True, "sliding_window": 9}),
    "smollm3-listed-layers": Case(
        {
            **SMOLLM3,
            "no_rope_layers": [0, 1, 1],
            "layer_types": ["full_attention", "sliding_attention"],
            "use_sliding_window": True,
            "sliding_window": 9,
            "mlp_bias": True,
            "pad_token_id": None,
            "tie_word_embeddings": False,
        },
        {**SGD, "momentum": 0.9},
    ),
    # Both layers have RoPE. Without it, the keys' bias has no gradient but for rounding.
    "smollm3-attention-bias": Case({**SMOLLM3, "attention_bias": True}, SGD),
    "llama-packed": Case({"model_type": "llama"}, pack=True),
    "gpt2": Case(GPT2, CALM_ADAMW),
    "gpt2-scaled-by-layer-untied-packed": Case(
        {
            **GPT2,
            "scale_attn_weights": False,
            "scale_attn_by_inverse_layer_idx": True,
            "tie_word_embeddings": False,
            "n_inner": 70,
        },
        {**SGD, "momentum": 0.9},
        pack=True,
    ),
    "bloom": Case(BLOOM, CALM_ADAMW),
    "bloom-six-heads-post-norm-packed": Case(
        {**BLOOM, "num_attention_heads": 6, "apply_residual_connection_post_layernorm": True},
        {**SGD, "momentum": 0.9},
        pack=True,
    ),
}


def gpt_shapes(config):
    width, is_bloom = config["hidden_size"], config["model_type"] == "bloom"
    mlp = config.get("n_inner", 4 * width)
    if is_bloom:
        tables = {"word_embeddings": VOCABULARY}
        modules = {"word_embeddings_layernorm": [width], "ln_f": [width]}
        each_layer = {
            "input_layernorm": [width],
            "self_attention.query_key_value": [3 * width, width],
            "self_attention.dense": [width, width],
            "post_attention_layernorm": [width],
            "mlp.dense_h_to_4h": [mlp, width],
            "mlp.dense_4h_to_h": [width, mlp],
        }
    else:
        tables = {"wte": VOCABULARY, "wpe": config["max_position_embeddings"]}
        modules = {"ln_f": [width]}
        each_layer = {
            "ln_1": [width],
            "attn.c_attn": [width, 3 * width],
            "attn.c_proj": [width, width],
            "ln_2": [width],
            "mlp.c_fc": [width, mlp],
            "mlp.c_proj": [mlp, width],
        }
    for layer in range(config["num_hidden_layers"]):
        modules |= {f"h.{layer}.{name}": shape for name, shape in each_layer.items()}
    shapes = {f"transformer.{name}.weight": [rows, width] for name, rows in tables.items()}
    for name, shape in modules.items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": [shape[0 if is_bloom else -1]]}
    return shapes


def llama_shapes(config):
    width, mlp, kind = config["hidden_size"], config["intermediate_size"], config["model_type"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": [VOCABULARY, width], "model.norm.weight": [width]}
    qkv_bias = kind == "qwen2" or config.get("attention_bias")
    linears = {
        "self_attn.q_proj": (queries, width, qkv_bias),
        "self_attn.k_proj": (keys, width, qkv_bias),
        "self_attn.v_proj": (keys, width, qkv_bias),
        "self_attn.o_proj": (width, queries, config.get("attention_bias")),
        "mlp.gate_proj": (mlp, width, config.get("mlp_bias")),
        "mlp.up_proj": (mlp, width, config.get("mlp_bias")),
        "mlp.down_proj": (width, mlp, config.get("mlp_bias")),
    }
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    if kind == "qwen3":
        norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": [size] for name, size in norms.items()}
        for name, (rows, columns, bias) in linears.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = [rows, columns]
            if bias:
                shapes[f"model.layers.{layer}.{name}.bias"] = [rows]
    return shapes


def tensor_shapes(config):
    """The tensors that transformers gives this config; its strict loading checks the list."""
    shapes = gpt_shapes(config) if config["model_type"] in ("gpt2", "bloom") else llama_shapes(config)
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = [VOCABULARY, config["hidden_size"]]
    return shapes


def first_weights(config):
    """Large enough that attention is far from uniform, and no norm or bias is neutral."""
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        draw, centre = random.Random(name), float(("norm" in name or ".ln_" in name) and name.endswith("weight"))
        count = shape[0] * (shape[1] if len(shape) > 1 else 1)
        tensors[name] = (shape, [centre + 0.5 * (draw.random() - 0.5) for _ in range(count)])
    return tensors


def write_model(folder, config):
    write_json(folder / "config.json", config)
    write_safetensors(folder / "model.safetensors", first_weights(config))
    return folder


def step_records(pack):
    """Each step's records. They differ in length and in targets, and on every third step the second half has no
    target at all, so that one replica of two or three has none. Packed, each two fill a row of 70 tokens."""
    draw = random.Random(1)
    steps = []
    for step in range(STEPS):
        lengths = [2 + int(draw.random() * 66) for _ in range(BATCH)]
        lengths = [part for length in lengths for part in (length, 70 - length)] if pack else lengths
        records = []
        for place, length in enumerate(lengths):
            ids = [int(draw.random() ** 2 * VOCABULARY) for _ in range(length)]
            prompt = length if step % 3 == 1 and place >= len(lengths) / 2 else int(draw.random() * length / 2)
            records.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
        steps.append(records)
    return steps


def gradpipe_run(base, case, name="run", **settings):
    records = [record for step in step_records(case.pack) for record in step]
    return Run(
        base,
        name,
        run__model=write_model(base / "model", case.config),
        run__tokenizer=None,
        run__steps=STEPS,
        loader__data=write_records(base / "rows.jsonl", records),
        loader__batch=BATCH,
        loader__seq_len=70,
        loader__shuffle="false",
        loader__pack=case.pack,
        **{f"trainer__{key}": value for key, value in case.trainer.items()},
        **settings,
    )


def assert_same_steps(run, expected):
    assert run.series("targets") == expected["targets"]
    assert run.series("lr") == pytest.approx(expected["lr"], rel=1e-12)
    assert run.series("loss") == pytest.approx(expected["loss"], rel=TOLERANCE)
    assert run.series("grad_norm") == pytest.approx(expected["grad_norm"], rel=TOLERANCE)


def movements(config, last):
    """For each tensor, the length of its change, and the change's part along a fixed random direction."""
    summary = {}
    for name, (_, first) in first_weights(config).items():
        draw = random.Random("direction" + name)
        change = [after - before for before, after in zip(first, last[name], strict=True)]
        along = sum(each if draw.random() < 0.5 else -each for each in change)
        summary[name] = [sum(each * each for each in change) ** 0.5, along]
    return summary
