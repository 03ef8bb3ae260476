"""Kills and freezes a run's processes at random moments, and checks that it ends as an undisturbed run does.

`make chaos` runs this; tests/pipeline/test_recovery.py runs a short form. The seed decides the victims and the delays.
"""

import argparse
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from harness import Run, assert_same_run, is_alive, wait_until, write_json

STALL_SECONDS = 1
GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
DROPOUT = {"embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1}


def make_run(base, name, steps):
    return Run(
        base,
        name,
        run__model=write_json(base / "gpt2/config.json", {**GPT2, **DROPOUT}),
        run__steps=steps,
        run__stall_timeout=f"{STALL_SECONDS}s",
        run__max_restarts=1000,
        loader__split="99.8/0.2",
        loader__batch=6,
        trainer__replicas=2,
        trainer__eval_every=50,
        checkpointer__every=20,
    )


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
    pid = sorted(roles, key=roles.get)[int(draw.random() * len(roles))]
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


def torment(draw, run, unbroken, sockets, most):
    """Strikes until the run ends, or `most` times."""
    strikes = Counter()
    run.start()
    while strikes.total() < most:
        time.sleep(draw.expovariate(1 / draw.choice([0.02, 0.2])))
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strikes", type=int, default=250)
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    draw, strikes, runs = random.Random(arguments.seed), Counter(), 0
    base = Path(tempfile.mkdtemp(prefix="chaos-", dir="/tmp"))
    sockets = base / "sockets"
    sockets.mkdir()
    os.environ.update(TMPDIR=str(sockets), XDG_CACHE_HOME=str(base), CUDA_VISIBLE_DEVICES="")
    print(f"seed {arguments.seed}; a failure leaves its runs in {base}", flush=True)
    unbroken = make_run(base, "unbroken", arguments.steps).run()
    try:
        while strikes.total() < arguments.strikes:
            runs += 1
            strikes += torment(draw, make_run(base, f"run-{runs}", arguments.steps), unbroken, sockets, 25)
    finally:
        for process in Run.started:
            process.kill()
    for (kind, role), count in sorted(strikes.items()):
        print(f"{count:>5}  {kind} {role}")
    print(f"{strikes.total()} strikes in {runs} runs, which all ended with weights_hash {unbroken.weights_hash()}")
    shutil.rmtree(base)


if __name__ == "__main__":
    main()
