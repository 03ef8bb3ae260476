"""`gradpipe status` and `gradpipe report` over several runs."""

import json
import re
import statistics

import pytest

from harness import Run, gradpipe, refused
from report_page import Page
from run_files import HOSTILE, SHOWN_HOSTILE, STEERING, RunFiles, hostile_run, record, step
from screens import on_terminal, plain


def made(folder, valid=(), keys="", loss=2.0, targets=50, **more):
    """`valid` has the validation losses from step 0 on."""
    records = [record("start", step=0, steps=4)]
    for number in range(5):
        records += [step(number, loss=loss)] if number else []
        if number < len(valid):
            records.append(record("eval", step=number, split="valid", loss=valid[number], targets=targets))
    return RunFiles(folder, records, f"[run]\ndir = {folder}\n{keys}\n", **more).folder


def compared(*folders):
    return json.loads(gradpipe("status", *folders, "--json").stdout)


def test_three_rates(tmp_path):
    settings = {"run__steps": 25, "loader__split": "99.6/0.2/0.2", "trainer__eval_every": 5}
    runs = [Run(tmp_path, f"lr-{rate}", trainer__lr=rate, **settings).run() for rate in (0.0001, 0.01, 0.001)]
    folders = [run.folder for run in runs]

    def best_loss(run):
        return min(each["loss"] for each in run.records("eval")[1:] if each["split"] == "valid")

    ranked, found = sorted(runs, key=best_loss), compared(*folders)
    assert ranked != runs and (found["best"], found["like_for_like"]) == (str(ranked[0].folder), True)
    for run, each in zip(ranked, found["runs"], strict=True):
        assert (each["name"], each["state"], each["step"]) == (run.folder.name, "finished", 25)
        assert each["keys"] == {"trainer.lr": run.folder.name.removeprefix("lr-")}
        assert each["best_valid"]["loss"] == best_loss(run) and each["test"]["loss"] == run.records("eval")[-1]["loss"]
        assert each["train_loss"] == pytest.approx(statistics.fmean(run.series("loss")[-20:]))
        assert (
            json.loads((run.folder / each["model"] / "gradpipe.json").read_text())["step"] == each["best_valid"]["step"]
        )
    rows = [[run.folder.name, run.folder.name[3:], f"{best_loss(run):.4f}"] for run in ranked]
    lines = gradpipe("status", *folders).stdout.splitlines()
    assert lines[0].split()[:4] == ["run", "lr", "best", "valid"] and [line[0] for line in lines[:4]] == list(" *  ")
    assert [line[2:].split()[:3] for line in lines[1:4]] == rows and lines[-1].endswith(found["runs"][0]["model"])

    page = Page(*folders)
    assert [row[:3] for row in page["results"].rows()] == [[rows[0][0] + " best", *rows[0][1:]], *rows[1:]]
    assert page["verdict"].text().startswith(f"{rows[0][0]} has the lowest validation loss, {rows[0][2]}")
    for run in runs:
        drawn = page["loss"].values()[run.folder.name]
        assert list(drawn.values()) == [[f"{loss:.4f}"] for loss in run.series("loss")]
        assert len(page["valid-loss"].values()[run.folder.name]) == 5
    shared = [each.text() for each in page["settings"].all("dt")]
    assert "batch" in shared and "lr" not in shared and str(tmp_path) not in page.source


