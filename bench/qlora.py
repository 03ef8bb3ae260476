"""LoRA on a 4-bit base of Llama-3.1-8B's shape: its layers' speed against bf16 ones, and the whole model's memory."""

import json
import struct
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from math import prod
from pathlib import Path
from typing import Any

import torch

from contestant import Contestant, family, pss_bytes

CONFIG = Path(__file__).resolve().parents[1] / "share/models/llama-8b/config.json"
TOKENS, TURNS = 256, 12
ROOM = "6.3G"  # as on a small machine; one that has more keeps more activations
SETTINGS = ["loader.data=synthetic", "loader.split=", "loader.batch=1", f"loader.seq_len={TOKENS}", "trainer.tune=lora"]
SETTINGS += ["trainer.lr=1e-4", "trainer.warmup=0"]


def shapes(config: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
    width, hidden, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width], "mlp.down_proj": [width, hidden]}
    layer |= {f"mlp.{name}_proj": [hidden, width] for name in ("gate", "up")}
    layer |= {f"self_attn.{name}_proj": [keys if name in "kv" else width, width] for name in "qkvo"}
    yield from {
        "model.embed_tokens": [vocabulary, width],
        "model.norm": [width],
        "lm_head": [vocabulary, width],
    }.items()
    for index in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in layer.items())


def write_model(folder: Path, **changes: int) -> Path:
    """In bf16, as the hub has it. The matrices repeat one run of random numbers, which is quick to write."""
    config, header, end = json.loads(CONFIG.read_text()) | changes, {}, 0
    for name, shape in shapes(config):
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + 2 * prod(shape)]}
        end += 2 * prod(shape)
    noise, ones = (
        each.bfloat16().view(torch.uint8).numpy() for each in (0.02 * torch.randn(9_999_991), torch.ones(1 << 16))
    )
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text := json.dumps(header).encode())) + text)
        for _, shape in shapes(config):
            values, size = noise if len(shape) == 2 else ones, 2 * prod(shape)
            for first in range(0, size, len(values)):
                file.write(values[: size - first].data)
    return folder


def race_layers(start: Callable[..., Contestant], take_turns: Callable[..., None], scratch: Path) -> None:
    model = write_model(scratch / "layers", num_hidden_layers=2, vocab_size=512)
    endless = [*SETTINGS, f"run.model={model}", "run.steps=1000000", "checkpointer.every=never"]
    with ExitStack() as stack:
        runs = [
            stack.enter_context(closing(start(*endless, f"trainer.quantize={each}", name=each)))
            for each in ("none", "nf4")
        ]
        for run in runs:
            run.warm_up(1)
        take_turns(runs, TURNS)
        floats, nf4 = (run.step_seconds() for run in runs)
    print(f"\ntwo layers of Llama-3.1-8B, LoRA, 1 x {TOKENS}: a step takes {floats:.2f} s from bf16 weights,", end=" ")
    print(f"and {nf4:.2f} s from NF4, which is {floats / nf4:.2f} of the speed")


def measure_whole(build: Path, scratch: Path) -> None:
    """From the first process to the last, so loading and saving count. It writes a model of 16 GB."""
    settings = [*SETTINGS, f"run.model={write_model(scratch / 'whole')}", "run.steps=2", "trainer.quantize=nf4"]
    command = [str(build / "bin/gradpipe"), "run", "pretrain", *settings, f"run.dir={scratch}/run", "run.device=cpu"]
    peak, launched = 0, time.time()
    with subprocess.Popen([*command, f"trainer.device_memory={ROOM}"], stdout=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with suppress(OSError):  # a process ended meanwhile
                peak = max(peak, sum(map(pss_bytes, family(run.pid))))
            time.sleep(0.5)
    if run.returncode:
        raise SystemExit(f"the run ended with status {run.returncode}")
    records = [json.loads(line) for line in (scratch / "run/metrics.jsonl").read_text().splitlines()]
    start, *_, last = (each for each in records if each["event"] in ("start", "step"))
    print(f"\nLlama-3.1-8B, LoRA on NF4, 1 x {TOKENS}: loaded in {start['time'] - launched:.0f} s;", end=" ")
    print(f"a step takes {last['step_seconds']:.1f} s; all processes take at most {peak / 2**30:.2f} GiB")
