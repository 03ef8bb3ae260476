"""A run in bf16 that is killed ends with the bits of one that is not. Its rows are long enough for a sum in a varying
order to show, and each new process builds and tries its plans on other batches than the first did."""

import os
import signal

import pytest

from harness import Run, assert_same_run, is_alive, wait_until, write_json, write_records
from node_runs import LONGEST, assert_libraries_served, calls_by_path, llama, step_rows


def ragged_run(base, name, tune, **settings):
    config = llama(64 if tune == "full" else 128)
    steps = step_rows("ragged", 9, config["vocab_size"])
    return Run(
        base,
        name,
        run__model=write_json(base / "config.json", config),
        run__tokenizer=None,
        run__steps=1000000,
        run__device="cuda",
        loader__data=write_records(base / "rows.jsonl", [record for step in steps for record in step]),
        loader__batch=len(steps[0]),
        loader__seq_len=LONGEST,
        trainer__replicas=1,
        trainer__precision="bf16",
        trainer__tune=tune,
        trainer__schedule="constant",
        trainer__lr=1e-3,
        **settings,
    )


def wait_for_checkpoint(run, after):
    def newer():
        assert run.process.poll() is None, run.process.stderr.read()
        return max(run.checkpoints(), default=0) > after

    wait_until(newer, f"a checkpoint after step {after}")


@pytest.mark.parametrize("tune", ["full", "lora"])
def test_a_killed_run_ends_with_the_same_weights(tmp_path, record_property, tune):
    """First its trainer is killed, which rolls it back, and then its supervisor."""
    run = ragged_run(tmp_path, "killed", tune, checkpointer__every=2).start()
    wait_for_checkpoint(run, 0)
    os.kill(run.pids()["trainer.0"], signal.SIGKILL)
    rolled_back = wait_until(lambda: run.records("start")[1:], "the rollback")[0]["step"]
    wait_for_checkpoint(run, rolled_back)
    pids = run.pids().values()
    run.process.kill()
    run.end(-signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)), "the stages to end")
    length = f"run.steps={run.checkpoints()[-1] + 3}"
    run.run(length)
    unbroken = ragged_run(tmp_path, "unbroken", tune).run(length)

    starts = [record["step"] for record in run.records("start")]
    hashes = f"{run.weights_hash()}, unbroken {unbroken.weights_hash()}"
    record_property("figure", f"{tune}: started after steps {starts}: {hashes}\n  {calls_by_path(unbroken)}")
    assert len(starts) == 3 and 0 < starts[1] < starts[2]
    assert_same_run(run, unbroken)
    assert_libraries_served(unbroken)
