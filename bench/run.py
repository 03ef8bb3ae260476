"""Runs gradpipe and PyTorch in turns on the same cores. docs/performance.md explains the method."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from contestant import Contestant, Record

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
TURN_SECONDS = 1


@dataclass(frozen=True)
class Work:
    config: Path
    batch: int
    seq_len: int
    warm_steps: int
    turns: int


WORKS = {
    "small": Work(HERE.parent / "share/models/small/config.json", 8, 256, warm_steps=10, turns=20),
    "smollm2-135m": Work(HERE / "smollm2-135m.json", 2, 512, warm_steps=3, turns=60),
}


def start_gradpipe(build: Path, scratch: Path, *overrides: str) -> Contestant:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = [str(build / "bin/gradpipe"), "run", "pretrain", f"run.dir={folder}", *overrides]
    environment = {"TMPDIR": str(scratch), "XDG_CACHE_HOME": str(scratch)}
    return Contestant("gradpipe", command, environment, folder / "metrics.jsonl")


def endless_run(work: Work) -> list[str]:
    """One that never saves."""
    rows = ["data=synthetic", "split=", f"batch={work.batch}", f"seq_len={work.seq_len}"]
    others = [f"run.model={work.config}", "run.steps=1000000", "trainer.lr=3e-4", "trainer.warmup=0"]
    return [*(f"loader.{each}" for each in rows), *others, "checkpointer.every=never"]


def start_torch(scratch: Path, work: Work, compiled: bool) -> Contestant:
    path = Path(tempfile.mkdtemp(dir=scratch)) / "metrics.jsonl"
    command = [sys.executable, str(HERE / "torch_train.py"), str(work.config), str(path), f"--batch={work.batch}"]
    command += [f"--seq-len={work.seq_len}", f"--threads={CORES}", *(["--compile"] if compiled else [])]
    # An allocator that keeps its pages, and no idle compiler processes to count against it.
    tuned = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return Contestant(f"PyTorch, {'compiled' if compiled else 'eager'}", command, tuned, path)


def report_phases(steps: list[Record]) -> None:
    total = sum(step["step_seconds"] for step in steps)
    phases = ("forward", "backward", "optimizer")
    shares = [f"{phase} {sum(step[f'{phase}_seconds'] for step in steps) / total:.1%}" for phase in phases]
    waited = sum(sum(step["wait_seconds"].values()) for step in steps)
    print(f"  {', '.join(shares)}, waiting for other stages {waited / total:.3%}", flush=True)


def race(name: str, build: Path, scratch: Path, peak_gflops: float) -> None:
    work = WORKS[name]
    with ExitStack() as stack:
        ours = stack.enter_context(closing(start_gradpipe(build, scratch, *endless_run(work))))
        unbroken = ours.warm_up(work.warm_steps)[1:]
        peers = []
        for compiled in (False, True):
            peers.append(stack.enter_context(closing(start_torch(scratch, work, compiled))))
            peers[-1].warm_up(work.warm_steps)
        for contestant in [ours, *peers] * work.turns:
            contestant.take_turn(TURN_SECONDS)
        seconds = {contestant: contestant.step_seconds() for contestant in [ours, *peers]}
        slower, faster = sorted(peers, key=lambda peer: -seconds[peer])
        for contestant in (slower, faster, ours):  # in this order, since the peers share their libraries' pages
            contestant.measure_memory()
            contestant.close()

    flops = unbroken[0]["tflops"] * 1e12 * unbroken[0]["step_seconds"]
    title = f"{name}, {work.batch} x {work.seq_len}"
    print(f"\n{title:<31}tokens/s  of peak   memory")
    for contestant, step in seconds.items():
        speed, share = work.batch * work.seq_len / step, flops / step / 1e9 / peak_gflops
        print(f"  {contestant.name:<27}{speed:>10,.0f}{share:>9.0%}{contestant.peak_bytes / 1e9:>6.2f} GB")
    ratio, memory = seconds[faster] / seconds[ours], ours.peak_bytes / faster.peak_bytes
    print(f"  {ratio:.2f} times the faster PyTorch, in {memory:.2f} of its memory")
    report_phases(unbroken)


def report_start(build: Path, scratch: Path) -> None:
    with closing(start_gradpipe(build, scratch)) as demo:
        step = demo.warm_up(1)[0]["time"] - demo.launched
        first = demo.records(None)[0]["time"] - demo.launched
    print(f"the demo, with an empty token cache: first record after {first:.2f} s, first step after {step:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE.parent / "build")
    parser.add_argument("--only", choices=WORKS)
    arguments = parser.parse_args()
    peak_gflops = float(subprocess.check_output([arguments.build / "bench/peak"]))
    print(f"{CORES} cores, with a measured FMA peak of {peak_gflops:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        report_start(arguments.build, Path(scratch))
        for name in [arguments.only] if arguments.only else WORKS:
            race(name, arguments.build, Path(scratch), peak_gflops)


if __name__ == "__main__":
    main()
