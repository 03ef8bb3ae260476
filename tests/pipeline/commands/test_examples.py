"""The stages in examples/, with the real `datasets` on local files and the real W&B client offline."""

import json
import os
import signal
import struct
import sys
from pathlib import Path

import pytest

from harness import ROOT, STORIES, Run, gradpipe, is_alive, refused, wait_until, write_records

LOADER, FILTER, AVERAGER, LOGGER = (
    f"{sys.executable} {ROOT}/examples/{name}.py"
    for name in ("datasets_loader", "repeats_filter", "mean_averager", "wandb_logger")
)
WIRING = "[wiring]\nloader -> {}trainer <-> averager\ntrainer -> checkpointer\n* -> logger\n{}"
SHORT_AND_LONG = [False, pytest.param(True, marks=pytest.mark.long)]  # these libraries take seconds to start
ENDLESS = {"run__steps": 10**6, "trainer__schedule": "constant", "trainer__replicas": 2}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", os.environ["HF_ENDPOINT"])  # a port of our own that takes no calls
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_META", "true")


def wired(run, before_trainer="", more=""):
    run.manifest.write_text(run.manifest.read_text() + WIRING.format(before_trainer, more))
    return run


def write_set():
    """Three shards, so that a cursor has to find its place among them."""
    lines = [{"text": line} for line in STORIES.read_text().splitlines() if line][:47]
    Path("set").mkdir()
    for shard in range(3):
        write_records(Path(f"set/train-{shard}.jsonl"), lines[14 * shard :][:14])
    write_records(Path("set/validation.jsonl"), lines[42:])


def go_on(run, steps=5):
    return run.wait_for_step(run.series("step")[-1] + steps)


def kill_and_swap(run, stage, command):
    """Both while it trains, and neither may cost the trainers a step. Without a command it only kills."""
    pids = run.pids()
    os.killpg(pids[stage], signal.SIGKILL)
    wait_until(lambda: run.pids()[stage] != pids[stage], f"a new {stage}")
    go_on(run, 15)
    if command:
        gradpipe("ctl", run.folder, "swap", stage, command)
        go_on(run)
    assert not is_alive(pids[stage]) and run.pids()["trainer.0"] == pids["trainer.0"]


def stop(run):
    run.process.terminate()
    run.end(75)
    return run.series("step")[-1]


@pytest.mark.parametrize("swaps", SHORT_AND_LONG)
def test_the_loader_trains_as_ours_does_through_a_kill_a_swap_and_a_resume(swaps):
    write_set()
    model = Run(Path.cwd(), "model", run__steps=1).run().folder / "final"
    shared = {**ENDLESS, "run__model": model, "run__tokenizer": None, "trainer__eval_every": "never"}
    run = Run(Path.cwd(), loader__command=LOADER, loader__data=None, loader__path="set", **shared)
    kill_and_swap(run.start("loader.valid=validation").wait_for_step(3), "loader", swaps and LOADER)
    steps = f"run.steps={stop(run) + 12}"
    run.run("loader.valid=validation", steps)
    files = {"loader__data": "set/train-*", "loader__valid": "set/validation.jsonl", "loader__shuffle": "false"}
    ours = Run(Path.cwd(), "ours", loader__pack="false", **shared, **files).run(steps)
    assert run.weights_hash() == ours.weights_hash() and run.series("epoch") == ours.series("epoch")
    assert run.records("eval")[-1]["loss"] == ours.records("eval")[-1]["loss"]
    assert json.loads((run.folder / "final/tokenizer.json").read_text())


@pytest.mark.long
def test_the_loader_refuses_bad_input():
    write_set()
    model = Run(Path.cwd(), "model", run__steps=1).run().folder / "final"
    settings = {"run__model": model, "run__tokenizer": None, "loader__data": None, "loader__command": LOADER}
    manifest = Run(Path.cwd(), loader__path="set", **settings).manifest
    refused("check", manifest, "loader.text_field=story", naming=["loader.text_field", "it has text"])
    refused("check", manifest, "loader.split=dev", naming=["loader.split", "dev"])
    refused("check", manifest, "loader.batch=0", naming=["loader.batch", "from 1"])


def test_the_filter_takes_repeats_from_the_targets_through_a_kill_and_a_swap():
    ids = [[number, 1, 2, 3, 1, 2, 3, 1, 4] for number in range(10, 21)]
    write_records(Path("a.jsonl"), [{"input_ids": each} for each in ids])
    write_records(Path("b.jsonl"), [{"input_ids": each, "labels": [*each[:5], -100, -100, -100, 4]} for each in ids])
    shared = {**ENDLESS, "loader__valid": "a.jsonl"}
    run = Run(Path.cwd(), loader__data="a.jsonl", repeats__command=FILTER, repeats__length=2, **shared)
    kill_and_swap(wired(run, "repeats -> ").start().wait_for_step(3), "repeats", FILTER)
    steps = f"run.steps={stop(run) + 2}"
    masked = Run(Path.cwd(), "masked", loader__data="b.jsonl", **shared).run(steps)
    assert run.run(steps).weights_hash() == masked.weights_hash()
    assert run.records("eval")[-1] | {"time": 0} == masked.records("eval")[-1] | {"time": 0}


