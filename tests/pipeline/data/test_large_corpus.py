"""What a loader that starts again over a large corpus need not read again."""

import os
import time
from pathlib import Path

import pytest

from harness import Run, refused, write_records


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_unchanged_files_are_not_read_again_and_changed_ones_are():
    Path("many").mkdir()
    for number in range(300):
        write_records(Path(f"many/{number}.jsonl"), [{"text": "x" * 3, "padding": "y" * 10**5}])
    time.sleep(0.05)  # a file that has only just been written is not remembered
    run = Run(Path.cwd(), loader__data="many", loader__ignore_fields="padding", loader__pack="false", run__steps=10**7)
    run.check()
    loader = run.start().wait_for_step(1).pids()["loader"]
    assert int(Path(f"/proc/{loader}/io").read_text().split()[1]) < 10**7  # of 30 MB
    run.process.terminate()
    run.end(75)
    before = os.stat("many/7.jsonl")
    write_records(Path("many/7.jsonl"), [{"text": "z" * 3, "padding": "y" * 10**5}])
    os.utime("many/7.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    refused("run", run.manifest, naming=["loader.data", "cannot resume"])


def test_the_rows_of_many_records_are_kept_and_checked():
    Path("a.jsonl").write_text("".join(f'{{"text": "{number}"}}\n' for number in range(100_000)))
    run = Run(Path.cwd(), loader__data="a.jsonl", loader__split="90/10", loader__pack="false", loader__cache="cache")
    rows, report = run.rows("--rows", 200), run.check()
    kept = {path: (path.stat().st_ino, path.read_bytes()) for path in Path("cache").glob("*.rows")}
    assert len(kept) == 2 and run.rows("--rows", 200) == rows
    assert all(path.stat().st_ino == inode for path, (inode, _) in kept.items())
    for (path, (_, raw)), damage in zip(
        kept.items(), (lambda raw: raw[:-8], lambda raw: raw[:-8] + bytes(8)), strict=True
    ):
        path.write_bytes(damage(raw))
    assert run.check() == report and all(path.read_bytes() == raw for path, (_, raw) in kept.items())
    assert run.rows("--rows", 200, "run.seed=1") != rows and len(list(Path("cache").glob("*.rows"))) == 4
