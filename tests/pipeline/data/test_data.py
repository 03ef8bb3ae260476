"""The rows that the loader makes of files: formats, splits, packing, order and the token cache."""

import bz2
import fcntl
import gzip
import json
import lzma
import os
import struct
import subprocess

import pytest

from harness import (
    GRADPIPE,
    PATIENCE_SECONDS,
    STORIES,
    TINY_LLAMA,
    Run,
    gradpipe,
    numbered_records,
    refused,
    shared_file,
    wait_until,
    write_json,
    write_records,
)

END, IGNORED = 256, -100
COMPRESSORS = {
    "gz": gzip.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zst": lambda raw: subprocess.check_output(["zstd", "-c"], input=raw),
    "lz4": lambda raw: subprocess.check_output(["lz4", "-c"], input=raw),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def loading(base, data, **settings):
    """A run of one epoch over `data`, in file order."""
    return Run(base, **{"loader__data": data, "loader__shuffle": "false", "run__steps": None, **settings})


def id_file(base, *records):
    return write_records(base / "ids.jsonl", [{"input_ids": ids} for ids in records])


def model_of(base, vocabulary):
    return write_json(base / "wide/config.json", TINY_LLAMA | {"vocab_size": vocabulary})


def ids_of(rows):
    return [row["input_ids"] for row in rows]


def stream(rows):
    return [token for row in rows for token in row["input_ids"]]


def numbers(rows):
    return [row["input_ids"][0] for row in rows]


def documents(*texts):
    return [token for text in texts for token in [*text.encode(), END]]


def warnings_of(run, *overrides):
    return gradpipe("check", run.manifest, *overrides).stderr


# ---- Formats ----


def test_plain_text_is_cut_into_rows(tmp_path):
    run = loading(tmp_path, write(tmp_path / "a.txt", "abcdefghi"), loader__seq_len=4)
    assert run.rows() == [
        {"input_ids": [97, 98, 99, 100], "labels": [IGNORED, 98, 99, 100], "lengths": [4]},
        {"input_ids": [101, 102, 103, 104], "labels": [IGNORED, 102, 103, 104], "lengths": [4]},
        {"input_ids": [105, END], "labels": [IGNORED, END], "lengths": [2]},
    ]
    report = run.check()
    assert (report["rows"], report["tokens"], report["steps"]) == (3, 10, 1)
    assert len(run.rows("--rows", 2)) == 2
    assert gradpipe("data", run.manifest, "--rows", 1).stdout == "=== row 1: 4 tokens, 3 targets\na[[bcd]]\n"


def test_a_last_row_of_one_token_is_left_out(tmp_path):
    run = loading(tmp_path, write(tmp_path / "a.txt", "abcd"), loader__seq_len=4)
    assert ids_of(run.rows()) == [[97, 98, 99, 100]]


def test_text_records_are_packed_and_kept_apart(tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": "cde"}, {"text": "f"}])
    run = loading(tmp_path, data, loader__seq_len=5)
    assert run.rows() == [
        {"input_ids": [97, 98, END, 99, 100], "labels": [IGNORED, 98, END, IGNORED, 100], "lengths": [3, 2]},
        {"input_ids": [101, END, 102, END], "labels": [IGNORED, END, IGNORED, END], "lengths": [2, 2]},
    ]
    assert ids_of(run.rows("loader.pack=false")) == [documents("ab"), documents("cde"), documents("f")]


def test_token_ids_labels_and_padding(tmp_path):
    records = [
        {"input_ids": [5, 6, END]},
        {"input_ids": [1, 2, 3, 4], "labels": [1, IGNORED, 3, 9]},
        {"input_ids": [5, END, END, END], "attention_mask": [1, 1, 0, 0]},
        {"input_ids": [0, 0, 7, 8], "labels": [IGNORED, IGNORED, 7, 8], "attention_mask": [False, False, True, True]},
        {"input_ids": [1.0, 2.0], "labels": None, "attention_mask": None},
    ]
    assert loading(tmp_path, write_records(tmp_path / "a.jsonl", records), run__tokenizer=None).rows() == [
        {"input_ids": [5, 6, END], "labels": [IGNORED, 6, END]},
        {"input_ids": [1, 2, 3, 4], "labels": [IGNORED, IGNORED, 3, 9]},
        {"input_ids": [5, END], "labels": [IGNORED, END]},
        {"input_ids": [7, 8], "labels": [IGNORED, 8]},
        {"input_ids": [1, 2], "labels": [IGNORED, 2]},
    ]


def test_text_field(tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"text": "no", "body": "yes", "input_ids": [1, 2]}])
    run = loading(tmp_path, data)
    assert ids_of(run.rows()) == [[1, 2]]
    assert ids_of(run.rows("loader.text_field=body", "loader.ignore_fields=text")) == [documents("yes")]
    assert ids_of(run.rows("loader.text_field=text,body")) == [documents("no\n\nyes")]


