"""Where images come from, which class each has, and how they are dealt."""

import gzip
import os
import shutil
import struct
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness import Run, gradpipe, refused
from image_data import ImageRun, encoded, picture, write_files, write_tar

FASHION = Path("/usr/share/datasets/fashion-mnist")


def plain(number):
    """An image that tells its number in every pixel."""
    return encoded(Image.new("RGB", (8, 8), (number, 0, 0)))


def numbers(pixels):
    return [int(image[0, 0, 0]) for image in pixels]


def labelled(rows):
    return [(int(row["pixels"][0, 0, 0]), row["label"], row["class"]) for row in rows]


def class_folders(folder, names, each=1, first=0):
    return write_files(
        folder,
        {f"{name}/{i:03}.png": plain(first + at * each + i) for at, name in enumerate(names) for i in range(each)},
    )


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def test_class_folders_are_sorted_and_stray_files_passed_over(tmp_path):
    images = {"10/a.png": 1, "2/deep/er/b.JPG": 2, "2/no-suffix": 3, "Zebra/c.png": 4, "ant é/d.png": 5}
    strays = [".DS_Store", "2/._b.JPG", ".cache/x.png", "__MACOSX/2/._b.JPG", "2/Thumbs.db", "README.md", "all.zip"]
    files = {name: plain(number) for name, number in images.items()} | dict.fromkeys(strays, b"\0\1junk")
    run = ImageRun(tmp_path, write_files(tmp_path / "data", files | {"cover.png": plain(9)}))
    assert labelled(run.rows()) == [(1, 0, "10"), (2, 1, "2"), (3, 1, "2"), (4, 2, "Zebra"), (5, 3, "ant é")]
    assert "cover.png is passed over" in run.output.stderr
    shown = gradpipe(*run.command("data", data=f"{tmp_path}/data/[1Z]*/*.png")).stdout.splitlines()
    assert shown[1] == f"row 2: label Zebra (class 1), from {tmp_path}/data/Zebra/c.png"
    report = run.check(data=f"{tmp_path}/data/", batch=2)
    assert [report[key] for key in ("images", "rows", "classes", "steps", "image_size")] == [5, 5, 4, 3, 8]
    listed = {str(Path(path).relative_to(tmp_path / "data")) for path in report["ignored_files"]}
    assert listed == {*strays, "cover.png", ".cache"} - {".cache/x.png"}


def test_tar_shards_are_labelled_by_key_or_by_folder(tmp_path):
    long = "é" + "x" * 120
    first = {
        "a.cls": b"2\n",
        "a.png": plain(1),
        "a.json": b"{}",
        "._a.png": b"junk",
        f"{long}.jpg": plain(2),
        f"{long}.cls": b"0",
    }
    second = {"d.1/b.input.png": plain(3), "d.1/b.cls": b"1", "c.v2.png": plain(4), "c.v2.cls": b"2"}
    (tmp_path / "shards").mkdir()
    write_tar(tmp_path / "shards/0.tar", first)
    write_tar(tmp_path / "shards/1", second | {f"{long}.png": plain(5), f"{long}.cls": b"0"}, tarfile.GNU_FORMAT)
    run = ImageRun(tmp_path, tmp_path / "shards", classes="x,y,z")
    rows = run.rows()
    assert labelled(rows) == [(1, 2, "z"), (2, 0, "x"), (3, 1, "y"), (4, 2, "z"), (5, 0, "x")]
    assert [(row["name"], row["line"]) for row in rows[1:3]] == [("0.tar", 2), ("1", 1)]
    folders = write_tar(
        tmp_path / "folders.tar", {"./set/dog/1.png": plain(6), "set/cat/1.png": plain(7)}, tarfile.USTAR_FORMAT
    )
    assert labelled(run.rows(data=folders, classes=None)) == [(6, 1, "dog"), (7, 0, "cat")]


