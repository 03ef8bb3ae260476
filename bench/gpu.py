"""Trains in bf16 on one GPU, with gradpipe and then with transformers or torchvision under torch.compile.

Speed is the median time from one step's record to the next. Memory is what the driver says is in use after the last
step, less what was before: both sides keep what they have taken. With GRADPIPE_PLUGINS naming the host runner's folder
it is a rehearsal, at a tiny size and against PyTorch on the CPU.
"""

import argparse
import importlib.util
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
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

import images
from contestant import Record, family

HERE = Path(__file__).resolve().parent
MODELS = HERE.parent / "share/models"
REHEARSAL = "GRADPIPE_PLUGINS" in os.environ
PEER = "PyTorch, compiled"
STEP_SECONDS, COMPILE_SECONDS = 120, 900  # a run that hangs must leave time for the others
DOES_NOT_FIT = re.compile(
    r"out of (GPU )?memory|OutOfMemoryError|ALLOC_FAILED|it fits with|makes it fit", re.IGNORECASE
)


@dataclass(frozen=True)
class Work:
    config: Path
    seconds: float  # about what it takes on an H100; it is not begun with less left
    peer_bytes: float = 0  # with less than this, a compilation at the full micro-batch would be wasted
    batch: int = 512
    micro_batch: int = 32
    seq_len: int = 1024
    image_size: int = 0  # of a ResNet's images, which count as one token each


WORKS = {
    "qwen2.5-0.5b": Work(HERE / "qwen2.5-0.5b.json", seconds=180),
    "gpt2-124m": Work(HERE / "gpt2-124m.json", seconds=80),
    "resnet-50": Work(MODELS / "resnet-50/config.json", 150, batch=1024, micro_batch=256, seq_len=1, image_size=224),
    "qwen2.5-1.5b": Work(HERE / "qwen2.5-1.5b.json", seconds=300, peer_bytes=100e9),
}
TINY = {
    "tiny": Work(HERE / "rehearsal.json", seconds=0, batch=4, micro_batch=2, seq_len=16),
    "tiny-resnet": Work(HERE / "rehearsal-resnet.json", seconds=0, batch=2, micro_batch=2, seq_len=1, image_size=8),
}