def shard(magic, version, code, ids):
    return struct.pack("<256i", magic, version, len(ids), *[0] * 253) + struct.pack(f"<{len(ids)}{code}", *ids)


@pytest.mark.parametrize(
    ("form", "ids", "lengths"),
    [
        ((20240520, 1, "H"), [1, 2, 50256, 40000, 4, 5, 50256], [3, 4]),
        ((20240801, 7, "I"), [128000, 1, 128000, 70000, 4, 5, 6], [2, 5]),
    ],
)
def test_token_shards(tmp_path, form, ids, lengths):
    data = write(tmp_path / "a.bin", shard(*form, ids))
    run = loading(tmp_path, data, run__model=model_of(tmp_path, 128256), run__tokenizer=None)
    assert [(row["input_ids"], row["lengths"]) for row in run.rows()] == [(ids, lengths)]
    many = ids * 50_000  # several pieces
    packed = write(tmp_path / "b.bin.gz", gzip.compress(shard(*form, many)))
    assert stream(run.rows(f"loader.data={packed}")) == many


def test_synthetic_rows(tmp_path):
    run = loading(tmp_path, "synthetic", loader__rows=10, run__tokenizer=None)
    rows = ids_of(run.rows())
    assert [len(row) for row in rows] == [16] * 10
    assert len(set(map(tuple, rows))) == 10
    assert all(0 <= token <= END for row in rows for token in row)
    assert ids_of(run.rows("loader.split=80/20")) == rows[:8]
    assert ids_of(run.rows("run.seed=1")) != rows
    assert ids_of(run.rows("loader.rows=", "run.steps=3")) == rows[:4]
    assert run.check("loader.rows=", "run.steps=3")["rows"] is None
    assert run.run("loader.rows=", "run.steps=3").series("tokens") == [64] * 3


# ---- Finding files ----


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("d/b.txt, d/a.txt", "ba"),
        ("d", "Zabcde"),
        ("d/", "Zabcde"),
        ("d/*.txt", "Zab"),
        ("d/[ab].txt", "ab"),
        ("d/s*", "cde"),
        ("d/s*/../a.txt", "a"),
        ("d/**/*.txt", "Zabcd"),
        ("**/*.jsonl", "e"),
        ("d/**/**/*", "Zabcde"),
        ("mes données/é [1].txt", "f"),
        ("mes données", "f"),
        ("mes donn?es/*", "f"),
    ],
)
def test_files_folders_and_globs(tmp_path, monkeypatch, pattern, found):
    for name in ["d/b.txt", "d/a.txt", "d/Z.txt", "d/sub/c.txt", "d/sub/d[e]ep*\\/d.txt", "d/.x.txt", "d/.git/y.txt"]:
        write(tmp_path / name, name[-5])
    write(tmp_path / "d/sub/e.jsonl", '{"text": "e"}')
    write(tmp_path / "d/empty.txt", "")
    write(tmp_path / "mes données/é [1].txt", "f")
    monkeypatch.chdir(tmp_path)
    assert stream(loading(tmp_path, pattern).rows()) == documents(*found)


@pytest.mark.parametrize("pattern", ["d", "d/**/*.txt"])
@pytest.mark.parametrize("links", ["a", "ab"])
def test_a_loop_of_links_is_refused_and_not_read_round_and_round(tmp_path, pattern, links):
    write(tmp_path / "d/x.txt", "text")
    for name in links:
        (tmp_path / "d" / name).symlink_to(".")
    refused("check", loading(tmp_path, tmp_path / pattern).manifest, naming=["loop of links"])


