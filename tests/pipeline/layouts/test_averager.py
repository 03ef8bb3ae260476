"""The averager by itself, with a trainer that says what a test tells it to."""

import json
import sys

from harness import STAND_INS, gradpipe, write_json

SUMMARY = {"type": "summary", "sums": {"targets": 2, "loss": 1}, "peaks": {}, "clip": 0}


def bucket(first, count, extent):
    return {"type": "bucket", "first": first, "count": count, "extent": extent}


def ask(folder, *messages, code=0):
    """The answer, or the last line of a run that fails."""
    script, manifest = write_json(folder / "script.json", messages), folder / "a.pipe"
    command = f"{sys.executable} {STAND_INS / 'scripted_trainer.py'} {script}"
    wiring = "[wiring]\ntrainer <-> averager\naverager -> logger\n"
    manifest.write_text(f"[run]\ndir = {folder}/run\n[trainer]\ncommand = {command}\n{wiring}")
    done = gradpipe("run", manifest, code=code)
    return done.stderr.splitlines()[-1] if code else json.loads(script.read_text())


def test_a_message_of_a_later_release_is_ignored(tmp_path):
    verdict = ask(tmp_path, bucket(3, 1, 8), {"type": "news"}, bucket(4, 1, 8), SUMMARY)
    assert verdict["grad_norm"] == 5 / 2 and verdict["apply"]


def test_a_bucket_past_the_first_ones_extent_is_refused(tmp_path):
    line = ask(tmp_path, bucket(0, 8, 8), bucket(8, 60000, 65536), SUMMARY, code=1)
    assert "trainer sent a bad `bucket`" in line and "8 floats" in line


def test_a_trainer_without_a_value_keeps_its_place_among_those_gathered(tmp_path):
    assert ask(tmp_path, {"type": "share", "gathers": True})["values"] == [None]
