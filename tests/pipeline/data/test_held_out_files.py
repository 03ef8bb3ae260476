"""Which files of a folder or glob are read, and that what is held out is never a training row."""

import bz2
import gzip
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import GRADPIPE, PATIENCE_SECONDS, Run, gradpipe, refused, write_records
from image_data import ImageRun, write_files, write_tar
from resnets import png


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(text):
    return json.dumps({"text": text}).encode() + b"\n"


def folder(name, *files):
    """Each file holds one record, which is its own path."""
    return write_files(Path(name), {each: record(f"{name}/{each}") for each in files})


def reading(data, **settings):
    usual = {"run__steps": None, "loader__shuffle": "false", "loader__pack": "false", "loader__seq_len": 64}
    return Run(Path.cwd(), loader__data=data, **usual | settings)


def texts(run, *overrides):
    return [bytes(row["input_ids"][:-1]).decode() for row in run.rows(*overrides)]


LAYOUTS = {  # the files to train on, and the others
    "plain": (["train.jsonl"], ["valid.jsonl", "test.jsonl", "README.md", "dataset_info.json", "labels.txt"]),
    "words": (["My Train2.jsonl"], ["sst2-dev.jsonl", "testData.jsonl", "a.eval.jsonl", "held-out.jsonl"]),
    "joined": (["traindata.jsonl"], ["testdata.jsonl", "VALDATA.jsonl", "xtest.jsonl", "devsets.jsonl"]),
    "forms": (["testament.jsonl", "values.jsonl"], ["validate.jsonl", "evals.jsonl", "tests.jsonl", "hold out.jsonl"]),
    "folders": (["train/1.jsonl", "train/2.jsonl"], ["val/1.jsonl", "train/test.jsonl", "test/train.jsonl"]),
    "shards": (["train-00000-of-00001.jsonl"], ["test-00000-of-00001.jsonl", "other-00000-of-00001.jsonl"]),
    "unnamed": (["contest.jsonl", "devices.jsonl"], ["test.jsonl", "prepare.py", "LICENSE"]),
    "backups": (["a.jsonl", "b_old.jsonl"], ["a.jsonl~", "a.jsonl.bak", "backup/a.jsonl", ".a.jsonl"]),
    "unsplit": (["more.jsonl", "train.jsonl"], []),
}


def test_splits_and_what_is_no_data_are_told_by_name():
    for name, (trained, others) in LAYOUTS.items():
        folder(f"test/{name}", *trained, *others)  # the folders that the user spells out say nothing
    run = reading(",".join(f"test/{name}" for name in LAYOUTS))
    assert texts(run) == [f"test/{name}/{file}" for name, (files, _) in LAYOUTS.items() for file in files]
    listed = {f"test/{name}/{file}" for name, (_, files) in LAYOUTS.items() for file in files}
    assert set(run.check()["ignored_files"]) == listed


def test_one_folder_serves_every_key():
    folder("ds", "train.jsonl", "valid-0.jsonl", "valid-1.jsonl", "test-0.jsonl", "test-1.jsonl", "test-2.jsonl")
    report = reading("ds/*", loader__valid="ds", loader__test="ds/*.jsonl").check()
    assert [report[key] for key in ("rows", "valid_rows", "test_rows")] == [1, 2, 3] and "ignored_files" not in report


def test_a_held_out_name_is_trained_on_when_it_is_asked_for():
    folder("ds", "a.jsonl", "train.jsonl", "test-of-faith.jsonl")
    assert texts(reading("ds, ds/*test*")) == ["ds/a.jsonl", "ds/test-of-faith.jsonl", "ds/train.jsonl"]


def test_a_held_out_file_is_known_under_any_name():
    folder("ds", "a.jsonl", "b.jsonl", "c.jsonl", "dev.jsonl")
    os.symlink("b.jsonl", "ds/link.jsonl")
    os.link("ds/b.jsonl", "ds/hard.jsonl")
    shutil.copy("ds/c.jsonl", "elsewhere.jsonl")
    shutil.copy("ds/dev.jsonl", "ds/second.jsonl")
    run = reading("ds, ./ds/?.jsonl", loader__valid="ds/[b]*", loader__test="elsewhere.jsonl")
    assert texts(run) == ["ds/a.jsonl"]


