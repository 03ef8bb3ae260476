"""Deaths and freezes: what restarts in place, what rolls back, and when the supervisor gives up."""

import json
import os
import random
import signal
import sys
import time

import pytest

import chaos
from harness import STAND_INS, TINY_LLAMA, Run, assert_same_run, is_alive, wait_until, write_json
from servers import wait_for
from timeouts import growing_timeouts

SETTINGS = {
    "run__steps": 10_000_000,
    "trainer__schedule": "constant",
    "loader__split": "99.8/0.2",
    "trainer__replicas": 2,
    "trainer__eval_every": 40,
    "checkpointer__every": 25,
    "checkpointer__keep": "all",
}
ENDLESS = {"run__steps": 10_000_000}
EARLIER_LOGGER = f"{sys.executable} {STAND_INS / 'python_logger.py'}"
SECOND_LOGGER = "[wiring]\nloader -> trainer <-> averager\ntrainer -> checkpointer\n* -> logger\n* -> second\n"


SPY = """
import msgpack, socket, struct
line = socket.socket(fileno=3)
(size,) = struct.unpack("<I", line.recv(4, socket.MSG_PEEK | socket.MSG_WAITALL))
hello = msgpack.unpackb(line.recv(4 + size, socket.MSG_PEEK | socket.MSG_WAITALL)[4:])
print(list(hello["kept"]), file=open("{seen}", "a"))
"""


def recover(run, victim):
    """Stops the run once it has saved and evaluated again. Returns the record of the victim's restart."""
    restart = wait_for(run, lambda: [each for each in run.records("restart") if each["stage"] == victim], victim)[0]
    run.wait_for_step(restart["step"] + 45).ctl("stop")
    run.end(75)
    return restart


def assert_same_checkpoints(run, unbroken):
    """A stop saves, and a rollback may. A checkpoint that was saved only as the best goes when a better one comes."""
    reasons = {each["step"]: each["reason"] for each in run.records("checkpoint")}
    starts = [each["step"] for each in run.records("start") if reasons.get(each["step"]) != "best"]
    assert set(run.checkpoints()) == {*unbroken.checkpoints(), *starts} - {0}


def assert_ends_as_unbroken(run, tmp_path):
    keys = [f"run.steps={run.last_step() + 1}", "run.stall_timeout=5m"]
    unbroken = Run(tmp_path, "unbroken", **SETTINGS).run(*keys)
    assert_same_run(run.run(*keys), unbroken)
    assert_same_checkpoints(run, unbroken)


def strike(run, name, number=signal.SIGKILL):
    stages = json.loads((run.folder / "status.json").read_text())["stages"]  # quicker than `gradpipe status`
    (pid,) = (stage["pid"] for stage in stages if stage["name"] == name)
    os.killpg(pid, number)  # or a command would go on behind its shell
    return pid


def wrapper(tmp_path, stage, body):
    """A command that answers for the stage, and then runs `body`."""
    script = tmp_path / f"{stage}.sh"
    script.write_text(f'case $1 in --describe|--check) exec gradpipe-{stage} "$@";; esac\n{body}\n')
    return f"sh {script}"


@pytest.mark.parametrize("victim", ["loader", "averager", "checkpointer", "logger"])
def test_a_stage_restarts_in_place_and_no_step_or_record_is_lost(tmp_path, victim):
    run = Run(tmp_path, **SETTINGS).start().wait_for_step(25)
    strike(run, victim)
    restart = recover(run, victim)
    assert run.records("restart") == [restart] and not restart["rollback"] and "signal 9" in restart["cause"]
    assert len(run.records("start")) == 1
    # A run that was slow to stop has validated twice, and dropped the checkpoint that it kept only as the best.
    kept, saves = run.checkpoints(), run.records("checkpoint")
    assert [each["step"] for each in saves if each["reason"] != "best" or each["step"] in kept] == kept
    assert {stage["name"]: stage["restarts"] for stage in run.status()["stages"]}[victim] == 1
    assert_ends_as_unbroken(run, tmp_path)


@pytest.mark.parametrize("victim", ["trainer.0", "trainer.1"])
def test_trainers_go_back_together(tmp_path, victim):
    run = Run(tmp_path, **SETTINGS).start()
    wait_until(run.checkpoints, "a checkpoint")
    strike(run, victim)
    recover(run, victim)
    assert [(each["stage"], each["rollback"]) for each in run.records("restart")] == [(victim, True)]
    bests = [each["step"] for each in run.records("checkpoint") if each["reason"] == "best"]
    assert run.records("start")[1]["step"] in run.checkpoints() + bests
    assert_ends_as_unbroken(run, tmp_path)


