"""ResNets against PyTorch on the same cores. docs/images.md explains the method."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from contestant import Contestant

Turns = Callable[[list[Contestant]], None]
HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
BATCH, SIZE, WARM_STEPS, TURNS = 16, 224, 3, 20
FASHION, FASHION_BATCH, FASHION_MARK = Path("/usr/share/datasets/fashion-mnist"), 128, 0.905
# An allocator that keeps its pages, and no idle compiler processes to count against it.
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
WORKS = ["resnet-50", "fashion-mnist"]
# Overrides for resnet50.pipe: what the peer does, and then one that runs on random images and never saves.
PLAIN_RUN = ["loader.augment=", "trainer.zero=0", "trainer.label_smoothing=0", "trainer.eval_every="]
ENDLESS_RUN = [*PLAIN_RUN, "loader.data=synthetic", "loader.classes=1000", "loader.split=", "trainer.replicas=1"]
ENDLESS_RUN += [f"loader.batch={BATCH}", f"loader.micro_batch={BATCH}", f"loader.image_size={SIZE}"]
ENDLESS_RUN += ["run.steps=1000000", "trainer.lr=3e-4", "trainer.warmup=0", "checkpointer.every=never"]


def gradpipe_command(build: Path, folder: Path, manifest: str, *overrides: str) -> list[str]:
    return [str(build / "bin/gradpipe"), "run", manifest, f"run.dir={folder}", "run.device=cpu", *overrides]


def peer_command(folder: Path, *options: str) -> list[str]:
    return [sys.executable, str(HERE / "torch_images.py"), str(folder / "metrics.jsonl"), *options]


def race_resnet(build: Path, scratch: Path, take_turns: Turns) -> None:
    contestants: list[Contestant] = []
    with ExitStack() as stack:
        for name in ("gradpipe", "torchvision, eager", "torchvision, compiled"):
            folder = Path(tempfile.mkdtemp(dir=scratch))
            if name == "gradpipe":
                command = gradpipe_command(build, folder, "resnet50", *ENDLESS_RUN)
                environment = {"TMPDIR": str(scratch)}
            else:
                command = peer_command(folder, f"--batch={BATCH}", f"--image-size={SIZE}", f"--threads={CORES}")
                command, environment = command + ["--compile"] * name.endswith("compiled"), TUNED
            contestants.append(
                stack.enter_context(closing(Contestant(name, command, environment, folder / "metrics.jsonl")))
            )
            contestants[-1].warm_up(WARM_STEPS)
        take_turns(contestants)
        seconds = {each: each.step_seconds() for each in contestants}
        ours, *peers = contestants
        slower, faster = sorted(peers, key=lambda peer: -seconds[peer])
        for each in (slower, faster, ours):  # in this order, since the peers share their libraries' pages
            each.measure_memory()
            each.close()

    print(f"\n{f'resnet-50, {BATCH} x {SIZE} x {SIZE}':<31}images/s   memory")
    for each, step in seconds.items():
        print(f"  {each.name:<27}{BATCH / step:>10.2f}{each.peak_bytes / 1e9:>6.2f} GB")
    memory = ours.peak_bytes / min(peer.peak_bytes for peer in peers)
    print(f"  {seconds[faster] / seconds[ours]:.2f} times the faster peer, in {memory:.2f} of the smaller one's memory")


def learn(name: str, command: list[str], environment: dict[str, str], folder: Path) -> float:
    """Returns the time from launch to exit."""
    start = time.monotonic()
    subprocess.run(command, stdout=subprocess.DEVNULL, env={**os.environ, **environment}, check=True)
    seconds = time.monotonic() - start
    records = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    steps, (test,) = ([record for record in records if record["event"] == event] for event in ("step", "eval"))
    print(f"  {name:<27}{test['accuracy']:>10.2%}{seconds:>9.1f}{steps[-1]['time'] - steps[0]['time']:>10.1f}")
    if name == "gradpipe" and test["accuracy"] < FASHION_MARK:
        sys.exit(f"fashion-mnist.pipe did not reach {FASHION_MARK:.1%}")
    return seconds


def race_fashion(build: Path, scratch: Path) -> None:
    """One after the other, since each ends by itself. Compiling would take the peer longer than training does."""
    if not FASHION.exists():
        print("\nfashion-mnist: skipped, since Debian's dataset-fashion-mnist is not installed")
        return
    print(f"\n{'fashion-mnist, 4 epochs':<31}accuracy  seconds  in steps", flush=True)
    own, other = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
    environment = {"TMPDIR": str(scratch), "XDG_CACHE_HOME": str(scratch)}
    ours = learn("gradpipe", gradpipe_command(build, own, "fashion-mnist"), environment, own)
    options = ["--small", f"--idx={FASHION}", f"--batch={FASHION_BATCH}", f"--threads={CORES}"]
    theirs = learn("PyTorch, eager", peer_command(other, *options), TUNED, other)
    print(f"  {theirs / ours:.2f} times as soon")


def race(build: Path, scratch: Path, only: str | None, take_turns: Turns) -> None:
    if only in (None, "resnet-50"):
        race_resnet(build, scratch, take_turns)
    if only in (None, "fashion-mnist"):
        race_fashion(build, scratch)
