"""One training run on the GPU, by gradpipe or by its peer, and what is measured of it."""

import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import images
from contestant import Record, family
from gpu_works import HERE, REHEARSAL, Work
from kernel_calls import Calls, sum_calls

STEP_SECONDS, COMPILE_SECONDS = 120, 900  # a run that hangs must leave time for the others
PEER_DOES_NOT_FIT = re.compile(r"out of memory|OutOfMemoryError|ALLOC_FAILED", re.IGNORECASE)
PLAN_DOES_NOT_FIT = re.compile(r"it fits with|makes it fit")  # to run out after the plan said that it fits is a fault


@dataclass
class Entry:
    name: str
    micro_batch: int  # 0 is gradpipe's own choice
    is_peer: bool = False
    problem: str = ""
    too_large: bool = False
    late: bool = False
    tokens_per_second: float = 0
    first_step_seconds: float = 0  # from the launch
    tokens: list[int] = field(default_factory=list)  # of each step, without padding
    driver_bytes: int | None = None
    device: str = ""
    last: Record = field(default_factory=dict)
    kernel_calls: Calls = field(default_factory=dict)  # over the timed steps
    profile: Record = field(default_factory=dict)
    slow_paths: list[Record] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def unserved(self) -> list[Record]:
        """The kernels that fell back where a library should have served. A cheap one has no record of its cause."""
        faults = {each["kernel"]: each for each in self.slow_paths if each["fault"]}
        for kernel, paths in self.kernel_calls.items():
            if "fallback" in paths:
                faults.setdefault(kernel, {"kernel": kernel, "cause": f"{paths['fallback']} calls fell back"})
        return list(faults.values())


