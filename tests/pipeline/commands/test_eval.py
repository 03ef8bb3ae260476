"""`eval` reads a file as the run did, whichever of the run's models it is given."""

import json
import shutil
import subprocess

import pytest

from harness import GRADPIPE, Run, gradpipe, write_records


def scores(model, *keys):
    return json.loads(gradpipe("eval", model, *keys, "--json").stdout)


def test_each_model_of_a_run_has_its_columns_and_its_length(tmp_path):
    def records(name, flipped):
        texts = ["a" * (9 + number) + name if number % 2 else "b" * (9 + number) + name for number in range(8)]
        rows = [
            {"text": "x", "body": text, "label": "p", "corrected": "pq"[(number + flipped) % 2]}
            for number, text in enumerate(texts)
        ]
        return write_records(tmp_path / f"{name}.jsonl", rows)

    valid = records("valid", flipped=True)  # so that it validates ever worse, and there is a best/
    keys = {"text_field": "body", "label_field": "corrected", "ignore_fields": "label,text", "seq_len": 8}
    settings = {f"loader__{key}": value for key, value in keys.items()} | {"trainer__eval_every": 1, "run__steps": 6}
    run = Run(tmp_path, run__task="classify", loader__data=records("train", False), loader__valid=valid, **settings)
    losses = {record["step"]: record["loss"] for record in run.run().records("eval")}
    best = json.loads((run.folder / "best/gradpipe.json").read_text())["step"]
    for name, step in ("final", 6), ("best", best):
        assert scores(run.folder / name)["loss"] == pytest.approx(losses[step])
        moved = shutil.copytree(run.folder / name, tmp_path / name)
        ignored = "loader.ignore_fields=label,text"
        assert scores(moved, f"loader.valid={valid}", ignored)["loss"] == pytest.approx(losses[step])
    assert scores(run.checkpoint(6), f"loader.valid={valid}")["loss"] == pytest.approx(losses[6])


def test_another_file_does_not_take_the_runs_encoding_and_separator(tmp_path):
    old, new = tmp_path / "old.csv", tmp_path / "new.csv"
    old.write_text("text;label\ncafé;a\nthé;b\n", encoding="cp1252")
    new.write_text("text,label\ncafé,a\nthé,b\n", encoding="utf-8")
    run = Run(tmp_path, run__task="classify", run__steps=1, loader__data=old, loader__valid=old)
    run.run("loader.encoding=windows-1252", "loader.separator=semicolon")
    assert scores(run.folder, f"loader.valid={new}")["loss"] == scores(run.folder)["loss"]


def test_a_result_that_cannot_be_written_is_an_error(tmp_path):
    run = Run(tmp_path, run__steps=1).run()
    valid = f"loader.valid={write_records(tmp_path / 'valid.jsonl', [{'text': 'abc'}])}"
    commands = [
        ["eval", run.folder, valid],
        ["status", run.folder, "--json"],
        ["check", run.manifest],
        ["new", "qlora"],
    ]
    for words in [*commands, ["cache"]]:
        with open("/dev/full", "w") as full:
            done = subprocess.run([GRADPIPE, *words], stdout=full, stderr=subprocess.PIPE)
        assert (done.returncode, b"standard output" in done.stderr) == (1, True), words
