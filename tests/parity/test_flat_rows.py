"""The GPU benchmark's peer must do the same work on joined rows as on padded ones."""

import importlib
import random

import pytest
import torch
import transformers

from harness import ROOT, TINY_LLAMA
from torch_reference import batch_loss


def test_joined_rows_have_one_shape_and_the_loss_of_padded_ones(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    flat_rows, draw = importlib.import_module("flat_rows"), random.Random(0)
    records = [[draw.randrange(257) for _ in range(draw.randrange(2, 40))] for _ in range(16)]
    steps = [[{"input_ids": ids, "labels": ids} for ids in records[at : at + 8]] for at in (0, 8)]
    passes = [each for step in flat_rows.flatten(steps, 4) for each in step]
    dealt = [rows for step in steps for rows in flat_rows.deal(step, 2)]
    assert sorted(row["input_ids"] for rows in dealt for row in rows) == sorted(records)
    assert len({(each["input_ids"].shape, each["cu_seq_lens_q"].shape, each["max_length_q"]) for each in passes}) == 1

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**TINY_LLAMA, initializer_range=0.2, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config)
    expected = [batch_loss(model, rows)[0].item() for rows in dealt]
    transformers.AttentionInterface.register("joined", flat_rows.attention)
    model.set_attn_implementation("joined")
    assert [model(**each).loss.item() for each in passes] == pytest.approx(expected, rel=1e-5)
    assert all(each["cu_seq_lens_q"].diff().max() <= each["max_length_q"] for each in passes)
