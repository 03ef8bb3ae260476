"""Whole trainings on the CUDA back end against this machine's PyTorch, on the same GPU."""

import math
import random

import pytest
import torch

from cases import BATCH, CASES, STEPS, TOLERANCE, VOCABULARY, Case, gradpipe_run, step_records
from harness import write_records
from node_runs import ON_GPU, assert_libraries_served
from torch_reference import batch_loss, load_strictly, make_optimizer, rate

DEVICE = "cuda" if ON_GPU else "cpu"
BF16_TOLERANCES = {"loss": 0.02, "grad_norm": 0.05}

pytestmark = pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="this PyTorch cannot use the GPU")


@pytest.fixture(autouse=True)
def surroundings():
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")  # no TF32


def train_peer(folder, settings, steps, autocast):
    model = load_strictly(folder).to(DEVICE).train()
    if not autocast:  # SDPA's float32 kernel makes its products from TF32 parts
        model.set_attn_implementation("eager")
    optimizer = make_optimizer(model, settings)
    series = {"loss": [], "grad_norm": []}
    for step, records in enumerate(steps, 1):
        with torch.device(DEVICE), torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = batch_loss(model, records)[0]
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip"] or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = rate(settings, step)
        optimizer.step()
        optimizer.zero_grad()
        series["loss"].append(loss.item())
        series["grad_norm"].append(norm.item())
    return series


def compare(run, expected, tolerances):
    assert run.records("start")[0]["kernels"] == "cuda"
    for field, tolerance in tolerances.items():
        assert run.series(field) == pytest.approx(expected[field], rel=tolerance), field
    assert_libraries_served(run)


def full_rows():
    draw = random.Random(2)
    rows = [[int(draw.random() ** 2 * VOCABULARY) for _ in range(64)] for _ in range(STEPS * BATCH)]
    return [[{"input_ids": ids, "labels": ids} for ids in rows[at : at + BATCH]] for at in range(0, len(rows), BATCH)]


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "mistral-window", "llama-packed"] if ON_GPU else ["qwen2"])
def test_fp32(tmp_path, name):
    case = CASES[name]
    run = gradpipe_run(tmp_path, case).run("run.device=cuda", "trainer.replicas=1", "trainer.precision=fp32")
    expected = train_peer(tmp_path / "model", case.trainer, step_records(case.pack), autocast=False)
    compare(run, expected, {"loss": TOLERANCE, "grad_norm": TOLERANCE})


@pytest.mark.parametrize("deterministic", ["true", "false"] if ON_GPU else ["true"])
@pytest.mark.parametrize("rows", ["equal", "ragged"])
def test_bf16_against_autocast(tmp_path, rows, deterministic):
    """Heads of width 64, which cuDNN takes: by its dense path for equal rows."""
    case = Case({"model_type": "qwen2", "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1})
    steps = full_rows() if rows == "equal" else step_records(False)
    run = gradpipe_run(tmp_path, case)
    data = write_records(tmp_path / "chosen.jsonl", [record for step in steps for record in step])
    settings = ["trainer.replicas=1", "trainer.precision=bf16", f"trainer.deterministic={deterministic}"]
    run.run("run.device=cuda", f"loader.data={data}", *settings)
    compare(run, train_peer(tmp_path / "model", case.trainer, steps, autocast=True), BF16_TOLERANCES)