def test_a_file_is_a_copy_by_its_content():
    folder("ds", "a.jsonl", "b.jsonl", "c.jsonl", "c_old.jsonl", "test.jsonl", "test_old.jsonl")
    shutil.copy("ds/a.jsonl", "ds/a copy.jsonl")
    write_files(Path("ds"), {f"{name}.jsonl.gz": gzip.compress(record(f"ds/{name}.jsonl")) for name in "ab"})
    run = reading("ds, ds/c_old.jsonl", loader__valid="ds/b.jsonl.gz")
    assert texts(run) == ["ds/a.jsonl", "ds/c.jsonl", "ds/c_old.jsonl"]
    write_files(Path("ds"), {"a.jsonl.gz": gzip.compress(record("ds/a.jsonl") + record("more"))})
    refused("check", run.manifest, naming=["ds/a.jsonl.gz", "contents differ", "one by one"])


def write_splits(**splits):
    for name, records in splits.items():
        write_records(Path(f"{name}.jsonl"), [{"text": each} if isinstance(each, str) else each for each in records])


def test_a_record_that_is_held_out_is_not_trained_on():
    long, chat = "x" * 5000, {"question": "q", "answer": "a"}
    turns = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}
    write_splits(a=["a", "a", "b", "c", long + "1", chat, "e"], b=["a", "b", "b", long + "2", turns], c=[long + "1"])
    run = reading("a.jsonl", loader__valid="b.jsonl", loader__test="c.jsonl", loader__too_long="truncate")
    assert texts(run) == ["c", "e"]
    report = run.check()
    assert [report[key] for key in ("held_out_duplicates", "rows", "valid_rows", "usable_records")] == [5, 2, 5, 8]
    said = run.run().output
    assert "5 training records are also held out, and are not trained on" in said.stdout + said.stderr
    assert run.series("tokens") == [4]
    write_records(Path("a.jsonl"), [{"text": text} for text in "abcd"] * 5)
    assert texts(run, "loader.valid=", "loader.test=b.jsonl", "loader.split=80/20").count("a") == 0
    assert len(texts(run, "loader.valid=", "loader.test=", "loader.split=50/50")) == 10


def test_a_task_of_weight_0_may_be_held_out():
    write_splits(a=["a", "b"], b=["c", "d"], c=["a", "b", "c"])
    run = reading("a=a.jsonl,b=b.jsonl", loader__mix="0,1", loader__valid="c.jsonl")
    assert texts(run) == ["d"]
    assert run.check()["held_out_duplicates"] == 1
    assert texts(run, "loader.valid=a.jsonl") == ["c", "d"]
    refused("check", run.manifest, "loader.valid=b.jsonl", naming=["b.jsonl cannot be trained on"])
    refused("check", run.manifest, "loader.mix=1,1", naming=["a.jsonl", "too few to train on"])


def test_a_classifiers_text_is_held_out_under_any_label():
    write_splits(a=[{"text": text, "label": at % 2} for at, text in enumerate("abc")], b=[{"text": "a", "label": 1}])
    run = reading("a.jsonl", loader__valid="b.jsonl", run__task="classify", loader__pack=None)
    assert [bytes(row["input_ids"]) for row in run.rows()] == [b"b", b"c"]


def test_a_source_leaves_out_held_out_records_unless_it_prints_that_file():
    write_splits(a="abc", b="db")
    run = reading(None, loader__source="cat a.jsonl", loader__valid="b.jsonl", run__steps=1)
    assert texts(run) == ["a", "c"]
    assert run.check("loader.valid=a.jsonl")["valid_is_training_data"]


def test_a_large_corpus_is_compared_once(tmp_path):
    write_splits(a=["x" * 2**20, "a", "b"], b="b")
    run = reading("a.jsonl", loader__valid="b.jsonl", loader__pack=None, loader__cache="cache")
    first = run.check()
    (entry,) = Path("cache").glob("*.overlap")
    written = entry.stat().st_ino
    assert run.check() == first and first["held_out_duplicates"] == 1 and entry.stat().st_ino == written
    entry.write_bytes(b"damaged" * 9)
    assert run.check() == first


