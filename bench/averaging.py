"""Summing 64 MiB over two processes: gradpipe's averager against gloo's all-reduce. Run alone, it is that peer."""

import itertools
import json
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import gloo_group
from contestant import Contestant

FLOATS, WARM_STEPS, STEPS, TURNS = 16 << 20, 5, 20, 3


def reduce_forever(records: Path) -> None:
    import torch

    torch.set_num_threads(1)
    rank, gradient = gloo_group.join(2, records.with_suffix(".meeting")), torch.empty(FLOATS)
    with open(records, "a", buffering=1) as out:
        for step in itertools.count(1):
            gradient.fill_(step + rank)
            torch.distributed.barrier()
            start = time.perf_counter()
            torch.distributed.all_reduce(gradient)
            if rank == 0:
                print(json.dumps({"event": "step", "step": step, "seconds": time.perf_counter() - start}), file=out)


def start_gradpipe(build: Path, folder: Path) -> Contestant:
    manifest, records = folder / "averaging.pipe", folder / "records.jsonl"
    manifest.write_text(
        f"[run]\ndir = {folder / 'run'}\n"
        f"[trainer]\ncommand = '{build.resolve() / 'bench/gradient_source'}'\nrecords = {records}\n"
        "[wiring]\ntrainer <-> averager\n* -> logger\n"
    )
    return Contestant("gradpipe", [str(build / "bin/gradpipe"), "run", str(manifest)], {"TMPDIR": str(folder)}, records)


def start_gloo(_: Path, folder: Path) -> Contestant:
    return Contestant("gloo", [sys.executable, __file__, str(folder / "records.jsonl")], {}, folder / "records.jsonl")


def race(build: Path, scratch: Path) -> None:
    times: dict[str, list[float]] = {}
    for start in [start_gradpipe, start_gloo] * TURNS:
        with closing(start(build, Path(tempfile.mkdtemp(dir=scratch)))) as run:
            times.setdefault(run.name, []).extend(
                step["seconds"] for step in run.warm_up(WARM_STEPS + STEPS)[WARM_STEPS:]
            )
    ours, gloo = (statistics.median(each) * 1000 for each in times.values())
    print(f"\naveraging 64 MiB between two processes: {ours:.1f} ms, {ours / gloo:.2f} of gloo's {gloo:.1f} ms")


if __name__ == "__main__":
    reduce_forever(Path(sys.argv[1]))
