"""Trains the cases with PyTorch and transformers. `make reference-values` runs it to write reference_values.json."""

import json
import math
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from cases import CASES, STEPS, movements, step_records, write_model


def load_strictly(folder, dtype=torch.float32):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def rate(settings, step):
    lr, warmup = settings["lr"], settings["warmup"]
    if step <= warmup:
        return lr * step / warmup
    p = (step - warmup) / (STEPS - warmup)
    share = {"constant": 1, "linear": 1 - p, "cosine": (1 + math.cos(math.pi * p)) / 2, "wsd": min(1, 5 * (1 - p))}
    return lr * (0.1 + 0.9 * share[settings["schedule"]])


def make_optimizer(model, settings):
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": settings["weight_decay"]},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0.0},
    ]
    if settings["optimizer"] == "adamw":
        return torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=settings.get("eps", 1e-8))
    return torch.optim.SGD(groups, momentum=settings.get("momentum", 0), nesterov=settings.get("nesterov", False))


def batch_loss(model, records):
    """transformers' own loss over the records, padded on the right; and the number of targets."""
    longest = max(len(record["input_ids"]) for record in records)

    def padded(key, filler):
        return torch.tensor([record[key] + [filler] * (longest - len(record[key])) for record in records])

    labels = padded("labels", -100)
    mask = padded("input_ids", -1) >= 0
    loss = model(input_ids=padded("input_ids", 0), attention_mask=mask, labels=labels, use_cache=False).loss
    return loss, int((labels[:, 1:] != -100).sum())


def loss_in_double(logits, labels, **_):
    """Over a real vocabulary, PyTorch's float32 softmax loses the small terms of its sum. On SmolLM2 that puts its
    gradients about 2e-4 away from those of a float64 run, while gradpipe's are within 1e-5."""
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).double(), labels[:, 1:].flatten())


def train_model(model, settings, steps, step_loss=batch_loss):
    optimizer = make_optimizer(model.train(), settings)
    seen = {"loss": [], "grad_norm": [], "lr": [], "targets": []}
    for step, records in enumerate(steps, 1):
        loss, targets = step_loss(model, records)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip"] or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = rate(settings, step)
        optimizer.step()
        optimizer.zero_grad()
        for key, value in zip(seen, (loss.item(), norm.item(), rate(settings, step), targets), strict=True):
            seen[key].append(value)
    return seen


def train(folder, settings, steps, loss_function=None):
    model = load_strictly(folder)
    if loss_function:
        model.loss_function = loss_function
    return train_model(model, settings, steps), model


def train_case(base, case):
    return train(write_model(base / "reference", case.config), case.trainer, step_records(case.pack))


def main():
    """With names on the command line, other cases keep their stored values, if these versions made them."""
    path, lines = Path(__file__).with_name("reference_values.json"), []
    stored, chosen = json.loads(path.read_text()), sys.argv[1:] or list(CASES)
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    if unknown := set(chosen) - set(CASES):
        sys.exit(f"cases.py has no case {', '.join(sorted(unknown))}")
    for name, case in CASES.items():
        if name not in chosen and name in stored and stored["made with"] == versions:
            lines.append(f'"{name}": {json.dumps(stored[name])}')
            continue
        with tempfile.TemporaryDirectory() as base:
            seen, model = train_case(Path(base), case)
        last = {key: value.flatten().tolist() for key, value in model.state_dict().items()}
        moved = {key: [float(f"{each:.7g}") for each in pair] for key, pair in movements(case.config, last).items()}
        lines.append(f'"{name}": {json.dumps({**seen, "movements": moved})}')
    path.write_text("{\n" + ",\n".join([f'"made with": "{versions}"', *lines]) + "\n}\n")


if __name__ == "__main__":
    main()