def test_a_glob_without_two_stars_may_pass_through_a_link_to_its_own_folder(tmp_path):
    write(tmp_path / "d/x.txt", "x")
    (tmp_path / "d/latest").symlink_to(".")
    assert stream(loading(tmp_path, tmp_path / "d/*/x.txt").rows()) == documents("x")


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_compressed_files(tmp_path, ending):
    compress, text = COMPRESSORS[ending], STORIES.read_text()
    write(tmp_path / f"d/a.txt.{ending}", compress(text.encode()))
    write(tmp_path / f"d/b.jsonl.{ending}", compress(b'{"text": "one"}\n') + compress(b'{"text": "two"}\n'))
    write(tmp_path / f"d/c.txt.{ending}", compress(b""))
    rows = loading(tmp_path, tmp_path / "d", loader__seq_len=64).rows()
    expected = documents(text, "one", "two")
    assert stream(rows) == expected[: len(expected) - (len(expected) % 64 == 1)]


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_a_damaged_later_member_is_refused(tmp_path, ending):
    first, second = COMPRESSORS[ending](b"one\n"), COMPRESSORS[ending](b"two\n")
    for rest in (b"?" + second[1:], second[:2]):
        run = loading(tmp_path, write(tmp_path / f"a.txt.{ending}", first + rest), loader__on_bad_record="skip")
        refused("data", run.manifest, naming=[f"a.txt.{ending} is truncated or damaged"])


def test_zstd_with_a_long_window(tmp_path):
    packed = subprocess.check_output(["zstd", "--long=31", "-c"], input=b"some text")
    assert stream(loading(tmp_path, write(tmp_path / "a.txt.zst", packed)).rows()) == documents("some text")


# ---- Files as people save them ----

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16-le": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.mark.parametrize("way", SAVED)
def test_encodings_and_line_ends(tmp_path, way):
    text = "é 😀 上\n\n" * 70_000  # an odd length, so that reads end inside characters and line ends
    write(tmp_path / "d/a.txt", SAVED[way](text))
    write(tmp_path / "d/b.jsonl", SAVED[way]('{"text": "é😀"}\n{"text": "two"}\n'))
    assert stream(loading(tmp_path, tmp_path / "d", loader__seq_len=64).rows()) == documents(text, "é😀", "two")


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('\n{"text": "a"}\n \t\n\n  {"text": "b"}  \n\n', ["a", "b"]),
        ('{"text": "a"}\n{"text": "b"}', ["a", "b"]),
        ('\ufeff{"text": "a"}\n\ufeff{"text": "b"}\n', ["a", "b"]),
        ('{"text": "a\u2028b\u0085c"}\n', ["a\u2028b\u0085c"]),
        ('{"text": "a\\u0000b\\r\\n\\ud83d\\ude00"}\n', ["a\0b\r\n😀"]),
        ('{"id": 1, "text": "a"}\n{"id": [null], "text": "b"}\n{"id": 18446744073709551615, "text": "c"}', "abc"),
    ],
    ids=["blank-lines", "no-last-newline", "joined-files", "line-separators", "escapes", "unused-field"],
)
def test_harmless_json_lines(tmp_path, content, texts):
    assert stream(loading(tmp_path, write(tmp_path / "a.jsonl", content)).rows()) == documents(*texts)


def test_a_line_of_ten_megabytes(tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "x" * 10_000_000}, {"text": "b"}])
    run = loading(tmp_path, data)
    assert run.check()["tokens"] == 10_000_005
    assert ids_of(run.rows("loader.pack=false")) == [documents("a"), [120] * 16, documents("b")]


def test_bad_records_can_be_skipped(tmp_path):
    lines = [
        '{"input_ids": [1, 2]}',
        '{"text": null}',
        '{"input_ids": [3, 4, 999]}',
        '{"text": "\\ud800"}',
        '{"input_ids": [5, 6], "labels": [5]}',
        '{"input_ids": [7, 8]}',
        '{"input_ids": [9,',
    ]
    data = write(tmp_path / "a.jsonl", "\n".join(lines))
    run = loading(tmp_path, data, loader__on_bad_record="skip")
    assert run.rows() == [{"input_ids": [1, 2], "labels": [IGNORED, 2]}, {"input_ids": [7, 8], "labels": [IGNORED, 8]}]
    assert f"skipped 5 bad records; the first is {data}:2: `text` is null" in warnings_of(run)
    noted = [(record["file"], record["line"]) for record in run.run().records("bad_record")]
    assert noted == [(str(data), line) for line in (2, 3, 4, 5, 7)]
    gradpipe("check", run.manifest, "loader.on_bad_record=stop", code=2)


