"""The savings for long rows on the CUDA back end, whose queues turn a missing wait into a wrong result."""

import os
import re

import pytest

from cases import TOLERANCE
from family_case import FAMILY_CASES, each_case, never
from harness import TINY_LLAMA, Run, write_json

MIB = 1 << 20
CUDA = ["run.device=cuda", "trainer.replicas=1"]
MOVED = ["trainer.recompute=true", "trainer.offload_inputs=3", "trainer.offload_embedding=host"]


def lora_run(base, name, **settings):
    config = TINY_LLAMA | {"vocab_size": 61, "num_hidden_layers": 3, "tie_word_embeddings": False}
    usual = {"run__model": write_json(base / "config.json", config), "run__tokenizer": None, "run__steps": 2}
    usual |= {"loader__data": "synthetic", "loader__batch": 2, "loader__micro_batch": 1, "loader__seq_len": 12}
    usual |= {"trainer__tune": "lora", "trainer__lora_dropout": 0.1, "trainer__optimizer": "sgd", "trainer__lr": 0.5}
    return Run(base, name, **usual | settings)


def test_inputs_and_an_embedding_on_the_host_change_no_bit(tmp_path):
    plain, run = lora_run(tmp_path, "plain").run(*CUDA), lora_run(tmp_path, "run").run(*CUDA, *MOVED)
    assert run.weights_hash() == plain.weights_hash()
    assert run.series("device_bytes")[0] < plain.series("device_bytes")[0]
    assert max(run.series("device_bytes")) == pytest.approx(run.check()["device_bytes"], abs=64)


@pytest.mark.parametrize(
    "layout",
    [
        "replicas=2 zero=3 offload=all reduce=host",
        pytest.param("replicas=2 reduce=host", marks=pytest.mark.long),
        pytest.param("replicas=1 tensor_parallel=2 reduce=host", marks=pytest.mark.long),
    ],
)
def test_all_savings_at_once_follow_one_cpu_process(tmp_path, layout):
    here, there = (lora_run(tmp_path, name, trainer__precision="fp32") for name in ("cpu", "cuda"))
    here.run("run.device=cpu")
    there.run("run.device=cuda", *MOVED, "trainer.chunk_tokens=7", *(f"trainer.{key}" for key in layout.split()))
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=TOLERANCE)


@pytest.mark.skipif("graphs" in os.environ.get("GRADPIPE_CUDA_OFF", ""), reason="graphs are turned off")
def test_a_graph_replays_chunks(tmp_path, monkeypatch):
    replayed = lora_run(tmp_path, "replayed", trainer__chunk_tokens=8).run(*CUDA)
    assert any("graph" in calls["pass"] for calls in replayed.series("kernel_calls"))
    monkeypatch.setenv("GRADPIPE_CUDA_OFF", "graphs")
    assert lora_run(tmp_path, "launched", trainer__chunk_tokens=8).run(*CUDA).weights_hash() == replayed.weights_hash()


@each_case(never)
def test_a_family_in_chunks_follows_the_cpu(tmp_path, name):
    settings = {"run__steps": 2, "loader__batch": 2, "trainer__precision": "fp32"}
    here, there = (FAMILY_CASES[name].run(tmp_path, each, **settings) for each in ("cpu", "cuda"))
    here.run("run.device=cpu"), there.run(*CUDA, *MOVED[:2], "trainer.chunk_tokens=24")
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=TOLERANCE)


@pytest.mark.parametrize("savings", [[], [*MOVED, "trainer.chunk_tokens=8"]], ids=["plain", "lean"])
def test_the_plan_is_within_a_tenth_of_what_the_driver_gave(tmp_path, host_runner, savings):
    """Without what any run takes, which would hide a tiny model: the workspace, and the upload ring or the margin."""
    host_runner(log_memory=1, major=9)
    run = lora_run(tmp_path, "run", run__steps=1, loader__batch=1, trainer__precision="fp32")
    planned = (2 << 30) - run.check(*CUDA, *savings, "trainer.device_memory=2G")["spare_bytes"] - (1024 + 64) * MIB
    log = (run.run(*CUDA, *savings).folder / "logs/trainer.0.log").read_text()
    taken = max(map(int, re.findall(r"(\d+) bytes are allocated", log))) - (16 + 64) * MIB
    assert taken <= planned <= 1.1 * taken
