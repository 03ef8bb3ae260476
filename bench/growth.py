"""Whether cost grows faster than the job: each measure at one size, and at ten times that."""

import json
import statistics
import subprocess
import time
from contextlib import closing
from pathlib import Path

import corpus
from contestant import pss_bytes
from recovery import HERE, Starter, stages, wait_until
from tokenizing import TOKENIZER

STEPS, RECORDS = 200_000, 1_000_000


def status_bytes(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def report_row_length(start: Starter, scratch: Path) -> None:
    config = json.loads((HERE.parent / "share/models/small/config.json").read_text())
    (scratch / "long.json").write_text(json.dumps({**config, "max_position_embeddings": 1 << 15}))
    rows = [f"run.model={scratch}/long.json", "loader.data=synthetic", "loader.split=", "loader.batch=1"]
    for length in (16, 1024, 10240):
        with closing(start(*rows, f"loader.seq_len={length}", "checkpointer.every=never")) as run:
            run.warm_up(2)
            print(f"  a row of {length:,} tokens: {sum(map(pss_bytes, run.pids)) / 1e6:,.0f} MB", flush=True)


def report_corpus(start: Starter, scratch: Path) -> None:
    model = corpus.speck(scratch, TOKENIZER, 50257) if TOKENIZER.exists() else corpus.speck(scratch)
    for size in (10**8, 10**9):
        corpus.write_text(scratch / "growing.jsonl", size)
        with closing(start(*model, f"loader.data={scratch}/growing.jsonl", "run.steps=1000000")) as run:
            wait_until(lambda: run.path.with_name("status.json").exists() and "loader" in stages(run))
            loader, own = stages(run)["loader"]["pid"], 0
            while len(run.records()) < 10:
                own = max(own, status_bytes(loader, "RssAnon"))
                time.sleep(0.02)
            seconds, mapped = run.records()[0]["time"] - run.launched, status_bytes(loader, "VmHWM")
        memory = f"the loader's peak is {own / 1e6:.0f} MB, and {mapped / 1e6:.0f} MB with mapped files"
        print(f"  {size / 1e6:,.0f} MB of text: first step after {seconds:.1f} s; {memory}")
    (scratch / "growing.jsonl").unlink()


def report_steps(start: Starter, scratch: Path) -> Path:
    """Returns the run's folder."""
    tiny = ["loader.batch=1", "loader.seq_len=16", "trainer.threads=1", "checkpointer.every=never"]
    with closing(start(*corpus.speck(scratch), *tiny, f"run.steps={10 * RECORDS}")) as run:
        first, memory = run.warm_up(1)[-1], {}
        run.take_turn(0)
        line_bytes = run.path.stat().st_size / len(run.records(None))
        for steps in (STEPS // 10, STEPS):
            while run.path.stat().st_size < steps * line_bytes:
                run.take_turn(0.25)
            memory[run.records()[-1]["step"]] = sum(map(pss_bytes, run.pids))
        each = sum(end - begin for begin, end in run.turns) / (max(memory) - first["step"])
        phases = ("forward_seconds", "backward_seconds", "optimizer_seconds")
        arithmetic = statistics.mean(sum(step[phase] for phase in phases) for step in run.records())
    for step, held in memory.items():
        print(f"  after {step:,} steps of 16 tokens: {held / 1e6:.1f} MB")
    print(
        f"  such a step takes {each * 1e6:.0f} microseconds, {(each - arithmetic) * 1e6:.0f} outside its three phases"
    )
    return run.path.parent


def report_viewers(build: Path, folder: Path) -> None:
    """The run's records are continued by repeating its steps."""
    path = folder / "metrics.jsonl"
    records = [json.loads(line) for line in path.read_text().split("\n")[:10_000]]
    steps = [record for record in records if record["event"] == "step"]
    for count in (RECORDS // 10, RECORDS):
        with open(path, "w") as out:
            print(json.dumps(records[0]), file=out)
            for step in range(1, count + 1):
                print(json.dumps({**steps[step % len(steps)], "step": step, "time": steps[0]["time"] + step}), file=out)
        times = []
        for command in ("tail -n 20", "tail --json", "tail", "top", "report"):
            began = time.perf_counter()
            subprocess.run([build / "bin/gradpipe", *command.split(), folder], stdout=subprocess.DEVNULL, check=True)
            times.append(f"{command} {time.perf_counter() - began:.2f} s")
        print(f"  {count:,} records: {', '.join(times)}")


def report(start: Starter, build: Path, scratch: Path) -> None:
    print("\ngrowth")
    report_row_length(start, scratch)
    report_corpus(start, scratch)
    report_viewers(build, report_steps(start, scratch))