def test_the_training_data_is_never_taken_for_held_out():
    words = [letter * 2 + letter.upper() for letter in "abcdefghijk"]
    leaping = {"trainer__lr": 30, "trainer__schedule": "constant", "trainer__warmup": 0}  # so step 2 is the worse
    write_splits(a=words, shuffled=words[::-1], most=words[1:])
    write_files(Path("ds"), {name: Path("a.jsonl").read_bytes() for name in ("train.jsonl", "valid.jsonl")})
    run = reading("a.jsonl", loader__valid="a.jsonl", run__steps=2, trainer__eval_every=1, **leaping)
    for keys in (["loader.valid=shuffled.jsonl"], ["loader.valid=ds"], ["loader.data=ds", "loader.valid=ds"]):
        report = run.check(*keys)
        assert report["rows"] == 11 and report["valid_is_training_data"]
    refused("check", run.manifest, "loader.valid=most.jsonl", naming=["10 of the 11", "too few", "loader.split"])
    said = run.run().output
    assert "it is not held out" in said.stdout + said.stderr
    losses = [record["loss"] for record in run.records("eval")][1:]
    assert min(losses) < losses[-1] and not (run.folder / "best").exists() and run.checkpoints() == [2]


@pytest.mark.parametrize("name", ["trainval", "train_val", "TrainVal/a"])
def test_trainval_holds_the_validation_records(name):
    write_files(Path("ds"), {f"{name}.jsonl": record("a") + record("b"), "val.jsonl": record("b")})
    run = reading("ds")
    refused("data", run.manifest, naming=[name, "loader.valid=ds "])
    assert texts(run, "loader.valid=ds") == ["a"]
    write_files(Path("ds"), {"train.jsonl": record("c")})
    assert texts(run) == ["c"]


def test_a_split_is_cut_from_each_file_once():
    write_files(Path("ds"), {"a.jsonl": b"".join(record(str(number)) for number in range(20))})
    shutil.copy("ds/a.jsonl", "ds/b.jsonl")
    os.symlink("a.jsonl", "ds/c.jsonl")
    trained = texts(reading("ds, ds", loader__split="50/50"))
    assert len(trained) == len(set(trained)) == 10


@pytest.mark.parametrize(
    ("files", "overrides", "naming"),
    [
        (["train.jsonl", "test.jsonl", "all.jsonl"], [], ["ds/all.jsonl", "tells neither"]),
        (["test.jsonl", "data_all.jsonl"], [], ["ds/data_all.jsonl", "tells neither"]),
        (["test.jsonl"], [], ["ds/test.jsonl", "held out"]),
        (["a.jsonl", "a_old.jsonl"], [], ["ds/a_old.jsonl", "contents differ"]),
        (["train.jsonl", "test.jsonl"], ["loader.valid=ds", "loader.test=ds"], ["loader.valid", "no valid split"]),
        (["train.jsonl", "dev.jsonl"], ["loader.valid=ds/dev.jsonl", "loader.test=ds"], ["no test split"]),
        (["README.md"], [], ["ds/README.md", "no data file"]),
        (["a.jsonl", "b.jsonl.part"], [], ["ds/b.jsonl.part", "not finished"]),
        (["a.jsonl", "b.jsonl"], ["loader.data=ds/a*", "loader.valid=ds"], ["nothing is left"]),
        (["a.jsonl", "b.jsonl"], ["loader.data=ds/a.jsonl", "loader.test=ds"], ["ds/a.jsonl", "loader.test"]),
        (
            ["a.jsonl", "b.jsonl"],
            ["loader.data=x=ds,y=ds/a.jsonl", "loader.split=50/50"],
            ["ds/a.jsonl", "another task"],
        ),
    ],
)
def test_a_doubtful_folder_is_refused(files, overrides, naming):
    refused("check", reading(folder("ds", *files)).manifest, *overrides, naming=naming)