def test_a_rollback_passes_over_a_damaged_checkpoint(tmp_path):
    run = Run(tmp_path, **ENDLESS).start().wait_for_step(1)
    run.ctl("save")
    run.wait_for_step(run.checkpoints()[0] + 1).ctl("pause")
    run.ctl("save")
    older, newer = run.checkpoints()
    os.truncate(run.checkpoint(newer) / "model.safetensors", 100)
    strike(run, "trainer.0")
    wait_until(lambda: len(run.records("start")) == 2 and run.records("warning"), "the rollback")
    assert run.records("start")[1]["step"] == older and f"step-{newer:06}" in run.records("warning")[0]["message"]
    wait_until(lambda: len(run.records("pause")) == 2, "the pause to hold again")
    assert run.records("pause")[1]["step"] == older


@pytest.mark.parametrize("victim", ["loader", "trainer.1", "averager", "checkpointer", "logger"])
@pytest.mark.one_in(2)
def test_a_frozen_stage_is_found_and_replaced(tmp_path, victim):
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            run = Run(folder, run__stall_timeout=f"{seconds}s", **SETTINGS).start().wait_for_step(25)
            frozen = strike(run, victim, signal.SIGSTOP)
            wait_for(run, lambda run=run: run.records("restart"), "a restart")
            assert run.records("restart")[0]["cause"].startswith(f"{victim} showed no sign of life for ")
            recover(run, victim)
    assert not is_alive(frozen)
    assert_ends_as_unbroken(run, tmp_path)


def test_a_stopped_supervisor_takes_nobody_for_frozen(tmp_path):
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            run = Run(folder, run__stall_timeout=f"{seconds}s", **ENDLESS).start().wait_for_step(1)
            pids = [run.process.pid, *run.pids().values()]
            for number in (signal.SIGSTOP, signal.SIGCONT):
                for pid in pids:
                    os.kill(pid, number)
                time.sleep(1.5 * seconds * (number == signal.SIGSTOP))
            run.ctl("save")
            assert not run.records("restart")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.one_in(2)
def test_a_stage_that_knows_nothing_of_recovery_is_recovered_by_a_rollback(tmp_path, number):
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            second = {"second__command": EARLIER_LOGGER, "second__path": folder / "copy"}
            run = Run(folder, run__stall_timeout=f"{2 * seconds}s", **second, **SETTINGS)
            run.manifest.write_text(run.manifest.read_text() + SECOND_LOGGER)
            strike(run.start().wait_for_step(25), "second", number)
            wait_for(run, lambda run=run: run.records("restart"), "a restart")
            assert run.records("restart")[0]["stage"] == "second" and recover(run, "second")["rollback"]
    assert_ends_as_unbroken(run, tmp_path)


def test_a_silent_stage_that_holds_all_up_is_found(tmp_path):
    command = tmp_path / "second.sh"
    command.write_text(f'case $1 in --describe|--check) exec {EARLIER_LOGGER} "$@";; esac\nsleep 1000\n')
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            run = Run(folder, second__command=f"sh {command}", run__stall_timeout=f"{seconds}s", run__max_restarts=0)
            run.manifest.write_text(run.manifest.read_text() + SECOND_LOGGER)
            assert f"second held up the run without a sign of work for {seconds}" in run.run(code=1).output.stderr


def test_a_step_longer_than_the_timeout_is_no_freeze(tmp_path):
    """The step would take many minutes."""
    model = write_json(tmp_path / "config.json", {**TINY_LLAMA, "hidden_size": 64, "num_hidden_layers": 8})
    settings = {"run__model": model, "run__max_restarts": 0, "trainer__kernels": "ref", "loader__data": "synthetic"}
    settings |= {"loader__seq_len": 64, "loader__micro_batch": 1, "loader__batch": 10_000, "loader__rows": 10_000}
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            run = Run(folder, run__stall_timeout=f"{seconds}s", **settings).start()
            wait_for(run, lambda run=run: run.records("start"), "the start")
            time.sleep(2 * seconds)
            assert run.status()["state"] == "running" and run.process.poll() is None and not run.last_step()


def test_the_terminal_and_the_status_say_who_is_waited_for(tmp_path):
    run = Run(tmp_path, run__stall_timeout="1h", **ENDLESS).start().wait_for_step(1)
    loader = strike(run, "loader", signal.SIGSTOP)
    wait_until(lambda: ("waiting", "loader") in [(s["state"], s["waits_for"]) for s in run.status()["stages"]], "it")
    assert "trainer.0 has been waiting" in (line := run.process.stderr.readline()) and "for loader" in line
    os.kill(loader, signal.SIGCONT)
    run.ctl("stop")
    assert not run.records("restart")


