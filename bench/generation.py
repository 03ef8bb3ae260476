"""Greedy generation from one prompt and from 32, and the first token: gradpipe against transformers and llama.cpp."""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0))
NEW_TOKENS, TURNS, STARTS = 48, 3, 9
WORKS = {"one sequence": [16], "32 prompts": [8 + 3 * number for number in range(32)]}
FIRST_PROMPT = "Once upon a time"

Prompts = list[list[int]]
Contestant = Callable[[Prompts], float]  # gives its seconds


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--llama-cpp", type=Path, help="a folder with its programs; else BUILD/llama.cpp/bin")


class Gradpipe:
    """`generate --input -`, which stays open. No prompt starts as another does, so its cache saves it nothing."""

    def __init__(self, program: Path, model: Path, scratch: Path, precision: str) -> None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        for each in model.iterdir():
            if each.name != "generation_config.json":
                (folder / each.name).symlink_to(each.resolve())
        end = json.loads((model / "config.json").read_text())["eos_token_id"]
        settings = {"do_sample": False, "eos_token_id": end, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        (folder / "generation_config.json").write_text(json.dumps(settings))
        command = [str(program), "generate", str(folder), "--input", "-", "--json", "--device", "cpu"]
        command += ["--precision", precision]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.answers: Prompts = []

    def __call__(self, prompts: Prompts) -> float:
        assert self.process.stdin and self.process.stdout
        start = time.perf_counter()
        self.process.stdin.write("".join(json.dumps({"input_ids": ids}) + "\n" for ids in prompts))
        self.process.stdin.flush()
        self.answers = [json.loads(self.process.stdout.readline())["ids"] for _ in prompts]
        assert {len(ids) for ids in self.answers} == {NEW_TOKENS}
        return time.perf_counter() - start


class Transformers:
    def __init__(self, model: Path, dtype: str) -> None:
        from transformers import AutoModelForCausalLM

        self.model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self.answers: Prompts = []

    def __call__(self, prompts: Prompts) -> float:
        import torch

        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(each)) + each for each in prompts])
        mask = torch.tensor([[0] * (longest - len(each)) + [1] * len(each) for each in prompts])
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        start = time.perf_counter()
        with torch.inference_mode():
            made = self.model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)
        self.answers = made[:, longest:].tolist()
        return time.perf_counter() - start


def run_llama_batch(programs: Path, file: Path, prompts: Prompts) -> float:
    """Its own benchmark, which draws no tokens and gives every prompt the mean length."""
    length = sum(map(len, prompts)) // len(prompts)
    sizes = ["-npp", length, "-ntg", NEW_TOKENS - 1, "-npl", len(prompts), "-c", 256 * len(prompts), "-t", CORES]
    command = [programs / "llama-batched-bench", "-m", file, *sizes, "--output-format", "jsonl"]
    printed = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
    return float(json.loads(printed.strip().splitlines()[-1])["t"])


def export_files(program: Path, model: Path, scratch: Path) -> dict[str, Path]:
    files = {kind: scratch / f"{kind}.gguf" for kind in ("bf16", "f16")}
    for kind, file in files.items():
        subprocess.run([program, "export", model, file, "--quant", kind], check=True, capture_output=True)
    return files


def take_turns(work: str, contestants: dict[str, Contestant], turns: int) -> dict[str, list[float]]:
    draw = random.Random(work)
    times: dict[str, list[float]] = {who: [] for who in contestants}
    for _ in range(turns):
        prompts = [[draw.randrange(100, 20000) for _ in range(length)] for length in WORKS[work]]
        for who, contestant in contestants.items():
            times[who].append(contestant(prompts))
    return times


def report(times: dict[str, list[float]], tokens: int) -> None:
    for who, seconds in times.items():
        ratio = statistics.median(theirs / own for theirs, own in zip(seconds, times["gradpipe"], strict=True))
        against = "" if who == "gradpipe" else f"; gradpipe in fp32 makes {ratio:.2f} times as many"
        print(f"  {who:<26}{tokens / statistics.median(seconds):>8.1f} tokens/s{against}")


def race_to_first_token(program: Path, model: Path, programs: Path, files: dict[str, Path]) -> None:
    """Whole processes, from files in the page cache. llama.cpp goes without its warm-up and with a small context."""
    commands: dict[str, list[Any]] = {
        "gradpipe": [program, "generate", model, "--prompt", FIRST_PROMPT, "--tokens", 1, "--device", "cpu"]
    }
    lean = ["-p", FIRST_PROMPT, "-n", 1, "-t", CORES, "-c", 256, "-no-cnv", "--no-warmup", "-fit", "off"]
    for kind, file in files.items():
        commands[f"llama.cpp, {kind}"] = [programs / "llama-completion", "-m", file, *lean]
    times: dict[str, list[float]] = {who: [] for who in commands}
    said = b""
    for who, command in [*commands.items()] * STARTS:
        start = time.perf_counter()
        said = subprocess.run(list(map(str, command)), check=True, stdin=subprocess.DEVNULL, capture_output=True).stderr
        times[who].append(time.perf_counter() - start)
    print("\ngenerating, the first token with loading")
    for who, seconds in times.items():
        print(f"  {who:<26}{statistics.median(seconds) * 1000:>8.0f} ms")
    if files:
        print(f"  this llama.cpp was built for {' '.join(re.findall(r'((?:S?SSE|AVX)[0-9A-Z_]*) = 1', said.decode()))}")


def race(build: Path, scratch: Path, model: Path, llama_cpp: Path | None, turns: int) -> None:
    program, programs = build / "bin/gradpipe", llama_cpp or build / "llama.cpp/bin"
    files = export_files(program, model, scratch) if programs.exists() else {}
    if not files:
        print(f"\ngenerating: without llama.cpp, since {programs} is not here")
    race_to_first_token(program, model, programs, files)
    ours, rounded = (Gradpipe(program, model, scratch, precision) for precision in ("fp32", "bf16"))
    exact, narrow = (Transformers(model, dtype) for dtype in ("float32", "bfloat16"))
    with ours.process, rounded.process:
        for each in (ours, rounded, exact, narrow):
            each([[1, 2, 3]])
        for name in WORKS:
            peers: dict[str, Contestant] = {
                "gradpipe, bf16": rounded,
                "transformers, float32": exact,
                "transformers, bfloat16": narrow,
            }
            peers |= {f"llama.cpp, {kind}": partial(run_llama_batch, programs, file) for kind, file in files.items()}
            times = take_turns(name, {"gradpipe": ours, **peers}, turns)
            same = sum(a == b for a, b in zip(ours.answers, exact.answers, strict=True))
            print(f"\ngenerating, {name}: {same} of {len(ours.answers)} have the ids of transformers in float32")
            report(times, len(WORKS[name]) * NEW_TOKENS)
