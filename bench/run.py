"""Runs gradpipe and PyTorch in turns on the same cores. docs/performance.md explains the method."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import averaging
import banking77
import decoding
import generation
import growth
import gsm8k
import images
import qlora
import recovery
import tokenizing
from contestant import Contestant, Record, kernel_choices

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
TURN_SECONDS = 1


@dataclass(frozen=True)
class Work:
    config: Path
    batch: int
    seq_len: int
    warm_steps: int
    turns: int
    lora: bool = False
    parallel: str | None = None  # the peer's way to use two replicas, a key of PARALLEL


WORKS = {
    "small": Work(HERE.parent / "share/models/small/config.json", 8, 256, warm_steps=10, turns=10),
    "gpt2-124m": Work(HERE / "models/gpt2-124m.json", 4, 64, warm_steps=2, turns=20),
    "smollm2-135m": Work(HERE / "models/smollm2-135m.json", 2, 512, warm_steps=2, turns=20),
    "lora": Work(HERE / "models/smollm2-135m.json", 2, 512, warm_steps=2, turns=20, lora=True),
    "gemma3": Work(HERE / "models/gemma3-100m.json", 2, 512, warm_steps=2, turns=20),
    "qwen3.5": Work(HERE / "models/qwen3.5-100m.json", 2, 512, warm_steps=2, turns=20),
    "experts": Work(HERE / "models/experts-100m.json", 2, 512, warm_steps=2, turns=20),
}
PARALLEL = {"DDP": ["trainer.replicas=2"], "FSDP2": ["trainer.replicas=2", "trainer.zero=3"]}
WORKS |= {name.lower(): replace(WORKS["small"], parallel=name) for name in PARALLEL}
LORA = ["trainer.tune=lora", "trainer.lora_r=8", "trainer.lora_alpha=16", "trainer.lora_targets=q_proj,v_proj"]
ENDLESS = ["run.steps=1000000", "trainer.lr=3e-4", "trainer.warmup=0", "checkpointer.every=never"]
RECORDS_A_STEP, RECORDS_TURNS = 8, 60


def start_gradpipe(build: Path, scratch: Path, *overrides: str, name: str = "gradpipe") -> Contestant:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    command = [str(build / "bin/gradpipe"), "run", "pretrain", f"run.dir={folder}", "run.device=cpu", *overrides]
    environment = {"TMPDIR": str(scratch), "XDG_CACHE_HOME": str(scratch)}
    return Contestant(name, command, environment, folder / "metrics.jsonl")


def endless_run(work: Work) -> list[str]:
    """One that never saves."""
    rows = ["data=synthetic", "split=", f"batch={work.batch}", f"seq_len={work.seq_len}"]
    ways = [*(LORA if work.lora else []), *(PARALLEL[work.parallel] if work.parallel else [])]
    return [*(f"loader.{each}" for each in rows), f"run.model={work.config}", *ENDLESS, *ways]


def start_torch(scratch: Path, work: Work, compiled: bool, *options: str) -> Contestant:
    path = Path(tempfile.mkdtemp(dir=scratch)) / "metrics.jsonl"
    ranks = 2 if work.parallel else 1
    command = [sys.executable, str(HERE / "torch_train.py"), str(work.config), str(path)]
    command += [f"--batch={work.batch // ranks}", f"--seq-len={work.seq_len}", f"--threads={max(CORES // ranks, 1)}"]
    command += [*(["--compile"] if compiled else []), *(["--lora"] if work.lora else []), *options]
    command += [f"--parallel={work.parallel}"] if work.parallel else []
    # An allocator that keeps its pages, and no idle compiler processes to count against it.
    tuned = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    name = f"{work.parallel or ('peft' if work.lora else 'PyTorch')}, {'compiled' if compiled else 'eager'}"
    return Contestant(name, command, tuned, path)


def measure_peak(build: Path) -> float:
    return float(subprocess.check_output([build / "bench/peak"]))


def report_phases(steps: list[Record]) -> None:
    total = sum(step["step_seconds"] for step in steps)
    phases = ("forward", "backward", "optimizer")
    shares = [f"{phase} {sum(step[f'{phase}_seconds'] for step in steps) / total:.1%}" for phase in phases]
    waited = sum(sum(step["wait_seconds"].values()) for step in steps)
    print(f"  {', '.join(shares)}, waiting for other stages {waited / total:.3%}", flush=True)


def take_turns(contestants: list[Contestant], turns: int) -> None:
    """And then more, until each has a whole step."""
    while turns > 0 or not all(contestant.spans() for contestant in contestants):
        for contestant in contestants:
            contestant.take_turn(TURN_SECONDS)
        turns -= 1


def write_bf16_model(work: Work, build: Path, scratch: Path) -> Path:
    """The work's shape as the hub has such a model: in a file of bf16."""
    rows = ["loader.batch=1", "loader.seq_len=8", "run.steps=1", "checkpointer.dtype=bf16"]
    command = [str(build / "bin/gradpipe"), "run", "pretrain", *endless_run(replace(work, lora=False)), *rows]
    subprocess.run([*command, "run.device=cpu", f"run.dir={scratch}/bf16"], stdout=subprocess.DEVNULL, check=True)
    return scratch / "bf16/final"


