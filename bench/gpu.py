"""Trains in bf16 on one GPU, with gradpipe and then with PyTorch. docs/gpu-check.md explains the method.

With GRADPIPE_PLUGINS naming the host runner's folder it is a rehearsal, at a tiny size and against PyTorch on the CPU.
"""

import argparse
import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from contestant import Record
from gpu_runs import Entry, Runner, driver_bytes
from gpu_tables import tabulate
from gpu_works import HERE, RECORDS, REHEARSAL, TOKENIZER, WORKS, Texts, Work, tiny, tokenize, write_rows

PEER_NEEDS = {"images": ["torch", "torchvision"], "lora": ["torch", "transformers", "peft"]}


def fitted(attempt: Callable[[int], Entry], micro_batch: int) -> Entry:
    while (entry := attempt(micro_batch)).too_large and micro_batch > 1:
        micro_batch //= 2
    return entry


def race(runner: Runner, work: Work, rows: Path | None, with_any_order: bool, with_peer: bool) -> list[Entry]:
    micro_batch = 0 if rows else work.micro_batch
    orders = [True, False] if with_any_order else [True]
    entries = [fitted(partial(runner.gradpipe, work, rows, deterministic), micro_batch) for deterministic in orders]
    if not with_peer or all(entry.problem for entry in entries):
        return entries
    crowded = (driver_bytes("total") or math.inf) < work.peer_bytes
    peer = fitted(partial(runner.peer, work, rows), work.micro_batch // (2 if crowded else 1))
    if any(own != other for own, other in zip(entries[0].tokens, peer.tokens, strict=False)):
        peer.problem = "its steps did not have the tokens of gradpipe's"
    if not peer.problem and peer.micro_batch < entries[-1].micro_batch:  # to compare memory like for like
        alike = runner.gradpipe(work, rows, orders[-1], peer.micro_batch)
        entries += [] if alike.late else [alike]
    return [*entries, peer]


def take_work(runner: Runner, work: Work, arguments: argparse.Namespace) -> tuple[list[Entry], list[str]]:
    """The runs, and the lines that report them."""
    rows, title = None, f"{work.config.stem}, {work.batch} x {work.seq_len}"
    if work.kind == "images":
        title = f"{work.batch} images of {work.seq_len} x {work.seq_len}"
    elif work.has_real_rows:
        texts = Texts(arguments.records, arguments.text, arguments.tokenizer)
        if not (source := texts.source(work, runner.scratch)):
            return [], [f"skipped, since GSM8K is not at {RECORDS}; --records names it"]
        tokenized = tokenize(runner.build, work, source, texts.tokenizer, runner.scratch)
        rows = write_rows(tokenized, work, runner.scratch / f"{work.kind}.jsonl")
        title = f"{work.config.stem}, {work.batch} records of {source.name}, in "
        title += f"{texts.tokenizer.name}'s tokens" if texts.tokenizer else "bytes"
    absent = [
        name for name in PEER_NEEDS.get(work.kind, ["torch", "transformers"]) if not importlib.util.find_spec(name)
    ]
    entries = race(runner, work, rows, not arguments.defaults_only, not absent and not arguments.no_peer)
    lines = [title, *tabulate(work, entries)]
    if absent and not arguments.no_peer:
        lines.append(f"no peer: {sys.executable} has no {' or '.join(absent)}")
    return entries, lines + ["rehearsed at a tiny size on the CPU: NOT a GPU result"] * REHEARSAL


def result_of(name: str, entries: list[Entry], lines: list[str], is_first: bool) -> Record:
    """Only the first work has to fit in the time and in the GPU."""
    broken = [each for each in entries if each.problem and not each.late and not each.too_large]
    unfit = is_first and any(each.problem for each in entries)
    return {
        "name": name,
        "summary": f"{name}: " + "\n  ".join(lines),
        "failed": bool(broken) or unfit or any(each.unserved for each in entries),
        "gradpipe_failed": any(not each.is_peer for each in broken),
        "runs": [asdict(entry) for entry in entries],
    }


def work_names(text: str) -> list[str]:
    names = list(WORKS) if text == "all" else text.split(",")
    if unknown := [name for name in names if name not in WORKS]:
        raise argparse.ArgumentTypeError(f"there is no work {unknown[0]!r}; the works are {', '.join(WORKS)}")
    return names


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} is not there")
    return Path(text).resolve()


def parse_arguments() -> argparse.Namespace:
    records, tokenizer = (path if path.exists() else None for path in (RECORDS, TOKENIZER))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE.parent / "build")
    parser.add_argument("--only", type=work_names, default="all", help=f"some of {','.join(WORKS)}")
    parser.add_argument("--steps", type=int, help="for each run, in place of the work's own; the first are not timed")
    parser.add_argument("--seconds", type=float, default=1800, help="works that would not end by then are left out")
    parser.add_argument("--no-peer", action="store_true", help="run gradpipe alone")
    parser.add_argument("--defaults-only", action="store_true", help="leave out the runs with deterministic = false")
    parser.add_argument("--records", type=existing, default=records, help="GSM8K, or other chats, for LoRA")
    parser.add_argument("--text", type=existing, help="records for ragged rows; unset, --records, or else the stories")
    parser.add_argument("--tokenizer", type=existing, default=tokenizer, help="for both; without one, bytes are tokens")
    parser.add_argument("--json", type=Path, help="a file for the results")
    parser.add_argument("--logs", type=Path, help="a folder that keeps each run's output and records")
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 2:
        parser.error("--steps is at least 2")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi counts them
    results: list[Record] = []
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        runner = Runner(arguments.build, arguments.seconds, Path(scratch), arguments.logs)
        for name in arguments.only:
            work = tiny(WORKS[name]) if REHEARSAL else WORKS[name]
            work = replace(work, steps=arguments.steps or work.steps)
            entries: list[Entry] = []
            # Most of a work's time is the peer's compilation.
            if results and runner.seconds_left() < work.seconds / (3 if arguments.no_peer else 1):
                lines = [f"skipped for lack of time; `make bench-gpu BENCH='--only {name}'` runs it"]
            else:
                print(f"{name}:", flush=True)
                try:
                    entries, lines = take_work(runner, work, arguments)
                except subprocess.CalledProcessError:
                    print(f"{name}: its records cannot be read, for the cause above", file=sys.stderr)
                    return 2
            results.append(result_of(name, entries, lines, is_first=not results))
            if arguments.json:
                aside = arguments.json.with_suffix(".new")
                aside.write_text(json.dumps(results, indent=2) + "\n")
                aside.replace(arguments.json)
            print(results[-1]["summary"], flush=True)
    return int(any(result["failed"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