# ---- Packing and long records ----


def test_records_of_ids_are_packed_whole(tmp_path):
    data = id_file(tmp_path, [1, 2, 3], [4, 5, 6, 7, 8], [9, 10], list(range(20, 30)), [11, 12])
    run = loading(tmp_path, data, loader__pack="true", loader__seq_len=8)
    rows = run.rows()
    assert rows[0]["labels"] == [IGNORED, 2, 3, IGNORED, 5, 6, 7, 8]
    assert ids_of(rows) == [[1, 2, 3, 4, 5, 6, 7, 8], [9, 10], list(range(20, 28)), [28, 29, 11, 12]]
    assert [row["lengths"] for row in rows] == [[3, 5], [2], [8], [2, 2]]


def test_packed_records_train_as_they_do_apart(tmp_path):
    data = id_file(tmp_path, [1, 2, 3], [4, 5, 6, 7, 8])
    packed, apart = (
        loading(tmp_path, data, name=pack, loader__pack=pack).run().records("step")[0] for pack in ("true", "false")
    )
    assert [(step["rows"], step["targets"]) for step in (packed, apart)] == [(1, 6), (2, 6)]
    assert packed["loss"] == pytest.approx(apart["loss"], rel=1e-6)
    assert packed["grad_norm"] == pytest.approx(apart["grad_norm"], rel=1e-5)


def test_too_long(tmp_path):
    records = [
        {"input_ids": [1, 2, 3, 4]},
        {"input_ids": [5, 6, 7, 8, 9]},
        {"input_ids": [1, 1, 1, 1, 2], "labels": [IGNORED] * 4 + [2]},
        {"input_ids": [3, 4]},
    ]
    data = write_records(tmp_path / "a.jsonl", records)
    run = loading(tmp_path, data, loader__seq_len=4, loader__too_long="truncate")
    refused("check", run.manifest, "loader.too_long=auto", naming=[f"{data}:3", "1 of 4", "loader.seq_len=5"])
    assert ids_of(run.rows()) == [[1, 2, 3, 4], [5, 6, 7, 8], [3, 4]]
    assert f"truncated; the first is {data}:2" in warnings_of(run)
    assert f"left them no target; the first is {data}:3" in warnings_of(run)
    assert ids_of(run.rows("loader.too_long=skip")) == [[1, 2, 3, 4], [3, 4]]
    assert "2 records of the train split" in warnings_of(run, "loader.too_long=skip")


# ---- Splits ----


def test_a_split_is_drawn_by_seed(tmp_path):
    run = loading(tmp_path, write_records(tmp_path / "a.jsonl", numbered_records(200)), loader__split="85/10/5")
    report, train = run.check(), numbers(run.rows())
    assert (report["rows"], report["valid_rows"], report["test_rows"]) == (170, 20, 10)
    assert train == sorted(set(train)) != list(range(170))
    assert sorted(numbers(run.rows("loader.shuffle=true", "loader.batch=7"))) == train
    assert numbers(run.rows("run.seed=1")) != train


def test_the_held_out_splits_are_the_rest(tmp_path):
    records = numbered_records(40)
    settings = {"trainer__lr": 0, "loader__batch": 40}
    cut = loading(tmp_path, write_records(tmp_path / "a.jsonl", records), loader__split="50/25/25", **settings)
    train = numbers(cut.rows())
    rest = write_records(tmp_path / "rest.jsonl", [record for record in records if record["input_ids"][0] not in train])
    losses = {record["split"]: record["loss"] for record in cut.run().records("eval")}
    (expected,) = loading(tmp_path, rest, name="rest", **settings).run().series("loss")
    assert losses["valid"] != losses["test"]
    assert (losses["valid"] + losses["test"]) / 2 == pytest.approx(expected, rel=1e-6)


