"""Shared by the tests of ResNets, on the standard library alone: small configs, and runs on made-up images."""

import random
import struct
import zlib

from harness import Run, write_json

BASIC = {"model_type": "resnet", "layer_type": "basic", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
BOTTLENECK = BASIC | {"layer_type": "bottleneck", "hidden_sizes": [32, 20], "depths": [2, 1]}


def png(side, pixels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + pixels[at : at + 3 * side] for at in range(0, len(pixels), 3 * side))
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def write_classes(folder, names="abc", each=4, side=16, contrast=64):
    """Noise, in which each class has one channel brighter than the others."""
    draw = random.Random(0)
    for number, name in enumerate(names):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(each):
            pixels = bytes(draw.randrange(192) + contrast * (at % 3 == number % 3) for at in range(3 * side * side))
            (folder / name / f"{index}.png").write_bytes(png(side, pixels))
    return folder


def resnet_run(base, name="run", config=BASIC, kind=Run, **settings):
    usual = {
        "run__model": write_json(base / "resnet/config.json", config),
        "run__tokenizer": None,
        "run__steps": 4,
        "loader__data": write_classes(base / "photos"),
        "loader__seq_len": None,
        "loader__image_size": 16,
        "loader__batch": 6,
        "loader__workers": 1,
    }
    return kind(base, name, **usual | settings)
