"""The GPU benchmark's arithmetic and its rows. test_bundle.py runs it whole."""

import argparse
import importlib
import json
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import pytest

from harness import BIN, ROOT


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.delenv("GRADPIPE_PLUGINS", raising=False)
    modules = {name: importlib.import_module(f"gpu_{name}") for name in ("works", "runs", "tables")}
    return SimpleNamespace(**modules, main=importlib.import_module("gpu"))


def test_the_speed_leaves_out_the_first_steps_and_a_late_plan(bench):
    tokens = [100 + 37 * step % 50 for step in range(20)]
    seconds = [count / 1000 + (9 if step in (0, 1, 4, 12) else 0) for step, count in enumerate(tokens)]
    assert bench.runs.median_rate(list(accumulate(seconds)), tokens) == pytest.approx(1000)
    assert bench.runs.median_rate([5, 7], [1, 30]) == 15


def test_a_missed_mark_is_shown_and_only_an_unserved_kernel_fails(bench):
    slow = {"kernel": "attention_grad", "cause": "it declined", "fault": False}
    ours = bench.runs.Entry("gradpipe", 32, tokens_per_second=165_000, device="NVIDIA H100", slow_paths=[slow])
    entries = [ours, bench.runs.Entry("PyTorch", 32, is_peer=True, tokens_per_second=160_000)]
    lines = bench.tables.tabulate(bench.works.WORKS["qwen2.5-0.5b"], entries)
    assert lines[-2:] == ["mark: 1.1 times PyTorch; 1.031, MISSED", "mark: 160,000 tokens/s on an H100; 165,000, met"]
    assert not bench.main.result_of("work", entries, lines, is_first=True)["failed"]
    slow["fault"] = True
    assert bench.main.result_of("work", entries, lines, is_first=False)["failed"]
    assert "attention_grad: it declined" in bench.tables.tabulate(bench.works.WORKS["ragged"], entries)[-1]


def test_without_gsm8k_ragged_rows_are_the_stories_and_lora_is_skipped(bench, tmp_path):
    works = bench.works
    work = replace(works.WORKS["ragged"], steps=2)
    source = works.Texts(None, None, None).source(work, tmp_path)
    path = works.write_rows(works.tokenize(BIN.parent, work, source, None, tmp_path), work, tmp_path / "rows.jsonl")
    rows = list(map(json.loads, path.read_text().splitlines()))
    assert len(rows) == 3 * work.batch and len({len(row["input_ids"]) for row in rows}) > 100
    assert all(row["labels"] == row["input_ids"] for row in rows)
    absent = argparse.Namespace(records=None, text=None, tokenizer=None)
    entries, lines = bench.main.take_work(SimpleNamespace(scratch=tmp_path), works.WORKS["lora"], absent)
    assert not entries and lines[0].startswith("skipped, since GSM8K")