def test_one_document_gives_up_its_tail(tmp_path):
    text = STORIES.read_bytes()[:999].decode("ascii", "ignore").ljust(999)
    cut = loading(tmp_path, write(tmp_path / "a.txt", text), loader__split="90/10", run__steps=1)
    assert stream(cut.rows()) == list(text[:900].encode())
    tail = write(tmp_path / "tail.txt", text[900:])
    named = loading(tmp_path, tmp_path / "a.txt", name="named", loader__valid=tail, run__steps=1)
    first, second = (run.run().records("eval")[0] for run in (cut, named))
    assert (first["rows"], first["loss"]) == (7, second["loss"])


# ---- Order ----


def test_shuffling_depends_on_the_seed_alone(tmp_path):
    run = loading(tmp_path, write_records(tmp_path / "a.jsonl", numbered_records(50)), loader__shuffle="true")
    order = numbers(run.rows())
    assert sorted(order) == list(range(50)) != order
    assert numbers(run.rows("trainer.replicas=2", "loader.micro_batch=1", "loader.batch=6")) == order
    assert numbers(run.rows("run.seed=1")) != order


def test_each_epoch_has_every_row_in_a_new_order(tmp_path):
    data = id_file(tmp_path, *[[1] * length for length in range(2, 14)])  # a row's length tells which it is
    run = loading(tmp_path, data, loader__shuffle="true", loader__batch=1, run__epochs=2).run()
    first, second = run.series("tokens")[:12], run.series("tokens")[12:]
    assert first == [len(ids) for ids in ids_of(run.rows())] != second
    assert sorted(first) == sorted(second) == list(range(2, 14))


@pytest.mark.parametrize(
    ("overrides", "rows", "epochs"),
    [
        ([], [4, 4, 2], [1, 1, 1]),
        (["run.epochs=2", "loader.drop_last=true"], [4, 4, 4, 4], [1, 1, 2, 2]),
        (["run.steps=7"], [4, 4, 2, 4, 4, 2, 4], [1, 1, 1, 2, 2, 2, 3]),
        (["run.epochs=2", "loader.batch=64"], [10, 10], [1, 2]),
    ],
)
def test_steps_epochs_and_drop_last(tmp_path, overrides, rows, epochs):
    run = loading(tmp_path, write_records(tmp_path / "a.jsonl", numbered_records(10)))
    assert run.check(*overrides)["steps"] == len(rows)
    assert len(run.rows(*overrides)) == sum(rows[: epochs.count(1)])
    assert (run.run(*overrides).series("rows"), run.series("epoch")) == (rows, epochs)


def test_the_cursor_and_fingerprint_are_those_of_released_checkpoints(tmp_path):
    write(tmp_path / "d/a.txt", "some text")
    write_records(tmp_path / "d/b.jsonl", [{"text": "more", "label": 1}, {"input_ids": [1, 2], "labels": [-100, 2]}])
    run = loading(tmp_path, tmp_path / "d", loader__batch=1, run__steps=2).run("loader.ignore_fields=label")
    index = json.loads((run.checkpoint(2) / "index.json").read_text())
    assert (index["identity"]["loader.data"], index["state"]["cursor"]) == (
        "d87845689862cc3f",
        {"epoch": 1, "row": 2, "order": "6d653cb154eb6575"},
    )


# ---- Tokenizing, and the cache ----


@pytest.mark.parametrize(("name", "begin", "end"), [("gpt2", [], 50256), ("llama2", [1], 2)])
def test_a_long_text_gives_the_ids_of_the_whole(tmp_path, name, begin, end):
    tokenizer = shared_file(f"tokenizers/{name}")
    text = (STORIES.read_text() + "naïve  上海 😀\n\n\t") * 16
    whole = json.loads(gradpipe("tokenize", tokenizer, input=json.dumps(text)).stdout)
    data = write(tmp_path / "a.txt", text)
    run = loading(tmp_path, data, run__model=model_of(tmp_path, 50257), run__tokenizer=tokenizer, loader__seq_len=10**6)
    for workers in (1, 3):
        rows = run.rows(f"loader.workers={workers}", f"loader.cache={tmp_path}/cache{workers}")
        assert stream(rows) == [*begin, *whole, end]


