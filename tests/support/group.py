"""One run on several hosts: supervisors on loopback, or each in a network namespace of its own."""

import json
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from harness import GRADPIPE, PATIENCE_SECONDS, STORIES, TINY_LLAMA, Run, gradpipe, is_alive, wait_until, write_json

# A run that goes on until it is stopped, and whose steps do not depend on its length.
ENDLESS = {"run__steps": 1000000, "trainer__schedule": "constant", "checkpointer__every": 5}

held_ports = []  # conftest.py closes these after each test


def free_port():
    """It stays bound until the test ends, so that the kernel gives it to no other test and to no outgoing call. With
    SO_REUSEADDR on both sides a program can still listen there, and until one does, calls are refused."""
    holder = socket.socket()
    held_ports.append(holder)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def with_dropout(base):
    return write_json(base / "dropout/config.json", TINY_LLAMA | {"attention_dropout": 0.1})


def uneven(base, tune):
    """Five rows, so that shares are uneven and some are empty; and a clip that bites."""
    (base / "valid.txt").write_text(STORIES.read_text()[:150])
    settings = {"run__model": with_dropout(base), "loader__batch": 5, "loader__micro_batch": 1}
    settings |= {"loader__valid": base / "valid.txt", "trainer__tune": tune, "trainer__schedule": "constant"}
    return settings | {
        "trainer__optimizer": "sgd",
        "trainer__momentum": 0.9,
        "trainer__lr": 0.5,
        "trainer__clip": 0.005,
    }


def assert_same_maths(run, single):
    for field in ("loss", "grad_norm"):
        assert run.series(field) == pytest.approx(single.series(field), rel=1e-4)
    for field in ("step", "rows", "targets"):
        assert run.series(field) == single.series(field)
    evaluations = [[record["loss"] for record in each.records("eval")] for each in (run, single)]
    assert evaluations[0] == pytest.approx(evaluations[1], rel=1e-4) and len(evaluations[0]) == 2


class Group(Run):
    """`entries` has, by host, the command that enters its namespace."""

    def __init__(self, base, name="group", hosts=2, leader=None, entries=None, **settings):
        self.key, self.leader = base / f"{name}.key", leader or f"tcp://127.0.0.1:{free_port()}"
        gradpipe("keygen", self.key)
        usual = {"run__hosts": hosts, "run__leader": self.leader, "run__key": self.key}
        super().__init__(base, name, **usual | settings)
        self.count, self.entries, self.hosts = hosts, entries or [[]] * hosts, {}

    def launch(self, rank, *arguments, environment=None):
        with self.errors_path(rank).open("w") as errors:
            command = [*self.entries[rank], GRADPIPE, "run", self.manifest, *map(str, arguments)]
            self.hosts[rank] = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, env=environment)
        Run.started.append(self.hosts[rank])
        return self

    def start_host(self, rank, *overrides):
        return self.launch(rank, f"run.host_rank={rank}", *overrides)

    def start(self, *overrides):
        for rank in reversed(range(self.count)):
            self.start_host(rank, *overrides)
        return self

    def run(self, *overrides, code=0):
        self.start(*overrides).end(code)
        return self

    def errors_path(self, rank):
        return self.manifest.with_suffix(f".{rank}.errors")

    def errors(self, rank):
        return self.errors_path(rank).read_text()

    def end_host(self, rank, code):
        """Returns its last line."""
        assert self.hosts[rank].wait(PATIENCE_SECONDS) == code, [self.errors(each) for each in self.hosts]
        del self.hosts[rank]
        return "".join(self.errors(rank).splitlines()[-1:])

    def end(self, code):
        return [self.end_host(rank, code) for rank in sorted(self.hosts)]

    def kill_host(self, rank):
        self.hosts[rank].kill()
        self.end_host(rank, -signal.SIGKILL)

    def wait_for(self, condition, what):
        def reached():
            assert all(each.poll() is None for each in self.hosts.values()), [self.errors(each) for each in self.hosts]
            return condition()

        wait_until(reached, what)
        return self

    def wait_for_words(self, rank, words):
        return self.wait_for(lambda: words in self.errors(rank), words)

    def wait_for_generation(self, least):
        """Until it trains, and has saved."""

        def has_saved():
            events = [record["event"] for record in self.records()]
            return events.count("start") > least and "checkpoint" in events[::-1][: events[::-1].index("start")]

        return self.wait_for(has_saved, f"generation {least}")

    def pid(self, rank, stage):
        def find():
            status = json.loads(gradpipe("status", self.folder, "--json").stdout)
            stages = (status["hosts"][rank] if rank else status).get("stages", [])
            pids = [each["pid"] for each in stages if (each["name"], each["state"]) == (stage, "running")]
            return next(filter(is_alive, pids), None)

        return wait_until(find, f"{stage} on host {rank}")


def assert_stopped_as_undisturbed(run, undisturbed):
    """`undisturbed` has yet to run."""
    stopped = run.records()[-1]
    assert stopped["event"] == "stopped" and run.checkpoints()[-1] == stopped["step"]
    undisturbed.run(f"run.steps={stopped['step']}", "checkpointer.every=never")
    assert stopped["weights_hash"] == undisturbed.weights_hash()
    assert run.series("loss") == undisturbed.series("loss")


@contextmanager
def namespace():
    """A network namespace with only its loopback, which goes with this process. Gives its holder's id."""
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here: that takes root and iproute2")
    command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"up\n"
        yield holder.pid


def entry(holder):
    return ["nsenter", f"--net=/proc/{holder}/ns/net"]


def ip(holder, *commands):
    done = subprocess.run([*entry(holder), "ip", "-batch", "-"], input="\n".join(commands), text=True)
    return done.returncode == 0


class Network:
    """Hosts at 10.0.0.1 and up, on a bridge that lies in a namespace too."""

    def __init__(self, count):
        self.stack = ExitStack()
        self.switch, *self.holders = (self.stack.enter_context(namespace()) for _ in range(count + 1))
        self.entries = [entry(holder) for holder in self.holders]

    def __enter__(self):
        if not ip(self.switch, "link add bridge0 up type bridge", "link add probe type veth"):
            self.stack.close()
            pytest.skip("this kernel has no bridge or veth")
        for rank, holder in enumerate(self.holders):
            assert ip(self.switch, f"link add port{rank} up master bridge0 type veth peer eth0 netns {holder}")
            assert ip(holder, f"address add 10.0.0.{rank + 1}/24 dev eth0", "link set eth0 up")
        return self

    def __exit__(self, *_):
        self.stack.close()

    def cut(self, rank):
        """Its packets vanish, and its own interface stays up."""
        assert ip(self.switch, f"link set port{rank} nomaster")

    def mend(self, rank):
        assert ip(self.switch, f"link set port{rank} master bridge0")
