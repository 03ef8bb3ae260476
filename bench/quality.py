"""Tunes a model on GSM8K with LoRA in gradpipe and in peft, from the same adapter, rows and settings, and compares
their held-out losses. Then it asks the model that gradpipe tuned some questions that it has not seen.

After that, or alone with --only banking77, it trains a classifier with the default settings and gives its accuracy."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import banking77_quality
import gsm8k
from torch_train import padded

RANK, ALPHA, BETAS, CLIP = 8, 16, (0.9, 0.95), 1.0
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def held_out_loss(model: Any, rows: list[gsm8k.Row]) -> float:
    total, targets = 0.0, 0
    with torch.no_grad():
        for row in rows:
            count = sum(label != -100 for label in row["labels"][1:])
            total += model(**padded([row])).loss.item() * count
            targets += count
    return total / targets


def tune_in_peft(
    model: Any, rows: list[gsm8k.Row], held_out: list[gsm8k.Row], batch: int, lr: float
) -> tuple[float, float]:
    # Nothing here drops out. In evaluation mode bitsandbytes would repack its weights for a kernel in bf16.
    before = held_out_loss(model.train(), held_out)
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=lr, betas=BETAS, weight_decay=0)
    for first in range(0, len(rows), batch):
        model(**padded(rows[first : first + batch])).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return before, held_out_loss(model, held_out)


def tune_in_gradpipe(program: Path, settings: list[str], folder: Path) -> tuple[float, float]:
    command = [str(program), "run", "pretrain", *settings, f"run.dir={folder}", f"loader.cache={folder.parent}"]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    losses = [record["loss"] for record in records if record["event"] == "eval"]
    return losses[0], losses[-1]


def final_number(text: str) -> str | None:
    found = re.search(r"####\s*(-?\d[\d,]*(?:\.\d+)?)", text)
    return found[1].replace(",", "") if found else None


def ask(program: Path, folder: Path, records: list[dict[str, str]], tokens: int) -> None:
    answered = stopped = right = 0
    for record in records:
        command = [str(program), "generate", str(folder), "--chat", record["question"], "--tokens", str(tokens)]
        reply = json.loads(subprocess.check_output([*command, "--temperature", "0", "--device", "cpu", "--json"]))
        number = final_number(reply["text"])
        answered += number is not None
        right += number is not None and number == final_number(record["answer"])
        stopped += reply["stopped"]
    print(f"of {len(records)} test questions, the model that gradpipe tuned, taking the likeliest tokens,")
    print(f"  answers {answered} with `#### NUMBER` ({right} rightly), and stops by itself on {stopped}", end=" ")
    print(f"within {tokens} tokens")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parent.parent / "build")
    parser.add_argument("--only", choices=["gsm8k", "banking77"])
    banking77_quality.add_options(parser)
    gsm8k.add_options(parser)
    parser.add_argument("--test", type=Path, default=gsm8k.FOLDER / "gsm8k-test.jsonl")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=8, help="the records in a step")
    parser.add_argument("--nf4", action="store_true", help="on a 4-bit base; in peft, that of bitsandbytes")
    parser.add_argument("--lr", type=float, default=1e-3, help="constant")
    parser.add_argument("--held-out", type=int, default=64, help="how many of the first test records give the loss")
    parser.add_argument("--questions", type=int, default=10, help="how many of the next are asked")
    parser.add_argument("--tokens", type=int, default=300, help="the longest answer")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch, arguments.held_out) < 1:
        parser.error("--steps, --batch and --held-out are at least 1")
    if arguments.only != "banking77" and not arguments.test.exists():
        parser.error(f"{arguments.test} is not here; --test names it")
    return arguments


def compare(arguments: argparse.Namespace, base: Path, records: Path, scratch: Path) -> None:
    program, tests = arguments.build / "bin/gradpipe", arguments.test.read_text().strip().split("\n")
    valid, batch = scratch / "valid.jsonl", arguments.batch
    valid.write_text("\n".join(tests[: arguments.held_out]) + "\n")
    settings = [*gsm8k.settings(base, records, batch), f"run.steps={arguments.steps}"]
    rows = gsm8k.write_rows(arguments.build, settings, scratch / "rows.jsonl")
    held_out = gsm8k.write_rows(arguments.build, gsm8k.settings(base, valid, batch), scratch / "held-out.jsonl")
    if arguments.steps * batch > len(rows):
        sys.exit(f"{arguments.steps} steps of {batch} are more than one epoch of {len(rows)} records")

    torch.manual_seed(0)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": nf4} if arguments.nf4 else {}
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, use_cache=False, **options)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules=TARGETS))
    model.save_pretrained(scratch / "first")
    trainer = [f"adapter={scratch / 'first'}", f"lr={arguments.lr}", "schedule=constant", "warmup=0", f"clip={CLIP}"]
    trainer += ["weight_decay=0", f"betas={BETAS[0]},{BETAS[1]}", f"quantize={'nf4' if arguments.nf4 else 'none'}"]
    settings += [f"loader.valid={valid}", *(f"trainer.{each}" for each in trainer)]

    print(f"{arguments.model}{' in NF4' * arguments.nf4}, LoRA of rank {RANK} and alpha {ALPHA}", end=" ")
    print("on every linear layer but the head,", end=" ")
    print(f"{arguments.steps} steps of {batch} records, AdamW at {arguments.lr:g}")
    print(f"{f'loss on {len(held_out)} held-out records':<30}  before   after", flush=True)
    before, after = tune_in_gradpipe(program, settings, scratch / "run")
    print(f"  {'gradpipe':<28}{before:>8.4f}{after:>8.4f}", flush=True)
    before, after = tune_in_peft(model, rows[: arguments.steps * batch], held_out, batch, arguments.lr)
    print(f"  {'peft':<28}{before:>8.4f}{after:>8.4f}", flush=True)
    questions = [json.loads(line) for line in tests[arguments.held_out :][: arguments.questions]]
    ask(program, scratch / "run", questions, arguments.tokens)


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "banking77":
            try:
                base, records = gsm8k.find(arguments.model, arguments.records)
            except gsm8k.Missing as cause:
                sys.exit(str(cause))
            compare(arguments, base, records, Path(scratch))
        if arguments.only != "gsm8k":
            banking77_quality.report(arguments, Path(scratch))


if __name__ == "__main__":
    main()