@pytest.mark.parametrize("glob", ["ds/*/a.jsonl", "ds/**/*.jsonl"])
def test_a_glob_over_a_folder_that_cannot_be_read_is_refused(glob):
    folder("ds", "open/a.jsonl", "shut/a.jsonl")
    without_privilege = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.getuid() == 0 else []
    if without_privilege and subprocess.run([*without_privilege, "true"]).returncode:
        pytest.skip("root cannot give up its right to read everything here")
    os.chmod("ds/shut", 0)
    command = [*without_privilege, GRADPIPE, "check", reading(glob).manifest]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    os.chmod("ds/shut", 0o700)
    assert done.returncode == 2 and "ds/shut" in done.stderr and "Permission denied" in done.stderr


# ---- Images ----


def image(number):
    return png(8, bytes([number, 0, 0]) * 64)


def labelled(run, **settings):
    return [(int(row["pixels"][0, 0, 0]), row["class"]) for row in run.rows(**settings)]


@pytest.mark.parametrize("as_tar", [False, True])
def test_images_in_folders_of_splits(tmp_path, as_tar):
    names = ["train/cat/test_1.png", "train/test tube/1.png", "train/train/1.png", "val/cat/1.png", "val/train/1.png"]
    files = {name: image(number) for number, name in enumerate(names)} | {"train/cat/copy.png": image(3)}
    data = write_tar(tmp_path / "all.tar", files) if as_tar else write_files(tmp_path / "photos", files)
    run = ImageRun(tmp_path, data, valid=data)
    assert labelled(run) == [(0, "cat"), (1, "test tube"), (2, "train")]
    assert run.check()["valid_rows"] == 2
    run.refused("no test split", test=data)


def test_shards_are_told_by_name_and_held_out_images_by_their_bytes(tmp_path):
    Path("shards").mkdir()
    write_tar("shards/train-0.tar", {"a/1.png": image(1), "b/2.png": image(2), "b/3.png": image(3)})
    write_tar("shards/val-0.tar", {"a/4.png": image(4)})
    run = ImageRun(tmp_path, "shards/*.tar", test=write_files(Path("loose"), {"b/x.png": image(3)}))
    assert labelled(run) == [(1, "a"), (2, "b")]
    assert run.check()["held_out_duplicates"] == 1
    assert labelled(run, data="loose", test="loose", classes="a,b") == [(3, "b")]


@pytest.mark.parametrize("as_tar", [False, True])
def test_images_in_a_folder_called_trainval(tmp_path, as_tar):
    numbers = {"trainval/a/1.png": 1, "trainval/b/2.png": 2, "trainval/b/3.png": 3, "val/b/3.png": 3}
    files = {name: image(number) for name, number in numbers.items()}
    data = write_tar(tmp_path / "all.tar", files) if as_tar else write_files(tmp_path / "photos", files)
    assert labelled(ImageRun(tmp_path, data, valid=data)) == [(1, "a"), (2, "b")]
    ImageRun(tmp_path, data).refused(data.name)


def test_a_tar_is_read_to_its_end(tmp_path):
    first = write_tar(tmp_path / "0.tar", {"a/1.png": image(1), "b/2.png": image(2)}).read_bytes()
    second = write_tar(tmp_path / "1.tar", {"a/3.png": image(3)}).read_bytes()
    write_files(
        tmp_path, {"joined.tar": first + second, "cut.tar": first + second[:1024], "more.tar": first + b"x" * 512}
    )
    run = ImageRun(tmp_path, "joined.tar", on_bad_record="skip")
    assert labelled(run) == [(1, "a"), (2, "b"), (3, "a")]
    run.refused("cut.tar is truncated", data="cut.tar")
    run.refused("more.tar is truncated", data="more.tar")
    keyed = write_tar(tmp_path / "keyed.tar", {"a.png": image(1), "a.cls": b"0", "b.img": image(2), "b.cls": b"1"})
    run.refused("b.cls", "no member of its key", data=keyed, on_bad_record="stop")


# ---- A word planted in every file ----

