"""A full or failing disk."""

import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from fail_nth import failing
from harness import BIN, GRADPIPE, TINY_LLAMA, Run, assert_same_run, gradpipe, wait_until, write_json

ENDLESS = {"run__steps": 10_000_000}
SHORT = {"run__steps": 2, "checkpointer__every": 1, "checkpointer__keep": 1, "loader__data": "synthetic"}
PARTS = 2


def each_failure(tmp_path, stage, numbers, *more):
    """Runs with the stage's Nth file operation failing, until it has no Nth. Yields the run and what failed."""
    note = tmp_path / "note"
    for nth in numbers:
        run = Run(tmp_path, **SHORT)
        shutil.rmtree(run.folder, ignore_errors=True)
        run.start(failing(stage, run, note, nth, *more)).process.wait()
        if not note.exists():
            return
        yield run, note.read_text()
        note.unlink()


@pytest.mark.parametrize(
    "how", ["FAIL_NO_REPEATS=1", *(pytest.param(how, marks=pytest.mark.long) for how in ("", "FAIL_KILLS=1"))]
)
@pytest.mark.parametrize("part", [0, pytest.param(1, marks=pytest.mark.long)])
def test_the_checkpointers_nth_file_operation_fails_for_every_n(tmp_path, part, how):
    unbroken, seen = Run(tmp_path, "unbroken", **SHORT).run(), set()
    for run, what in each_failure(tmp_path, "checkpointer", itertools.count(1 + part, PARTS), how):
        assert run.process.returncode == 0, (what, run.process.stderr.read())
        assert_same_run(run, unbroken)
        for name in ("final/model.safetensors", "checkpoints/step-000002/optimizer.safetensors"):
            assert (run.folder / name).read_bytes() == (unbroken.folder / name).read_bytes(), what
        assert {path.name for path in run.checkpoint(2).iterdir()} == {p.name for p in unbroken.checkpoint(2).iterdir()}
        steps = [each["step"] for each in run.records("checkpoint")]
        assert steps in ([1, 2], [2]), what
        operation = what.split()[0]
        if "KILLS" not in how and operation in ("write", "fsync", "rename", "mkdir") and steps == [2]:
            assert "tried again" in run.records("warning")[0]["message"], what
        seen.add(operation)
    assert seen >= {"open", "write", "fsync", "close", "rename"}


@pytest.mark.parametrize("how", ["", pytest.param("FAIL_KILLS=1", marks=pytest.mark.long)])
def test_the_loggers_nth_file_operation_fails_and_no_record_is_lost_or_doubled(tmp_path, how):
    unbroken, survived = Run(tmp_path, "unbroken", **SHORT).run(), 0
    for run, what in each_failure(tmp_path, "logger", itertools.count(1), how):
        if run.process.returncode:  # once the run is waiting for its last record
            assert not how and run.process.returncode == 1 and "logger" in run.process.stderr.read(), what
            run.run("logger.command=")
        survived += not run.process.returncode
        assert_same_run(run, unbroken)
        assert len(run.records("done")) == 1, what
    assert survived >= 8


def test_a_read_that_fails_once_costs_no_checkpoint(tmp_path):
    saved, note, seen = Run(tmp_path, "saved", **SHORT).run(), tmp_path / "note", set()
    for nth in range(1, 10):  # on the index and the first file; the others are read alike
        run = Run(tmp_path, **SHORT)
        shutil.rmtree(run.folder, ignore_errors=True)
        shutil.copytree(saved.folder, run.folder)
        run.run("run.steps=3", failing("checkpointer", run, note, nth, f"FAIL_UNDER={run.checkpoint(2)}"))
        assert run.records("start")[-1]["step"] == 2 and not (run.folder / "rejected").exists(), note.read_text()
        seen.add(note.read_text().split()[0])
        note.unlink()
    assert seen >= {"open", "read"}


@pytest.mark.parametrize("closed", ["", "step-000002/index.json", "step-000002/model.safetensors"])
def test_a_checkpoint_that_may_not_be_read_is_not_taken_for_damaged(tmp_path, closed):
    run = Run(tmp_path, **SHORT).run()
    path = run.folder / "checkpoints" / closed
    mode = path.stat().st_mode
    path.chmod(0)
    humbly = "setpriv --bounding-set=-dac_override,-dac_read_search --inh-caps=-all" if os.getuid() == 0 else ""
    run.start("run.steps=3", f"checkpointer.command={humbly} {BIN}/gradpipe-checkpointer")
    assert f"{path}: Permission denied" in run.end(2).splitlines()[-1]
    path.chmod(mode)
    assert run.checkpoints() == [2] and run.series("step") == [1, 2]
    assert run.run("run.steps=3").records("start")[-1]["step"] == 2