def cached(base, text):
    return loading(base, write(base / "a.txt", text), loader__cache=base / "cache")


def cache_files(base):
    return {path: path.stat().st_ino for path in (base / "cache").iterdir()}


def test_the_cache_goes_by_content(tmp_path):
    run, data = cached(tmp_path, "first"), tmp_path / "a.txt"
    assert stream(run.rows()) == documents("first")
    built = cache_files(tmp_path)
    copy = write(tmp_path / "copy.txt", "first")
    assert stream(run.rows(f"loader.data={copy}", "loader.seq_len=3", "run.seed=1")) == documents("first")
    assert cache_files(tmp_path) == built
    before = data.stat()
    os.utime(write(data, "other"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stream(run.rows()) == documents("other")
    assert len(cache_files(tmp_path)) == 2


def flipped(raw, at):
    return raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :]


@pytest.mark.parametrize("damage", [lambda raw: b"", lambda raw: raw[:-9], lambda raw: flipped(raw, len(raw) - 60)])
def test_a_cache_with_damaged_tables_is_rebuilt(tmp_path, damage):
    run = cached(tmp_path, "some text")
    rows = run.rows()
    (path,) = cache_files(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert run.rows() == rows


def test_a_damaged_block_is_built_again_when_it_is_met(tmp_path):
    run = cached(tmp_path, STORIES.read_bytes()[:9000].decode(errors="ignore"))
    rows = run.rows()
    (path,) = cache_files(tmp_path)
    whole = path.read_bytes()
    path.write_bytes(flipped(whole, len(whole) // 2))
    assert run.rows() == rows and path.read_bytes() == whole


def test_runs_that_start_together_share_one_cache_file(tmp_path):
    text = STORIES.read_bytes() * 40
    command = [GRADPIPE, "check", cached(tmp_path, text).manifest, "--json"]
    started = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    reports = [json.loads(process.communicate(timeout=PATIENCE_SECONDS)[0]) for process in started]
    assert [report["tokens"] for report in reports] == [len(text) + (len(text) % 16 != 0)] * 3
    assert [path.suffix for path in cache_files(tmp_path)] == [".tokens"]


def test_a_file_that_changes_while_it_is_read_is_not_cached_under_its_old_content(tmp_path):
    run = cached(tmp_path, "first")
    run.rows()
    (path,) = cache_files(tmp_path)
    path.unlink()
    with open(f"{path}.draft", "w") as draft:  # as another run would, which holds this one after it has hashed the file
        fcntl.flock(draft, fcntl.LOCK_EX)
        run.start()
        status = [GRADPIPE, "status", run.folder]
        wait_until(lambda: b"another run" in subprocess.run(status, capture_output=True).stdout, "the loader to wait")
        write(tmp_path / "a.txt", "another")
    assert f"{tmp_path}/a.txt changed while it was being read" in run.end(2)
    write(tmp_path / "a.txt", "first")
    assert stream(run.rows()) == documents("first")


def test_a_text_on_which_the_tokenizers_regex_gives_up_is_a_bad_record(tmp_path):
    split = {"type": "Split", "pattern": {"Regex": r"(a*)*\1b"}, "behavior": "Isolated"}
    model = {"vocab": {"a": 0, "b": 1}, "merges": []}
    tokenizer = {"pre_tokenizer": split, "model": model, "added_tokens": [{"content": "</s>"}]}
    tokenizer = write_json(tmp_path / "words/tokenizer.json", tokenizer)
    hard = "a" * 40 + ".b"
    data = write_records(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": hard}, {"prompt": hard, "completion": "b"}])
    run = loading(tmp_path, data, run__tokenizer=tokenizer)
    refused("check", run.manifest, naming=[f"{data}:2", tokenizer, "regular expression"])
    assert run.check("loader.on_bad_record=skip")["dropped_records"] == 2
    assert "line 1: a regular expression" in gradpipe("tokenize", tokenizer, input=json.dumps(hard), code=2).stderr


def test_rows_that_cannot_be_written_are_an_error(tmp_path):
    with open("/dev/full", "w") as full:
        done = subprocess.run([GRADPIPE, "data", Run(tmp_path).manifest], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, b"No space left" in done.stderr) == (1, True)
