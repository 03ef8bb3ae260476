"""Tiny bases and runs for the tests of tuning."""

import json
import random
import struct

import pytest

from harness import TINY_LLAMA, Run, gradpipe, read_safetensors, write_json, write_records

GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
BLOOM = {"model_type": "bloom", "vocab_size": 257, "hidden_size": 32, "n_layer": 2, "n_head": 4, "hidden_dropout": 0.1}
FAMILIES = {"llama": TINY_LLAMA, "gpt2": GPT2, "bloom": BLOOM}  # GPT-2's dropout is on unless its config says otherwise

# For a tied Llama. The records of `tuning` have the token `a`.
VARIANTS = {
    "dora": {
        "trainer__dora": "true",
        "trainer__lora_targets": "q_proj, v_proj, down_proj, embed_tokens, lm_head",
        "trainer__rank_pattern": "v_proj:3",
    },
    "tokens": {"run__add_tokens": "<|end|>, a", "trainer__train_modules": "norm, k_proj"},
    "tied": {"run__add_tokens": "<|end|>", "trainer__train_modules": "lm_head", "trainer__ensure_weight_tying": "true"},
    "prompt": {"kind": "deep_prompt", "run__add_tokens": "<|end|>, a"},
}


def make_base(folder, config, dtype="fp32"):
    """A model's folder, with the bytes tokenizer."""
    model = write_json(folder / "start/config.json", config)
    run = Run(folder, run__model=model, run__steps=1, checkpointer__dtype=dtype, checkpointer__every="never")
    return run.run().folder / "final"


def tuning(folder, base, kind="lora", name="run", **settings):
    """A run on records of unequal length, with whatever dropout its kind and base have."""
    draw = random.Random(0)
    records = [{"input_ids": [draw.randrange(97, 105) for _ in range(draw.randrange(3, 14))]} for _ in range(20)]
    usual = {
        "run__model": base,
        "run__tokenizer": None,
        "loader__data": write_records(folder / "rows.jsonl", records),
        "trainer__tune": kind,
        "trainer__lora_dropout": 0.2 if kind == "lora" else None,
        "trainer__prompt_len": 3 if kind in ("prompt", "deep_prompt") else None,
    }
    return Run(folder, name, **usual | settings)


def adapter_weights(folder):
    return read_safetensors(folder / "adapter_model.safetensors")


def stored_types(path):
    raw = path.read_bytes()
    header = json.loads(raw[8 : 8 + struct.unpack_from("<Q", raw)[0]])
    return {entry["dtype"] for name, entry in header.items() if name != "__metadata__"}


def answer(*arguments, **options):
    return json.loads(gradpipe(*arguments, "--json", **options).stdout)


def assert_close(got, expected):
    """Of nested answers, whose floats may differ by rounding."""
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        assert_close([got[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_close(*pair)
    else:
        assert got == (pytest.approx(expected, rel=1e-4, abs=1e-5) if isinstance(expected, float) else expected)