def test_bad_members_of_a_tar_are_named(tmp_path):
    members = {"a.png": plain(1), "a.cls": b"0", "a.mask.png": plain(2), "b.png": plain(3), "c.png": b"", "c.cls": b"1"}
    path = write_tar(
        tmp_path / "0.tar",
        members | {"d.png": plain(4), "d.cls": b"-1", "e.png": plain(5), "e.cls": b"1", "f.cls": b"1"},
    )
    with tarfile.open(path, "a") as tar:
        link = tarfile.TarInfo("f.png")
        link.type, link.linkname = tarfile.LNKTYPE, "a.png"
        tar.addfile(link)
    run = ImageRun(tmp_path, path, on_bad_record="skip")
    assert numbers(run.deal([1])["batches"][0]["pixels"]) == [1, 5]
    causes = {
        2: "a.mask.png: an earlier",
        3: "b.png: it has no .cls",
        4: "c.png: the file is empty",
        5: "d.png: the label -1",
        7: "f.png: it is a link",
    }
    assert {each["line"]: each["cause"][: len(causes[each["line"]])] for each in run.records("bad_record")} == causes


def test_idx_files_are_found_with_their_labels(tmp_path):
    draw = np.random.default_rng(0)
    grey, colour = draw.integers(0, 256, (5, 8, 8)), draw.integers(0, 256, (3, 16, 12, 3), np.uint8)
    files = {
        "train-images-idx3-ubyte": idx(grey),
        "train-images-idx3-ubyte.gz": gzip.compress(idx(grey)),  # torchvision keeps both
        "train-labels-idx1-ubyte.gz": gzip.compress(idx(np.array([3, 0, 1, 2, 3]))),
        "t10k-images.idx4-ubyte.gz": gzip.compress(idx(colour)),
        "t10k-labels.idx1-ubyte": idx(np.array([2, 1, 0])),
    }
    folder = write_files(tmp_path / "idx", files)
    run = ImageRun(tmp_path, folder, valid=folder / "t10k", test=folder)
    seen = run.deal([1, ("valid", 0), ("test", 0)])
    train, valid, test = seen["batches"]
    assert seen["data"]["classes"] == ["0", "1", "2", "3"]
    assert [each["message"].partition(",")[0] for each in run.records("warning")] == [
        "loader.test has the records of loader.valid"
    ]
    assert train["label"].tolist() == [3, 0, 1, 2, 3] and (train["pixels"] == grey[..., None]).all()
    resized = np.array([np.array(Image.fromarray(image).resize((8, 10), Image.BILINEAR))[1:9] for image in colour], int)
    for batch in (valid, test):
        assert batch["label"].tolist() == [2, 1, 0] and np.abs(batch["pixels"] - resized).max() <= 1


