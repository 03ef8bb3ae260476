"""The last finished step is saved whenever a trainer still holds it."""

import os
import signal
import sys

import pytest

from group import Group
from harness import STAND_INS, Run, assert_same_run, wait_until

STEADY = {"trainer__schedule": "constant"}
ENDLESS = {"run__steps": 10_000_000, **STEADY}
SHARDED = {"trainer__replicas": 2, "trainer__zero": 3}
long = pytest.mark.long


def source(tmp_path, then):
    """Prints the rows of a few steps and runs `then`; or, once the file `flows` exists, goes on."""
    script = tmp_path / "source.sh"
    script.write_text(
        f"""rows() {{ seq $1 $2 | sed 's/.*/{{"text": "hello there &"}}/'; }}
        rows 1 40; [ -e {tmp_path}/flows ] || {then}; rows 41 200"""
    )
    return {"loader__data": None, "loader__source": f"sh {script}", "run__steps": 20, **STEADY}


def starved(run):
    def waits():
        return any(stage["state"] == "waiting" and stage["waits_for"] == "loader" for stage in run.status()["stages"])

    # On a slow machine a trainer also waits for the loader before it has had the last of those rows.
    wait_until(lambda: run.last_step() >= 8 and waits(), "the source to fall silent")
    return run.series("step")[-1]


@pytest.mark.parametrize("layout", [{}, pytest.param({"trainer__replicas": 2}, marks=long), SHARDED])
def test_a_stop_does_not_wait_for_a_silent_source(tmp_path, layout):
    settings = {**source(tmp_path, "sleep 1000"), **layout, "run__stall_timeout": "1h"}
    run = Run(tmp_path, **settings).start().wait_for_step(1)
    step = starved(run)
    if not layout:
        assert run.ctl("save") == f"saved at step {step}"
    run.process.terminate()
    assert f"at step {step}; the same command" in run.end(75)
    assert run.checkpoints() == [step] and (run.records()[-1]["event"], run.records()[-1]["step"]) == ("stopped", step)
    (tmp_path / "flows").touch()
    assert_same_run(run.run(), Run(tmp_path, "unbroken", **settings).run())
    assert run.records("start")[1]["step"] == step


@long
def test_a_stop_of_several_hosts_does_not_wait_for_a_silent_source(tmp_path):
    group = Group(tmp_path, **source(tmp_path, "sleep 1000")).start()
    step = starved(group)
    group.hosts[1].terminate()
    group.end(75)
    assert group.checkpoints() == [step]


@long
def test_host_0_saves_when_another_is_lost_for_good(tmp_path):
    group = Group(tmp_path, run__host_timeout="2s", run__rejoin_timeout="5s", **ENDLESS).start()
    group.wait_for(lambda: group.records("step"), "a step")
    group.kill_host(1)
    group.end(1)
    (step,) = group.checkpoints()
    assert step == group.series("step")[-1]
    assert (
        group.run(f"run.steps={step + 1}", "run.host_timeout=", "run.rejoin_timeout=").records("start")[-1]["step"]
        == step
    )


def test_a_source_that_fails_costs_no_step(tmp_path):
    then = f"{{ until grep -qs '\"step\":3,' {tmp_path}/run/metrics.jsonl; do sleep 0.05; done; exit 3; }}"
    run = Run(tmp_path, **source(tmp_path, then))
    assert "exited with code 3" in run.run(code=1).output.stderr
    assert run.checkpoints() == run.series("step")[-1:] and run.status()["state"] == "failed"
    assert not run.records("stopped")


@pytest.mark.parametrize(
    "victim, layout",
    [
        ("averager", {}),
        ("trainer.1", {}),
        ("checkpointer", {}),
        pytest.param("logger", {}, marks=long),
        pytest.param("second", {}, marks=long),
        pytest.param("loader", SHARDED, marks=long),
    ],
)
def test_a_run_that_uses_up_its_restarts_saves(tmp_path, victim, layout):
    """Each step is evaluated, so that the end mostly comes in the middle of an evaluation, which is then owed."""
    settings = {"trainer__replicas": 2, "loader__split": "99.8/0.2", "trainer__eval_every": 1, **layout, **ENDLESS}
    settings |= {"checkpointer__every": "never", "run__max_restarts": 0}
    second = f"{sys.executable} {STAND_INS / 'python_logger.py'} --path={tmp_path}/copy"
    run = Run(tmp_path, second__command=second if victim == "second" else None, **settings)
    if victim == "second":
        with run.manifest.open("a") as manifest:
            manifest.write(
                "[wiring]\nloader -> trainer <-> averager\ntrainer -> checkpointer\n* -> logger\n* -> second"
            )
    os.killpg(run.start().wait_for_step(3).pids()[victim], signal.SIGKILL)
    assert f"{victim} was killed" in run.end(1).splitlines()[-1]
    (step,) = run.checkpoints()
    assert step == run.series("step")[-1] == run.status()["step"]
    length = f"run.steps={step + 2}"
    assert_same_run(run.run(length), Run(tmp_path, "unbroken", **settings).run(length))


@long
def test_shards_without_one_of_their_trainers_are_not_saved(tmp_path):
    run = Run(tmp_path, run__max_restarts=0, **SHARDED, **ENDLESS).start().wait_for_step(3)
    os.kill(run.pids()["trainer.1"], signal.SIGKILL)
    assert "trainer.1 was killed" in run.end(1).splitlines()[-1] and not run.checkpoints()


def test_a_stage_that_is_killed_while_it_describes_itself_is_asked_again(tmp_path):
    once = f'[ -e {tmp_path}/"$1" ] || {{ touch {tmp_path}/"$1"; kill -9 $$; }}'
    command = f"case $1 in --describe|--check) {once};; esac; exec gradpipe-loader"
    assert Run(tmp_path, loader__command=command).check()["steps"] == 6
    assert (tmp_path / "--describe").exists() and (tmp_path / "--check").exists()


@long
def test_a_diloco_peer_saves_the_weights_of_its_last_round(tmp_path):
    settings = {**source(tmp_path, "sleep 1000"), "averager__mode": "diloco", "averager__local_steps": 5}
    run = Run(tmp_path, **settings).start()
    step = starved(run)
    run.process.terminate()
    run.end(75)
    last_round = run.records("round")[-1]
    assert run.checkpoints() == [last_round["step"]] and step > last_round["step"]
    assert run.records("stopped")[0]["weights_hash"] == last_round["weights_hash"]
