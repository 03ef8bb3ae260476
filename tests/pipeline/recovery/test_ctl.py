"""Steering a live run: --detach, ctl, and swapping a stage."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from harness import GRADPIPE, STAND_INS, Run, assert_same_run, gradpipe, is_alive, refused, wait_until

ENDLESS = {"run__steps": 10_000_000}
STEADY = {"trainer__schedule": "constant", "trainer__replicas": 2}


def last_step(run):
    return run.series("step")[-1]


def finish_and_compare(run, tmp_path, **settings):
    """Stops the run, lets the same manifest take three more steps, and compares all with an undisturbed run."""
    run.ctl("stop")
    run.end(75)
    steps = last_step(run) + 3
    assert_same_run(run.run(f"run.steps={steps}"), Run(tmp_path, "unbroken", run__steps=steps, **settings).run())


def test_a_detached_run_goes_on_alone_and_can_be_stopped(tmp_path):
    run = Run(tmp_path, **ENDLESS).run("--detach")
    status = run.status()
    try:
        assert status["state"] == "running" and f"process {status['pid']}" in run.output.stdout
        assert os.getsid(status["pid"]) == status["pid"]
        wait_until(lambda: "step " in (run.folder / "logs/supervisor.log").read_text(), "its output")
    finally:
        said = run.ctl("stop")
    assert said == f"stopped at step {last_step(run)}" and run.checkpoints() == [last_step(run)]
    assert run.status()["state"] == "stopped"
    run.run(f"run.steps={last_step(run) + 1}")


def test_detaching_still_tells_of_bad_input_and_of_a_finished_run(tmp_path):
    run = Run(tmp_path)
    refused("run", run.manifest, "--detach", "loader.data=absent.txt", naming=["absent.txt"])
    assert "already finished" in run.run().run("--detach").output.stdout


def test_each_order_returns_when_it_is_done_and_none_changes_the_result(tmp_path):
    run = Run(tmp_path, loader__split="99.8/0.2", **STEADY, **ENDLESS).start().wait_for_step(1)
    assert run.ctl("save") == f"saved at step {run.checkpoints()[0]}"
    paused = int(run.ctl("pause").removeprefix("paused at step "))
    assert (run.status()["state"], run.status()["step"]) == ("paused", paused)
    assert run.ctl("pause") == f"paused at step {paused}"
    said = run.ctl("eval")
    assert run.ctl("save") == f"saved at step {paused}" and run.checkpoints()[-1] == paused == last_step(run)
    assert said == f"evaluated at step {paused}: validation loss {run.records('eval')[-1]['loss']:.4f}"
    run.ctl("continue")
    assert run.status()["state"] == "running"
    run.wait_for_step(paused + 5).ctl("pause")
    run.ctl("stop")
    assert "stopped by gradpipe ctl" in run.end(75)
    unbroken = Run(tmp_path, "unbroken", loader__split="99.8/0.2", run__steps=last_step(run), **STEADY).run()
    assert run.records("stopped")[0]["weights_hash"] == unbroken.weights_hash()


def test_orders_that_cannot_be_carried_out(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    assert "nothing to evaluate on" in run.ctl("eval", code=1)
    refused("ctl", run.folder, "paws", naming=["paws"])
    refused("ctl", run.folder, "swap", "loader", naming=["its new command"])
    refused("ctl", run.folder, "swap", "lodger", "true", naming=["no stage `lodger`", "loader"])
    refused("ctl", run.folder, "swap", "loader", "true\ngradpipe-loader", naming=["one line"])
    run.ctl("stop")
    refused("ctl", run.folder, "save", naming=["is not running"])
    refused("ctl", tmp_path, "save", naming=["not a run folder"])


@pytest.mark.parametrize("stage", ["loader", "averager", "checkpointer", "logger"])
def test_a_stage_is_swapped_while_the_trainers_stay(tmp_path, stage):
    run = Run(tmp_path, **STEADY, **ENDLESS).start().wait_for_step(5)
    before, command = run.pids(), f"echo new >>{tmp_path}/said; gradpipe-{stage}"
    step = int(run.ctl("swap", stage, command).removeprefix("swapped at step "))
    after = run.pids()
    assert {name for name in before if before[name] != after[name]} == {stage} and not is_alive(before[stage])
    (swap,) = wait_until(lambda: run.records("swap"), "the record")
    assert (swap["stage"], swap["command"], swap["step"], swap["in_place"]) == (stage, command, step, True)
    assert stage in ("checkpointer", "logger") or run.checkpoints() == [step]
    run.wait_for_step(last_step(run) + 5)
    (tmp_path / "said").unlink()
    finish_and_compare(run, tmp_path, **STEADY)
    assert (tmp_path / "said").exists(), "the resumed run must use the stage that was swapped in"


def test_the_shipped_checkpointer_takes_over_from_another(tmp_path):
    other = f"{sys.executable} {STAND_INS / 'python_checkpointer.py'}"
    run = Run(tmp_path, checkpointer__command=other, **ENDLESS).start().wait_for_step(1)
    run.ctl("swap", "checkpointer", "gradpipe-checkpointer")
    run.ctl("stop")
    assert run.records("swap")[0]["in_place"] and run.checkpoints() == [last_step(run)]


def test_the_trainer_is_swapped_without_losing_a_step(tmp_path):
    run = Run(tmp_path, **STEADY, **ENDLESS).start().wait_for_step(5)
    assert "all stages started again" in run.ctl("swap", "trainer", "env gradpipe-trainer")
    wait_until(lambda: len(run.records("start")) == 2 and run.records("swap"), "the new trainer")
    assert run.records("start")[1]["step"] == run.records("swap")[0]["step"] and not run.records("restart")
    run.wait_for_step(last_step(run) + 5)
    finish_and_compare(run, tmp_path, **STEADY)


def test_a_logger_of_the_earlier_protocol_is_swapped_in(tmp_path):
    run = Run(tmp_path, logger__tensorboard="false", **ENDLESS).start().wait_for_step(5)
    copy = tmp_path / "copy.jsonl"
    said = run.ctl("swap", "logger", f"{sys.executable} {STAND_INS / 'python_logger.py'} --path={copy}")
    assert "has no use for logger.tensorboard" in said
    run.wait_for_step(last_step(run) + 5).ctl("swap", "logger", "gradpipe-logger")
    assert "logger.record" not in run.pids()
    run.ctl("stop")
    first, second = (record["step"] for record in run.records("swap"))
    theirs = [record["step"] for record in map(json.loads, copy.open()) if record["event"] == "step"]
    assert theirs == list(range(first + 1, second + 1))
    assert run.series("step") == list(range(1, run.checkpoints()[-1] + 1))


def test_the_record_is_kept_beside_a_logger_that_the_manifest_names(tmp_path):
    run = Run(tmp_path, logger__command=f"{sys.executable} {STAND_INS / 'python_logger.py'}")
    assert "loss" not in run.run(f"logger.path={tmp_path / 'copy.jsonl'}").output.stdout
    assert run.series("step") == [1, 2, 3, 4, 5, 6] and "logger.record" not in (run.folder / "run.pipe").read_text()


CRASHES = 'case $1 in --describe|--check) exec gradpipe-STAGE "$@";; esac; echo no cheese >&2; exit 3'


@pytest.mark.parametrize(
    "stage, text, cause",
    [
        ("loader", "", "did not answer --describe"),
        ("loader", 'exec gradpipe-loader "$@" --batch=5', "loader.batch"),
        ("loader", CRASHES, "no cheese"),
        ("trainer", CRASHES, "no cheese"),
    ],
)
def test_a_swap_that_fails_leaves_the_old_stage_at_work(tmp_path, stage, text, cause):
    run = Run(tmp_path, **STEADY, **ENDLESS).start().wait_for_step(5)
    script = tmp_path / "stage.sh"
    script.write_text(text.replace("STAGE", stage))
    assert cause in run.ctl("swap", stage, f"sh {script}", code=1 if "cheese" in cause else 2)
    run.wait_for_step(last_step(run) + 20)
    assert not run.records("swap") and not (run.folder / "swaps.json").exists()
    finish_and_compare(run, tmp_path, **STEADY)


def test_a_swap_holds_across_a_kill_but_not_in_a_copy_of_the_folder(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    command = f"echo >>{tmp_path}/said; gradpipe-loader"
    step = int(run.ctl("swap", "loader", command).split()[-1])
    run.process.kill()
    run.end(-signal.SIGKILL)
    (tmp_path / "said").unlink()
    shutil.copytree(run.folder, tmp_path / "copy")
    length = f"run.steps={step + 1}"
    refused("run", run.manifest, length, f"run.dir={tmp_path}/copy", naming=["swaps.json", command, "loader.command"])
    assert not (tmp_path / "said").exists()
    gradpipe("run", run.manifest, length, f"run.dir={tmp_path}/copy", "loader.command=gradpipe-loader")
    run.run(length)
    assert (tmp_path / "said").exists()


def test_a_swap_that_cannot_be_recorded_ends_the_run_before_it_counts(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    (run.folder / "swaps.json").mkdir()
    assert "cannot be recorded" in run.ctl("swap", "loader", "gradpipe-loader", code=1)
    assert "swaps.json" in run.end(2) and run.checkpoints() == [last_step(run)]


def test_a_command_in_the_manifest_wins_over_a_swap_that_once_replaced_it(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    first = f"echo >>{tmp_path}/said; gradpipe-logger"
    run.ctl("swap", "logger", first)
    run.ctl("swap", "logger", "gradpipe-logger")
    run.ctl("stop")
    run.run(f"run.steps={last_step(run) + 1}", f"logger.command={first}")
    assert f"command = {first}" in (run.folder / "run.pipe").read_text()


def test_a_stage_whose_process_has_another_name_is_swapped_by_a_restart(tmp_path):
    """Its peers would never dial it."""
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    script = tmp_path / "stage.sh"
    script.write_text("""gradpipe-loader "$@" | sed 's/"ranked":false/"ranked":true/'""")
    assert "all stages started again" in run.ctl("swap", "loader", f"sh {script}")
    assert "loader.0" in run.wait_for_step(last_step(run) + 20).pids()


def test_swapping_a_busy_logger_doubles_no_record(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    for _ in range(8):
        run.ctl("swap", "logger", "gradpipe-logger")
    run.ctl("stop")
    assert run.series("step") == list(range(1, run.checkpoints()[-1] + 1)) and len(run.records("swap")) == 8


@pytest.mark.parametrize("hangs_in", ["--describe", "its start"])
def test_a_swap_that_hangs_holds_nothing_up_and_can_be_called_off(tmp_path, hangs_in):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    script, pid = tmp_path / "stage.sh", tmp_path / "pid"
    answers = 'case $1 in --describe|--check) exec gradpipe-checkpointer "$@";; esac' * (hangs_in != "--describe")
    script.write_text(f"{answers}\necho $$ >{pid}\nexec sleep 1000")
    with subprocess.Popen([GRADPIPE, "ctl", run.folder, "swap", "checkpointer", f'sh {script} "$@"; true']) as swap:
        stuck = int(wait_until(lambda: pid.exists() and pid.read_text(), "the new stage"))
        run.wait_for_step(last_step(run) + 500)
        swap.kill()
    wait_until(lambda: not is_alive(stuck), "the new stage to go")
    assert run.ctl("save") == f"saved at step {run.checkpoints()[0]}" and not run.records("restart")


def test_the_old_stage_still_reaches_the_logger_after_a_refused_swap(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    script = tmp_path / "stage.sh"
    script.write_text(
        'case $1 in --describe|--check) exec gradpipe-loader "$@";; esac; gradpipe-loader "$@" --data=/absent'
    )
    assert "absent" in run.ctl("swap", "loader", f"sh {script}", code=2)
    script.write_text('exec gradpipe-checkpointer "$@" --run.from=/absent')
    assert "run.from" in run.ctl("swap", "checkpointer", f"sh {script}", code=2)
    assert run.ctl("save") == f"saved at step {run.records('checkpoint')[0]['step']}"


def test_a_stop_during_a_swaps_save_is_a_stop(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    checkpointer = run.pids()["checkpointer"]
    os.kill(checkpointer, signal.SIGSTOP)
    with subprocess.Popen(
        [GRADPIPE, "ctl", run.folder, "swap", "trainer", "gradpipe-trainer"], stderr=subprocess.DEVNULL
    ) as swap:
        wait_until(lambda: any(s["queue"] for s in run.status()["stages"] if s["name"] == "checkpointer"), "the save")
        run.process.terminate()
        os.kill(checkpointer, signal.SIGCONT)
        assert "without saving" not in run.end(75)
    assert swap.returncode == 1 and run.status()["state"] == "stopped" and run.checkpoints() == [last_step(run)]