def test_a_failed_save_is_named_and_tried_again_while_training_goes_on(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    run.ctl("save")
    (good,) = run.checkpoints()
    checkpointer = run.pids()["checkpointer"]
    resource.prlimit(checkpointer, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    assert "File too large" in run.ctl("save", code=1)
    assert f"the checkpoint of step {good} stands" in run.records("warning")[0]["message"]
    assert run.wait_for_step(run.series("step")[-1] + 10).checkpoints() == [good]
    resource.prlimit(checkpointer, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_until(lambda: len(run.checkpoints()) == 2, "the next try")


def test_records_are_held_while_they_cannot_be_written(tmp_path):
    run = Run(tmp_path, logger__tensorboard="false", **ENDLESS).start().wait_for_step(20)
    logger = run.pids()["logger"]
    resource.prlimit(logger, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    assert "metrics.jsonl: File too large" in run.ctl("save", code=1)
    assert not run.checkpoints()  # none may be ahead of the record
    resource.prlimit(logger, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    run.wait_for_step(run.status()["step"] + 1).ctl("stop")
    assert run.series("step") == list(range(1, run.checkpoints()[-1] + 1))


@pytest.fixture
def small_disk(tmp_path):
    """A folder on a file system of 16 MiB, which a process of ours holds in a namespace of its own."""
    script = f"mount -t tmpfs -o size=16m disk {tmp_path} && echo && exec cat"
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script], stdin=-1, stdout=-1, stderr=-1) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not make a mount namespace")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def test_a_disk_with_room_for_one_and_a_half_checkpoints(tmp_path, small_disk):
    model = write_json(tmp_path / "config.json", {**TINY_LLAMA, "vocab_size": 10000})  # 4 MB with its moments
    run = Run(tmp_path, run__model=model, run__dir=small_disk / "run", logger__tensorboard="false", **ENDLESS)
    run.folder = small_disk / "run"
    ballast = run.folder.with_name("ballast")
    ballast.write_bytes(bytes(10 << 20))
    run.start().wait_for_step(1).ctl("pause")
    run.ctl("save")
    (good,) = run.checkpoints()
    run.ctl("continue")
    run.wait_for_step(good + 1).ctl("pause")
    for cause in (run.ctl("save", code=1), run.ctl("stop", code=1), run.end(1).splitlines()[-1]):
        assert (
            str(small_disk) in cause
            and "the disk is full; the checkpoint needs 3.9 MiB and " in cause
            and "are free" in cause
        )
    assert run.checkpoints() == [good]
    ballast.unlink()
    gradpipe("export", run.folder, tmp_path / "out")
    run.run(f"run.steps={good + 2}")


def test_a_checkpointer_killed_while_a_large_state_streams_gets_it_again(tmp_path):
    config = {**TINY_LLAMA, "vocab_size": 50021, "hidden_size": 256}  # more than the last save's ring
    settings = {"run__model": write_json(tmp_path / "config.json", config), "run__steps": 1}
    run = Run(tmp_path, **settings)
    run.run(failing("checkpointer", run, tmp_path / "note", 30, "FAIL_KILLS=1"))
    assert (tmp_path / "note").read_text().startswith("write") and not run.records("restart")[0]["rollback"]
    unbroken = Run(tmp_path, "unbroken", **settings).run()
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (run.checkpoint(1) / name).read_bytes() == (unbroken.checkpoint(1) / name).read_bytes()


def test_a_rollback_on_a_full_disk_goes_on_and_the_status_stays_true(tmp_path, small_disk):
    run = Run(tmp_path, run__dir=small_disk / "run", **ENDLESS)
    run.folder, ballast = small_disk / "run", small_disk / "ballast"
    run.start().wait_for_step(50).ctl("pause")
    with pytest.raises(OSError, match="No space"):
        ballast.write_bytes(bytes(16 << 20))
    os.kill(run.pids()["trainer.0"], signal.SIGKILL)

    def status():
        return json.loads(
            subprocess.run([GRADPIPE, "status", run.folder, "--json"], capture_output=True).stdout or "{}"
        )

    wait_until(lambda: status().get("generation"), "the rollback")
    run.ctl("continue")
    wait_until(lambda: status().get("step", 0) > 20, "more steps")
    ballast.unlink()
    wait_until(lambda: run.records("restart"), "the records that were held")
    run.ctl("stop")
    assert run.series("step") == list(range(1, run.checkpoints()[-1] + 1))
