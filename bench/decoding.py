"""Decoding and augmenting JPEGs: gradpipe's loader against a torchvision DataLoader. Run alone, it is that peer."""

import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from contestant import Contestant

CORES = len(os.sched_getaffinity(0))
IMAGES, BATCH, SIZE, WARM_STEPS, TURNS = 1024, 64, 224, 8, 20
SHAPES = [(500, 375), (500, 333), (375, 500), (500, 375)]  # ImageNet's commonest


def write_photographs(folder: Path) -> float:
    """Noise at every scale, as a photograph has, for about ImageNet's 110 kB a file. Returns the mean size."""
    import numpy as np
    from PIL import Image

    draw = np.random.default_rng(0)
    canvas = np.full((1024, 1024, 3), 128.0)
    for cells in (4, 8, 16, 32, 64, 128, 256, 512, 1024):
        noise = 128 + draw.normal(0, 18, (cells, cells, 1)) + draw.normal(0, 30 / cells**0.25, (cells, cells, 3))
        layer = Image.fromarray(noise.clip(0, 255).astype(np.uint8)).resize((1024, 1024), Image.Resampling.BICUBIC)
        canvas += (np.array(layer) - 128.0) * min(1, 6 / cells**0.4)
    scene = Image.fromarray(canvas.clip(0, 255).astype(np.uint8))
    for number in range(IMAGES):
        (width, height), (left, top) = SHAPES[number % len(SHAPES)], map(int, draw.integers(0, 512, 2))
        path = folder / f"class-{number % 8}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        scene.crop((left, top, left + width, top + height)).save(path, quality=92, subsampling=2 * (number % 3 == 0))
    return sum(path.stat().st_size for path in folder.glob("*/*")) / IMAGES


def read_with_torchvision(path: str) -> Any:
    from torchvision.io import ImageReadMode, decode_image

    return decode_image(path, ImageReadMode.RGB)


def feed_forever(folder: str, records: str, decoder: str) -> None:
    """Its batches are bytes too, so that neither side normalises; and its epochs do not end, so it never drains."""
    import torch
    from torch.utils.data import DataLoader, RandomSampler
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    steps = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
    if decoder == "Pillow":
        images = ImageFolder(folder, v2.Compose([*steps, v2.PILToTensor()]))
    else:
        images = ImageFolder(folder, v2.Compose(steps), loader=read_with_torchvision)
    batches = DataLoader(images, BATCH, sampler=RandomSampler(images, num_samples=1 << 40), num_workers=CORES)
    with open(records, "a", buffering=1) as out:
        for step, _ in enumerate(batches, 1):
            print(json.dumps({"event": "step", "step": step, "time": time.time()}), file=out)


def start_gradpipe(build: Path, scratch: Path, images: Path) -> Contestant:
    manifest, records = scratch / "decoding.pipe", scratch / "gradpipe.jsonl"
    manifest.write_text(
        f"[run]\ndir = {scratch / 'run'}\nsteps = 1000000000\n"
        f"[loader]\ndata = {images}\naugment = imagenet\nbatch = {BATCH}\nimage_size = {SIZE}\ncache = {scratch}\n"
        f"[trainer]\ncommand = '{build.resolve() / 'bench/image_sink'}'\nrecords = {records}\n"
        "[wiring]\nloader -> trainer\n* -> logger\n"
    )
    return Contestant(
        "gradpipe", [str(build / "bin/gradpipe"), "run", str(manifest)], {"TMPDIR": str(scratch)}, records
    )


def start_peer(scratch: Path, images: Path, decoder: str) -> Contestant:
    records = scratch / f"{decoder}.jsonl"
    tuned = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
    return Contestant(
        f"DataLoader, {decoder}", [sys.executable, __file__, str(images), str(records), decoder], tuned, records
    )


def processor_seconds(contestant: Contestant) -> float:
    times = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13] for pid in contestant.pids)
    return sum(int(user) + int(system) for user, system in times) / os.sysconf("SC_CLK_TCK")


def race(build: Path, scratch: Path, turns: int) -> None:
    """Workers deliver in bursts, so speed is all the images over all the time, and not a median step."""
    scratch = Path(tempfile.mkdtemp(dir=scratch))
    images = scratch / "images"
    file_bytes = write_photographs(images)
    with ExitStack() as stack:
        ours = stack.enter_context(closing(start_gradpipe(build, scratch, images)))
        ours.warm_up(WARM_STEPS)
        peers = []
        for decoder in ("Pillow", "decode_image"):
            peers.append(stack.enter_context(closing(start_peer(scratch, images, decoder))))
            peers[-1].warm_up(WARM_STEPS)
        before = {each: (len(each.records()), processor_seconds(each)) for each in (ours, *peers)}
        for _ in range(turns):
            for each in before:
                each.take_turn(1)
        print(f"\n{f'decoding, JPEGs of {file_bytes / 1000:.0f} kB':<31}images/s  processor ms each")
        speed, cost = {}, {}
        for each, (steps, seconds) in before.items():
            done = (len(each.records()) - steps) * BATCH
            speed[each] = done / sum(end - start for start, end in each.turns)
            cost[each] = (processor_seconds(each) - seconds) / done
            print(f"  {each.name:<27}{speed[each]:>10,.0f}{cost[each] * 1000:>19.2f}")
    ratio, share = speed[ours] / max(speed[peer] for peer in peers), cost[ours] / min(cost[peer] for peer in peers)
    print(f"  {ratio:.2f} times the faster peer, in {share:.2f} of its processor time")


if __name__ == "__main__":
    feed_forever(*sys.argv[1:])
