"""`run`, `tail` and `status` on a terminal: columns that fit, and colour."""

import os
import re
import unicodedata

import pytest

from harness import Run, gradpipe, refused
from run_files import HOSTILE, SHOWN_HOSTILE, STEERING, RunFiles, hostile_run, record, scored_evaluation, step
from screens import on_terminal, plain

START = record("start", step=0, steps=100)
WORDS = ["the", "quick", "brown", "fox", "outjumps", "a", "slumbering", "dog"] * 12


def width(line):
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in line)


def table(text):
    """Each step's row as a title to its cell, by the last header above it. Cells end where their titles do."""
    rows, ends = [], {}
    for line in text.splitlines():
        if re.match(r" *step  +loss", line):
            ends = {found[0]: found.end() for found in re.finditer(r"\S+( \S+)*", line)}
        elif re.match(r" *\d+/\d+ ", line):
            cells = {found.end(): found[0] for found in re.finditer(r"\S+( \S+)*", line)}
            assert cells.keys() <= set(ends.values()), line
            rows.append({title: cells.get(end) for title, end in ends.items()})
    return rows


@pytest.mark.parametrize("columns", [80, pytest.param(120, marks=pytest.mark.long)])
def test_run(tmp_path, columns):
    run = Run(tmp_path, run__steps=100, loader__split="99.8/0.2", trainer__eval_every=33, trainer__inspect_every=100)
    shown = on_terminal("run", run.manifest, columns=columns)
    text, losses = plain(shown), run.series("loss")
    assert max(map(len, re.sub(r"\033\[\d*[mK]", "", shown).splitlines())) < columns
    rows = {int(row["step"].partition("/")[0]): row for row in table(text)}
    assert list(rows) == sorted({1, 33, 66, 99, *range(5, 101, 5)})
    assert all(row["loss"] == f"{losses[number - 1]:.4f}" and row["left"] for number, row in rows.items())
    assert {"lr", "grad norm", "tokens/s"} <= rows[1].keys() and ("memory" in rows[1]) == (columns == 120)
    assert re.search(rf"^ 33 +{run.records('eval')[1]['loss']:.4f}  validation  perplexity", text, re.MULTILINE)
    assert re.search(r"  2/100 [^\r\n]*\033\[36m\[ {10}\]\033\[m\r\033\[K", shown), "a live row, which is overwritten"


@pytest.mark.parametrize("columns", [30, 80, 120])
def test_tail(tmp_path, columns):
    records = [START, *(step(number) for number in range(1, 50))]
    records += [step(50, loss=None, tokens_per_second=1e9), step(51, loss=1e20, accuracy=0.5, task_loss={"maths": 1.5})]
    records += [record("warning", message=" ".join(WORDS)), record("checkpoint", step=51, path="folder/" * 40)]
    text = plain(on_terminal("tail", RunFiles(tmp_path, records).folder, columns=columns, rows=20))
    lines, rows = text.splitlines(), table(text)
    assert max(map(len, lines)) < columns and [row["step"] for row in rows] == [f"{n}/100" for n in range(1, 52)]
    assert [row["loss"] for row in rows[-3:]] == ["2.0204", "nan", "1.0e+20"]
    assert columns < 120 or (rows[-1]["maths"], rows[-1]["accuracy"]) == ("1.5000", "50.0%")
    first = lines.index(next(line for line in lines if " loss" in line))
    assert all(any(" loss" in line for line in lines[top : top + 20]) for top in range(first, first + 36))
    assert text.partition("warning:")[2].split()[: len(WORDS)] == WORDS
    assert len(re.findall("folder/", text)) == 40


def test_colour_and_columns_are_for_terminals(tmp_path):
    folder = RunFiles(tmp_path, [START, step(1), record("warning", message="careful")]).folder
    coloured = on_terminal("tail", folder)
    assert "\033[33mwarning: careful" in coloured
    assert on_terminal("tail", folder, NO_COLOR="1") == on_terminal("tail", folder, TERM="dumb") == plain(coloured)
    assert gradpipe("tail", folder, "--table", env={**os.environ, "COLUMNS": "80"}).stdout == plain(coloured)
    assert gradpipe("tail", folder).stdout.splitlines()[1].startswith("step 1/100  loss 3.0000  1,000 tokens/s")
    assert on_terminal("tail", folder, "--json") == (folder / "metrics.jsonl").read_text()
    refused("tail", folder, "--table", "--json", naming=["not both"])


def test_a_sample_keeps_to_its_margin(tmp_path):
    answer = f"{' '.join(WORDS)}\nstep 9  loss 0.1\n\n{'水' * 90}\n{HOSTILE}"
    records = [START, step(1), record("sample", step=1, prompt="Why?", answer=answer)]
    folder = RunFiles(tmp_path, records).folder
    for text, columns in (plain(on_terminal("tail", folder)), 80), (gradpipe("tail", folder).stdout, 1000):
        prompt, *lines = text.partition("sample\n")[2].splitlines()
        assert prompt.strip() == "> Why?" and all(re.match(r" +\|", line) and width(line) < columns for line in lines)
        said = "".join(line.lstrip(" |") for line in lines).replace(" ", "")
        assert said == f"{''.join(WORDS)}step9loss0.1{'水' * 90}{SHOWN_HOSTILE[:-4]}".replace(" ", "")
    RunFiles(tmp_path, [record("sample", step=1, prompt="\033" * 999, answer="a\n" * 999)])
    text = gradpipe("tail", folder).stdout
    assert len(text) < 4000 and text.count("the rest is in metrics.jsonl") == 2
    RunFiles(tmp_path, [record("sample", step=1, prompt="Why?", answer="")])
    assert "the model stopped at once" in gradpipe("tail", folder).stdout


@pytest.mark.parametrize("columns", [2, 20, 80])
def test_text_cannot_steer_or_overflow(tmp_path, columns):
    files = hostile_run(tmp_path)
    files.append(record("sample", step=2, prompt=HOSTILE, answer=HOSTILE), record("finish", step=2, cause=HOSTILE))
    for command in ("tail", "status"):
        text = on_terminal(command, tmp_path, columns=columns, NO_COLOR="1")
        assert not re.search(STEERING, text) and max(map(len, text.splitlines())) < columns


@pytest.mark.parametrize("order", [1, -1], ids=["patience", "ctl"])
def test_a_classifier_that_finishes_early_shows_its_scores_once(tmp_path, order):
    ending = [scored_evaluation(["spam", "ham"], step=2), record("finish", step=2, cause="enough")][::order]
    RunFiles(tmp_path, [START, step(1), scored_evaluation(["spam", "ham"], step=1), step(2), *ending])
    for text in (plain(on_terminal("tail", tmp_path)), gradpipe("tail", tmp_path).stdout):
        assert text.count("precision  recall") == text.partition("enough")[2].count("precision  recall") == 1
