"""Kills and freezes a run's processes at random moments, and checks that it ends as an undisturbed run does.

It does so to plain runs, to branches and adapters whose parent trains on, and to groups of hosts; the peers of a swarm
must agree again instead. `make chaos` runs this; tests/pipeline/recovery/test_recovery.py runs a short form.
The seed decides the victims and the delays.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from group import ENDLESS, Group, assert_stopped_as_undisturbed
from harness import GRADPIPE, Run, assert_same_run, is_alive, wait_until, write_json
from peers import DILOCO, SWARM, Swarm, meet

STALL_SECONDS = 1
ROLES = ["supervisor", "loader", "trainer", "trainer", "averager", "checkpointer", "logger"]
GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
DROPOUT = {"embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1}
HOST_LAYOUTS = [
    {"trainer__zero": zero, "run__shard_across_hosts": across}
    for zero, across in [(0, "false"), (2, "false"), (3, "true")]
]
STRIKES_A_RUN, PARENT_STEPS = 25, 20


def with_dropout(base):
    return write_json(base / "gpt2/config.json", GPT2 | DROPOUT)


def make_run(base, name, steps, **settings):
    usual = {
        "run__model": with_dropout(base),
        "run__steps": steps,
        "run__stall_timeout": f"{STALL_SECONDS}s",
        "run__max_restarts": 1000,
        "loader__split": "99.8/0.2",
        "loader__batch": 6,
        "trainer__replicas": 2,
        "trainer__eval_every": 50,
        "checkpointer__every": 20,
    }
    return Run(base, name, **usual | settings)


def processes_of(folder):
    """Whatever is alive with this TMPDIR, by id. Unlike a status file, this cannot be stale."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"TMPDIR={folder}".encode() in (entry / "environ").read_bytes().split(b"\0"):
                found[int(entry.name)] = (entry / "cmdline").read_text().split("\0")
    return {pid: words for pid, words in found.items() if is_alive(pid) and "gradpipe" in Path(words[0]).name}


def pick_victim(draw, sockets, supervisor):
    """Its role, and a descriptor that cannot come to mean another process."""
    roles = {supervisor: "supervisor"}
    for pid, words in processes_of(sockets).items():
        if Path(words[0]).name.startswith("gradpipe-") and not {"--describe", "--check"} & set(words):
            roles[pid] = Path(words[0]).name.removeprefix("gradpipe-")
    role, which = draw.choice(ROLES), draw.random()
    if not (pids := sorted(pid for pid in roles if roles[pid] == role)):
        raise ProcessLookupError
    pid = pids[int(which * len(pids))]
    handle = os.pidfd_open(pid)
    if pid in processes_of(sockets):
        return roles[pid], handle
    os.close(handle)
    raise ProcessLookupError


def strike(draw, run, sockets):
    """Returns what it did, and to whom."""
    role, victim = pick_victim(draw, sockets, run.process.pid)
    kind = draw.choices(["kill", "freeze", "short freeze"], [6, 2, 1])[0]
    try:
        signal.pidfd_send_signal(victim, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        if kind == "short freeze" or (kind, role) == ("freeze", "supervisor"):
            time.sleep(STALL_SECONDS * (1.5 if kind == "freeze" else draw.random() / 4))
            signal.pidfd_send_signal(victim, signal.SIGCONT)
    finally:
        os.close(victim)
    if (kind, role) == ("kill", "supervisor"):
        run.process.communicate()
        wait_until(lambda: not processes_of(sockets), "the stages to follow their supervisor")
        run.start()
    elif kind == "freeze" and draw.random() < 0.7:  # or else the next strike comes while it is frozen
        time.sleep(STALL_SECONDS)
    return kind, role


def await_a_record(run):
    def size():
        return (run.folder / "metrics.jsonl").stat().st_size if (run.folder / "metrics.jsonl").exists() else 0

    before = size()
    wait_until(lambda: size() != before or run.process.poll() is not None, "the run to go on")


def torment(draw, run, unbroken, sockets, most, once_begun=None):
    """Strikes until the run ends, or `most` times."""
    strikes = Counter()
    run.start()
    if once_begun:
        wait_until(lambda: run.records("start"), "the run to begin")
        once_begun()
    while strikes.total() < most:
        if draw.random() < 0.6:  # or else it would be starting for most of the strikes
            await_a_record(run)
        time.sleep(draw.expovariate(1 / draw.choice([0.01, 0.1])))
        if run.process.poll() is not None:
            break
        with suppress(ProcessLookupError):
            strikes[strike(draw, run, sockets)] += 1
    run.end(0)
    assert_same_run(run, unbroken)
    assert len(run.records("done")) == 1
    assert not processes_of(sockets), "a process is left"
    assert not list(Path(sockets).glob("gradpipe-*")), "a socket is left"
    assert not list(Path("/dev/shm").glob(f"gradpipe-{run.process.pid}")), "a segment is left"
    assert not [path for path in run.folder.rglob("*") if path.name.endswith((".draft", ".tmp"))], "a draft is left"
    return strikes


def torment_plain(draw, base, sockets, most, steps):
    return torment(draw, make_run(base, "run", steps), make_run(base, "unbroken", steps).run(), sockets, most)


def torment_child(draw, base, sockets, most, steps, key, **settings):
    """A run that names a parent under `key`. The parent trains on, and prunes what the child began with."""
    parent = Run(base, "parent", run__model=with_dropout(base), checkpointer__keep=1, **ENDLESS)
    parent.run(f"run.steps={PARENT_STEPS}")
    # Without validation, which saves at each best, many strikes come before the child's first checkpoint.
    settings |= {key: parent.folder, "loader__split": None, "trainer__eval_every": None, "checkpointer__every": 200}
    unbroken = make_run(base, "unbroken", steps, **settings).run()

    def train_on():
        command, apart = [GRADPIPE, "run", parent.manifest], os.environ | {"TMPDIR": str(sockets.parent)}
        parent.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=apart)
        Run.started.append(parent.process)

    strikes = torment(draw, make_run(base, "run", steps, **settings), unbroken, sockets, most, train_on)
    wait_until(lambda: PARENT_STEPS not in parent.checkpoints(), "the parent to prune")
    parent.process.terminate()
    parent.process.wait()
    return strikes