@dataclass
class Entry:
    name: str
    micro_batch: int
    problem: str = ""
    too_large: bool = False
    late: bool = False
    step_seconds: float = 0
    driver_bytes: int | None = None
    last: Record = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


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


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch = arguments, scratch
        self.deadline: float = time.monotonic() + arguments.seconds
        self.logs: Path = arguments.logs or scratch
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

    def measure(self, entry: Entry, command: list[str], folder: Path, environment: dict[str, str]) -> Entry:
        path, log = folder / "metrics.jsonl", folder.with_suffix(".log")
        launched, stalled, patience = time.time(), False, COMPILE_SECONDS if entry.name == PEER else STEP_SECONDS
        with log.open("wb") as output:
            environment = {**os.environ, "TMPDIR": str(self.scratch), **environment}
            process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        try:
            while len(steps := read_records(path, "step")) < self.arguments.steps:
                stalled = time.time() - (steps[-1]["time"] if steps else launched) > patience
                if process.poll() is not None or self.seconds_left() <= 0 or stalled:
                    break
                time.sleep(0.1)
            entry.driver_bytes, code = self.taken_bytes(), process.poll()
        finally:
            self.end(process)
        entry.warnings = [record["message"] for record in read_records(path, "warning")]
        if code is not None:
            text = log.read_text(errors="replace").strip()
            entry.too_large = bool(DOES_NOT_FIT.search(text))
            entry.problem = "does not fit" if entry.too_large else f"exit {code}: {text.rpartition(chr(10))[2][:200]}"
            print(text[-600 if entry.too_large else -4000 :], file=sys.stderr)
        elif stalled:
            entry.problem = f"step {len(steps) + 1} had not ended after {patience} s"
        elif len(steps) < 2:
            entry.problem, entry.late = "out of time", True
        elif read_records(path, "skip") or not all(math.isfinite(step["loss"] or math.nan) for step in steps):
            entry.problem = "a loss or a gradient was not finite"
        else:
            entry.step_seconds = statistics.median(b["time"] - a["time"] for a, b in pairwise(steps))
            entry.last = steps[-1]
        outcome = entry.problem or f"{entry.step_seconds:.3f} s a step"
        print(f"  {entry.name}, micro-batch {entry.micro_batch}: {outcome}", flush=True)
        return entry

    def new_folder(self, side: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{side}-", dir=self.logs))

    def gradpipe(self, work: Work, deterministic: bool, micro_batch: int) -> Entry:
        folder = self.new_folder("gradpipe")
        rows = (
            [f"image_size={work.image_size}", "classes=10" if REHEARSAL else "classes=1000"]
            if work.image_size
            else [f"seq_len={work.seq_len}"]
        )
        sections = {
            "run": [f"dir={folder}", f"model={work.config}", "steps=1000000", "device=cuda"],
            "loader": ["data=synthetic", "split=", f"batch={work.batch}", *rows],
            "trainer": ["replicas=1", "precision=bf16", f"deterministic={str(deterministic).lower()}", "lr=3e-4"],
        }
        command = [str(self.arguments.build / "bin/gradpipe"), "run"]
        command += ["resnet50", *images.PLAIN_RUN] if work.image_size else ["pretrain"]
        command += [f"{section}.{setting}" for section, settings in sections.items() for setting in settings]
        command += [f"loader.micro_batch={micro_batch}", "trainer.warmup=0", "checkpointer.every=never"]
        libraries = os.environ.get("GRADPIPE_TEST_LIBRARIES")
        entry = Entry("gradpipe, deterministic" if deterministic else "gradpipe, any order", micro_batch)
        return self.measure(entry, command, folder, {"LD_LIBRARY_PATH": libraries} if libraries else {})

    def peer(self, work: Work, micro_batch: int) -> Entry:
        folder = self.new_folder("pytorch")
        if work.image_size:
            command = images.peer_command(folder, f"--image-size={work.image_size}", *["--small"] * REHEARSAL)
        else:
            command = [sys.executable, str(HERE / "torch_train.py"), str(work.config), str(folder / "metrics.jsonl")]
            command += [f"--seq-len={work.seq_len}", "--no-mask"]
        command += [f"--batch={work.batch}", f"--micro-batch={micro_batch}", "--threads=1"]
        command += ["--compile", "--autocast", f"--device={'cpu' if REHEARSAL else 'cuda'}"]
        # The compiler's cache goes with TMPDIR unless it is named, and a second run should not pay for it again.
        cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/gradpipe-inductor-{os.getuid()}")
        return self.measure(Entry(PEER, micro_batch), command, folder, {"TORCHINDUCTOR_CACHE_DIR": cache})

    def race(self, work: Work, with_peer: bool) -> list[Entry]:
        entries = [fitted(partial(self.gradpipe, work, True), work.micro_batch)]
        entries.append(fitted(partial(self.gradpipe, work, False), work.micro_batch))
        if with_peer and not all(entry.problem for entry in entries):
            crowded = (driver_bytes("total") or math.inf) < work.peer_bytes
            peer = fitted(partial(self.peer, work), work.micro_batch // (2 if crowded else 1))
            if not peer.problem and peer.micro_batch < entries[1].micro_batch:  # to compare memory like for like
                alike = self.gradpipe(work, False, peer.micro_batch)
                entries += [] if alike.late else [alike]
            entries.append(peer)
        return entries


def fitted(attempt: Callable[[int], Entry], micro_batch: int) -> Entry:
    while (entry := attempt(micro_batch)).too_large and micro_batch > 1:
        micro_batch //= 2
    return entry


def gigabytes(count: int | None) -> str:
    return f"{count / 1e9:.1f} GB" if count else "-"


def tabulate(name: str, work: Work, entries: list[Entry]) -> str:
    """Both sides' MFU counts FLOPs as gradpipe's records do."""
    peer = next((entry for entry in entries if entry.name == PEER and not entry.problem), None)
    busy = [entry.last["mfu"] * entry.last["step_seconds"] for entry in entries if "mfu" in entry.last]
    title = f"{name}, {work.batch} x {work.image_size or work.seq_len}"
    unit = "images/s" if work.image_size else "tokens/s"
    lines = [f"{title:<26}{'micro':>6}{unit:>10}{'ratio':>7}{'MFU':>7}{'memory':>10}{'in tensors':>12}"]
    for entry in entries:
        line = f"  {entry.name:<24}{entry.micro_batch:>6}"
        if entry.problem:
            lines.append(f"{line}  {entry.problem}")
            continue
        ratio = f"{peer.step_seconds / entry.step_seconds:.2f}" if peer else "-"
        mfu = f"{busy[0] / entry.step_seconds:.1%}" if busy else "-"
        line += f"{work.batch * work.seq_len / entry.step_seconds:>10,.0f}{ratio:>7}{mfu:>7}"
        lines.append(f"{line}{gigabytes(entry.driver_bytes):>10}{gigabytes(entry.last.get('device_bytes')):>12}")
    warnings = dict.fromkeys(warning for entry in entries for warning in entry.warnings)
    return "\n".join([*lines, *(f"  warning: {warning}" for warning in warnings)])


def parse_arguments(works: dict[str, Work]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE.parent / "build")
    parser.add_argument("--only", choices=works)
    parser.add_argument("--steps", type=int, default=4, help="for each run, the first of which is not timed")
    parser.add_argument("--seconds", type=float, default=1800, help="works that would not end by then are left out")
    parser.add_argument("--no-peer", action="store_true", help="run gradpipe alone")
    parser.add_argument("--json", type=Path, help="a file for the results")
    parser.add_argument("--logs", type=Path, help="a folder that keeps each run's output and records")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps is at least 2")
    return arguments


def main() -> int:
    works = TINY if REHEARSAL else WORKS
    arguments = parse_arguments(works)
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi counts them
    results: list[Record] = []
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        bench = Bench(arguments, Path(scratch))
        for name in [arguments.only] if arguments.only else works:
            work, entries = works[name], []
            if results and bench.seconds_left() < work.seconds:
                summary = f"{name}: skipped for lack of time; `make bench-gpu BENCH='--only {name}'` runs it"
            else:
                print(f"{name}:", flush=True)
                library = "torchvision" if work.image_size else "transformers"
                has_peer = all(map(importlib.util.find_spec, ("torch", library)))
                entries = bench.race(work, has_peer and not arguments.no_peer)
                summary = tabulate(name, work, entries)
                summary += "" if has_peer else f"\n  no peer: {sys.executable} lacks PyTorch or {library}"
            summary += "\n  rehearsed on the CPU: NOT a GPU result" if REHEARSAL else ""
            print(summary, flush=True)
            # Only the first work has to fit in the time and in the GPU.
            faults = [each for each in entries if each.problem and not (results and (each.late or each.too_large))]
            ours = any(each.name != PEER and not each.late and not each.too_large for each in faults)
            runs = [asdict(entry) for entry in entries]
            results.append(
                {"name": name, "summary": summary, "failed": bool(faults), "gradpipe_failed": ours, "runs": runs}
            )
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(any(result["failed"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
