"""adamw8bit against bitsandbytes, set up as transformers' Trainer does it."""

import bitsandbytes
import pytest
import torch

import torch_reference
from cases import ADAMW, Case, gradpipe_run, step_records, write_model
from raw_tensors import read_raw

CONFIG = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 1}
CASE = Case(CONFIG | {"tie_word_embeddings": False}, ADAMW | {"optimizer": "adamw8bit"})


def train_there(base, monkeypatch, steps):
    model = torch_reference.load_strictly(write_model(base / "reference", CASE.config))
    groups = torch_reference.make_optimizer(model, ADAMW).param_groups
    groups = [{key: group[key] for key in ("params", "weight_decay")} for group in groups]
    optimizer = bitsandbytes.optim.AdamW8bit(groups, betas=(0.9, 0.95))
    manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
    manager.register_module_override(model.model.embed_tokens, "weight", {"optim_bits": 32})
    with monkeypatch.context() as patch:
        patch.setattr(torch_reference, "make_optimizer", lambda *_: optimizer)
        return torch_reference.train_model(model, ADAMW, step_records(False)[:steps]), model, optimizer


def test_the_first_moments_have_the_codes_of_bitsandbytes(tmp_path, monkeypatch):
    """Its encoder for CPUs looks values up in steps of 2 / 65,535, so it may be a code off, and more near zero."""
    _, model, optimizer = train_there(tmp_path, monkeypatch, 1)
    run = gradpipe_run(tmp_path, CASE).run("run.steps=1")
    saved = read_raw(run.checkpoint(1) / "optimizer.safetensors")
    for name, weight in model.named_parameters():
        state = optimizer.state[weight]
        assert (saved[f"{name}.exp_avg"][0] == "F32") == ("absmax1" not in state)
        for moment, number in (("exp_avg", 1), ("exp_avg_sq", 2)) if "absmax1" in state else ():
            blocks = torch.frombuffer(bytearray(saved[f"{name}.{moment}"][2]), dtype=torch.uint8).view(-1, 260)
            scales, codes = blocks[:, :4].contiguous().view(torch.float32), blocks[:, 4:].long()
            assert torch.allclose(scales.abs().flatten(), state[f"absmax{number}"], rtol=1e-3)
            codes = torch.where(scales < 0, (254 - codes).clamp(min=0), codes)
            theirs = state[f"state{number}"].view(-1, 256).long()
            off = (codes - theirs)[state[f"qmap{number}"][theirs].abs() > 0.01].abs()
            assert off.max() <= 1 and off.float().mean() < 0.03, name


def test_twelve_steps_follow_bitsandbytes(tmp_path, monkeypatch):
    """They must stay much nearer to it than it stays to AdamW."""
    expected, model, _ = train_there(tmp_path, monkeypatch, 12)
    _, floats = torch_reference.train(tmp_path / "reference", ADAMW, step_records(False))
    run = gradpipe_run(tmp_path, CASE).run()
    assert run.series("loss") == pytest.approx(expected["loss"], rel=1e-3)
    ours = torch_reference.load_strictly(run.folder / "final")

    def distance(other):
        return sum((a - b).abs().sum().item() for a, b in zip(model.parameters(), other.parameters(), strict=True))

    assert distance(ours) < distance(floats) / 2
