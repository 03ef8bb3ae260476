"""The peer: trains a transformers model and writes a JSON line a step, as metrics.jsonl has them.

It runs until it is killed.
"""

import argparse
import itertools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import gloo_group
from gsm8k import Row

Batch = dict[str, Any]  # a model's keyword arguments
Step = tuple[list[Batch], dict[str, int]]  # the micro-batches, and the counts for the step's record


def padded(rows: list[Row]) -> Batch:
    """On the right, to the longest of these rows."""
    longest = max(len(row["input_ids"]) for row in rows)

    def column(key: str, filler: int) -> Any:
        return torch.tensor([row[key] + [filler] * (longest - len(row[key])) for row in rows])

    mask = column("input_ids", -1) >= 0
    return {"input_ids": column("input_ids", 0), "labels": column("labels", -100), "attention_mask": mask}


def cut(rows: list[Row], size: int) -> list[list[Row]]:
    return [rows[at : at + size] for at in range(0, len(rows), size)]


def given_steps(arguments: argparse.Namespace) -> Iterator[Step]:
    """All lie on the device before the first is taken, so that loading costs the peer nothing."""
    steps = cut(list(map(json.loads, arguments.rows.read_text().splitlines())), arguments.batch)
    micro_batch = arguments.micro_batch or arguments.batch
    if arguments.flatten:
        from flat_rows import flatten

        passes = flatten(steps, micro_batch)
    else:
        passes = [list(map(padded, cut(rows, micro_batch))) for rows in steps]

    def placed(batch: Batch) -> Batch:
        return {key: value.to(arguments.device) if torch.is_tensor(value) else value for key, value in batch.items()}

    def counts(rows: list[Row]) -> dict[str, int]:
        targets = sum(label != -100 for row in rows for label in row["labels"][1:])
        return {"tokens": sum(len(row["input_ids"]) for row in rows), "targets": targets}

    ready = [(list(map(placed, batches)), counts(rows)) for batches, rows in zip(passes, steps, strict=True)]
    return itertools.cycle(ready)


def random_steps(arguments: argparse.Namespace, vocabulary: int) -> Iterator[Step]:
    while True:
        ids = torch.randint(vocabulary, (arguments.batch, arguments.seq_len), device=arguments.device)
        parts = [part.clone() for part in ids.split(arguments.micro_batch or arguments.batch)]
        yield [{"input_ids": part, "labels": part} for part in parts], {"tokens": ids.numel()}


def attention_name(arguments: argparse.Namespace) -> str:
    """Under torch.compile transformers spells out the causal mask, which bars SDPA's flash kernels on a GPU. It makes
    no mask for an implementation that it does not know, and SDPA is then simply told that the rows are causal."""
    if arguments.flatten:
        from flat_rows import attention

        AttentionInterface.register("maskless", attention)
    elif arguments.no_mask:
        AttentionInterface.register("maskless", sdpa_attention_forward)
    else:
        return "sdpa"
    return "maskless"


def make_model(arguments: argparse.Namespace) -> Any:
    config = AutoConfig.from_pretrained(arguments.model, use_cache=False)
    dtype = torch.bfloat16 if arguments.bf16_weights else torch.float32
    options = {"attn_implementation": attention_name(arguments), "dtype": dtype}
    if arguments.model.is_dir():
        model = AutoModelForCausalLM.from_pretrained(arguments.model, config=config, **options)
    else:
        with torch.device(arguments.device):
            model = AutoModelForCausalLM.from_config(config, **options)
    model.loss_type = "ForCausalLM"  # GPT-2 would warn that it is unset, which splits the compiled graph
    if arguments.lora:
        from peft import LoraConfig, get_peft_model

        targets = "all-linear" if arguments.all_linear else ["q_proj", "v_proj"]
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=targets)
        model = get_peft_model(model, lora)
    return model.to(arguments.device).train()


def spread(model: Any, parallel: str | None) -> Any:
    if parallel == "DDP":
        return torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, forward_sync_buffers=False
        )
    if parallel == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        for part in (*model.model.layers, model):
            fully_shard(part)
    return model


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder, or a config.json for random weights")
    parser.add_argument("records")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--seq-len", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--rows", type=Path, help="from `gradpipe data --json`, instead of random ones")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--autocast", action="store_true", help="to bf16")
    parser.add_argument("--no-mask", action="store_true", help="for full rows of a model that has no window")
    parser.add_argument("--lora", action="store_true", help="of rank 8, on q and v")
    parser.add_argument("--all-linear", action="store_true", help="LoRA is on every linear layer but the head")
    parser.add_argument("--bf16-weights", action="store_true", help="for a frozen base; LoRA's stay in float32")
    parser.add_argument("--flatten", action="store_true", help="join --rows instead of padding them")
    parser.add_argument("--parallel", choices=["DDP", "FSDP2"], help="two ranks, each with --batch and --threads")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    rank = gloo_group.join(2, Path(f"{arguments.records}.meeting")) if arguments.parallel else 0
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    model = make_model(arguments)
    config, model = model.config, spread(model, arguments.parallel)
    torch.manual_seed(rank)
    parameters = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": 0.0 if arguments.lora else 0.1},
        {"params": [each for each in parameters if each.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-4, betas=(0.9, 0.95), fused=True)
    forward = torch.compile(model) if arguments.compile else model
    steps = given_steps(arguments) if arguments.rows else random_steps(arguments, config.vocab_size)

    with open(os.devnull if rank else arguments.records, "w") as records:
        for step, (batches, counts) in enumerate(steps, 1):
            losses = []
            for batch in batches:
                with torch.autocast(arguments.device, torch.bfloat16, enabled=arguments.autocast):
                    loss = forward(**batch).loss / len(batches)
                loss.backward()
                losses.append(loss.detach())
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            record = {"event": "step", "step": step, "loss": torch.stack(losses).sum().item()}  # waits for a GPU
            if arguments.device == "cuda":
                record["device_bytes"] = torch.cuda.max_memory_allocated()
            print(json.dumps({**record, **counts, "time": time.time()}), file=records, flush=True)


if __name__ == "__main__":
    main()
