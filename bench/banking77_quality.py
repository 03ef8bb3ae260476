"""Trains a classifier on banking77 with nothing set but the task, and scores it on the test file. With --peer,
transformers then trains on the same rows, at the rates and for the steps that gradpipe took."""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import banking77
import gsm8k

MARK = 0.91


def add_options(parser: argparse.ArgumentParser) -> None:
    banking77.add_options(parser)
    parser.add_argument("--tune", choices=["full", "lora"], default="full", help="for banking77")
    parser.add_argument("--peer", action="store_true", help="train on banking77 in transformers too")
    parser.add_argument("--sample", type=int, help="take only this many records of each of banking77's files")


def train_in_gradpipe(program: str, manifest: Path, folder: Path) -> list[Any]:
    """Returns the step records."""
    subprocess.run([program, "run", str(manifest)], stdout=subprocess.DEVNULL, check=True)
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["event"] == "step"]


def train_in_transformers(base: Path, tune: str, rows: list[Any], steps: list[Any], texts: list[str]) -> list[int]:
    """Returns the class of each text. The first epoch has gradpipe's order."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoTokenizer

    from torch_classify import load_model, make_optimizer, padded, take_step

    model = load_model(base, 1 + max(row["label"] for row in rows))
    pad_id, words = model.config.pad_token_id, AutoTokenizer.from_pretrained(base)
    if tune == "lora":
        lora = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules="all-linear")
        model = get_peft_model(model, lora)
    optimizer, draw, at = make_optimizer(model.train(), 0, 0.1 if tune == "full" else 0), random.Random(0), 0
    for step in steps:
        if at >= len(rows):
            rows, at = draw.sample(rows, len(rows)), 0
        for group in optimizer.param_groups:
            group["lr"] = step["lr"]
        take_step(model, optimizer, padded(rows[at : at + step["targets"]], pad_id))
        at += step["targets"]
    found: list[int] = []
    with torch.no_grad():
        for at in range(0, len(texts), banking77.BATCH):
            batch = words(texts[at : at + banking77.BATCH], padding=True, return_tensors="pt")
            logits = model.eval()(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
            found += logits.argmax(-1).tolist()
    return found


def compare(arguments: argparse.Namespace, scratch: Path) -> None:
    """Raises gsm8k.Missing. On the whole data, an accuracy below both the mark and the peer's is a failure."""
    base, train, test = banking77.find(arguments)
    if arguments.sample:
        train, test = (
            banking77.write_table(scratch / path.name, random.Random(0).sample(records, arguments.sample))
            for path, records in ((path, banking77.read_table(path)) for path in (train, test))
        )
    program, folder, manifest = str(arguments.build / "bin/gradpipe"), scratch / "banking77", scratch / "banking77.pipe"
    manifest.write_text(
        f"[run]\ndir = {folder}\nmodel = {base}\ntask = classify\n[loader]\ndata = {train}\ncache = {scratch}\n"
        f"[trainer]\ntune = {arguments.tune}\n"
    )
    start = time.time()
    steps = train_in_gradpipe(program, manifest, folder)
    seconds = time.time() - start
    command = [program, "predict", str(folder), f"--input={test}", "--json"]
    answers = list(map(json.loads, subprocess.check_output(command, stdin=subprocess.DEVNULL).splitlines()))
    accuracy = sum(answer["label"] == answer["category"] for answer in answers) / len(answers)
    print(f"{arguments.encoder} on banking77, tune = {arguments.tune}: {len(steps)} steps of {steps[0]['targets']},")
    print(f"{steps[-1]['epoch']} epochs, a peak rate of {max(step['lr'] for step in steps):.2g}")
    print(f"{f'on {len(answers)} test records':<30}accuracy  training")
    print(f"  {'gradpipe':<28}{accuracy:>8.2%}{seconds:>8.0f} s", flush=True)
    mark = MARK
    if arguments.peer:
        rows = list(map(json.loads, subprocess.check_output([program, "data", str(manifest), "--json"]).splitlines()))
        classes = sorted({record["category"] for record in banking77.read_table(train)})
        start = time.time()
        found = train_in_transformers(base, arguments.tune, rows, steps, [answer["text"] for answer in answers])
        peer = sum(classes[own] == answer["category"] for own, answer in zip(found, answers, strict=True)) / len(found)
        print(f"  {'transformers':<28}{peer:>8.2%}{time.time() - start:>8.0f} s, with its test")
        mark = min(mark, peer)
    if accuracy < mark and not arguments.sample:
        sys.exit(f"the accuracy is below {mark:.2%}")


def report(arguments: argparse.Namespace, scratch: Path) -> None:
    try:
        compare(arguments, scratch)
    except gsm8k.Missing as cause:
        print(f"banking77: skipped, since {cause}")