@pytest.mark.skipif(not FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_fashion_mnist_is_named_by_its_folder(tmp_path):
    report = ImageRun(tmp_path, FASHION, test=FASHION, split="90/10", image_size=28).check()
    assert [report[key] for key in ("rows", "valid_rows", "test_rows", "classes")] == [54000, 6000, 10000, 10]


IMAGES, LABELS = "x-images-idx3-ubyte", "x-labels-idx1-ubyte"
TWO_IMAGES, TWO_LABELS = idx(np.zeros((2, 4, 4))), idx(np.arange(2))


@pytest.mark.parametrize(
    "files, naming",
    [
        ({"notes.txt": b"words"}, ["holds no image"]),
        ({"a.png": plain(1), "b.png": plain(2)}, ["needs two"]),
        ({"train/a/1.png": plain(1), "val/a/1.png": plain(2), "more/a/1.png": plain(3)}, ["more/a/1.png", "neither"]),
        ({"0.tar.gz": b""}, ["0.tar.gz", "plain .tar"]),
        ({"0.tar": b"junk" * 300}, ["0.tar", "not a plain tar"]),
        ({IMAGES: TWO_IMAGES}, [IMAGES, LABELS]),
        ({IMAGES: TWO_IMAGES[:-1], LABELS: TWO_LABELS}, [IMAGES, "shorter"]),
        ({IMAGES: TWO_IMAGES, LABELS: idx(np.arange(3))}, [LABELS, "one label for each"]),
        ({IMAGES: TWO_IMAGES[:4] + b"\xff" * 12, LABELS: TWO_LABELS}, [IMAGES, "too large"]),
    ],
)
def test_data_that_cannot_be_used_is_refused(tmp_path, files, naming):
    ImageRun(tmp_path, write_files(tmp_path / "data", files)).refused("loader.data", *naming)


def test_a_tar_that_is_cut_short_is_refused(tmp_path):
    path = write_tar(tmp_path / "0.tar", {"a/1.png": plain(1), "b/2.png": encoded(picture(64, 64))})
    os.truncate(path, 4096)
    ImageRun(tmp_path, path, on_bad_record="skip").refused(path, "truncated")


def test_held_out_classes_are_matched_by_name(tmp_path):
    valid = class_folders(tmp_path / "valid", ["dog", "emu", "fox"])
    run = ImageRun(tmp_path, class_folders(tmp_path / "train", ["cat", "dog", "fox"], first=9), valid=valid)
    run.refused("loader.valid", valid / "emu/000.png", "none of the 3 classes")
    (batch,) = run.deal([("valid", 0)], on_bad_record="skip")["batches"]
    assert batch["label"].tolist() == [1, 2] and numbers(batch["pixels"]) == [0, 2]


@pytest.mark.parametrize(
    "folders, classes, labels",
    [
        (["cat", "dog"], ["dog", "emu", "cat"], [2, 0]),
        (["0", "1", "2"], ["dog", "emu", "cat"], [0, 1, 2]),
        (["cat", "fox"], ["cat", "fox"], [0, 1]),
        (["0", "1"], ["0", "1"], [0, 1]),
    ],
)
def test_the_models_classes_stay_if_they_fit_the_data(tmp_path, folders, classes, labels):
    seen = ImageRun(tmp_path, class_folders(tmp_path / "data", folders), {"classes": ["dog", "emu", "cat"]}).deal([1])
    assert seen["data"]["classes"] == classes and seen["batches"][0]["label"].tolist() == labels


def test_synthetic_images_are_noise_with_the_classes_asked_for(tmp_path):
    run = ImageRun(tmp_path, "synthetic", {"classes": ["a", "b"]}, image_size=None, batch=8, run__steps=2)
    seen = run.deal([1, 2])
    assert seen["tokenizer"] == {}
    assert [seen["data"][key] for key in ("classes", "image_size", "longest_row", "micro_batch")] == [
        ["a", "b"],
        224,
        1,
        4,
    ]
    pixels = np.concatenate([batch["pixels"] for batch in seen["batches"]])
    assert (
        pixels.shape == (16, 224, 224, 3)
        and abs(pixels.mean() - 127.5) < 0.5
        and len({each.tobytes() for each in pixels}) == 16
    )
    rows = run.rows(classes=5, rows=100, split="80/20", image_size=3)
    assert len(rows) == 80 and {row["label"] for row in rows} == set(range(5))
    ImageRun(tmp_path, "synthetic", rows=4).refused("loader.classes", "is needed")


def test_a_split_is_seeded_and_each_epoch_has_a_new_order(tmp_path):
    run = ImageRun(
        tmp_path, class_folders(tmp_path / "data", "ab", 20), split="70/20/10", shuffle="true", batch=28, run__epochs=2
    )
    wants = [1, 2, ("valid", 0), ("test", 0)]
    seen = run.deal(wants)
    first, second, valid, test = (numbers(batch["pixels"]) for batch in seen["batches"])
    assert [len(each) for each in (first, valid, test)] == [28, 8, 4] and sorted(first + valid + test) == list(
        range(40)
    )
    assert first != second and sorted(first) == sorted(second)
    for batch in seen["batches"]:
        named = [Path(seen["data"]["files"][index]) for index in batch["files"]]
        assert numbers(batch["pixels"]) == [
            20 * label + int(path.stem) for label, path in zip(batch["label"], named, strict=True)
        ]
    assert numbers(run.deal(wants, run__seed=1)["batches"][2]["pixels"]) != valid


def test_tasks_are_mixed_by_weight(tmp_path):
    few, many = class_folders(tmp_path / "few", "ab"), class_folders(tmp_path / "many", "bc", 9)
    rows = ImageRun(tmp_path, f"few={few},many={many}", mix="1,1").rows()
    assert [row["task"] for row in rows] == ["few", "many"] * 10 and all(row["task"] in row["file"] for row in rows)
    assert {(row["class"], row["label"]) for row in rows} == {("a", 0), ("b", 1), ("c", 2)}


def contents(batches):
    return [(batch["pixels"].tobytes(), batch["label"].tolist(), batch.get("cursor")) for batch in batches]


@pytest.mark.parametrize("augment", ["imagenet", "crop_flip"])
def test_batches_are_the_same_for_any_workers_replicas_and_resume(tmp_path, augment):
    files = {
        f"{'ab'[i % 2]}/{i}.jpg": encoded(picture(90 + i, 140 - i, i), "JPEG") if i % 5 else b"" for i in range(17)
    }
    same_pixels = {name: raw + b"\0" for name, raw in files.items() if raw and name.startswith("a/")}
    run = ImageRun(
        tmp_path,
        write_files(tmp_path / "data", files),
        valid=write_files(tmp_path / "valid", same_pixels),
        augment=augment,
        image_size=64,
        batch=4,
        on_bad_record="skip",
        run__epochs=2,
    )
    wants = [*range(1, 9), ("valid", 0)]
    alone = run.deal(wants, workers=1)["batches"]
    assert [len(batch["label"]) for batch in alone] == [4, 4, 4, 1] * 2 + [4]
    assert all((one != other).any() for one, other in zip(alone[0]["pixels"], alone[4]["pixels"], strict=True))
    run.model["replicas"] = 3
    assert contents(run.deal(wants[3:], {"step": 3, "cursor": alone[2]["cursor"]}, workers=5)["batches"]) == contents(
        alone[3:]
    )
    assert (np.array([row["pixels"] for row in run.rows()[:4]]) == alone[0]["pixels"]).all()
    assert (np.array([row["pixels"] for row in run.rows(augment="none")[:4]]) == alone[-1]["pixels"]).all()


def test_a_fingerprint_follows_pixels_and_classes_and_not_paths(tmp_path):
    def fingerprint(folder):
        return ImageRun(tmp_path, folder).deal()["identity"]["loader.data"]

    folder = class_folders(tmp_path / "data", "ab", 2)
    moved = write_files(shutil.copytree(folder, tmp_path / "moved"), {"a/Thumbs.db": b"junk"})
    first = fingerprint(folder)
    assert fingerprint(moved) == first
    (moved / "b").rename(moved / "c")
    assert len({first, fingerprint(moved), fingerprint(write_files(folder, {"a/000.png": plain(9)}))}) == 3


def test_a_survey_is_kept_and_made_again_if_damaged(tmp_path):
    folder = write_files(class_folders(tmp_path / "data", "ab"), {"a/bad.png": b""})
    time.sleep(0.05)  # files that have only just been written are not remembered
    run = ImageRun(tmp_path, folder, cache=tmp_path / "cache", on_bad_record="skip")
    report = run.check()
    (kept,) = (tmp_path / "cache").iterdir()
    made, content = kept.stat().st_ino, kept.read_bytes()
    assert run.check() == report and report["dropped_records"] == 1 and kept.stat().st_ino == made
    kept.write_bytes(content[:9] + b"\7" + content[10:])
    assert run.check() == report and kept.read_bytes() == content


def test_an_image_that_goes_during_the_run_stops_it(tmp_path):
    gone = class_folders(tmp_path / "data", "ab") / "b/000.png"
    command = ImageRun(tmp_path, tmp_path / "data").command("run", {"wants": [["train", 1]], "remove": str(gone)})
    assert f"gone or changed since the run began: {gone}" in gradpipe(*command, code=2).stderr.splitlines()[-1]


def test_only_so_many_bad_images_are_skipped(tmp_path):
    folder = write_files(class_folders(tmp_path / "data", "ab"), {f"a/bad-{i}.png": b"" for i in range(101)})
    ImageRun(tmp_path, folder, on_bad_record="skip").refused("101 of 103", "bad-0.png")


@pytest.mark.parametrize(
    "key, value", [("seq_len", 8), ("pack", "false"), ("run__tokenizer", "bytes"), ("run__task", "classify")]
)
def test_keys_for_text_are_refused(tmp_path, key, value):
    ImageRun(tmp_path, "synthetic", rows=4, classes=2).refused(key.replace("__", "."), "takes images", **{key: value})


@pytest.mark.parametrize("override", ["loader.image_size=32", "loader.augment=none"])
def test_keys_for_images_are_refused(tmp_path, override):
    refused("check", Run(tmp_path).manifest, override, naming=[override.partition("=")[0], "takes text"])


def test_batches_that_memory_cannot_hold_are_refused(tmp_path):
    command = ImageRun(tmp_path, "synthetic", classes=2, run__steps=1, batch=1 << 20, image_size=4096).command("run")
    refused(*command, naming=["loader.batch", "wait in memory"])
