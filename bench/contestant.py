"""A training run under measurement, which can be frozen and thawed so that several share the cores in turns."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def kernel_choices() -> dict[str, list[str]]:
    """gradpipe's entries in a race, with their overrides. PyTorch's MKL leaves AVX-512 unused on AMD's processors, so
    ours is also run without it."""
    entries: dict[str, list[str]] = {"gradpipe": []}
    if "avx512f" in Path("/proc/cpuinfo").read_text():
        entries["gradpipe, kernels = avx2"] = ["trainer.kernels=avx2"]
    return entries


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    parents: dict[int, int] = {}
    for stat in (folder / "stat" for folder in Path("/proc").iterdir() if folder.name.isdigit()):
        try:
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
    found = [pid]
    for member in found:
        found.extend(child for child, parent in parents.items() if parent == member)
    return found


def pss_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


class Contestant:
    """The command trains until it is killed, and appends a record with its time to `path` after each step."""

    def __init__(self, name: str, command: list[str], environment: dict[str, str], path: Path) -> None:
        self.name, self.path, self.launched = name, path, time.time()
        # Dying at once, we would leave it running or frozen for ever; an exit closes it on the way.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: sys.exit(128 + received))
        # In our group, a frozen process would get all of us SIGHUP when the shell that started us exits.
        self.process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, env={**os.environ, **environment}, start_new_session=True
        )
        self.pids: list[int] = []
        self.turns: list[tuple[float, float]] = []
        self.peak_bytes = 0

    def records(self, event: str | None = "step") -> list[Record]:
        if self.process.poll() is not None:
            sys.exit(f"{self.name} ended early, with status {self.process.returncode}")
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [record for record in map(json.loads, lines) if event in (None, record["event"])]

    def send(self, number: int) -> None:
        for pid in self.pids:
            os.kill(pid, number)

    def warm_up(self, steps: int) -> list[Record]:
        """Runs alone for some steps, and ends frozen."""
        while len(self.records()) < steps:
            time.sleep(0.25)
        self.pids = family(self.process.pid)
        self.send(signal.SIGSTOP)
        return self.records()

    def take_turn(self, seconds: float) -> None:
        start = time.time()
        self.send(signal.SIGCONT)
        time.sleep(seconds)
        self.send(signal.SIGSTOP)
        self.turns.append((start, time.time()))

    def spans(self) -> dict[int, float]:
        """For each step that lies within turns, the time from the record before to its own, frozen time left out."""
        times = [(record["step"], record["time"]) for record in self.records() if record["time"] > self.turns[0][0]]
        return {
            step: sum(max(0, min(b, end) - max(a, start)) for start, end in self.turns)
            for (_, a), (step, b) in pairwise(times)
        }

    def step_seconds(self) -> float:
        return statistics.median(self.spans().values())

    def measure_memory(self, pids: list[int] | None = None) -> None:
        """The highest summed PSS over more than a step. Sampling slows the processes, so nothing is timed after it."""
        wanted = len(self.records()) + 2
        self.send(signal.SIGCONT)
        while len(self.records()) < wanted:
            self.peak_bytes = max(self.peak_bytes, sum(map(pss_bytes, pids or self.pids)))
            time.sleep(0.02)

    def close(self) -> None:
        for pid in family(self.process.pid) if self.process.poll() is None else []:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