def driver_bytes(figure: str) -> int | None:
    """Of the first visible GPU."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = ["nvidia-smi", f"--id={first}", f"--query-gpu=memory.{figure}", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        return int(subprocess.check_output(command, timeout=10, stderr=subprocess.DEVNULL)) << 20
    return None


def read_records(path: Path, event: str) -> list[Record]:
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [record for record in map(json.loads, lines) if record["event"] == event]


def untimed_steps(count: int) -> int:
    """The first step builds plans or compiles. In the second, gradpipe times any slow path that the first took."""
    return min(max(2, count // 4), count - 1)


def median_rate(times: list[float], tokens: list[int]) -> float:
    """Over up to five stretches of the timed steps. One short step cannot be timed by its record, and a plan that is
    built late should spoil only one stretch."""
    first = untimed_steps(len(times)) - 1
    edges = sorted({first + (len(times) - 1 - first) * part // 5 for part in range(6)})
    return statistics.median(sum(tokens[a + 1 : b + 1]) / (times[b] - times[a]) for a, b in pairwise(edges))


def take_figures(entry: Entry, work: Work, steps: list[Record]) -> None:
    entry.tokens = [work.batch if work.kind == "images" else step["tokens"] for step in steps]
    entry.tokens_per_second = median_rate([step["time"] for step in steps], entry.tokens)
    entry.kernel_calls = sum_calls(step.get("kernel_calls", {}) for step in steps[untimed_steps(len(steps)) :])
    entry.last = steps[-1]


def gradpipe_settings(work: Work, rows: Path | None) -> list[str]:
    """The manifest, and the overrides that give it the work."""
    if work.kind == "images":
        shape = [f"loader.image_size={work.seq_len}", f"loader.classes={10 if REHEARSAL else 1000}"]
        return ["resnet50", *images.PLAIN_RUN, "loader.data=synthetic", *shape]
    if not rows:
        return ["pretrain", "loader.data=synthetic", f"loader.seq_len={work.seq_len}"]
    data = [f"loader.data={rows}", f"loader.cache={rows.parent}", "loader.pack=false", "loader.shuffle=false"]
    data += [f"loader.seq_len={work.seq_len}", "run.tokenizer="]
    if work.kind == "lora":
        return ["finetune-lora", *data, "run.epochs=", "trainer.eval_every=", "trainer.lora_r=8"]
    return ["pretrain", *data]


def peer_command(work: Work, rows: Path | None, folder: Path) -> list[str]:
    if work.kind == "images":
        return images.peer_command(folder, f"--image-size={work.seq_len}", "--compile", *["--small"] * REHEARSAL)
    forms = {
        "equal": ["--compile", "--no-mask"] if work.compiles_peer else [],
        "ragged": ["--compile", f"--rows={rows}", "--flatten"],
        "lora": [f"--rows={rows}", "--lora", "--all-linear", "--bf16-weights"],
    }
    command = [sys.executable, str(HERE / "torch_train.py"), str(work.config), str(folder / "metrics.jsonl")]
    return [*command, f"--seq-len={work.seq_len}", *forms[work.kind]]


class Runner:
    def __init__(self, build: Path, seconds: float, scratch: Path, logs: Path | None) -> None:
        self.build, self.scratch, self.logs = build, scratch, logs or scratch
        self.deadline = time.monotonic() + seconds
        self.logs.mkdir(parents=True, exist_ok=True)
        self.idle_bytes = driver_bytes("used")

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def taken_bytes(self) -> int | None:
        used = driver_bytes("used")
        return None if used is None or self.idle_bytes is None else used - self.idle_bytes

    def end(self, process: subprocess.Popen[bytes]) -> None:
        """Returns when the driver has the memory back."""
        for pid in family(process.pid) if process.poll() is None else []:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()
        patience = min(time.monotonic() + 15, self.deadline)
        while (self.taken_bytes() or 0) > 64 << 20 and time.monotonic() < patience:
            time.sleep(0.2)

    def has_stalled(self, process: subprocess.Popen[bytes], path: Path, count: int, patience: float) -> bool:
        """Waits until the run has taken that many steps, has ended or has stalled, or the time is up."""
        launched = time.time()
        while len(steps := read_records(path, "step")) < count and process.poll() is None and self.seconds_left() > 0:
            if time.time() - (steps[-1]["time"] if steps else launched) > patience:
                return True
            time.sleep(0.1)
        return False

    def measure(
        self, entry: Entry, work: Work, command: list[str], folder: Path, environment: dict[str, str], extra_steps: int
    ) -> Entry:
        path, log = folder / "metrics.jsonl", folder.with_suffix(".log")
        launched, patience = time.time(), COMPILE_SECONDS if entry.is_peer else STEP_SECONDS
        with log.open("wb") as output:
            environment = {**os.environ, "TMPDIR": str(self.scratch), **environment}
            process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        try:
            stalled = self.has_stalled(process, path, work.steps + extra_steps, patience)
            entry.driver_bytes, code = self.taken_bytes(), process.poll()
        finally:
            self.end(process)
        steps = read_records(path, "step")
        entry.warnings = [record["message"] for record in read_records(path, "warning")]
        entry.slow_paths = read_records(path, "slow_path")
        entry.profile = next(iter(read_records(path, "profile")), {})
        entry.device = next((record["device"] for record in read_records(path, "start")), "")
        if code is not None:
            text = log.read_text(errors="replace").strip()
            entry.too_large = bool((PEER_DOES_NOT_FIT if entry.is_peer else PLAN_DOES_NOT_FIT).search(text))
            entry.problem = "does not fit" if entry.too_large else f"exit {code}: {text.rpartition(chr(10))[2][:200]}"
            print(text[-600 if entry.too_large else -4000 :], file=sys.stderr)
        elif stalled:
            entry.problem = f"step {len(steps) + 1} had not ended after {patience} s"
        elif restarts := read_records(path, "restart"):
            entry.problem = f"{restarts[0]['stage']} was restarted: {restarts[0]['cause']}"
        elif len(steps) < min(work.steps, 3):
            entry.problem, entry.late = "out of time", True
        elif read_records(path, "skip") or not all(math.isfinite(step["loss"] or math.nan) for step in steps):
            entry.problem = "a loss or a gradient was not finite"
        else:
            take_figures(entry, work, steps[: work.steps])
            entry.first_step_seconds = steps[0]["time"] - launched
        print(f"  {entry.name}: {entry.problem or f'{entry.tokens_per_second:,.0f} a second'}", flush=True)
        return entry

    def new_folder(self, work: Work, side: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{work.config.stem}-{work.kind}-{side}-", dir=self.logs))

    def gradpipe(self, work: Work, rows: Path | None, deterministic: bool, micro_batch: int) -> Entry:
        """The deterministic run, which is what a user gets, profiles the step after the timed ones."""
        folder = self.new_folder(work, "gradpipe")
        sections = {
            "run": [f"dir={folder}", f"model={work.config}", "steps=1000000", "device=cuda"],
            "loader": ["split=", f"batch={work.batch}", f"micro_batch={micro_batch or 'auto'}"],
            "trainer": ["replicas=1", "precision=bf16", f"deterministic={str(deterministic).lower()}", "lr=3e-4"],
            "checkpointer": ["every=never"],
        }
        sections["trainer"] += ["warmup=0", f"profile_every={work.steps + 1 if deterministic else 'never'}"]
        sections["trainer"] += ["recompute=false", "offload=none"]  # like the peer, it halves a pass that does not fit
        command = [str(self.build / "bin/gradpipe"), "run", *gradpipe_settings(work, rows)]
        command += [f"{section}.{setting}" for section, settings in sections.items() for setting in settings]
        entry = Entry("gradpipe, deterministic" if deterministic else "gradpipe, any order", micro_batch)
        # The profile has been written by the time of the next step's record.
        return self.measure(entry, work, command, folder, {}, extra_steps=2 if deterministic else 0)

    def peer(self, work: Work, rows: Path | None, micro_batch: int) -> Entry:
        folder = self.new_folder(work, "pytorch")
        command = [*peer_command(work, rows, folder), f"--batch={work.batch}", f"--micro-batch={micro_batch}"]
        command += ["--threads=1", "--autocast", f"--device={'cpu' if REHEARSAL else 'cuda'}"]
        # The compiler's cache goes with TMPDIR unless it is named, and a second run should not pay for it again.
        cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/gradpipe-inductor-{os.getuid()}")
        name = "peft" if work.kind == "lora" else "PyTorch, compiled" if work.compiles_peer else "PyTorch"
        entry = Entry(name, micro_batch, is_peer=True)
        return self.measure(entry, work, command, folder, {"TORCHINDUCTOR_CACHE_DIR": cache}, extra_steps=0)
