"""Each rank saves its own shard: the merge, and what happens when the checkpointer dies or cannot write."""

import json
import os
import signal
import struct
import sys

import pytest

from fail_nth import failing
from harness import STAND_INS, TINY_LLAMA, Run, read_safetensors, refused, wait_until, write_json
from tuning_models import stored_types

SHARDED = ["trainer.replicas=2", "trainer.tensor_parallel=2", "trainer.zero=3"]


def saved_files(run, steps):
    return [path.read_bytes() for step in steps for path in sorted(run.checkpoint(step).glob("*.safetensors"))]


@pytest.mark.parametrize("layout", [SHARDED, ["trainer.replicas=2", "trainer.tensor_parallel=2"]])
def test_a_killed_checkpointer_gets_every_shard_again(tmp_path, layout):
    """Without `zero`, the second replica owns nothing and still takes part."""
    settings = {"trainer__schedule": "constant", "checkpointer__every": 2, "checkpointer__keep": "all"}
    run = Run(tmp_path, run__steps=100_000, **settings).start(*layout).wait_for_step(3)
    os.kill(run.pids()["checkpointer"], signal.SIGKILL)
    run.wait_for_step(run.series("step")[-1] + 4).process.send_signal(signal.SIGTERM)
    run.end(75)
    assert len(run.records("start")) == len(run.records("restart")) == 1
    last = run.series("step")[-1]
    unbroken = Run(tmp_path, "unbroken", run__steps=last, **settings).run(*layout)
    assert run.checkpoints() == unbroken.checkpoints() == [*range(2, last, 2), last]
    assert saved_files(run, run.checkpoints()) == saved_files(unbroken, run.checkpoints())


def test_shards_longer_than_their_rings_survive_a_kill_in_mid_file(tmp_path):
    """190 MB of state, where the four rings of a last save hold 128 MiB."""
    config = {**TINY_LLAMA, "hidden_size": 512, "intermediate_size": 2039, "num_hidden_layers": 4}
    settings = {"run__steps": 1, "loader__batch": 2, "run__model": write_json(tmp_path / "config.json", config)}
    run, note = Run(tmp_path, **settings), tmp_path / "note"
    second_file = run.folder / ".step-000001.draft/optimizer.safetensors"
    run.run(*SHARDED, failing("checkpointer", run, note, 5, f"FAIL_UNDER={second_file}", "FAIL_KILLS=1"))
    assert "write" in note.read_text().split()[0]
    assert len(run.records("start")) == len(run.records("restart")) == 1
    settings |= {"run__model": run.folder, "trainer__lr": 0, "checkpointer__at_end": "false"}
    assert Run(tmp_path, "reread", **settings).run().weights_hash() == run.weights_hash()


def test_all_ranks_go_on_after_a_failed_save_and_fail_with_the_last(tmp_path):
    run = Run(tmp_path, run__steps=100_000, checkpointer__every="never").start(*SHARDED).wait_for_step(1)
    obstacle = run.folder / "checkpoints"
    obstacle.write_text("a file where the folder belongs")
    run.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: any("tried again" in each["message"] for each in run.records("warning")), "the failure")
    obstacle.unlink()
    wait_until(lambda: run.records("checkpoint"), "the second attempt")
    obstacle.rename(tmp_path / "aside")
    obstacle.write_text("")
    run.process.send_signal(signal.SIGTERM)
    assert "saving step" in run.end(1).splitlines()[-1]
    assert not run.records("restart")


@pytest.mark.parametrize(
    ("layout", "key"),
    [(["trainer.replicas=2", "trainer.zero=1"], "zero"), (["trainer.tensor_parallel=2"], "tensor_parallel")],
)
def test_a_checkpointer_that_does_not_merge_is_refused(tmp_path, layout, key):
    claimant = f"""{sys.executable} {STAND_INS / "python_claimant.py"} snapshots in saving '{{"every": "never"}}'"""
    run = Run(tmp_path, checkpointer__command=claimant)
    refused("check", run.manifest, *layout, naming=[f"trainer.{key}", "`checkpointer`", "merges"])
    assert run.check("trainer.replicas=2")["checkpoint_bytes"] > 0


