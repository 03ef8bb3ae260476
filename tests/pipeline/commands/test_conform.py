"""`gradpipe conform`, and what becomes of a run whose stage is broken."""

import json
import sys
from pathlib import Path

import pytest

from harness import STAND_INS, Run, gradpipe, refused
from resnets import resnet_run
from timeouts import growing_timeouts

ODD = f"{sys.executable} {STAND_INS / 'odd_stages.py'}"
FORGETFUL = 'forgets() { gradpipe-checkpointer "$@" --every=never --at_end=false; }; forgets'
BASIS = ["describe", "options", "runs"]
FILTERED = "[wiring]\nloader -> odd -> trainer <-> averager\ntrainer -> checkpointer\n* -> logger\n"


def conform(*arguments, code=0):
    return json.loads(gradpipe("conform", *arguments, "--json", code=code).stdout)


def with_result(report, result):
    return {check["name"]: check["reason"] for check in report["checks"] if check["result"] == result}


def filtered(base, flaw, name="run", kind=Run, **settings):
    run = kind(base, name, odd__command=f"{ODD} {flaw}", **settings)
    run.manifest.write_text(run.manifest.read_text() + FILTERED)
    return run


@pytest.mark.parametrize(
    ("stage", "skipped"),
    [("loader", ["results"]), ("averager", []), ("checkpointer", []), ("logger", []), ("trainer", ["results", "swap"])],
)
@pytest.mark.one_in(2)
def test_our_stages_conform(stage, skipped, socket_folder):
    report = conform(stage, f"gradpipe-{stage}")
    assert report["passed"] and list(with_result(report, "skipped")) == skipped and len(report["checks"]) == 14
    assert not list(socket_folder.iterdir())


def test_it_prints_a_line_a_check_and_takes_overrides():
    source = """loader.source=seq 1000 | sed 's/.*/{"text": "number &"}/'"""
    lines = gradpipe("conform", "loader", "gradpipe-loader", source, "--only", "resumes,kill,swap").stdout.splitlines()
    assert [line.split()[:2] for line in lines] == [["passed", name] for name in [*BASIS, "resumes", "kill", "swap"]]


@pytest.mark.parametrize(
    ("arguments", "naming"),
    [
        (["loader"], "usage"),
        (["sieve", "true"], "not sieve"),
        (["loader", "python3", "mine.py"], "in quotes"),
        (["loader", "true", "run.steps=3"], "run.steps"),
        (["loader", "true", "--only", "speed"], "no check speed"),
    ],
)
def test_bad_usage_is_refused(arguments, naming):
    refused("conform", *arguments, naming=[naming])


@pytest.mark.parametrize(
    ("stage", "command", "check", "reason"),
    [
        ("loader", "echo hello", "describe", "did not print one JSON object"),
        ("loader", "gradpipe-logger", "describe", "`facts` lacks data"),
        ("filter", "gradpipe-loader", "describe", "type batches and direction in"),
        ("filter", f"{ODD} respells", "options", "spells size in another way"),
        ("filter", f"{ODD} crashes", "runs", "RuntimeError: out of cheese"),
        ("averager", f"{ODD} unweighted", "results", "the loss of step 2"),
        pytest.param("filter", f"{ODD} is_random", "repeats", "the loss of step 3", marks=pytest.mark.long),
        pytest.param("filter", f"{ODD} sees_layout", "replicas", "with one replica fewer", marks=pytest.mark.long),
        pytest.param("filter", f"{ODD} is_strict", "unknown", "KeyError", marks=pytest.mark.long),
        pytest.param("filter", f"{ODD} counts", "resumes", "in the first run", marks=pytest.mark.long),
        ("checkpointer", FORGETFUL, "resumes", "from the beginning"),
        ("filter", f"{ODD} counts", "kill", "in the first run"),
        pytest.param("filter", f"{ODD} dies_of_signals", "signals", "filter", marks=pytest.mark.long),
        ("filter", f"{ODD} writes_early", "folder", "notes.txt"),
        pytest.param("filter", f"{ODD} counts", "swap", "in the first run", marks=pytest.mark.long),
        pytest.param("filter", f"{ODD} is_mute", "heartbeat", "silent", marks=pytest.mark.long),
        pytest.param("filter", f"{ODD} lingers", "lifeline", "still running", marks=pytest.mark.long),
    ],
    ids=lambda value: value.split()[-1],
)
@pytest.mark.one_in(2)
def test_a_broken_stage_fails_the_right_check(stage, command, check, reason):
    report = conform(stage, command, "--only", check, code=1)
    failed = with_result(report, "failed")
    assert list(failed) == [check] and reason in failed[check] and not report["passed"]
    assert Path(report["folder"]).is_dir()
    if check == "kill":  # it struck in the middle, and not after the last step
        lines = Path(report["folder"], "kill/metrics.jsonl").read_text().splitlines()
        assert [each["step"] <= 10 for each in map(json.loads, lines) if each["event"] == "restart"] == [True]