def test_who_is_best(tmp_path):
    """Not the weights that a run started from, nor a run that has only a training loss."""
    folders = [
        made(tmp_path / "none", loss=0.1),
        made(tmp_path / "worse", [0.5, 3, 2]),
        made(tmp_path / "diverged", [9, None, None], loss=None, state="running"),
        made(tmp_path / "overfit", [9, 2, 1, 4]),
    ]
    found = compared(*folders, f"{folders[0]}/")
    assert [each["name"] for each in found["runs"]] == ["overfit", "worse", "none", "diverged"]
    assert [found["runs"][0][key]["step"] for key in ("best_valid", "last_valid")] == [2, 3]
    assert found["runs"][3]["state"] == "failed" and "note:" not in gradpipe("status", *folders).stdout
    untested = made(tmp_path / "untested", loss=3)
    assert compared(untested, folders[0])["ranked_by"] == "train_loss"
    assert "none has the lowest training loss" in Page(untested, folders[0])["verdict"].text()
    empty = RunFiles(tmp_path / "empty").folder
    (empty / "metrics.jsonl").unlink()
    assert compared(empty, folders[2])["best"] is None and not Page(empty, folders[2]).root.all(kind="badge")


@pytest.mark.parametrize(
    ("keys", "targets", "alike"),
    [
        ("seed = 1\n[loader]\nsplit = 9/1", 50, False),
        ("seed = 1\n[loader]\nsplit = 9/1\nsplit_seed = 0", 50, True),
        ("seed = 0\n[loader]\nsplit = 9/1", 60, False),
        ("seed = 0\n[loader]\nvalid = other.txt", 50, False),
    ],
)
def test_losses_of_other_rows_are_not_passed_off_as_comparable(tmp_path, keys, targets, alike):
    folders = (
        made(tmp_path / "a", [3, 2], "seed = 0\n[loader]\nsplit = 9/1"),
        made(tmp_path / "b", [3, 1], keys, 2, targets),
    )
    assert compared(*folders)["like_for_like"] == alike
    for text in (gradpipe("status", *folders).stdout, Page(*folders)["verdict"].text()):
        assert ("not all of the same rows" in text) != alike


def test_names_and_paths_keep_what_tells_them_apart(tmp_path):
    folders = [made(tmp_path / name / "run", [2, 1], f"model = /home/me/{name}/final") for name in "ab"]
    assert [row[:2] for row in Page(*folders)["results"].rows()] == [
        ["a/run best", ".../a/final"],
        ["b/run", ".../b/final"],
    ]


@pytest.mark.parametrize("columns", [80, 120])
def test_many_runs_and_keys_fit_a_terminal(tmp_path, columns):
    def keys(number):
        return "".join(f"key_{key} = value-{number}-{key}\n" for key in range(20))

    folders = [made(tmp_path / f"run-{number}", [30, 20 - number], keys(number)) for number in range(18)]
    shown = on_terminal("status", *folders, columns=columns)
    assert "\033[32m* run-17" in shown and max(map(len, plain(shown).splitlines())) < columns
    assert len(set(re.findall(r"value-\d+-\d+", shown))) == 18 * 20
    page = Page(*folders)
    assert (
        len(page["results"].rows()) == 18 and len(page["loss"].values()) == 16 and "run-0" not in page["loss"].values()
    )


def test_text_stays_text(tmp_path):
    hostile = hostile_run(tmp_path / "<b>\udcff\033")
    hostile.append(record("sample", step=2, prompt=HOSTILE, answer=HOSTILE))
    folders = made(tmp_path / "plain"), hostile.folder
    page, text = Page(*folders), gradpipe("status", *folders).stdout
    assert (
        not re.search(STEERING, page.source + text) and len(page.root.all("script")) == 1 and not page.root.all("img")
    )
    for shown in (page["results"].text(), page["samples"].text(), text):
        assert SHOWN_HOSTILE[:60] in shown and r"<b>\xff\x1b" in shown
    assert compared(*folders)["runs"]


def test_bad_input(tmp_path):
    folders = made(tmp_path / "a"), made(tmp_path / "b")
    for command in ("status", "report"):
        refused(command, *folders, tmp_path / "nowhere", naming=["nowhere"])
    (tmp_path / "comparison.html").write_text("mine")
    assert "--out" in gradpipe("report", *folders, cwd=tmp_path, code=2).stderr
    assert (tmp_path / "comparison.html").read_text() == "mine"
