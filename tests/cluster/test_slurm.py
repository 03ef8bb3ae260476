"""The shipped sbatch example on a real Slurm of two nodes, whose daemons live in a network namespace of their own."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from group import Group, entry, ip, namespace
from harness import BIN, PATIENCE_SECONDS, ROOT, assert_same_run, wait_until

SLURM = ROOT / "build/slurm"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
PluginDir={plugins}
PlugStackConfig={folder}/plugstack.conf
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=2
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""


class Cluster:
    def __init__(self, folder, holder):
        (plugins,) = SLURM.glob("usr/lib/*/slurm-wlm")
        text = CONFIGURATION.format(host=socket.gethostname().partition(".")[0], folder=folder, plugins=plugins)
        (folder / "slurm.conf").write_text(text)
        self.folder, self.entry, self.daemons = folder, entry(holder), []
        self.environment = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "PATH": f"{BIN}:{SLURM}/usr/bin:{SLURM}/usr/sbin:{os.environ['PATH']}",
        }

    def ask(self, *command):
        done = subprocess.run(
            [*self.entry, *map(str, command)],
            env=self.environment,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def start_daemon(self, *command):
        command = [*self.entry, "setpriv", "--pdeathsig=KILL", *map(str, command)]
        self.daemons.append(subprocess.Popen(command, env=self.environment, stdout=subprocess.DEVNULL))

    def start(self):
        munge = self.folder / "munge"
        self.ask("mungekey", f"--keyfile={munge}.key")
        files = [f"--{kind}-file={munge}.{kind}" for kind in ("key", "pid", "log", "seed")]
        self.start_daemon("munged", "--foreground", "--force", f"--socket={munge}.socket", *files)
        wait_until(munge.with_suffix(".socket").exists, "munged")
        self.start_daemon("slurmctld-wlm", "-D")
        for node in ("n1", "n2"):
            self.start_daemon("slurmd-wlm", "-D", "-N", node, "-d", SLURM / "usr/sbin/slurmstepd-wlm")
        wait_until(lambda: self.ask("sinfo", "--noheader", "--format=%D %t") == "2 idle", "two idle nodes")

    def stop(self):
        try:
            self.ask("scancel", "--partition=all")
            wait_until(lambda: not self.ask("squeue", "--noheader"), "the jobs to end")
        finally:
            for daemon in reversed(self.daemons):
                daemon.terminate()
                daemon.wait()

    def job(self, number):
        return dict(word.partition("=")[::2] for word in self.ask("scontrol", "show", "job", number).split())


@pytest.fixture
def cluster():
    if not (SLURM / "unpacked").exists():
        pytest.skip("`make test-cluster` fetches Slurm")
    with namespace() as holder, tempfile.TemporaryDirectory(dir="/tmp") as folder:  # socket paths must be short
        assert ip(holder, "address add 127.0.0.2/8 dev lo")  # with 127.0.0.1 alone, getaddrinfo fails
        started = Cluster(Path(folder), holder)
        try:
            started.start()
            yield started
        finally:
            started.stop()


def test_the_example_saves_and_requeues_at_the_time_limit_and_on_preemption(tmp_path, cluster):
    keys = ["run.steps=60", "trainer.threads=1", "trainer.eval_every=never"]
    run, undisturbed = Group(tmp_path), Group(tmp_path, "undisturbed")
    job = cluster.ask(
        *("sbatch", "--parsable", f"--output={tmp_path}/job.out", ROOT / "examples/multi-host.sbatch"),
        *("multi-host", f"run.dir={run.folder}", *keys),
    )
    # What --signal sends before the time limit; and what a preemption does.
    for count, interruption in enumerate([("scancel", "--signal=TERM"), ("scontrol", "requeue")], 1):
        wait_until(lambda: len(run.records("step")) > max(run.checkpoints(), default=0), "a step")
        step = int(run.ctl("pause").split()[-1])
        assert [host["name"] for host in run.status()["hosts"]] == ["n1", "n2"]
        cluster.ask(*interruption, job)
        wait_until(lambda: cluster.job(job)["JobState"] == "PENDING", "the requeue")
        assert cluster.job(job)["Restarts"] == str(count) and run.checkpoints()[-1] == step
        assert (tmp_path / "job.out").read_text().count(f"stopped by a signal at step {step};") == 2
        cluster.ask("scontrol", "update", f"job={job}", "StartTime=now+5")  # at once, its credential is still revoked
    wait_until(lambda: cluster.job(job)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"), "the job's end")
    assert cluster.job(job)["JobState"] == "COMPLETED", (tmp_path / "job.out").read_text()
    assert [record["hosts"] for record in run.records("start")] == [2, 2, 2] and not run.records("restart")

    undisturbed.manifest.write_text((ROOT / "pipelines/multi-host.pipe").read_text())
    place = ["run.hosts=2", f"run.leader={undisturbed.leader}", f"run.key={undisturbed.key}"]
    assert_same_run(run, undisturbed.run(f"run.dir={undisturbed.folder}", *place, *keys))