def variants(work: Work, build: Path, scratch: Path) -> dict[str, list[str]]:
    """gradpipe's entries, as further overrides."""
    entries = kernel_choices()
    if work.lora:
        entries["gradpipe, from a bf16 file"] = [f"run.model={write_bf16_model(work, build, scratch)}"]
    return entries


def race(name: str, work: Work, build: Path, scratch: Path) -> None:
    peak_gflops = measure_peak(build)
    with ExitStack() as stack:
        ours, peers, unbroken = [], [], []
        for entry, overrides in variants(work, build, scratch).items():
            started = start_gradpipe(build, scratch, *endless_run(work), *overrides, name=entry)
            ours.append(stack.enter_context(closing(started)))
            unbroken.append(ours[-1].warm_up(work.warm_steps)[1:])
        for compiled in (False, True):
            peers.append(stack.enter_context(closing(start_torch(scratch, work, compiled))))
            peers[-1].warm_up(work.warm_steps)
        take_turns([*ours, *peers], work.turns)
        peak_gflops = max(peak_gflops, measure_peak(build))  # on a shared machine, one reading may be far too low
        seconds = {contestant: contestant.step_seconds() for contestant in [*ours, *peers]}
        slower, faster = sorted(peers, key=lambda peer: -seconds[peer])
        for contestant in (slower, faster, *reversed(ours)):  # in this order, since they share their libraries' pages
            contestant.measure_memory()
            contestant.close()

    flops = unbroken[0][0]["tflops"] * 1e12 * unbroken[0][0]["step_seconds"]
    title = f"{name}, {work.batch} x {work.seq_len}"
    print(f"\n{title:<31}tokens/s  of {peak_gflops:>4.0f}   memory   against the faster peer")
    for contestant, step in seconds.items():
        speed, share = work.batch * work.seq_len / step, flops / step / 1e9 / peak_gflops
        ratios = f"{seconds[faster] / step:.2f} times, in {contestant.peak_bytes / faster.peak_bytes:.3f} of its memory"
        figures = f"{speed:>10,.0f}{share:>9.0%}{contestant.peak_bytes / 1e9:>6.2f} GB"
        print(f"  {contestant.name:<27}{figures}   {ratios if contestant in ours else ''}".rstrip())
    report_phases(unbroken[0])