def test_the_averager_gives_our_losses_through_a_kill_and_swaps():
    settings = {**ENDLESS, "loader__batch": 5, "trainer__lr": 1e-4, "loader__split": "99/1"}
    run = Run(Path.cwd(), averager__command=AVERAGER, **settings).start().wait_for_step(3)
    kill_and_swap(run, "averager", "gradpipe-averager")
    gradpipe("ctl", run.folder, "swap", "averager", AVERAGER)
    steps = stop(go_on(run))
    ours = Run(Path.cwd(), "ours", **settings).run(f"run.steps={steps}")
    for field in ("loss", "grad_norm"):
        assert run.series(field) == pytest.approx(ours.series(field), rel=1e-4)


def read_wandb(path):
    """The run's rows, from the client's own file: protobuf records in a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, whole, rows = path.read_bytes(), 7, b"", []
    while at + 7 <= len(raw):
        if -at % 32768 < 7 and at % 32768:
            at += -at % 32768
            continue
        size, kind = struct.unpack_from("<HB", raw, at + 4)
        whole, at = whole + raw[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, whole = Record.FromString(whole), b""
            if record.HasField("history"):
                items = record.history.item
                rows.append({each.key or "/".join(each.nested_key): json.loads(each.value_json) for each in items})
    return rows


@pytest.mark.parametrize("thorough", SHORT_AND_LONG)
def test_wandb_gets_each_step_once_through_a_kill_a_swap_and_a_rollback(thorough):
    write_records(Path("a.jsonl"), [{"text": f"number {number}"} for number in range(4)])
    settings = {**ENDLESS, "loader__valid": "a.jsonl", "trainer__eval_every": 5, "checkpointer__every": 7}
    settings |= {"loader__data": None, "loader__source": "sleep 0.05; cat a.jsonl"}  # so that few steps pile up
    run = wired(Run(Path.cwd(), wandb__command=LOGGER, **settings), more="* -> wandb\n").start().wait_for_step(8)
    kill_and_swap(run, "wandb", thorough and LOGGER)
    if thorough:
        os.kill(run.pids()["trainer.1"], signal.SIGKILL)
        wait_until(lambda: len(run.records("start")) == 2, "the rollback")
        run.wait_for_step(run.records("restart")[-1]["step"])  # W&B takes no step back
    stop(go_on(run, 8))
    files = sorted(run.folder.glob("wandb/wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    assert {path.name for path in files} == {f"run-{(run.folder / 'wandb/id').read_text()}.wandb"}
    rows = read_wandb(files[-1])
    assert [(row["_step"], row["train/loss"]) for row in rows[1:]] == list(enumerate(run.series("loss"), 1))
    valid = [(row["_step"], row["valid/loss"]) for row in rows if "valid/loss" in row]
    assert valid == [(record["step"], record["loss"]) for record in run.records("eval")]
    assert "train/wait_seconds/loader" in rows[1]


@pytest.mark.long
@pytest.mark.parametrize(
    "arguments",
    [
        ["filter", FILTER],
        ["averager", AVERAGER],
        ["loader", LOADER, "loader.path=set", "loader.valid=validation"],
        ["loader", LOADER, "loader.path=set", "--only", "resumes,kill"],  # as in the manual: its `split` is not ours
        ["logger", LOGGER],
    ],
    ids=lambda arguments: arguments[0],
)
def test_they_conform(arguments):
    write_set()
    checks = json.loads(gradpipe("conform", *arguments, "--json").stdout)["checks"]
    assert {check["name"] for check in checks if check["result"] != "passed"} <= {"results"}


@pytest.mark.parametrize("name", ["filter", "averager", "wandb", pytest.param("datasets", marks=pytest.mark.long)])
def test_the_manifests_are_valid(name, tmp_path, monkeypatch):
    overrides = [f"run.dir={tmp_path}/run"]
    if name == "datasets":
        write_set()
        model = Run(tmp_path, "model", run__steps=1).run().folder / "final"
        overrides += [f"run.model={model}", f"loader.path={tmp_path}/set"]
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    report = gradpipe("check", f"examples/{name}.pipe", *overrides, "--json", cwd=ROOT).stdout
    assert json.loads(report)["steps"] >= 100


def test_the_manuals_logger_works(tmp_path, monkeypatch):
    Path("mine.py").write_text((ROOT / "docs/stages.md").read_text().split("```python\n")[1].split("```")[0])
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples"))
    run = Run(tmp_path, mine__command=f"{sys.executable} mine.py", loader__split="99/1")
    assert wired(run, more="* -> mine\n").run().output.stdout.count("{'event': 'eval'") == 2