# ---- The checkpointer alone, against two scripted trainers ----


def shard(number, values, **part):
    """Of one tensor of 2 x 3. Its chunks cut the runs."""
    tensors = [{"name": "w", "shape": [2, 3], "first": 0, "count": len(values), **part}]
    header = {"type": "snapshot", "step": number, "shard_number": number, "reason": "scheduled", "may_fail": True}
    header |= {"state": {}, "records": {"source": "nobody", "incarnation": 0, "sequence": 0}}
    header |= {"files": [{"name": "model.safetensors", "role": "weight", "tensors": tensors}]}
    chunk = {"type": "chunk", "step": number, "packing": "e" if part.get("dtype") == "fp16" else "f"}
    return [header, *(chunk | {"values": each} for each in (values[:1], values[1:]) if each)]


def scripted(tmp_path, monkeypatch, ranks, code=0):
    monkeypatch.setenv("SHARD_SCRIPT", str(write_json(tmp_path / "script.json", ranks)))
    run = Run(tmp_path)
    trainer = f"[trainer]\ncommand = {sys.executable} {STAND_INS / 'python_shard_sender.py'}\n"
    run.manifest.write_text(
        f"[run]\ndir = {run.folder}\n{trainer}[wiring]\ntrainer -> checkpointer\ncheckpointer -> logger\n"
    )
    return run.run(code=code)


@pytest.mark.parametrize("cause", [None, "the disk is full"])
def test_an_answer_that_only_one_rank_had_is_passed_on(tmp_path, monkeypatch, cause):
    left, right = {"piece": [3, 0, 2]}, {"piece": [3, 2, 1]}
    ahead = [{"type": "settled", "step": 0, "shard_number": 2, "cause": cause}, *shard(3, [1, 2, 4, 5], **left)]
    behind = [*shard(1, [9, 9], **right), *shard(2, [8, 8], **right), *shard(3, [3, 6], **right)]
    run = scripted(tmp_path, monkeypatch, [ahead, behind])
    earlier, saved = ["failed" if cause else "saved", cause], ["saved", None]
    assert [json.loads((tmp_path / f"script.{rank}").read_text()) for rank in (0, 1)] == [
        [saved],
        [earlier, earlier, saved],
    ]
    assert run.checkpoints() == [3]
    assert read_safetensors(run.checkpoint(3) / "model.safetensors") == {"w": ([2, 3], [1, 2, 3, 4, 5, 6])}


def test_a_tensor_is_saved_in_the_type_that_it_names(tmp_path, monkeypatch):
    left, right = shard(1, [1, 2, 4, 5], piece=[3, 0, 2], dtype="fp16"), shard(1, [3, 6], piece=[3, 2, 1], dtype="fp16")
    saved = scripted(tmp_path, monkeypatch, [left, right]).checkpoint(1) / "model.safetensors"
    assert stored_types(saved) == {"F16"} and saved.read_bytes().endswith(struct.pack("<6e", 1, 2, 3, 4, 5, 6))


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (shard(1, [5, 6], first=4), "the shards of w leave a gap or overlap"),
        (shard(1, [3, 4, 5, 6], first=2), "the shards of w leave a gap or overlap"),
        (shard(1, [4, 5, 6], first=4), "within the tensor"),
        (shard(1, [4, 5, 6], piece=[6, 4, 3]), "within the tensor"),
        (shard(1, [4, 5, 6, 7], first=3, count=3), "past the end of its file"),
        (shard(1, [4, 5, 6], first=3, dtype="fp16"), "whole blocks of fp32"),
        (shard(2, [4, 5, 6], first=3), "one `shard_number`"),
    ],
)
def test_shards_that_do_not_tile_the_tensor_fail_the_run(tmp_path, monkeypatch, second, cause):
    run = scripted(tmp_path, monkeypatch, [shard(1, [1, 2, 3]), second], code=1)
    assert cause in run.output.stderr.splitlines()[-1] and not run.checkpoints()