def race_on_records(model: Path, records: Path, turns: int, build: Path, scratch: Path) -> None:
    """Steps differ in length, so the two are compared over the steps that both took. For the same reason the peer is
    not compiled."""
    settings = [*gsm8k.settings(model, records, RECORDS_A_STEP), *LORA, *ENDLESS]
    gsm8k.write_rows(build, settings, scratch / "rows.jsonl")
    work = Work(model, RECORDS_A_STEP, gsm8k.SEQ_LEN, warm_steps=1, turns=turns, lora=True)
    with ExitStack() as stack:
        ours = stack.enter_context(closing(start_gradpipe(build, scratch, *settings)))
        ours.warm_up(work.warm_steps)
        peer = stack.enter_context(closing(start_torch(scratch, work, False, f"--rows={scratch / 'rows.jsonl'}")))
        peer.warm_up(work.warm_steps)
        take_turns([ours, peer], work.turns)
        while not (steps := ours.spans().keys() & peer.spans().keys()):
            take_turns([ours, peer], 1)
        for own, other in zip(ours.records()[: max(steps)], peer.records(), strict=False):
            if own["epoch"] == 1 and (own["tokens"], own["targets"]) != (other["tokens"], other["targets"]):
                sys.exit(f"gradpipe and peft had different rows at step {own['step']}")
        seconds = {each: sum(map(each.spans().__getitem__, steps)) for each in (ours, peer)}
        for contestant in (peer, ours):
            contestant.measure_memory()
            contestant.close()

    print(f"\n{f'gsm8k, {len(steps)} steps of {work.batch}':<30}records/s   memory")
    for contestant, total in seconds.items():
        print(f"  {contestant.name:<27}{len(steps) * work.batch / total:>10.2f}{contestant.peak_bytes / 1e9:>6.2f} GB")
    ratio, memory = seconds[peer] / seconds[ours], ours.peak_bytes / peer.peak_bytes
    print(f"  {ratio:.2f} times padded transformers with peft, in {memory:.2f} of its memory")


def report_start(build: Path, scratch: Path) -> None:
    with closing(start_gradpipe(build, scratch)) as demo:
        step = demo.warm_up(1)[0]["time"] - demo.launched
        first = demo.records(None)[0]["time"] - demo.launched
    print(f"the demo, with an empty token cache: first record after {first:.2f} s, first step after {step:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE.parent / "build")
    others = [
        "averaging",
        "banking77",
        "decoding",
        "generation",
        "growth",
        "gsm8k",
        "matmul",
        "qlora",
        "qlora-8b",
        "recovery",
        "tokenizing",
    ]
    parser.add_argument("--only", choices=[*WORKS, *images.WORKS, *others])
    parser.add_argument("--turns", type=int, help="instead of each work's own number")
    gsm8k.add_options(parser)
    banking77.add_options(parser)
    generation.add_options(parser)
    arguments = parser.parse_args()
    print(f"{CORES} cores, with a measured FMA peak of {measure_peak(arguments.build):.0f} GFLOP/s")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        folders = arguments.build, Path(scratch)
        report_start(*folders)
        for name, work in WORKS.items():
            if arguments.only in (None, name):
                race(name, replace(work, turns=arguments.turns or work.turns), *folders)
        images.race(*folders, arguments.only, partial(take_turns, turns=arguments.turns or images.TURNS))
        if arguments.only in (None, "matmul"):
            subprocess.run([arguments.build / "bench/matmul"], check=True)
        if arguments.only in (None, "qlora"):
            qlora.race_layers(partial(start_gradpipe, *folders), take_turns, folders[1])
        if arguments.only == "qlora-8b":
            qlora.measure_whole(*folders)
        if arguments.only in (None, "tokenizing"):
            tokenizing.race(*folders)
        if arguments.only in (None, "growth"):
            growth.report(partial(start_gradpipe, *folders), *folders)
        if arguments.only in (None, "averaging"):
            averaging.race(*folders)
        if arguments.only in (None, "decoding"):
            decoding.race(*folders, arguments.turns or decoding.TURNS)
        if arguments.only in (None, "generation"):
            try:
                model = gsm8k.find_model(arguments.model)
            except gsm8k.Missing as cause:
                print(f"\ngenerating: skipped, since {cause}")
            else:
                generation.race(*folders, model, arguments.llama_cpp, arguments.turns or generation.TURNS)
        if arguments.only in (None, "recovery"):
            start, work = partial(start_gradpipe, *folders), WORKS["smollm2-135m"]
            recovery.report_restarts(start)
            recovery.report_checkpoints(start, folders[1], endless_run(work), work.config)
            recovery.report_resuming(*folders)
        if arguments.only in (None, "banking77"):
            banking77.race(partial(start_gradpipe, *folders), arguments, folders[1])
        if arguments.only in (None, "gsm8k"):
            try:
                model, records = gsm8k.find(arguments.model, arguments.records)
            except gsm8k.Missing as cause:
                print(f"\ngsm8k: skipped, since {cause}")
            else:
                race_on_records(model, records, arguments.turns or RECORDS_TURNS, *folders)


if __name__ == "__main__":
    main()
