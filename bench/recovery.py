"""What surviving costs: restarts, checkpoints and resuming. docs/performance.md explains the method."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import corpus
from contestant import Contestant, Record

HERE = Path(__file__).resolve().parent
REPEATS = 5
CORPUS_BYTES = 100 << 20

Starter = Callable[..., Contestant]  # takes overrides for the manifest `pretrain`


def stages(run: Contestant) -> dict[str, Record]:
    return {each["name"]: each for each in json.loads(run.path.with_name("status.json").read_text())["stages"]}


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.002)


def restart_seconds(run: Contestant, name: str) -> float:
    """From the kill until its successor has been told to go."""
    old, start = stages(run)[name]["pid"], time.perf_counter()
    os.kill(old, signal.SIGKILL)
    wait_until(lambda: (new := stages(run).get(name)) and new["pid"] != old and new["state"] == "running")
    return time.perf_counter() - start


def report_restarts(start: Starter) -> None:
    print(f"\n{'restart, the demo with two replicas':<38}median    worst")
    with closing(start("run.steps=1000000", "trainer.replicas=2", "checkpointer.every=1s")) as run:
        wait_until(lambda: run.records("checkpoint"))
        for name in ("loader", "averager", "checkpointer", "logger", "trainer.1"):
            times = []
            for _ in range(REPEATS):
                times.append(restart_seconds(run, name))
                time.sleep(1.5)
            print(f"  {name:<33}{statistics.median(times):>7.3f} s{max(times):>7.3f} s", flush=True)


def background_seconds(run: Contestant) -> float:
    """The processor time of the checkpointer, and of the trainer's threads other than its workers."""
    pids = {name: each["pid"] for name, each in stages(run).items()}
    threads = [*Path(f"/proc/{pids['checkpointer']}/task").iterdir()]
    threads += [t for t in Path(f"/proc/{pids['trainer.0']}/task").iterdir() if "snap" in (t / "comm").read_text()]
    ticks = [(thread / "stat").read_text().rpartition(")")[2].split()[11:13] for thread in threads]
    return sum(int(user) + int(system) for user, system in ticks) / os.sysconf("SC_CLK_TCK")


def report_checkpoints(start: Starter, scratch: Path, overrides: list[str], config: Path) -> None:
    with closing(start(*overrides, "checkpointer.every=3", "checkpointer.keep=1")) as run:
        while len(run.records()) < 3 * REPEATS + 2 or len(run.records("checkpoint")) < REPEATS:
            time.sleep(0.25)
        processor, steps = background_seconds(run) / REPEATS, run.records()[3 : 3 * REPEATS + 2]
        size = run.records("checkpoint")[0]["bytes"]
    shutil.rmtree(run.path.parent / "checkpoints")
    after = [step for step in steps if step["step"] % 3 == 1]
    holds = [step["wait_seconds"]["checkpointer"] for step in after]
    undisturbed = statistics.median(step["step_seconds"] for step in steps if step["step"] % 3 == 0)
    slowed = statistics.median(step["step_seconds"] for step in after) - undisturbed
    command = [sys.executable, str(HERE / "torch_save.py"), str(config), str(scratch / "saves"), str(REPEATS)]
    peer = json.loads(subprocess.check_output(command))
    print(f"\n{f'a checkpoint of {size / 1e9:.2f} GB':<31}holds training     worst   processor time")
    for name, times, cost in (
        ("gradpipe", holds, processor),
        ("torch.save", peer["save"], statistics.mean(peer["save_processor"])),
        ("torch async_save", peer["async_save"], statistics.mean(peer["async_processor"])),
    ):
        print(f"  {name:<31}{statistics.median(times):>10.3f} s{max(times):>8.3f} s{cost:>15.2f} s")
    print(f"  on shared cores, the step after a save takes {slowed:+.2f} s more than the usual {undisturbed:.2f} s")


def report_resuming(build: Path, scratch: Path) -> None:
    corpus.write_text(scratch / "corpus.jsonl", CORPUS_BYTES)
    settings = [*corpus.speck(scratch), f"loader.data={scratch}/corpus.jsonl", f"loader.cache={scratch}"]
    settings += ["loader.seq_len=64", "loader.batch=256"]

    def gradpipe(command: str, *more: str) -> bytes:
        return subprocess.check_output([str(build / "bin/gradpipe"), command, "pretrain", *settings, *more])

    epoch = json.loads(gradpipe("check", "run.epochs=1", "--json"))["steps"]
    places = {"early": 2, "late": epoch * 95 // 100}
    times: dict[str, list[float]] = {name: [] for name in places}
    for name, step in places.items():
        gradpipe("run", f"run.dir={scratch}/{name}", f"run.steps={step}", "logger.tensorboard=false")
    for repeat in range(1, 3 * REPEATS + 1):
        for name, step in places.items():
            launched = time.time()
            gradpipe("run", f"run.dir={scratch}/{name}", f"run.steps={step + repeat}", "logger.tensorboard=true")
            records = map(json.loads, (scratch / name / "metrics.jsonl").read_text().splitlines())
            times[name].append([each for each in records if each["event"] == "step"][-1]["time"] - launched)
    early, late = (statistics.median(each) for each in times.values())
    print(f"\nresuming in {CORPUS_BYTES >> 20} MiB of shuffled, packed text, from the launch to the end of a step:")
    print(f"  {early:.3f} s at step {places['early']}, and {late:.3f} s at step {places['late']} of {epoch}")
