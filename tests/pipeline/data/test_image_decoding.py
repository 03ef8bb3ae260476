"""The loader's pixels against Pillow's, for every kind of file and way of resizing; and files that are no good."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from harness import shared_file
from image_data import ImageRun, encoded, picture, write_files

# As (greatest, mean) difference in levels of 255. Resizing has weights of 14 bits for Pillow's 22, and a turned image
# has its two passes, each of which rounds, in the other order.
EXACT, RESIZED, TURNED = (0, 0), (2, 0.05), (2, 0.35)
REDUCED = (12, 1)  # a JPEG decoded at a fraction of its size


def upright(content):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if image.mode == "I;16":  # Pillow would clip all but the darkest 256 levels to white
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    return image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")


def stretched(image, width, height, resample):
    """Across and then down, as Pillow does unless the image is very tall."""
    return image.resize((width, image.height), resample).resize((width, height), resample)


def framed(image, size, resized=None, resample=Image.BILINEAR):
    width, height = ((resized or size) * side // min(image.size) for side in image.size)
    left, top = (width - size) // 2, (height - size) // 2
    return stretched(image, width, height, resample).crop((left, top, left + size, top + size))


def assert_close(row, expected, tolerance):
    difference = np.abs(row["pixels"].astype(int) - np.array(expected))
    assert difference.max() <= tolerance[0] and difference.mean() <= tolerance[1], (
        row["name"],
        difference.max(),
        difference.mean(),
    )


def shown(tmp_path, files, size, model=(), **settings):
    """All named .JPEG, whatever they are."""
    folder = write_files(tmp_path / f"size-{size}", {f"a/{name}.JPEG": content for name, content in files.items()})
    rows = ImageRun(tmp_path, folder, model, classes="a,b", image_size=size, **settings).rows()
    assert len(rows) == len(files)
    return {row["name"].removesuffix(".JPEG"): row for row in rows}


def test_real_files_decode_as_in_pillow(tmp_path):
    by_size = {}
    for path in shared_file("images").iterdir():
        by_size.setdefault(min(Image.open(path).size), {})[path.name] = path.read_bytes()
    assert sum(map(len, by_size.values())) >= 14
    for size, files in by_size.items():
        for name, row in shown(tmp_path, files, size).items():
            assert_close(row, framed(upright(files[name]), size), EXACT)


def test_large_photographs_are_decoded_at_a_fraction_of_their_size(tmp_path):
    files = {path.name: path.read_bytes() for path in shared_file("images").glob("jpeg-*")}
    for size in (224, 61):
        for name, row in shown(tmp_path, files, size).items():
            assert_close(row, framed(upright(files[name]), size), REDUCED)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, depth, interlaced, rows):
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, interlaced)
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def variants(image):
    pixels, jpeg, plain = np.array(image), encoded(image, "JPEG"), encoded(image)
    adam7 = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2), (1, 2, 0, 1)]
    translucent, inks = image.convert("RGBA"), image.convert("CMYK")
    translucent.putalpha(image.convert("L"))
    cmyk = encoded(Image.merge("CMYK", (*inks.split()[:3], image.convert("L").point(lambda level: level // 2))), "JPEG")
    transform = cmyk.index(b"Adobe") + 11
    return {
        **{f"subsampled-{each}": encoded(image, "JPEG", subsampling=each) for each in range(3)},
        "grey": encoded(image.convert("L"), "JPEG"),
        "cmyk": cmyk,
        "ycck": cmyk[:transform] + b"\2" + cmyk[transform + 1 :],
        "rgb": encoded(image, "JPEG", keep_rgb=True),
        "progressive": encoded(image, "JPEG", progressive=True),
        "restarts": encoded(image, "JPEG", restart_marker_blocks=3),
        "stray-bytes": jpeg[:-2] + b"\0" * 40 + jpeg[-2:] + b"trailer",
        "png": plain,
        "png-gamma": plain[:33] + chunk(b"gAMA", struct.pack(">I", 100000)) + plain[33:],
        "png-grey": encoded(image.convert("L")),
        "png-bits": encoded(image.convert("1")),
        "png-palette": encoded(image.quantize(16), bits=4),
        "png-transparent": encoded(image.quantize(200), transparency=bytes(range(200))),
        "png-alpha": encoded(translucent),
        "png-grey-alpha": encoded(translucent.convert("LA")),
        "png-grey-16": encoded(Image.fromarray(pixels[..., 0].astype(np.uint16) * 256 + 200)),
        "png-16": png(*image.size, 16, 0, (pixels.astype(np.uint16) * 256 + 200).astype(">u2")),
        "png-interlaced": png(*image.size, 8, 1, [row for y, dy, x, dx in adam7 for row in pixels[y::dy, x::dx]]),
    }


def test_every_kind_of_file_gives_pillows_colours(tmp_path):
    """The wide and the tall ones have only their middle decoded."""
    shapes = [(37, 37), (151, 37), (37, 151)]
    files = {f"{name}-{shape}": content for shape in shapes for name, content in variants(picture(*shape)).items()}
    for name, row in shown(tmp_path, files, 37).items():
        assert_close(row, framed(upright(files[name]), 37), EXACT)


def exif(orientation, order=">", kind=3, directory=8):
    """With a resolution of 72/0 before the orientation."""
    entries = struct.pack(f"{order}HHHIIHHIHHI", 2, 0x11A, 5, 1, 38, 0x112, kind, 1, orientation, 0, 0)
    start = (b"MM\0*" if order == ">" else b"II*\0") + struct.pack(f"{order}I", directory)
    return b"Exif\0\0" + start + entries + struct.pack(f"{order}II", 72, 0)


@pytest.mark.parametrize("size, tolerance", [(30, EXACT), (19, TURNED)])
def test_orientations_are_applied_and_broken_tags_mean_upright(tmp_path, size, tolerance):
    image = picture(47, 30)
    sound = {
        f"{kind}-{orientation}-{ord(order)}": encoded(image, kind, exif=exif(orientation, order))
        for kind in ("JPEG", "PNG")
        for orientation in range(1, 9)
        for order in "<>"
    }
    tags = [
        exif(0),
        exif(9),
        exif(6, kind=2),
        exif(6, directory=2**32 - 1),
        exif(6)[:30],
        b"Exif\0\0",
        b"Exif\0\0junk" * 3,
    ]
    broken = {f"broken-{number}": encoded(image, "JPEG", exif=tag) for number, tag in enumerate(tags)}
    for name, row in shown(tmp_path, sound | broken, size).items():
        assert_close(row, framed(upright(sound.get(name) or encoded(image, "JPEG")), size), tolerance)


CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 28, "crop_pct": 0.875, "resample": 3}


@pytest.mark.parametrize(
    "preprocessor, size, frame",
    [
        (None, 29, lambda image: framed(image, 29)),
        (CONVNEXT, None, lambda image: framed(image, 28, 32, Image.BICUBIC)),
        (CONVNEXT, 50, lambda image: framed(image, 50, 57, Image.BICUBIC)),
        (CONVNEXT, 384, lambda image: stretched(image, 384, 384, Image.BICUBIC)),
        (
            {"size": {"shortest_edge": 40}, "crop_size": {"height": 33, "width": 33}},
            None,
            lambda image: framed(image, 33, 40),
        ),
        (
            {"size": {"height": 21, "width": 21}, "resample": 2},
            None,
            lambda image: stretched(image, 21, 21, Image.BILINEAR),
        ),
    ],
)
def test_resizing_is_pillows_as_the_preprocessor_file_asks(tmp_path, preprocessor, size, frame):
    draw = np.random.default_rng(0)
    shapes = [(1, 1), (2, 7), (29, 29), (31, 64), (100, 75), (333, 500), (900, 41)]
    images = {str(shape): Image.fromarray(draw.integers(0, 256, (*shape, 3), np.uint8)) for shape in shapes}
    files = {name: encoded(image, compress_level=0) for name, image in images.items()}
    for name, row in shown(tmp_path, files, size, {"preprocessor": preprocessor} if preprocessor else {}).items():
        assert_close(row, frame(images[name]), RESIZED)


@pytest.mark.parametrize("key, value", [("resample", 1), ("size", {"height": 8, "width": 9}), ("crop_pct", 0)])
def test_a_preprocessor_file_that_cannot_be_followed_is_refused(tmp_path, key, value):
    ImageRun(tmp_path, "synthetic", {"preprocessor": CONVNEXT | {key: value}}, rows=4).refused(
        "preprocessor_config", key
    )


def test_bad_files_are_named_with_their_cause(tmp_path):
    image = picture(64, 48)
    jpeg, progressive, plain = encoded(image, "JPEG"), encoded(image, "JPEG", progressive=True), encoded(image)
    sides, last_scan = jpeg.index(b"\xff\xc0") + 5, progressive.rindex(b"\xff\xda")
    middle = len(plain) // 2
    bad = {
        "empty": (b"", "is empty"),
        "text": (b"<html>Not found</html>", "neither a JPEG nor a PNG"),
        "gif": (encoded(image, "GIF"), "is a GIF"),
        "jpeg-start": (jpeg[:30], "cut short"),
        "jpeg-half": (jpeg[: len(jpeg) * 3 // 4], "cut short"),
        "jpeg-hole": (jpeg[:800] + jpeg[-2:], "premature end"),
        "jpeg-scan-missing": (progressive[:last_scan], "cut short"),
        "jpeg-scans": (progressive[:-2] + progressive[last_scan:-2] * 300 + progressive[-2:], "JPEG"),
        "jpeg-huge": (jpeg[:sides] + struct.pack(">HH", 60000, 60000) + jpeg[sides + 4 :], "60000 x 60000"),
        "jpeg-boastful": (jpeg[:sides] + struct.pack(">HH", 11000, 11000) + jpeg[sides + 4 :], "premature end"),
        "png-start": (plain[:20], "cut short"),
        "png-half": (plain[:middle], "cut short"),
        "png-flipped": (plain[:middle] + bytes([plain[middle] ^ 1]) + plain[middle + 1 :], "PNG cannot be decoded"),
        "png-huge": (png(2**31 - 1, 2**31 - 1, 8, 0, []), "too large"),
        "png-none": (png(0, 5, 8, 0, []), "no pixels"),
        "png-boastful": (png(11000, 11000, 8, 1, []), "PNG cannot be decoded"),
    }
    files = {f"a/{name}.jpg": content for name, (content, _) in bad.items()}
    folder = write_files(
        tmp_path / "data", files | {"a/whole.jpg": jpeg, "b/no-end.jpg": jpeg[:-2], "a/long.jpg": jpeg}
    )
    with open(folder / "a/long.jpg", "r+b") as sparse:
        sparse.truncate(1 << 33)
    run = ImageRun(tmp_path, folder)
    run.refused(folder / "a/empty.jpg", "is empty", "on_bad_record")
    (batch,) = run.deal([1], on_bad_record="skip")["batches"]
    assert batch["label"].tolist() == [0, 1] and (batch["pixels"][0] == batch["pixels"][1]).all()
    causes = {record["file"]: record["cause"] for record in run.records("bad_record")}
    assert len(causes) == len(bad) + 1 and "8.0 GiB" in causes[str(folder / "a/long.jpg")]
    for name, (_, cause) in bad.items():
        assert cause in causes[str(folder / f"a/{name}.jpg")], name


def test_an_image_that_passes_the_survey_decodes_in_any_crop(tmp_path):
    draw, files = random.Random(0), {}
    for name, content in variants(picture(70, 50)).items():
        for number in range(4):
            spoiled = bytearray(content)
            spoiled[draw.randrange(len(spoiled))] = draw.randrange(256)
            files[f"a/{name}-{number}.jpg"] = spoiled
    run = ImageRun(tmp_path, write_files(tmp_path / "data", files), classes="a,b", on_bad_record="skip", batch=100)
    batches = run.deal(range(1, 13), augment="imagenet", run__steps=12)["batches"]
    skipped = len(run.records("bad_record"))
    assert 0 < skipped < len(files) and {len(batch["label"]) for batch in batches} == {len(files) - skipped}
