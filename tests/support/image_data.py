"""Shared by the tests of images: pictures to feed the loader, and a pipeline whose trainer only looks at them."""

import base64
import io
import json
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness import ROOT, gradpipe, refused, write_json

VISION = {"images": True, "vocabulary": 0, "max_positions": 0, "pass_tokens": 1, "pass_images": 4, "replicas": 1}
PYTHON = ROOT / "build/tools/bin/python"  # the references' own has no ZeroMQ
TRAINER = ROOT / "tests/support/stages/image_trainer.py"


def picture(width, height, seed=0):
    """Soft shapes under some grain, and like no other side of itself."""
    draw = np.random.default_rng(seed)
    coarse = Image.fromarray(draw.integers(0, 256, (6, 6, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    return Image.fromarray((np.array(coarse) + draw.normal(0, 6, (height, width, 3))).clip(0, 255).astype(np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_tar(path, members, layout=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=layout) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def joined(shares):
    """One batch, with its arrays as fields, from the replicas' messages."""

    def values(array):
        return np.frombuffer(array["bytes"], array["dtype"]).reshape(array["shape"])

    names = shares[0]["arrays"]
    return shares[0] | {name: np.concatenate([values(share["arrays"][name]) for share in shares]) for name in names}


class ImageRun:
    """Settings are the loader's keys, or section__key."""

    def __init__(self, base, data, model=(), **settings):
        if not PYTHON.exists():
            pytest.skip("`make tools` has not been run")
        self.folder, self.manifest, self.notes = base / "run", base / "images.pipe", base / "notes.json"
        self.model = VISION | dict(model)
        self.manifest.write_text(
            f"[run]\ndir = {self.folder}\n"
            f"[trainer]\ncommand = {PYTHON} {TRAINER} {self.notes}\n"
            "[wiring]\nloader -> trainer\nloader -> logger\n"
        )
        self.settings = {"data": data, "shuffle": "false", "image_size": 8} | settings

    def command(self, name, plan=(), **settings):
        write_json(self.notes, {"model": self.model, "wants": []} | dict(plan))
        shutil.rmtree(self.folder, ignore_errors=True)
        keys = {
            key.replace("__", ".") if "__" in key else f"loader.{key}": value
            for key, value in (self.settings | settings).items()
            if value is not None
        }
        return name, self.manifest, *(f"{key}={value}" for key, value in keys.items())

    def rows(self, **settings):
        self.output = gradpipe(*self.command("data", **settings), "--json")
        rows = [json.loads(line) for line in self.output.stdout.splitlines()]
        for row in rows:
            row["pixels"] = np.frombuffer(base64.b64decode(row["pixels"]), np.uint8).reshape(row["shape"])
            row["name"] = Path(row["file"]).name
        return rows

    def check(self, **settings):
        self.output = gradpipe(*self.command("check", **settings), "--json")
        return json.loads(self.output.stdout)

    def refused(self, *naming, **settings):
        return refused(*self.command("check", **settings), naming=naming)

    def deal(self, wants=(), plan=(), **settings):
        """A want is a step's number, or (split, number)."""
        wants = [("train", each) if isinstance(each, int) else each for each in wants]
        self.output = gradpipe(*self.command("run", {"wants": wants} | dict(plan), **settings))
        seen = pickle.loads(Path(f"{self.notes}.seen").read_bytes())
        return seen | {"batches": [joined(shares) for shares in seen["batches"]]}

    def records(self, event):
        records = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [record for record in records if record["event"] == event]