FORMS = {
    ".jsonl": lambda words: b"".join(map(record, words)),
    ".json": lambda words: json.dumps({"version": 1, "data": [{"text": word} for word in words]}).encode(),
    ".csv": lambda words: "".join(["id,text\r\n", *(f"{at},{word}\r\n" for at, word in enumerate(words))]).encode(),
    ".tsv": lambda words: "".join(["text\tid\n", *(f"{word}\t{at}\n" for at, word in enumerate(words))]).encode(
        "utf-16"
    ),
    ".txt": lambda words: " ".join(words).encode(),
    ".data": lambda words: b"".join(map(record, words)),
    ".jsonl.gz": lambda words: b"".join(gzip.compress(record(word)) for word in words),
    ".jsonl.bz2": lambda words: b"".join(bz2.compress(record(word)) for word in words),
}
TRAINING_NAMES = ["train", "Training_2", "part-train-00001", "train/a", "en/trainSet"]
OTHER_NAMES = ["rows", "latest", "deep/er/more", "contests"]
HELD_OUT_NAMES = ["test", "dev", "x.valid", "Validation-0", "val/a", "train/eval", "test/train", "myTest", "holdout"]
NO_DATA = ["README.md", "LICENSE", "rows.jsonl.bak", "rows.csv~", ".notes.txt", ".git/config", "make.py", "state.json"]


def plant_words(draw):
    """Writes the folder ds. Gives the words of each file, the files that are held out, and the keys to read it by."""
    words, usual = {}, draw.choice(list(FORMS))

    def write(name, form):
        planted = words[f"ds/{name}"] = [f"w{draw.getrandbits(48):012x}" for _ in range(draw.randint(1, 3))]
        raw = FORMS[form](planted)
        if form.endswith((".gz", ".bz2")) and draw.random() < 0.1:  # the start of the last member
            at = raw.rfind(raw[:3])
            raw = raw[:at] + b"?" + raw[at + 1 :]
        write_files(Path("ds"), {name: raw})
        return f"ds/{name}"

    def some(names, most):
        forms = [usual if draw.random() < 0.7 else draw.choice(list(FORMS)) for _ in range(most)]
        return [write(name + form, form) for name, form in zip(draw.sample(names, most), forms, strict=True)]

    named = draw.random() < 0.6
    trained = some(TRAINING_NAMES if named else OTHER_NAMES, draw.randint(2, 4))
    trained += some(OTHER_NAMES, 1) if named and draw.random() < 0.2 else []
    held_out = some(HELD_OUT_NAMES, draw.randint(0, 3))
    for name in draw.sample(NO_DATA, draw.randint(0, 4)):
        write(name, ".txt")
    keys = ["loader.data=" + draw.choice(["ds", "ds/", "ds/*", "ds/**/*", "ds, ds/**/*"])]
    if draw.random() < 0.6:
        chosen = Path(draw.choice(trained + held_out))
        again = Path("again" + "".join(chosen.suffixes[-2:]))
        draw.choice([shutil.copy, os.link, lambda file, to: to.symlink_to(file)])(chosen, again)
        keys.append(f"loader.{draw.choice(['valid', 'test'])}={draw.choice([chosen, again])}")
        held_out.append(str(chosen))
    return words, held_out, keys


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(6, 200))])
def test_a_planted_word_is_read_or_accounted_for_and_never_leaks(seed):
    words, held_out, keys = plant_words(random.Random(seed))
    run = reading("ds")
    done = subprocess.run([GRADPIPE, "check", run.manifest, *keys, "--json"], capture_output=True, text=True)
    if done.returncode:
        assert done.returncode == 2 and any(name in done.stderr for name in [*words, "again"]), done.stderr
        return
    listed = json.loads(done.stdout).get("ignored_files", {})
    rows = gradpipe("data", run.manifest, *keys, "--rows", 100).stdout.replace("[[", "")
    assert "{" not in rows
    for file, planted in words.items():
        counts = {rows.count(word) for word in planted}
        is_unmatched = "*" in keys[0] and "/." in file and "ds," not in keys[0]
        is_listed = file in listed or str(Path(file).parent) in listed
        assert counts == {0 if file in held_out or is_listed or is_unmatched else 1}, file
        assert not is_listed or file in held_out or Path(file).relative_to("ds").parts[0] not in ("train", "en")
