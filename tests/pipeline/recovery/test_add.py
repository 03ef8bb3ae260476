"""`gradpipe ctl add`: a further logger for a live run."""

import json
import os
import shutil
import signal
import sys

import pytest

from harness import STAND_INS, Run, assert_same_run, refused, wait_until

ENDLESS = {"run__steps": 10_000_000}
STEADY = {"trainer__schedule": "constant", "trainer__replicas": 2}


def copier(path):
    return f"{sys.executable} {STAND_INS / 'python_logger.py'} --path={path}"


def copied_steps(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [each["step"] for each in map(json.loads, lines) if each["event"] == "step"]


def stop_and_compare(run, tmp_path, copy):
    run.ctl("stop")
    run.end(75)
    steps = run.last_step() + 3
    assert_same_run(run.run(f"run.steps={steps}"), Run(tmp_path, "unbroken", run__steps=steps, **STEADY).run())
    assert copied_steps(copy)[-4:] == list(range(steps - 3, steps + 1)), "the resumed run must have the logger too"


def test_a_logger_joins_while_all_others_go_on(tmp_path):
    run, copy = Run(tmp_path, **STEADY, **ENDLESS).start().wait_for_step(5), tmp_path / "copy"
    before = run.pids()
    run.ctl("pause")
    refused("ctl", run.folder, "add", "logger", copier(copy), naming=["already has a stage `logger`"])
    refused("ctl", run.folder, "add", "../x", copier(copy), naming=["cannot name a stage"])
    refused("ctl", run.folder, "add", "more", "gradpipe-averager", naming=["only a logger"])
    refused("ctl", run.folder, "add", "more", "gradpipe-logger", naming=["metrics.jsonl"])
    dies = f'f() {{ case "$1" in --describe|--check) {copier(copy)} "$1";; *) echo no luck >&2; exit 1;; esac; }}; f'
    assert "no luck" in run.ctl("add", "copy", dies, code=1) and run.pids() == before
    step = int(run.ctl("add", "copy", copier(copy)).removeprefix("added at step "))
    run.ctl("continue")
    wait_until(lambda: len(copied_steps(copy)) > 5, "its records")
    run.ctl("save")
    steps, after = copied_steps(copy), run.pids()
    assert steps == list(range(step + 1, step + 1 + len(steps)))
    assert after.pop("copy") and after == before and "* -> copy" in (run.folder / "run.pipe").read_text()
    (added,) = run.records("swap")
    assert (added["stage"], added["step"], added["added"], added["in_place"]) == ("copy", step, True, True)
    os.kill(run.pids()["copy"], signal.SIGKILL)
    wait_until(lambda: len(run.records("start")) == 2, "the rollback")
    run.wait_for_step(run.last_step() + 3)
    stop_and_compare(run, tmp_path, copy)
    elsewhere = shutil.copytree(run.folder, tmp_path / "elsewhere")
    refused("run", run.manifest, f"run.dir={elsewhere}", naming=["swaps.json", "is a copy"])


@pytest.mark.long
@pytest.mark.parametrize("dials", [True, False])
def test_beside_stages_of_the_users(tmp_path, dials):
    """With the user's own logger, and perhaps a loader that cannot dial another."""
    loader = """f() { if [ "$1" = --describe ]; then gradpipe-loader "$1" | sed s/dials_added/x/; """
    loader += """else exec gradpipe-loader "$@"; fi; }; f"""
    own = {"logger__command": copier(tmp_path / "first"), "loader__command": None if dials else loader}
    run, copy = Run(tmp_path, **STEADY, **ENDLESS, **own).start().wait_for_step(5), tmp_path / "copy"
    assert "No such file" in run.ctl("add", "copy", copier(tmp_path / "nowhere/copy"), code=1)
    assert ("started again" not in run.ctl("add", "copy", copier(copy))) == dials
    run.ctl("add", "second", copier(tmp_path / "second"))
    wait_until(lambda: copied_steps(copy) and copied_steps(tmp_path / "second"), "their records")
    assert list(run.pids())[-3:] == ["copy", "second", "logger.record"] and not run.records("restart")
    os.kill(run.pids()["logger.record"], signal.SIGKILL)
    wait_until(lambda: run.records("restart"), "the restart")
    run.wait_for_step(run.last_step() + 3)
    stop_and_compare(run, tmp_path, copy)
