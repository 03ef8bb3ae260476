"""best/, the step that validated best, beside final/."""

import json
import shutil

import pytest

from group import Group
from harness import TINY_LLAMA, Run, gradpipe, read_safetensors, write_records
from resnets import resnet_run, write_classes
from tuning_models import make_base

LONG = pytest.mark.long


def overfitting(folder, kind=Run, **settings):
    """The held-out rows have the training rows' ids in another order, so they gain at first and then lose."""
    rows = {"data": [1, 2, 3, 4] * 2, "valid": [4, 3, 2, 1] * 2, "test": [4, 2, 1, 3] * 2}
    usual = {
        f"loader__{key}": write_records(folder / f"{key}.jsonl", [{"input_ids": ids}] * 4) for key, ids in rows.items()
    }
    usual |= {"run__steps": 30, "trainer__schedule": "constant", "trainer__lr": 0.03, "trainer__eval_every": 2}
    return kind(folder, **usual | settings)


def evaluations(run, split):
    return [record for record in run.records("eval") if record["split"] == split]


def best_of(run):
    best = min(evaluations(run, "valid")[1:], key=lambda record: record["loss"])
    assert best["loss"] < evaluations(run, "valid")[-1]["loss"]
    return best


def assert_best_was_tested(run, rows, *overrides):
    (tested,), (last,) = evaluations(run, "best_test"), evaluations(run, "test")[-1:]
    measured = json.loads(gradpipe("eval", run.folder / "best", f"loader.valid={rows}", *overrides, "--json").stdout)
    assert (tested["step"], tested["best_step"]) == (last["step"], best_of(run)["step"])
    assert tested["loss"] == pytest.approx(measured["loss"], rel=1e-5)
    assert tested["loss"] != pytest.approx(last["loss"], rel=1e-3)


def test_it_is_written_named_and_tested(tmp_path):
    run = overfitting(tmp_path).run()
    step, closing = best_of(run)["step"], run.output.stdout.splitlines()[-1]
    assert f"step {step} validated better, and is in {run.folder / 'best'}" in closing
    weights = read_safetensors(run.folder / "best/model.safetensors")
    assert weights == read_safetensors(run.checkpoint(step) / "model.safetensors") != run.weights()
    assert run.weights() == read_safetensors(run.checkpoint(30) / "model.safetensors")
    assert_best_was_tested(run, tmp_path / "test.jsonl")
    assert f"test loss of step {step}, the best," in run.output.stdout
    assert run.run().output.stdout.strip() == f"already {closing}"
    # The ending is done again, and recorded once.
    shutil.rmtree(run.folder / "final")
    shutil.rmtree(run.folder / "best")
    shutil.copytree(run.checkpoint(30), run.folder / "best")  # the user's own choice
    assert_best_was_tested(run.run(), tmp_path / "test.jsonl")
    assert read_safetensors(run.folder / "kept/best/model.safetensors") == run.weights()
    shutil.rmtree(run.checkpoint(step))
    for wanted in ("best", str(step)):
        gradpipe("export", run.folder, tmp_path / wanted, "--step", wanted)
        assert read_safetensors(tmp_path / wanted / "model.safetensors") == weights


def test_a_start_that_validated_best_is_named(tmp_path):
    parent = overfitting(tmp_path, name="parent").run()
    step = best_of(parent)["step"]
    assert "where the run started" not in parent.output.stdout
    branch = overfitting(tmp_path, run__from=parent.checkpoint(step)).run()
    closing = f"{branch.folder / 'best'}; step {step}, where the run started, validated best"
    assert branch.output.stdout.splitlines()[-1].endswith(closing)


def test_it_goes_once_the_last_step_is_better_and_a_users_file_stays(tmp_path):
    # The rate is too high until it has fallen.
    rate = {"trainer__schedule": "linear", "trainer__warmup": 0, "trainer__lr": 0.3, "trainer__decay_steps": 40}
    alike = write_records(tmp_path / "alike.jsonl", [{"input_ids": [1, 2, 3, 4, 1, 2, 3]}])
    run = overfitting(tmp_path, **rate, loader__valid=alike, trainer__eval_every=1)
    losses = [record["loss"] for record in evaluations(run.run(f"run.dir={run.folder}", "run.steps=60"), "valid")]
    assert losses[-1] == min(losses) and not (run.folder / "best").exists()
    assert "best" not in run.output.stdout.splitlines()[-1].replace(str(tmp_path), "")
    setback = next(step for step in range(2, 60) if losses[step] > min(losses[1:step]))
    shutil.rmtree(run.folder)
    (run.run(f"run.steps={setback}").folder / "best/notes.txt").write_text("mine")
    run.run("run.steps=60")
    assert not (run.folder / "best").exists() and (run.folder / "kept/best/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "layout",
    [
        "trainer.replicas=2 trainer.zero=3",
        pytest.param("trainer.replicas=2", marks=LONG),
        pytest.param("trainer.replicas=2 trainer.zero=1 trainer.offload=optimizer", marks=LONG),
        pytest.param("trainer.tensor_parallel=2", marks=LONG),
        pytest.param("trainer.offload=all trainer.precision=bf16", marks=LONG),
        pytest.param("checkpointer.dtype=bf16", marks=LONG),
        pytest.param("averager.mode=diloco averager.local_steps=2", marks=LONG),
    ],
)
def test_any_layout_tests_it(tmp_path, layout):
    run = overfitting(tmp_path).run(*layout.split())
    assert_best_was_tested(run, tmp_path / "test.jsonl", *[key for key in layout.split() if "precision" in key])


@LONG
@pytest.mark.parametrize("layout", [[], ["trainer.zero=3", "run.shard_across_hosts=true"]])
def test_several_hosts_test_it(tmp_path, layout):
    assert_best_was_tested(overfitting(tmp_path, Group).run(*layout), tmp_path / "test.jsonl")


@LONG
def test_an_adapter_has_one_too(tmp_path):
    base = make_base(tmp_path / "base", {**TINY_LLAMA, "initializer_range": 0.3})
    run = overfitting(tmp_path, run__model=base, trainer__tune="lora", trainer__replicas=2).run()
    assert_best_was_tested(run, tmp_path / "test.jsonl")


@LONG
def test_a_resnets_comes_with_its_statistics(tmp_path):
    other = write_classes(tmp_path / "other", names="bca", contrast=60)
    settings = {"loader__valid": other, "loader__test": other, "trainer__eval_every": 2, "run__steps": 20}
    assert_best_was_tested(resnet_run(tmp_path, **settings).run(), other)
