"""The peer for text classification: transformers, on rows that are padded to the longest of each batch.

`train` writes a JSON line a step, as metrics.jsonl has them, until it is killed. `predict` times the pipeline.
"""

import argparse
import csv
import itertools
import json
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, pipeline

Row = dict[str, Any]  # as `gradpipe data --json` prints it


def padded(rows: list[Row], pad_id: int) -> dict[str, Any]:
    longest = max(len(row["input_ids"]) for row in rows)
    ids = torch.tensor([row["input_ids"] + [-1] * (longest - len(row["input_ids"])) for row in rows])
    labels = torch.tensor([row["label"] for row in rows])
    return {"input_ids": ids.masked_fill(ids < 0, pad_id), "attention_mask": (ids >= 0).long(), "labels": labels}


def load_model(folder: Path, classes: int) -> Any:
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(folder, num_labels=classes, dtype=torch.float32)


def make_optimizer(model: Any, lr: float, weight_decay: float) -> Any:
    """gradpipe's AdamW."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": weight_decay},
        {"params": [each for each in parameters if each.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95), fused=True)


def take_step(model: Any, optimizer: Any, batch: dict[str, Any]) -> None:
    model(**batch).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


def train(arguments: argparse.Namespace) -> None:
    rows = list(map(json.loads, arguments.input.read_text().splitlines()))
    model = load_model(arguments.model, arguments.classes).train()
    optimizer = make_optimizer(model, 1e-4, 0.1)
    starts = range(0, len(rows), arguments.batch)
    batches = [padded(rows[at : at + arguments.batch], model.config.pad_token_id) for at in starts]
    with arguments.output.open("w") as records:
        for step, batch in enumerate(itertools.cycle(batches), 1):
            take_step(model, optimizer, batch)
            record = {"event": "step", "step": step, "tokens": int(batch["attention_mask"].sum()), "time": time.time()}
            print(json.dumps(record), file=records, flush=True)


def predict(arguments: argparse.Namespace) -> None:
    with arguments.input.open(newline="") as table:
        texts = [row["text"] for row in csv.DictReader(table)]
    ask = pipeline("text-classification", model=str(arguments.model), device="cpu", batch_size=arguments.batch)
    ask(texts[: arguments.batch])
    start = time.time()
    answers = ask(texts)
    arguments.output.write_text(json.dumps({"seconds": time.time() - start, "answers": answers}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["train", "predict"])
    parser.add_argument("model", type=Path)
    parser.add_argument("input", type=Path, help="rows from `gradpipe data --json`, or a table with the column text")
    parser.add_argument("output", type=Path)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--classes", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    (train if arguments.action == "train" else predict)(arguments)


if __name__ == "__main__":
    main()
