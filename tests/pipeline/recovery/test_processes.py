"""The processes of a run: signals, the lock, what is left behind, and stages that are not ours."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import GRADPIPE, STAND_INS, TINY_LLAMA, Run, is_alive, refused, wait_until, write_json
from matrices import covering

ENDLESS = {"run__steps": 10_000_000}


def test_a_run_is_five_stages_joined_by_sockets_and_unnamed_shared_memory(tmp_path, socket_folder):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    status = wait_until(lambda: (seen := run.status())["step"] > 0 and seen, "a step in the status")
    assert status["state"] == "running" and {stage["state"] for stage in status["stages"]} == {"running"}
    pids = run.pids()
    assert sorted(pids) == ["averager", "checkpointer", "loader", "logger", "trainer.0"]
    for name, pid in pids.items():
        assert Path(f"/proc/{pid}/exe").resolve().name == f"gradpipe-{name.partition('.')[0]}"
        assert os.getpgid(pid) == pid
    segments = [
        line
        for line in Path(f"/proc/{pids['trainer.0']}/maps").read_text().splitlines()
        if line.split()[1].endswith("s")
    ]
    assert segments and all(line.endswith("(deleted)") for line in segments)
    (sockets,) = socket_folder.iterdir()
    assert sockets.stat().st_mode & 0o777 == 0o700 and all(path.is_socket() for path in sockets.iterdir())
    run.process.terminate()
    run.end(75)
    assert not any(map(is_alive, pids.values()))


@pytest.mark.parametrize(
    ("number", "target"), covering([signal.SIGINT, signal.SIGTERM], ["all", "supervisor", "trainer.1", "logger"])
)
def test_a_signal_to_any_process_stops_all_at_one_step(tmp_path, number, target):
    run = Run(tmp_path, trainer__replicas=2, **ENDLESS).start().wait_for_step(3)
    pids = {**run.pids(), "supervisor": run.process.pid}
    os.kill(run.process.pid, signal.SIGSTOP)  # so that none can end before all are signalled
    for pid in pids.values() if target == "all" else [pids[target]]:
        os.kill(pid, number)
    os.kill(run.process.pid, signal.SIGCONT)
    assert "the same command resumes" in run.end(75)
    assert run.checkpoints() == [run.series("step")[-1]] == [run.records("stopped")[0]["step"]]


def test_a_second_interrupt_stops_at_once(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    pids = run.pids()
    os.kill(pids["checkpointer"], signal.SIGSTOP)
    wait_until(lambda: run.process.send_signal(signal.SIGINT) or run.process.poll() is not None, "the end")
    assert "without saving" in run.end(1)
    assert not any(map(is_alive, pids.values()))


def test_sigusr1_saves_and_goes_on(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    run.process.send_signal(signal.SIGUSR1)
    (saved,) = wait_until(run.checkpoints, "a checkpoint")
    run.wait_for_step(saved + 10)
    assert run.checkpoints() == [saved]


def test_nothing_outlives_a_killed_supervisor(tmp_path):
    run = Run(tmp_path, logger__command="true && gradpipe-logger", **ENDLESS).start().wait_for_step(1)
    pids = run.pids().values()
    run.process.kill()
    run.end(-signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)), "the stages to go")
    assert {stage["state"] for stage in run.status()["stages"]} == {"exited"}
    run.run("run.steps=2")  # which also sweeps the old sockets


def test_a_second_run_on_one_folder_is_refused_and_one_beside_it_is_not(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    pids = run.pids()
    refused("run", run.manifest, naming=[run.folder, f"process {run.process.pid}"])
    Run(tmp_path, "beside").run()
    run.wait_for_step(run.series("step")[-1] + 5)
    assert run.pids() == pids


def test_it_runs_with_a_tiny_dev_shm(tmp_path):
    small = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=1m shm /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    model = write_json(tmp_path / "config.json", {**TINY_LLAMA, "vocab_size": 20000})
    run = Run(tmp_path, run__model=model, trainer__replicas=2, checkpointer__every=2)
    subprocess.run([*small, GRADPIPE, "run", run.manifest], check=True, capture_output=True)
    assert run.checkpoints() == [2, 4, 6]


def test_a_stage_that_crashes_fails_the_run_with_its_last_words(tmp_path):
    script = tmp_path / "stage.sh"
    script.write_text(
        'case $1 in --describe|--check) exec gradpipe-averager "$@";; esac\necho out of cheese >&2\nexit 3\n'
    )
    run = Run(tmp_path, averager__command=f"sh {script}").run(code=1)
    assert run.output.stderr == "gradpipe: averager exited with code 3: out of cheese\n"
    assert (run.folder / "logs/averager.log").read_text() == "out of cheese\n"


def test_a_stage_that_leaves_early_is_not_taken_for_the_end(tmp_path):
    script = tmp_path / "stage.sh"
    script.write_text('case $1 in --describe|--check) exec gradpipe-loader "$@";; esac\n')
    assert "loader exited with code 0" in Run(tmp_path, loader__command=f"sh {script}").run(code=1).output.stderr


def test_a_logger_in_python_gets_every_record(tmp_path):
    """python_logger.py follows docs/protocol.md and shares no code with ours."""
    copy = tmp_path / "copy.jsonl"
    command = f"{sys.executable} {STAND_INS / 'python_logger.py'}"
    run = Run(tmp_path, second__command=command, second__path=copy, checkpointer__every=2, trainer__replicas=2)
    with open(run.manifest, "a") as manifest:
        manifest.write("[wiring]\nloader -> trainer <-> averager\ntrainer -> checkpointer\n* -> logger\n* -> second\n")
    run.run()
    theirs = [json.loads(line) for line in copy.read_text().splitlines()]
    assert sorted(theirs, key=lambda record: record["time"]) == sorted(run.records(), key=lambda record: record["time"])
