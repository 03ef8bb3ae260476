"""Runs gradpipe and PyTorch in turns on the same cores. docs/performance.md explains the method."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from memory import family, peak_while

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
Record = dict[str, Any]


@dataclass(frozen=True)
class Work:
    config: Path
    batch: int
    seq_len: int
    warm_steps: int
    timed_steps: int


WORKS = {
    "small": Work(HERE.parent / "share/models/small/config.json", 8, 256, 3, 16),
    "smollm2-135m": Work(HERE / "smollm2-135m.json", 2, 512, 1, 3),
}


@dataclass
class Result:
    steps: list[Record] = field(default_factory=list)
    peak_bytes: int = 0

    def seconds(self) -> float:
        return float(statistics.median(step["step_seconds"] for step in self.steps))


def records(folder: Path, event: str | None = None) -> list[Record]:
    path = folder / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [record for record in map(json.loads, lines) if event in (None, record["event"])]


class Gradpipe:
    """An endless run that is killed when enough has been seen, so that no save is ever in flight."""

    def __init__(self, build: Path, *overrides: str) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name) / "run"
        command = [str(build / "bin/gradpipe"), "run", "pretrain", f"run.dir={self.folder}", *overrides]
        environment = {**os.environ, "TMPDIR": self.scratch.name, "XDG_CACHE_HOME": self.scratch.name}
        self.launched = time.time()
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)

    def steps(self, count: int) -> list[Record]:
        while len(seen := records(self.folder, "step")) < count:
            if self.process.poll() is not None:
                sys.exit("gradpipe ended early")
            time.sleep(0.25)
        return seen[:count]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        time.sleep(0.5)  # for the stages to follow it
        self.scratch.cleanup()


def gradpipe_turn(build: Path, work: Work, result: Result) -> None:
    run = Gradpipe(
        build,
        f"run.model={work.config}",
        "run.steps=1000000",
        "loader.data=synthetic",
        "loader.split=",
        f"loader.batch={work.batch}",
        f"loader.seq_len={work.seq_len}",
        "trainer.lr=3e-4",
        "trainer.warmup=0",
        "checkpointer.every=never",
    )
    count = work.warm_steps + work.timed_steps
    steps = run.steps(count)
    for before, step in zip(steps[work.warm_steps - 1 :], steps[work.warm_steps :], strict=False):
        # From record to record, so that nothing between two steps escapes the clock.
        result.steps.append({**step, "flops": step["tflops"] * 1e12 * step["step_seconds"]})
        result.steps[-1]["step_seconds"] = step["time"] - before["time"]
    if not result.peak_bytes:
        result.peak_bytes = peak_while(family(run.process.pid), lambda: run.steps(count + 1))
    run.close()


class Torch:
    def __init__(self, work: Work, compiled: bool) -> None:
        command = [sys.executable, str(HERE / "torch_train.py"), str(work.config), f"--batch={work.batch}"]
        command += [f"--seq-len={work.seq_len}", f"--threads={CORES}", *(["--compile"] if compiled else [])]
        # An allocator that keeps its pages, and no idle compiler processes to count against it.
        tuned = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env={**os.environ, **tuned}
        )
        self.name = "compiled" if compiled else "eager"
        self.result = Result()
        self.steps(2)

    def steps(self, count: int) -> list[Record]:
        assert self.process.stdin and self.process.stdout
        print(count, file=self.process.stdin, flush=True)
        lines = [self.process.stdout.readline() for _ in range(count)]
        if not all(lines):
            sys.exit(f"PyTorch ({self.name}) ended early")
        return [json.loads(line) for line in lines]

    def turn(self, work: Work) -> None:
        self.result.steps += self.steps(work.warm_steps + work.timed_steps)[work.warm_steps :]

    def close(self) -> None:
        self.process.communicate()


def measure_memory_and_close(peers: list[Torch]) -> None:
    """The fastest is measured last and alone, since the two share their libraries' pages."""
    for peer in sorted(peers, key=lambda each: -each.result.seconds()):
        peer.result.peak_bytes = peak_while([peer.process.pid], lambda: peer.steps(1))  # noqa: B023
        peer.close()


def report(name: str, work: Work, ours: Result, peers: list[Torch], peak_gflops: float) -> None:
    tokens, flops = work.batch * work.seq_len, ours.steps[0]["flops"]
    title = f"{name}, {work.batch} x {work.seq_len}"
    print(f"\n{title:<31}tokens/s  of peak   memory")
    for label, result in [("gradpipe", ours)] + [(f"PyTorch, {peer.name}", peer.result) for peer in peers]:
        share = flops / result.seconds() / 1e9 / peak_gflops
        print(f"  {label:<27}{tokens / result.seconds():>10,.0f}{share:>9.0%}{result.peak_bytes / 1e9:>6.2f} GB")
    best = min((peer.result for peer in peers), key=Result.seconds)
    total = sum(step["step_seconds"] for step in ours.steps)
    waited = sum(sum(step["wait_seconds"].values()) for step in ours.steps)
    phases = {
        each: sum(step[f"{each}_seconds"] for step in ours.steps) for each in ("forward", "backward", "optimizer")
    }
    print(f"  {best.seconds() / ours.seconds():.2f} times the faster PyTorch, ", end="")
    print(f"in {ours.peak_bytes / best.peak_bytes:.2f} of its memory")
    print("  " + ", ".join(f"{each} {seconds / total:.1%}" for each, seconds in phases.items()), end="")
    print(f", waiting for other stages {waited / total:.3%}", flush=True)


def report_start(build: Path) -> None:
    run = Gradpipe(build)
    step = run.steps(1)[0]
    first = records(run.folder)[0]
    print(f"the demo, with an empty token cache: first record after {first['time'] - run.launched:.2f} s, ", end="")
    print(f"first step after {step['time'] - run.launched:.2f} s")
    run.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE.parent / "build")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", choices=WORKS)
    arguments = parser.parse_args()
    peak_gflops = float(subprocess.check_output([arguments.build / "bench/peak"]))
    print(f"{CORES} cores, with a measured FMA peak of {peak_gflops:.0f} GFLOP/s")
    report_start(arguments.build)
    for name, work in WORKS.items():
        if arguments.only not in (None, name):
            continue
        ours, peers = Result(), [Torch(work, compiled) for compiled in (False, True)]
        for _ in range(arguments.turns):
            gradpipe_turn(arguments.build, work, ours)
            for peer in peers:
                peer.turn(work)
        measure_memory_and_close(peers)
        report(name, work, ours, peers, peak_gflops)


if __name__ == "__main__":
    main()
