"""Finishing early: trainer.patience, `ctl finish`, and a stage that asks for it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from group import Group
from harness import GRADPIPE, STAND_INS, Run, assert_same_run, refused, wait_until, write_records
from peers import Swarm

LONG = pytest.mark.long
ENDLESS = {"run__steps": 10_000_000, "trainer__schedule": "constant"}
FINISHER = f"{sys.executable} {STAND_INS / 'finishing_logger.py'}"


def overfitting(folder, name="run", kind=Run, **settings):
    """The held-out rows have the training rows' ids in another order, so they gain at first and then lose."""
    rows = {"data": [1, 2, 3, 4] * 2, "valid": [4, 3, 2, 1] * 2, "test": [4, 2, 1, 3] * 2}
    usual = {
        f"loader__{key}": write_records(folder / f"{key}.jsonl", [{"input_ids": ids}] * 4) for key, ids in rows.items()
    }
    usual |= {"trainer__lr": 0.03, "trainer__eval_every": 2, "trainer__patience": 3}
    return kind(folder, name, **ENDLESS | usual | settings)


def expected_end(run, patience, every=2):
    best, misses = float("inf"), 0
    for each in run.records("eval"):
        if each["split"] == "valid" and each["step"] and each["step"] % every == 0:
            best, misses = (each["loss"], 0) if each["loss"] < best else (best, misses + 1)
            if misses == patience:
                return each["step"]
    return None


def assert_finished(run, step, cause):
    (finish,), (done,) = run.records("finish"), [each for each in run.records("done") if each["step"] >= step]
    assert finish["step"] == done["step"] == run.last_step() == step and cause in finish["cause"]
    assert json.loads((run.folder / "final/gradpipe.json").read_text())["step"] == step
    assert run.status()["state"] == "finished"


def forget_the_end(run):
    """As if the supervisor had been killed just before its last status."""
    (run.folder / "status.json").unlink()
    return run


def test_patience_finishes_the_run_and_more_of_it_continues(tmp_path):
    run = overfitting(tmp_path, checkpointer__every=1000).run()
    step = expected_end(run, 3)
    assert_finished(run, step, f"no new best in 3 validations since step {step - 6}")
    assert f"step {step - 6} validated better" in run.output.stdout
    assert f"already finished at step {step}" in run.run().output.stdout
    tests = [each for each in run.records("eval") if each["split"] != "valid"]
    assert_finished(forget_the_end(run).run(), step, "trainer.patience")
    assert [each["split"] for each in run.records("eval") if each["split"] != "valid"] == ["test", "best_test"]
    assert tests[0] in run.records("eval")
    run.run("trainer.patience=5")
    assert_finished(run, expected_end(run, 5), "5 validations")
    assert run.weights_hash() == overfitting(tmp_path, "unbroken", trainer__patience=5).run().weights_hash()


@pytest.mark.parametrize(
    "layout",
    [
        {"replicas": 2, "zero": 3},
        pytest.param({}, marks=LONG),
        pytest.param({"replicas": 3}, marks=LONG),
        pytest.param({"tensor_parallel": 2}, marks=LONG),
    ],
    ids=str,
)
def test_the_count_survives_stops_and_kills_under_any_layout(tmp_path, layout):
    """In the middle of its count, a shorter length ends the run. It is continued, and then a trainer is killed."""
    settings = {f"trainer__{key}": value for key, value in layout.items()}
    settings |= {"trainer__patience": 12, "checkpointer__every": 7}
    unbroken = overfitting(tmp_path, "unbroken", **settings).run()
    step = unbroken.last_step()
    assert step == expected_end(unbroken, 12) == overfitting(tmp_path, "alone", trainer__patience=12).run().last_step()
    run = overfitting(tmp_path, **settings, logger__command=FINISHER).run(f"run.steps={step - 18}", "logger.step=999")
    assert not run.records("finish")
    run.run(f"logger.kill={step - 6}")
    assert run.records("restart")[0]["rollback"]
    assert_finished(run, step, "12 validations")
    assert run.weights_hash() == unbroken.weights_hash()


def test_an_evaluation_that_was_asked_for_does_not_count(tmp_path):
    run = overfitting(tmp_path, trainer__patience=1, trainer__eval_every=1_000_000).start().wait_for_step(20)
    for _ in range(3):
        run.ctl("eval")
    run.ctl("stop")
    run.end(75)
    state = json.loads((run.checkpoint(run.last_step()) / "index.json").read_text())["state"]
    assert len(run.records("eval")) == 4 and (state["patience_misses"], state["patience_best_loss"]) == (0, None)