def torment_branch(*arguments):
    return torment_child(*arguments, "run__from", trainer__lr=0.003)


def torment_adapter(*arguments):
    return torment_child(*arguments, "run__model", trainer__tune="lora", trainer__lora_dropout=0.1)


def strike_one_of_many(draw, sockets, supervisor, start_again):
    """`supervisor` is one of several, and the victim any of their stages or that supervisor."""
    role, victim = pick_victim(draw, sockets, supervisor.pid)
    kind = "freeze" if draw.random() < 0.3 else "kill"
    try:
        signal.pidfd_send_signal(victim, signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)
        if kind == "freeze":  # for about as long as the timeouts
            time.sleep(draw.uniform(0, 2.5))
            signal.pidfd_send_signal(victim, signal.SIGCONT)
    finally:
        os.close(victim)
    if (kind, role) == ("kill", "supervisor"):
        assert supervisor.wait() == -signal.SIGKILL
        start_again()
    return kind, role


def await_progress(run, steps):
    goal = len(run.records("step")) + steps
    run.wait_for(lambda: len(run.records("step")) >= goal, "more steps")


def strike_many(draw, watched, most, strike_once):
    strikes = Counter()
    while strikes.total() < most:
        if draw.random() < 0.6:  # or else it would be starting for most of the strikes
            await_progress(watched, 3)
        time.sleep(draw.expovariate(1 / draw.choice([0.01, 0.1])))
        with suppress(ProcessLookupError):
            strikes[strike_once()] += 1
    return strikes


def torment_hosts(draw, base, sockets, most, layout):
    settings = ENDLESS | layout | {"run__model": with_dropout(base), "trainer__replicas": 2}
    settings |= {"run__stall_timeout": "2s", "run__host_timeout": "1s", "run__max_restarts": 1000}
    group = Group(base, hosts=3, **settings).start().wait_for_generation(0)

    def strike_once():
        rank = draw.randrange(group.count)
        return strike_one_of_many(draw, sockets, group.hosts[rank], lambda: group.start_host(rank))

    strikes = strike_many(draw, group, most, strike_once)
    await_progress(group, 30)
    group.hosts[1].terminate()
    group.end(75)
    assert not list(group.folder.glob(".step-*"))
    assert_stopped_as_undisturbed(group, Group(base, "undisturbed", hosts=3, **settings))
    return strikes


def torment_swarm(draw, base, sockets, most, mode):
    """Which rows make a step depends on timing, so there is no undisturbed run to compare with."""
    settings = {"run__model": with_dropout(base), "run__stall_timeout": "2s", "run__max_restarts": 1000}
    swarm = Swarm(base, **ENDLESS | mode | settings | {"checkpointer__every": 60, "averager__peer_timeout": "2s"})
    peers = [swarm.add(listens=number < 2).start() for number in range(3)]
    before = meet(*peers)

    def strike_once():
        peer = draw.choice(peers)
        return strike_one_of_many(draw, sockets, peer.process, peer.start)

    strikes = strike_many(draw, peers[0], most, strike_once)
    assert meet(*peers) > before
    for peer in peers:
        assert "another experiment" not in peer.log()
        peer.process.terminate()
        peer.end(75)
    return strikes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strikes", type=int, help="of each kind; 250 for plain runs, and 75 for the others")
    parser.add_argument("--steps", type=int, default=600)
    kinds = {
        "plain": (torment_plain, lambda: arguments.steps),
        "branch": (torment_branch, lambda: arguments.steps),
        "adapter": (torment_adapter, lambda: arguments.steps),
        "hosts": (torment_hosts, lambda: HOST_LAYOUTS[(arguments.seed + runs) % len(HOST_LAYOUTS)]),
        "swarm": (torment_swarm, lambda: [SWARM, DILOCO][(arguments.seed + runs) % 2]),
    }
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=list(kinds))
    arguments = parser.parse_args()
    draw, base = random.Random(arguments.seed), Path(tempfile.mkdtemp(prefix="chaos-", dir="/tmp"))
    os.environ.update(XDG_CACHE_HOME=str(base), CUDA_VISIBLE_DEVICES="")
    print(f"seed {arguments.seed}; a failure leaves its runs in {base}", flush=True)
    try:
        for kind in arguments.kinds:
            (torment_one, variant), strikes, runs = kinds[kind], Counter(), 0
            wanted = arguments.strikes or (250 if kind == "plain" else 75)
            while strikes.total() < wanted:
                sockets = base / f"{kind}-{runs}/sockets"
                sockets.mkdir(parents=True)
                os.environ["TMPDIR"] = str(sockets)
                strikes += torment_one(draw, sockets.parent, sockets, min(wanted, STRIKES_A_RUN), variant())
                runs += 1
            for (what, role), count in sorted(strikes.items()):
                print(f"{count:>5}  {what} {role}")
            print(f"{kind}: {strikes.total()} strikes in {runs} runs, which all ended as they should", flush=True)
    finally:
        for process in Run.started:
            process.kill()
    shutil.rmtree(base)


if __name__ == "__main__":
    main()
