"""NCCL, which needs a real GPU. Where there is only one, the ranks share it."""

import json
import os
import signal
from pathlib import Path

import pytest

from cases import CASES, gradpipe_run
from harness import Run, is_alive, wait_until
from stored_reference import assert_follows_reference

NCCL = ["run.device=cuda", "trainer.replicas=2", "trainer.reduce=nccl"]

pytestmark = pytest.mark.skipif(
    "GRADPIPE_TEST_GPU" not in os.environ and not Path(os.environ.get("GRADPIPE_PLUGINS", "/"), "nccl.so").exists(),
    reason="NCCL needs a GPU",
)


@pytest.mark.parametrize(("name", "micro_batch"), [("llama", "auto"), ("qwen3-plain-sgd", 1)])
def test_two_ranks_follow_pytorch(tmp_path, name, micro_batch):
    run = gradpipe_run(tmp_path, CASES[name]).run(*NCCL, "trainer.precision=fp32", f"loader.micro_batch={micro_batch}")
    assert_follows_reference(run, name)


def test_an_overflow_halves_the_scale_on_both(tmp_path):
    run = Run(tmp_path, run__steps=12, trainer__precision="fp16", trainer__loss_scale=2**24).run(*NCCL)
    scales, skipped = run.series("loss_scale"), len(run.records("skip"))
    assert 0 < skipped < 12 and scales[-1] == 2**24 / 2**skipped
    assert json.loads((run.checkpoint(12) / "index.json").read_text())["state"]["updates"] == 12 - skipped


def test_the_death_of_a_peer_rolls_both_back_and_changes_no_bit(tmp_path):
    run = Run(tmp_path, run__steps=100000, trainer__schedule="constant", checkpointer__every=2).start(*NCCL)
    wait_until(run.wait_for_step(3).checkpoints, "a checkpoint")
    pids = run.pids()
    os.kill(pids["trainer.1"], signal.SIGKILL)
    wait_until(lambda: len(run.records("start")) == 2, "the rollback")
    assert [record["stage"] for record in run.records("restart")] == ["trainer.1"]
    assert not any(map(is_alive, pids.values()))
    run.process.terminate()
    run.end(75)
    steps = f"run.steps={run.checkpoints()[-1] + 2}"
    unbroken = Run(tmp_path, "unbroken", trainer__schedule="constant").run(*NCCL, steps)
    assert run.run(*NCCL, steps).weights_hash() == unbroken.weights_hash()