def test_a_secret_in_a_stages_last_words_is_starred_out(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "abcdefghijklmnopqrstuvwxyz")
    reason = with_result(conform("logger", "echo bad $MY_TOKEN >&2; false", code=1), "failed")["describe"]
    assert reason.endswith("bad " + "*" * 26)


def test_a_check_has_a_deadline():
    report = conform("logger", "sleep 600; true", "--timeout", 0.3, code=1)
    assert with_result(report, "failed") == {"describe": "no end after 0.3 seconds (--timeout)"}
    assert len(with_result(report, "skipped")) == 13


@pytest.mark.long
def test_a_run_that_hangs_meets_the_deadline(tmp_path):
    for attempt in growing_timeouts(tmp_path):
        with attempt as (_, seconds):
            report = conform("filter", f"{ODD} hangs", "--timeout", 10 * seconds, code=1)
            assert with_result(report, "failed") == {
                "runs": f"at step 0 of 24: no end after {10 * seconds} seconds (--timeout)"
            }


@pytest.mark.parametrize(
    ("flaw", "naming"),
    [
        ("crashes", "exited with code 1: RuntimeError: out of cheese"),
        ("leaves", "exited with code 0"),
        ("says_end", "cannot end the run"),
        ("garbles", "msgpack"),
        ("garbles_lifeline", "msgpack"),
        ("omits", "cursor"),
        ("points_outside", "labels must be aligned int32 inside the segment"),
        ("invents_ids", "input_ids holds an id outside the vocabulary of 257"),
    ],
)
@pytest.mark.one_in(2)
def test_a_stage_that_breaks_down_fails_the_run_and_is_named(tmp_path, flaw, naming):
    run = filtered(tmp_path, flaw, run__max_restarts=int(flaw == "leaves")).run(code=1)
    last = run.output.stderr.splitlines()[-1]
    assert "odd" in last and naming in last
    assert flaw != "crashes" or "in spoil_batch" in run.output.stderr
    assert not run.records("done") and not (run.folder / "final").exists()


def test_a_verdict_that_lacks_a_field_fails_the_run(tmp_path):
    run = Run(tmp_path, averager__command=f"{ODD} forgets_verdict", trainer__replicas=2).run(code=1)
    assert all(word in run.output.stderr.splitlines()[-1] for word in ("averager", "verdict", "scale"))


def test_a_fact_that_is_declared_and_never_published_fails_the_run(tmp_path):
    """The trainers would wait for it for ever."""
    run = Run(tmp_path, averager__command=f"{ODD} forgets_fact", trainer__replicas=2).run(code=1)
    assert all(word in run.output.stderr for word in ("averager", "`averaging`", "`ready`"))


@pytest.mark.long
def test_a_stage_that_beats_but_never_gets_ready_is_found(tmp_path):
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            run = filtered(folder, "is_never_ready", run__stall_timeout=f"{seconds}s", run__max_restarts=0).run(code=1)
            assert "odd " in run.output.stderr and "run.stall_timeout" in run.output.stderr


def test_eval_takes_a_runs_split_though_its_loader_is_wrapped(tmp_path):
    run = Run(tmp_path, loader__command=f"echo >>{tmp_path}/said; gradpipe-loader", loader__split="99/1").run()
    (tmp_path / "said").unlink()
    report = json.loads(gradpipe("eval", run.folder, "--json").stdout)
    assert report["loss"] == pytest.approx(run.records("eval")[-1]["loss"]) and not (tmp_path / "said").exists()


def test_a_signal_that_a_stage_uses_itself_does_not_stop_the_run(tmp_path):
    assert filtered(tmp_path, "has_a_timer", run__steps=20).run().series("step")[-1] == 20


def test_images_pass_through_a_filter(tmp_path):
    """Their bytes are no multiple of four, and the labels lie behind them."""
    sizes = {"loader__image_size": 15, "loader__batch": 5}
    run = filtered(tmp_path, "copies_pixels", kind=resnet_run, **sizes).run()
    assert run.weights_hash() == resnet_run(tmp_path, "plain", **sizes).run().weights_hash()


def test_a_filter_may_wrap_the_cursor(tmp_path):
    """The loader counts the steps that its epochs have left from the cursor within."""
    settings = {"run__steps": None, "loader__data": "synthetic", "loader__rows": 12, "trainer__schedule": "constant"}
    whole = filtered(tmp_path, "wraps_cursor", "whole", **settings).run("run.epochs=2")
    resumed = filtered(tmp_path, "wraps_cursor", **settings).run("run.steps=2").run("run.epochs=2")
    assert resumed.series("epoch") == [1, 1, 1, 2, 2, 2] and resumed.weights_hash() == whole.weights_hash()
