"""The README.md of final/, best/ and exports."""

import json
import os
import shutil

import markdown
import pytest
import yaml

from harness import TINY_LLAMA, Run, gradpipe, write_json, write_records
from tuning_models import make_base, tuning

SECRET = "hf_" + "aB" * 17
ODD_NAME = "<img src=x onerror=a()> [a](b) `|*x*\x1b.jsonl"


def card(folder):
    """The front matter and the rest."""
    _, front, body = (folder / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(front), body


def texts(word, count):
    return [{"text": f"{word} {number}"} for number in range(count)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    base = tmp_path_factory.mktemp("private")
    (base / "data").mkdir()
    write_records(base / "data" / ODD_NAME, texts("aaaa", 12))
    settings = {
        "loader__data": base / "data",
        "loader__valid": write_records(base / f"valid-{SECRET}.jsonl", texts("zq", 5)),
        "loader__test": write_records(base / "held.jsonl", texts("zzq", 3)),
        "loader__pack": "false",
        "trainer__eval_every": 2,
        "trainer__lr": 0.05,
        "run__steps": 30,
    }
    return Run(base, **settings).run()


def row(label, record):
    return f"| {label} | {record['loss']:.5g} | {record['perplexity']:.5g} | {record['rows']} |"


def test_it_says_what_the_weights_are(finished):
    front, body = card(finished.folder / "final")
    assert front == {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["gradpipe"]}
    evaluations = {(each["split"], each["step"]): each for each in finished.records("eval")}
    size = (finished.folder.parent / "held.jsonl").stat().st_size
    for wanted in (
        "for 30 steps. It started from random weights",
        "    .../tiny/config.json\n",
        "    loader.test = .../held.jsonl\n",
        f"    held.jsonl  ({size} B)\n",
        "12 for training, 5 for validation, 3 for test",
        "    trainer.lr = 0.05\n",
        row("validation", evaluations["valid", 30]),
        row("test", evaluations["test", 30]),
    ):
        assert wanted in body
    best = json.loads((finished.folder / "best/gradpipe.json").read_text())["step"]
    body = card(finished.folder / "best")[1]
    assert f"for {best} steps" in body and row("validation", evaluations["valid", best]) in body
    assert "| test |" not in body


def test_it_gives_nothing_away_and_names_stay_text(finished):
    for name in ("final/README.md", "final/gradpipe.json", "best/README.md"):
        text = (finished.folder / name).read_text()
        assert SECRET not in text and finished.folder.parent.name not in text and "\x1b" not in text
    page = markdown.markdown(card(finished.folder / "final")[1], extensions=["tables"])
    assert "&lt;img src=x onerror=a()&gt; [a](b) `|*x*\\x1b.jsonl" in page and "<table>" in page
    assert "<img" not in page and "<a " not in page


def test_an_export_has_the_card_of_its_step(finished, tmp_path):
    gradpipe("export", finished.folder, tmp_path / "last")
    assert card(tmp_path / "last") == card(finished.folder / "final")
    gradpipe("export", finished.folder, tmp_path / "best", "--step", "best")
    assert row("test", finished.records("eval")[-1]) in card(tmp_path / "best")[1]
    moved = shutil.copytree(finished.checkpoint(30), tmp_path / "moved")
    gradpipe("export", moved, tmp_path / "alone")
    assert "trainer.lr = 0.05" in card(tmp_path / "alone")[1] and "No evaluation" in card(tmp_path / "alone")[1]


def test_a_longer_run_renews_the_card_unless_it_is_the_users(tmp_path):
    run = Run(tmp_path, run__steps=1).run().run("run.steps=2")
    path = run.folder / "final/README.md"
    assert "for 2 steps" in path.read_text()
    path.write_text(mine := path.read_text() + "My notes.\n")
    run.run("run.steps=3").run("run.steps=4")
    assert path.read_text() == mine and not (run.folder / "kept").exists()
    path.unlink()
    assert "for 5 steps" in card(run.run("run.steps=5").folder / "final")[1]


def test_adapters_and_merged_models_name_a_base_of_the_hub(tmp_path):
    commit = "c0ffee" + "0" * 34
    snapshot = tmp_path / "hub/models--acme--tiny/snapshots" / commit
    shutil.copytree(make_base(tmp_path / "base", TINY_LLAMA), snapshot, ignore=shutil.ignore_patterns("gradpipe.json"))
    run = tuning(tmp_path, snapshot, run__steps=1, run__add_tokens="</done>").run()
    gradpipe("export", run.folder, tmp_path / "adapter")
    gradpipe("export", run.folder, tmp_path / "merged", "--merge")
    gradpipe("export", tmp_path / "adapter", tmp_path / "later", "--merge")
    for name, library in (("adapter", "peft"), ("merged", "transformers"), ("later", "transformers")):
        front, body = card(tmp_path / name)
        assert (front["library_name"], front["base_model"]) == (library, "acme/tiny")
        assert f"    acme/tiny@{commit}\n" in body and "trainer.tune = lora" in body and str(tmp_path) not in body
        assert "run.add_tokens = </done>\n" in body


def test_a_program_is_not_quoted(tmp_path):
    program = tmp_path / "rows.sh"
    program.write_text('#!/bin/sh\nyes \'{"text": "abc"}\'\n')
    os.chmod(program, 0o700)
    model = write_json(tmp_path / "shape.json", TINY_LLAMA)
    run = Run(tmp_path, run__model=model, run__steps=1, loader__data=None, loader__source=f"{program} --key opensesame")
    body = card(run.run().folder / "final")[1]
    assert "loader.source = (a program)" in body and "opensesame" not in body and "rows are" not in body