def test_a_stage_that_keeps_crashing_ends_the_run_with_its_own_words(tmp_path):
    body = f'[ -e {tmp_path}/broken ] || exec gradpipe-loader "$@"\necho Traceback: >&2\necho no cheese >&2\nexit 1'
    run = Run(tmp_path, loader__command=wrapper(tmp_path, "loader", body), run__max_restarts=2, **ENDLESS).start()
    run.wait_for_step(1).ctl("pause")
    (tmp_path / "broken").touch()
    strike(run, "loader")
    lines = run.end(1).splitlines()
    assert lines[-3:-1] == ["Traceback:", "no cheese"]
    assert "gave up after 2 restarts" in lines[-1] and lines[-1].endswith("loader exited with code 1: no cheese")
    assert [each["count"] for each in run.records("restart")] == [1, 2]


def test_progress_refills_the_budget(tmp_path):
    run = Run(tmp_path, run__max_restarts=1, **ENDLESS).start().wait_for_step(1)
    for count in range(1, 4):
        strike(run, "loader")
        wait_until(lambda count=count: len(run.records("restart")) == count, "the restart")
        run.wait_for_step(run.series("step")[-1] + 10).ctl("save")
        wait_until(lambda: all(map(is_alive, run.pids().values())), "the status")


def test_data_that_changed_under_a_run_is_not_trained_on(tmp_path):
    data = tmp_path / "text.txt"
    data.write_text("one two three four " * 100)
    run = Run(tmp_path, loader__data=data, **ENDLESS).start().wait_for_step(1)
    data.write_text("five six seven eight " * 100)
    strike(run, "loader")
    assert "loader.data" in run.end(2)


def test_a_run_killed_as_it_finishes_is_finished_by_the_same_command(tmp_path):
    run = Run(tmp_path, checkpointer__every="never").run()
    expected = run.weights_hash()
    write_json(run.folder / "status.json", {"state": "running", "step": 6, "stages": []})
    assert run.run().weights_hash() == expected and len(run.records("done")) == 1


@pytest.mark.parametrize("stopped", [False, True])
def test_a_wrapped_stage_that_ignores_its_lifeline_dies_with_the_supervisor(tmp_path, stopped):
    body = f'(trap "" HUP; exec sleep 1000) &\necho $! >{tmp_path}/pid\ngradpipe-logger "$@"'
    run = Run(tmp_path, logger__command=wrapper(tmp_path, "logger", body), **ENDLESS).start().wait_for_step(1)
    sleeper = int((tmp_path / "pid").read_text())
    if stopped:
        os.kill(sleeper, signal.SIGSTOP)
    run.process.kill()
    wait_until(lambda: not is_alive(sleeper), "the wrapped process to go")
    run.end(-signal.SIGKILL)
    run.run("run.steps=1", "logger.command=")


def test_a_signal_to_every_process_spares_a_wrapper(tmp_path):
    run = Run(tmp_path, trainer__command=wrapper(tmp_path, "trainer", 'gradpipe-trainer "$@"\nexit'), **ENDLESS)
    for pid in run.start().wait_for_step(1).pids().values():
        os.killpg(pid, signal.SIGUSR1)
    os.killpg(run.pids()["trainer.0"], signal.SIGTERM)
    run.end(75)
    assert not run.records("restart") and run.checkpoints()[-1] == run.records("stopped")[0]["step"]


@pytest.mark.parametrize("seed", [1, 2])
def test_chaos(tmp_path, socket_folder, seed):
    """A run that has ended before the first strike is followed by a longer one."""
    assert any(
        chaos.torment_plain(random.Random(seed), tmp_path / str(steps), socket_folder, 12, steps)
        for steps in (400, 4000, 40_000)
    )


def test_an_averager_is_not_handed_an_answer_from_before_a_rollback(tmp_path):
    """Rounds count from 0 again, so it would be given out for one of the new steps."""
    script, seen = tmp_path / "spy.py", tmp_path / "hellos"
    script.write_text(SPY.format(seen=seen))
    command = wrapper(tmp_path, "averager", f'{sys.executable} {script}\nexec gradpipe-averager "$@"')
    run = Run(tmp_path, averager__command=command, trainer__replicas=2, **ENDLESS).start().wait_for_step(5)
    for count, victim in enumerate(["averager", "trainer.0"], 2):
        strike(run, victim)
        wait_until(lambda count=count: len(seen.read_text().splitlines()) == count, "the next averager")
        run.ctl("save")
    assert seen.read_text().splitlines() == ["[]", "['answer']", "[]"]


def test_a_stop_in_a_rollback_does_not_claim_to_have_saved(tmp_path):
    body = f'while [ -e {tmp_path}/held ]; do sleep 0.1; done\nexec gradpipe-loader "$@"'
    run = Run(tmp_path, loader__command=wrapper(tmp_path, "loader", body), **ENDLESS).start().wait_for_step(5)
    (tmp_path / "held").touch()
    strike(run, "trainer.0")
    wait_until(lambda: run.status()["restarts"], "the rollback")
    run.process.terminate()
    assert "without saving" in run.end(75) and run.status()["state"] == "stopped"
