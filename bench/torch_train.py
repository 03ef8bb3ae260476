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

Batch = dict[str, Any]  # a model's keyword arguments


def padded(rows: list[dict[str, list[int]]]) -> Batch:
    """On the right, to the longest of these rows."""
    longest = max(len(row["input_ids"]) for row in rows)

    def column(key: str, filler: int) -> Any:
        return torch.tensor([row[key] + [filler] * (longest - len(row[key])) for row in rows])

    mask = column("input_ids", -1) >= 0
    return {"input_ids": column("input_ids", 0), "labels": column("labels", -100), "attention_mask": mask}


def steps(arguments: argparse.Namespace, vocabulary: int) -> Iterator[list[Batch]]:
    """Each step's micro-batches."""
    if arguments.rows:
        rows = itertools.cycle(map(json.loads, arguments.rows.read_text().splitlines()))
        while True:
            yield [padded(list(itertools.islice(rows, arguments.batch)))]
    while True:
        ids = torch.randint(vocabulary, (arguments.batch, arguments.seq_len), device=arguments.device)
        parts = [part.clone() for part in ids.split(arguments.micro_batch or arguments.batch)]
        yield [{"input_ids": part, "labels": part} for part in parts]


def make_model(arguments: argparse.Namespace) -> Any:
    config = AutoConfig.from_pretrained(arguments.model, use_cache=False)
    # Under torch.compile transformers spells out the causal mask, which bars SDPA's flash kernels on a GPU. It makes no
    # mask for an implementation that it does not know, and SDPA is then simply told that the rows are causal.
    AttentionInterface.register("causal_only", sdpa_attention_forward)
    options = {"attn_implementation": "causal_only" if arguments.no_mask else "sdpa", "dtype": torch.float32}
    if arguments.model.is_dir():
        model = AutoModelForCausalLM.from_pretrained(arguments.model, config=config, **options)
    else:
        with torch.device(arguments.device):
            model = AutoModelForCausalLM.from_config(config, **options)
    model.loss_type = "ForCausalLM"  # GPT-2 would warn that it is unset, which splits the compiled graph
    if arguments.lora:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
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

    with open(os.devnull if rank else arguments.records, "w") as records:
        for step, batches in enumerate(steps(arguments, config.vocab_size), 1):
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
            if arguments.rows:
                record["tokens"] = int(batches[0]["attention_mask"].sum())
                record["targets"] = int((batches[0]["labels"][:, 1:] != -100).sum())
            if arguments.device == "cuda":
                record["device_bytes"] = torch.cuda.max_memory_allocated()
            print(json.dumps({**record, "time": time.time()}), file=records, flush=True)


if __name__ == "__main__":
    main()