def test_a_patience_that_could_not_be_kept_is_refused(tmp_path):
    run = overfitting(tmp_path, loader__test=None, trainer__eval_every="")
    for override, words in [
        ("loader.valid=", "loader.split"),
        (f"loader.valid={tmp_path / 'data.jsonl'}", "held out"),
        ("trainer.eval_every=never", "never"),
        ("trainer.eval_every=5s", "steps or epochs"),
    ]:
        refused("run", run.manifest, override, naming=["trainer.patience", words])
    refused("run", run.manifest, "trainer.patience=0", naming=["trainer.patience"])


@pytest.mark.parametrize("paused", [False, pytest.param(True, marks=LONG)])
def test_ctl_finish(tmp_path, paused):
    settings = {"trainer__replicas": 2, "checkpointer__every": "never", "trainer__schedule": "constant"}
    run = Run(tmp_path, **ENDLESS | settings).start().wait_for_step(3)
    if paused:
        at = run.ctl("pause").split()[-1]
        run.ctl("save")
    said = run.ctl("finish")
    run.end(0)
    step = run.last_step()
    assert said == f"finished at step {at if paused else step}"
    assert_finished(run, step, "gradpipe ctl")
    assert "already finished" in run.run().output.stdout
    assert_finished(forget_the_end(run).run(), step, "told to")
    run.run(f"run.steps={step + 2}")
    assert not run.records("finish")
    assert_same_run(run, Run(tmp_path, "unbroken", run__steps=step + 2, **settings).run())


def test_a_run_that_dies_as_it_finishes_trains_to_the_same_step_again(tmp_path):
    """The checkpointer is frozen, so the last save is lost with the trainer."""
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(3)
    pids = run.pids()
    os.kill(pids["checkpointer"], signal.SIGSTOP)
    with subprocess.Popen([GRADPIPE, "ctl", run.folder, "finish"], stdout=subprocess.PIPE, text=True) as ctl:
        step = wait_until(lambda: run.records("finish"), "the vote")[0]["step"]
        os.kill(pids["trainer.0"], signal.SIGKILL)
        os.kill(pids["checkpointer"], signal.SIGKILL)
        assert ctl.stdout.read() == f"finished at step {step}\n"
    run.end(0)
    assert_finished(run, step, "gradpipe ctl")
    assert run.records("restart") and run.records("start")[-1]["step"] == 0
    assert_same_run(run, Run(tmp_path, "unbroken", **ENDLESS | {"run__steps": step}).run())


def test_a_stage_finishes_the_run(tmp_path):
    run = Run(tmp_path, **ENDLESS, logger__command=FINISHER, logger__step=7).run()
    assert_finished(run, 7, "logger: far enough")
    run = Run(tmp_path, "watched", **ENDLESS, logger__command=FINISHER).run()
    assert_finished(run, run.last_step(), "logger: seen enough")


def test_a_run_that_finished_before_patience_existed_stays_finished(tmp_path):
    run = Run(tmp_path).run()
    status = json.loads((run.folder / "status.json").read_text())
    for length in status["finished_length"].values():
        del length["trainer.patience"]
    (run.folder / "status.json").write_text(json.dumps(status))
    assert "already finished" in run.run().output.stdout


@LONG
def test_several_hosts_finish_together(tmp_path):
    group = overfitting(tmp_path, "patient", Group).run()
    assert_finished(group, expected_end(group, 3), "trainer.patience")
    group = Group(tmp_path, **ENDLESS).start()
    group.wait_for(lambda: group.last_step() > 3, "some steps")
    said = subprocess.check_output([GRADPIPE, "ctl", group.folder / "hosts/1", "finish"], text=True)
    group.end(0)
    assert said == f"finished at step {group.last_step()}\n"
    assert_finished(group, group.last_step(), "gradpipe ctl")


@LONG
def test_a_peer_finishes_and_its_swarm_goes_on(tmp_path):
    swarm = Swarm(tmp_path, **ENDLESS, averager__mode="swarm", averager__target_batch=8)
    first = swarm.add().start()
    second = swarm.add().start()
    second.wait_for_share(2)
    step = int(second.ctl("finish").split()[-1])
    second.end(0)
    assert [each["step"] for each in second.records("done")] == [step] and (second.folder / "final").exists()
    first.wait_for_step(step + 5)
    patient = swarm.add(loader__split="99/1", trainer__eval_every=5, trainer__patience=2)
    refused("run", patient.manifest, naming=["trainer.patience", "swarm"])
