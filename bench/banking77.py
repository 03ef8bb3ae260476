"""DistilBERT on banking77's short texts, against transformers: full tuning, and `predict`."""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import gsm8k
from contestant import Contestant, kernel_choices

HERE = Path(__file__).resolve().parent
FOLDER = HERE.parents[1] / "shared/data/classify"
BATCH, TURN_SECONDS = 32, 1
STEPS = 50  # what transformers' group_by_length sorts at a time
UNTIMED_STEPS = 6
TRAINING_MARK, MEMORY_MARK, PREDICT_MARK = 2.5, 0.5, 2


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoder", default="distilbert/distilbert-base-uncased", help="a folder or a hub id")
    parser.add_argument("--banking77", type=Path, default=FOLDER, help="has banking77-train.csv and banking77-test.csv")


def find(arguments: argparse.Namespace) -> tuple[Path, Path, Path]:
    """The model, the training file and the test file. Raises gsm8k.Missing."""
    train, test = (arguments.banking77 / f"banking77-{split}.csv" for split in ("train", "test"))
    for path in (train, test):
        if not path.exists():
            raise gsm8k.Missing(f"{path} is not here; --banking77 names its folder")
    return gsm8k.find(arguments.encoder, train)[0], train, test


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as table:
        return list(csv.DictReader(table))


def write_table(path: Path, records: list[dict[str, str]]) -> Path:
    with path.open("w", newline="") as table:
        writer = csv.DictWriter(table, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def peer_command(action: str, *arguments: Path | str) -> list[str]:
    sizes = [f"--batch={BATCH}", f"--threads={len(os.sched_getaffinity(0))}"]
    return [sys.executable, str(HERE / "torch_classify.py"), action, *map(str, arguments), *sizes]


# An allocator that keeps its pages, as in the other works; and no bars or reports on the way.
PEER_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def start_peer(name: str, model: Path, rows: list[Any], classes: int, scratch: Path) -> Contestant:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = peer_command("train", model, folder / "rows.jsonl", folder / "metrics.jsonl", f"--classes={classes}")
    return Contestant(name, command, PEER_ENVIRONMENT, folder / "metrics.jsonl")


def race_training(
    start: Callable[..., Contestant], settings: list[str], model: Path, steps: int, build: Path, scratch: Path
) -> None:
    """All are timed over the same records. The grouped peer has them sorted by length, the longest first."""
    rows: list[Any] = gsm8k.write_rows(build, settings, scratch / "banking77.jsonl")
    timed = range(UNTIMED_STEPS + 1, min(UNTIMED_STEPS + steps, len(rows) // BATCH) + 1)
    first, end, classes = UNTIMED_STEPS * BATCH, timed[-1] * BATCH, len({row["label"] for row in rows})
    grouped = rows[:first] + sorted(rows[first:end], key=lambda row: -len(row["input_ids"]))
    with ExitStack() as stack:
        ours, peers = [], []
        for name, overrides in kernel_choices().items():
            endless = [*settings, *overrides, "run.steps=1000000", "checkpointer.every=never"]
            ours.append(stack.enter_context(closing(start(*endless, name=name))))
            ours[-1].warm_up(1)
        for name, order in (("transformers, padded", rows[:end]), ("grouped by length", grouped)):
            peers.append(stack.enter_context(closing(start_peer(name, model, order, classes, scratch))))
            peers[-1].warm_up(1)
        everyone = [*ours, *peers]
        while behind := [each for each in everyone if len(each.records()) < timed[-1]]:
            for each in behind:
                each.take_turn(TURN_SECONDS)
        if len({sum(record["tokens"] for record in each.records()[timed[0] - 1 : timed[-1]]) for each in everyone}) > 1:
            sys.exit("gradpipe and transformers had different rows")
        seconds = {each: sum(map(each.spans().__getitem__, timed)) for each in everyone}
        for each in reversed(everyone):
            each.measure_memory()
            each.close()

    print(f"\n{f'banking77, {len(timed)} steps of {BATCH}':<30}records/s   memory   gradpipe against it")
    for each, total in seconds.items():
        speeds = " and ".join(f"{total / seconds[own]:.2f}" for own in ours)
        ratios = f"{speeds} times, in {ours[0].peak_bytes / each.peak_bytes:.2f} of its memory"
        figures = f"{len(timed) * BATCH / total:>10.1f}{each.peak_bytes / 1e9:>6.2f} GB"
        print(f"  {each.name:<27}{figures}   {'' if each in ours else ratios}".rstrip())
    print(f"  the mark against padded batches is {TRAINING_MARK} times, in {MEMORY_MARK} of their memory", flush=True)


def race_predicting(settings: list[str], records: list[dict[str, str]], build: Path, scratch: Path) -> None:
    """gradpipe's time is that of the whole command. The pipeline's leaves out imports, loading and one batch."""
    program, run = str(build / "bin/gradpipe"), scratch / "banking77-run"
    one_step = [*settings, "run.steps=1", f"run.dir={run}", f"loader.cache={scratch}"]
    subprocess.run([program, "run", "pretrain", *one_step], stdout=subprocess.DEVNULL, check=True)
    texts, out = write_table(scratch / "texts.csv", records), scratch / "labelled.csv"
    start = time.time()
    command = [program, "predict", str(run), f"--input={texts}", f"--out={out}", "--device=cpu"]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
    seconds = time.time() - start
    command = peer_command("predict", run / "final", texts, scratch / "answers.json")
    subprocess.run(command, env=os.environ | PEER_ENVIRONMENT, check=True)
    peer = json.loads((scratch / "answers.json").read_text())
    pairs = zip(read_table(out), peer["answers"], strict=True)
    if max(abs(float(own["probability"]) / other["score"] - 1) for own, other in pairs) > 1e-4:
        sys.exit("predict and the pipeline gave different probabilities")
    print(f"\n{f'predict, {len(records)} records':<30}records/s")
    print(f"  {'gradpipe, with loading':<27}{len(records) / seconds:>10.1f}")
    print(f"  {f'pipeline, batches of {BATCH}':<27}{len(records) / peer['seconds']:>10.1f}")
    print(f"  {peer['seconds'] / seconds:.2f} times the pipeline; the mark is {PREDICT_MARK}", flush=True)


def race(start: Callable[..., Contestant], arguments: argparse.Namespace, scratch: Path) -> None:
    """--turns is the number of timed steps, and shortens the test file too."""
    try:
        model, train, test = find(arguments)
    except gsm8k.Missing as cause:
        print(f"\nbanking77: skipped, since {cause}")
        return
    run = [f"run.model={model}", "run.tokenizer=", "run.task=classify", "run.device=cpu", "trainer.lr=1e-4"]
    settings = [*run, *(f"loader.{each}" for each in (f"data={train}", "split=", f"batch={BATCH}", "seq_len=auto"))]
    steps = arguments.turns or STEPS
    race_training(start, settings, model, steps, arguments.build, scratch)
    race_predicting(settings, read_table(test)[: 2 * BATCH * steps], arguments.build, scratch)
