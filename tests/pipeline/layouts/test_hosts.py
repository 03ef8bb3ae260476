"""Several hosts: the same maths as one, refusals by name, and surviving the loss of any."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import msgpack
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from group import ENDLESS, Group, Network, assert_same_maths, assert_stopped_as_undisturbed, uneven, with_dropout
from harness import BIN, GRADPIPE, PATIENCE_SECONDS, PLAIN_LAYOUT, ROOT, STORIES, Run, gradpipe, refused, wait_until
from resnets import resnet_run, write_classes
from timeouts import growing_timeouts

LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("hosts", "layout", "tune"),
    [
        (3, "replicas=2", "full"),
        (2, "replicas=2 zero=3", "full"),
        (2, "replicas=2 tensor_parallel=2", "lora"),
        (2, "offload=all", "deep_prompt"),
        pytest.param(3, "replicas=2 zero=1 offload=optimizer", "full", marks=LONG),
        pytest.param(2, "replicas=2 zero=2 tensor_parallel=2 recompute=true", "full", marks=LONG),
        pytest.param(2, "replicas=3 zero=2", "deep_prompt", marks=LONG),
        pytest.param(7, "replicas=1", "lora", marks=LONG),
    ],
)
@pytest.mark.one_in(2)
def test_hosts_compute_what_one_process_does_and_either_resumes_the_other(tmp_path, hosts, layout, tune):
    settings = uneven(tmp_path, tune)
    keys = [f"trainer.{key}" for key in layout.split()]
    single, group = Run(tmp_path, **settings).run(), Group(tmp_path, hosts=hosts, **settings).run(*keys)
    assert_same_maths(group, single)
    assert min(single.series("grad_norm")) > 0.005 and group.records("start")[0]["hosts"] == hosts

    (
        group.run(*keys, f"run.dir={single.folder}", "run.steps=8"),
        single.run(*PLAIN_LAYOUT, f"run.dir={group.folder}", "run.steps=8"),
    )
    assert single.series("loss")[6:] == pytest.approx(group.series("loss")[6:], rel=1e-4)
    assert single.series("step") == list(range(1, 9))


@pytest.mark.parametrize("layout", ["trainer.zero=0", "trainer.zero=3 run.shard_across_hosts=true"])
def test_batch_norm_pools_its_statistics_over_hosts_as_over_replicas(tmp_path, layout):
    others = write_classes(tmp_path / "others", contrast=63)
    settings = {"loader__valid": others, "loader__batch": 7, "trainer__optimizer": "sgd"}
    single, group = resnet_run(tmp_path, **settings).run("trainer.replicas=2"), Group(tmp_path)
    place = ["run.hosts=2", f"run.leader={group.leader}", f"run.key={group.key}", f"run.dir={group.folder}"]
    group.manifest = single.manifest
    assert_same_maths(group.run(*place, *layout.split()), single)
    reports = [gradpipe("eval", each.folder, f"loader.valid={others}", "--json") for each in (group, single)]
    assert json.loads(reports[0].stdout)["loss"] == pytest.approx(json.loads(reports[1].stdout)["loss"], rel=1e-4)


def test_a_finished_run_ends_at_once_and_keeps_its_key_to_itself(tmp_path):
    group = Group(tmp_path, checkpointer__every="never").run()
    before = group.records()
    assert group.run().records() == before
    secret = group.key.read_bytes().strip()
    assert len(secret) == 40 and group.key.stat().st_mode & 0o777 == 0o600
    assert not [path for path in group.folder.rglob("*") if path.is_file() and secret in path.read_bytes()]
    assert "host_rank" not in (group.folder / "run.pipe").read_text()
    assert sorted(path.name for path in (group.folder / "hosts/1/logs").iterdir()) == [
        "averager.log",
        "loader.log",
        "trainer.0.log",
    ]


@pytest.mark.parametrize(
    ("override", "naming"),
    [
        ("run.model={dropout} run.tokenizer=bytes", ["run.model"]),
        ("loader.data={other}", ["loader.data"]),
        ("trainer.lr=0.5", ["trainer.lr", "0.5, not 0.01"]),
        ("trainer.replicas=2", ["trainer.replicas"]),
        ("run.steps=7", ["run.steps"]),
    ],
)
def test_a_host_that_disagrees_is_refused_by_name(tmp_path, override, naming):
    (tmp_path / "other.txt").write_text(STORIES.read_text().replace("the", "teh", 1))
    group = Group(tmp_path).start_host(0)
    group.start_host(1, *override.format(dropout=with_dropout(tmp_path), other=tmp_path / "other.txt").split())
    for line in group.end(2):
        assert all(word in line for word in ["host 1 (", "disagrees", *naming]), line
    assert not group.records("step")


def test_hosts_may_keep_the_same_data_elsewhere_and_differ_in_threads(tmp_path):
    shutil.copy(STORIES, tmp_path)
    group = Group(tmp_path).start_host(0)
    group.start_host(1, f"loader.data={tmp_path / STORIES.name}", "trainer.threads=2", "loader.micro_batch=1").end(0)
    assert group.series("loss") == pytest.approx(Run(tmp_path).run().series("loss"), rel=1e-4)


def test_settings_that_cannot_work_are_refused_before_anything_starts(tmp_path):
    group = Group(tmp_path, run__host_rank=0)
    (tmp_path / "open.key").write_bytes(group.key.read_bytes())
    (tmp_path / "open.key").chmod(0o644)
    old_averager = f"{GRADPIPE}-averager \"$@\" | sed 's/spans_hosts/other/'"
    (tmp_path / "averager.sh").write_text(old_averager)
    for override, naming in [
        ("run.host_rank=2", ["run.host_rank", "0 to 1"]),
        ("run.host_rank=", ["run.host_rank", "needed"]),
        ("run.leader=", ["run.leader", "needed"]),
        ("run.leader=127.0.0.1:5", ["run.leader", "tcp://HOST:PORT"]),
        ("run.leader=tcp://127.0.0.1:65536", ["run.leader", "tcp://HOST:PORT"]),
        ("run.key=", ["run.key", "keygen"]),
        (f"run.key={STORIES}", ["run.key", "not a key"]),
        (f"run.key={tmp_path / 'open.key'}", ["run.key", "chmod 600"]),
        ("run.hosts=", ["run.leader", "run.hosts"]),
        ("run.host_timeout=5", ["run.host_timeout", "time"]),
        (f"averager.command=sh {tmp_path / 'averager.sh'}", ["averager", "spans_hosts"]),
    ]:
        refused("run", group.manifest, override, naming=naming)
    assert not group.folder.exists()
    refused("keygen", group.key, naming=[group.key, "exists"])


def listening_port(pid):
    sockets = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    (address,) = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    assert address.startswith("0100007F:")
    return int(address.partition(":")[2], 16)


def call(context, endpoint, server_key, own_key, message):
    """Sends the message, and gives the socket and whether the handshake succeeded."""
    caller = context.socket(zmq.DEALER)
    if own_key:
        caller.curve_serverkey, caller.curve_secretkey = zmq.curve_public(server_key), own_key
        caller.curve_publickey = zmq.curve_public(own_key)
    failures = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_DISCONNECTED
    monitor = caller.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | failures)
    caller.connect(endpoint)
    with suppress(zmq.Again):  # it has been turned away already
        caller.send(msgpack.packb({"v": 1, "step": 0, **message}), zmq.DONTWAIT)
    assert monitor.poll(PATIENCE_SECONDS * 1000)
    admitted = recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
    caller.disable_monitor()
    monitor.close()
    return caller, admitted


def test_strangers_get_nothing_or_a_refusal_and_the_run_goes_on(tmp_path):
    group = Group(tmp_path, **ENDLESS).start().wait_for_generation(0)
    group.ctl("pause")
    key, context = group.key.read_bytes().strip(), zmq.Context()
    version = gradpipe("--version").stdout.split()[1]
    follow = {"type": "follow", "instance": "x", "name": "guest", "version": version, "rank": 1, "hosts": 2}
    endpoints = [group.leader, *(f"tcp://127.0.0.1:{listening_port(group.pid(rank, 'averager'))}" for rank in (0, 1))]
    try:
        # Even one who knows the public half.
        keys = (None, zmq.curve_keypair()[1])
        keyless = [call(context, endpoint, key, own, follow) for endpoint in endpoints for own in keys]
        for change, words in [
            ({"version": "0.0.1"}, "host 1 (guest) runs gradpipe 0.0.1"),
            ({"v": 2}, "protocol version 1"),
            ({"hosts": 3}, "run.hosts: it has 3, not 2"),
            ({"rank": 2}, "outside the ranks"),
        ]:
            caller, admitted = call(context, group.leader, key, key, follow | change)
            assert admitted and caller.poll(PATIENCE_SECONDS * 1000)
            assert words in msgpack.unpackb(caller.recv())["refusal"]
            group.wait_for_words(0, words)
        assert not any(admitted or caller.poll(0) for caller, admitted in keyless)
    finally:
        context.destroy(linger=0)
    refused("run", group.manifest, "run.host_rank=1", naming=["hosts/1", "in use"])
    twin = gradpipe("run", group.manifest, "run.host_rank=1", f"run.dir={tmp_path / 'elsewhere'}", code=2)
    assert "host 1 is already in the group" in twin.stderr
    group.ctl("stop"), group.end(75)
    assert not group.records("restart")


@LONG
def test_a_host_with_another_folder_or_key_says_what_to_check(tmp_path):
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            group = Group(folder, hosts=3, run__host_timeout=f"{seconds}s").start_host(0)
            gradpipe("keygen", folder / "other.key")
            group.start_host(1, f"run.dir={folder / 'elsewhere'}")
            group.start_host(2, f"run.key={folder / 'other.key'}", f"run.rejoin_timeout={2 * seconds}s")
            assert "share the run folder" in group.end_host(1, 2) and "run.key" in group.end_host(2, 1)
            group.wait_for_words(0, "waiting 10m00s for host 2 to join").hosts[0].terminate()
            group.end(75)


def test_any_host_steers_and_one_signal_stops_all(tmp_path):
    group = Group(tmp_path, **ENDLESS | {"checkpointer__every": "1h", "loader__split": "99/1"}).start()
    group.wait_for(lambda: group.records("step"), "a step")
    os.unlink(json.loads((group.folder / "status.json").read_text())["control"])  # as it looks from host 1
    step = int(group.ctl("pause").split()[-1])
    assert group.ctl("save") == f"saved at step {step}" and group.checkpoints() == [step]
    assert "validation loss" in group.ctl("eval")
    assert "several hosts" in group.ctl("swap", "logger", "gradpipe-logger", code=2)
    status = group.status()
    assert status["state"] == "paused" and [host["present"] for host in status["hosts"]] == [True, True]
    assert "host 1" in gradpipe("status", group.folder).stdout
    group.ctl("continue")
    group.wait_for(lambda: group.series("step")[-1] > step, "another step")
    os.kill(group.pid(1, "trainer.0"), signal.SIGUSR1)
    group.wait_for(lambda: group.checkpoints()[-1] > step, "a checkpoint")
    group.hosts[1].terminate()
    lines = group.end(75)
    assert len(set(lines)) == 1 and f"at step {group.checkpoints()[-1]};" in lines[0]
    assert [record["reason"] for record in group.records("checkpoint")].count("stop") == 1


def test_stages_and_the_leader_die_and_the_weights_are_the_same(tmp_path):
    settings = ENDLESS | {"run__model": with_dropout(tmp_path)}
    group = Group(tmp_path, **settings).start().wait_for_generation(0)
    os.kill(group.pid(1, "loader"), signal.SIGKILL)
    group.wait_for(lambda: group.records("restart"), "the record")
    for generation, (rank, stage) in enumerate([(1, "trainer.0"), (0, "averager")], 1):
        os.kill(group.pid(rank, stage), signal.SIGKILL)
        group.wait_for_generation(generation)
    group.kill_host(0)
    group.start_host(0).wait_for_generation(3)
    for host in group.hosts.values():
        host.terminate()
    group.end(75)
    assert "host 0 (" in group.errors(1) and "was restarted" in group.errors(1)
    assert [(each.get("host"), each["stage"], each["rollback"]) for each in group.records("restart")] == [
        (1, "loader", False),
        (1, "trainer.0", True),
        (None, "averager", True),
    ]
    assert_stopped_as_undisturbed(group, Group(tmp_path, "undisturbed", **settings))


@pytest.mark.parametrize("lost", [1, pytest.param(0, marks=LONG)])
def test_a_host_that_stays_away_is_named(tmp_path, lost):
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            group = Group(folder, **ENDLESS, run__host_timeout=f"{seconds}s").start_host(lost)
            group.wait_for((group.folder / ("hosts/1/lock" if lost else "leader.json")).exists, "its start")
            group.start_host(1 - lost, f"run.rejoin_timeout={2 * seconds}s").wait_for_generation(0)
            Run.abandoned.append(group.hosts[lost])
            group.kill_host(lost)
            (line,) = group.end(1)
            assert f"host {lost} (" in line and f"did not come back within {2 * seconds}" in line


def test_one_host_s_failure_and_warning_reach_all(tmp_path):
    group = Group(tmp_path).start_host(0).start_host(1, f"loader.data={tmp_path / 'absent.txt'}")
    leader, follower = group.end(2)
    assert "host 1 (" in leader and "absent.txt" in leader and "absent.txt" in follower

    (tmp_path / "long.jsonl").write_text((json.dumps({"input_ids": list(range(40))}) + "\n") * 8)
    group.run(f"loader.data={tmp_path / 'long.jsonl'}")
    (forwarded,) = [record for record in group.records("warning") if record.get("host") == 1]
    assert forwarded["stage"] == "loader" and forwarded["message"].startswith("host 1 (")


def test_three_hosts_on_a_network_survive_a_cut_and_a_restart(tmp_path):
    settings = ENDLESS | {"run__model": with_dropout(tmp_path), "loader__batch": 5}
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds), Network(3) as network:
            places = {"hosts": 3, "leader": "tcp://10.0.0.1:7000", "entries": network.entries}
            group = Group(folder, **places, **settings, run__host_timeout=f"{2 * seconds}s")
            group.start().wait_for_generation(0)
            network.cut(2)
            group.wait_for_words(0, "waiting 10m00s for it to come back").wait_for_words(1, "host 2 (")
            group.wait_for_words(2, "host 0 (")
            network.mend(2)
            group.wait_for_generation(1)
            network.cut(1)
            group.kill_host(1)
            network.mend(1)
            group.start_host(1).wait_for_generation(2).hosts[2].terminate()
            group.end(75)
            assert [record["host"] for record in group.records("restart")] == [2, 1]
    assert_stopped_as_undisturbed(group, Group(tmp_path, "undisturbed", hosts=3, **settings))
    single = Run(tmp_path, **settings).run("run.steps=10")
    assert group.series("loss")[:10] == pytest.approx(single.series("loss"), rel=1e-4)


def test_under_srun_nothing_needs_setting(tmp_path):
    unset = {"run__hosts": None, "run__leader": None, "run__key": None}
    with Network(2) as network:
        group = Group(tmp_path, entries=network.entries, **unset)
        for steps in (3, 6):  # the second start finds the first one's endpoint in the folder
            for rank in (1, 0):
                slurm = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": str(rank)}
                group.launch(rank, f"run.steps={steps}", environment=os.environ | slurm)
            group.end(0)
    assert [record["hosts"] for record in group.records("start")] == [2, 2]
    assert (group.folder / "hosts.key").stat().st_mode & 0o777 == 0o600

    batch_script = {"SLURM_PROCID": "0", "SLURM_NNODES": "2", "SLURM_NTASKS": "2"}
    alone = Run(tmp_path)
    gradpipe("run", alone.manifest, env=os.environ | batch_script)
    assert "hosts" not in alone.records("start")[0]


SRUN = """#!/bin/sh
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2
SLURM_PROCID=1 "$@" &
SLURM_PROCID=0 "$@"
first=$?
wait $!
second=$?
exit $((first > second ? first : second))
"""


def test_the_batch_script_is_requeued_after_a_signal_and_not_after_ctl_stop(tmp_path):
    """The job comes from a shell of `srun --pty`, whose variable it inherits."""
    for name, text in {"srun": SRUN, "scontrol": f'#!/bin/sh\necho "$@" >>{tmp_path}/asked\n'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    slurm = {"PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_PTY_PORT": "40000"}
    run = Group(tmp_path, run__hosts=None, **ENDLESS)
    command = ["sh", ROOT / "examples/multi-host.sbatch", run.manifest]
    for starts, code in enumerate([3, 75], 1):
        with subprocess.Popen(
            command, env=os.environ | slurm, stdout=subprocess.DEVNULL, start_new_session=True
        ) as job:
            try:
                wait_until(lambda starts=starts: len(run.records("start")) == starts or job.poll(), "the start")
                run.ctl("stop") if code == 3 else os.kill(run.status()["pid"], signal.SIGTERM)
                assert job.wait(PATIENCE_SECONDS) == code
            finally:
                if job.poll() is None:
                    os.killpg(job.pid, signal.SIGKILL)
        assert (tmp_path / "asked").exists() == (code == 75)
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    assert [record["hosts"] for record in run.records("start")] == [2, 2]


def test_a_command_in_a_shell_of_srun_runs_alone(tmp_path):
    slurm = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"}
    run, (screen, terminal) = Run(tmp_path, run__rejoin_timeout="1s"), os.openpty()
    command = ["setsid", "--ctty", "--wait", GRADPIPE, "run", run.manifest]
    subprocess.run(command, env=os.environ | slurm, stdin=terminal, capture_output=True, check=True)
    os.close(screen), os.close(terminal)
    assert "hosts" not in run.records("start")[0]


def test_the_shipped_manifest_runs(tmp_path):
    group = Group(tmp_path)
    group.manifest.write_text(gradpipe("new", "multi-host").stdout)
    joined = ["run.hosts=2", f"run.leader={group.leader}", f"run.key={group.key}", f"run.dir={group.folder}"]
    group.run(*joined, "run.steps=2", "loader.seq_len=16", "loader.split=", "trainer.threads=1")
    assert (group.series("step"), group.records("start")[0]["hosts"]) == ([1, 2], 2)
