"""What a step tells of its rows and tensors: task losses, shares, spikes and inspection."""

import statistics

import pytest

from harness import Run, gradpipe, read_safetensors, write_records
from tuning_models import FAMILIES, adapter_weights, answer, make_base, tuning


def said(run):
    return run.output.stdout + run.output.stderr


def test_each_task_has_its_own_loss_under_any_layout(tmp_path):
    base = make_base(tmp_path / "base", FAMILIES["llama"])

    def write_tasks(first):
        """Returns the loader's value for them, and the base's loss on each."""
        short = [{"input_ids": [first + index, 1, 2]} for index in range(3)]
        long = [{"input_ids": [first + index] * 9} for index in range(2)]
        files = {
            task: write_records(tmp_path / f"{task}-{first}.jsonl", records)
            for task, records in (("short", short), ("long", long))
        }
        losses = {task: answer("eval", base, f"loader.valid={path}")["loss"] for task, path in files.items()}
        return ", ".join(f"{task}={path}" for task, path in files.items()), losses

    (data, trained_alone), (named, alone) = write_tasks(0), write_tasks(5)
    settings = {"loader__data": data, "loader__valid": named, "loader__batch": 5, "trainer__lora_dropout": 0}
    run = tuning(tmp_path, base, trainer__replicas=3, **settings).run()
    assert run.series("task_loss")[0] == pytest.approx(trained_alone, rel=1e-5)
    assert run.records("eval")[0]["task_loss"] == pytest.approx(alone, rel=1e-5)
    for step in run.records("step"):
        assert step["loss"] == pytest.approx((6 * step["task_loss"]["short"] + 16 * step["task_loss"]["long"]) / 22)
    assert any("valid loss" in line and "short loss" in line for line in said(run).splitlines())
    assert b"valid_task_loss/short" in next(run.folder.glob("tensorboard/events*")).read_bytes()
    printed = dict(line.split() for line in gradpipe("eval", base, f"loader.valid={named}").stdout.splitlines())
    assert float(printed["task_loss/long"]) == pytest.approx(alone["long"], rel=1e-5)


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_shares_of_real_tokens_and_of_targets(tmp_path, replicas):
    records = [{"input_ids": [1] * size, "labels": [-100] * 2 + [1] * (size - 2)} for size in (10, 4, 3, 5)]
    data = write_records(tmp_path / "rows.jsonl", records)
    run = Run(tmp_path, loader__data=data, loader__batch=2, loader__shuffle="false", run__steps=2)
    run.run(f"trainer.replicas={replicas}")
    assert run.series("real_share") == [14 / 20, 8 / 20]
    assert run.series("target_share") == pytest.approx([10 / 14, 4 / 8], abs=1e-6)


# ---- Spikes ----

SPIKE_STEP, SPIKE_LINE = 31, 124  # the last row of that step, which is the last replica's


def spiking(folder, name="run", task="", **settings):
    records = [{"input_ids": [1, 2] * 4}] * 140
    records[SPIKE_LINE - 1] = {"input_ids": list(range(50, 66))}
    data = write_records(folder / "rows.jsonl", records)
    usual = {"loader__shuffle": "false", "run__steps": 33, "trainer__schedule": "constant", "trainer__lr": 0.02}
    return Run(folder, name, **usual | {"loader__data": f"{task}{data}"} | settings)


@pytest.mark.parametrize(("replicas", "task"), [(1, None), (2, None), (3, "drill")])
def test_a_spike_names_its_record(tmp_path, replicas, task):
    run = spiking(tmp_path, task=f"{task}=" if task else "", trainer__replicas=replicas).run()
    (spike,), losses = run.records("spike"), run.series("loss")
    assert (spike["step"], spike.get("task"), spike["skipped"], run.records("skip")) == (SPIKE_STEP, task, False, [])
    assert [spike["previous"], spike["loss"]] == pytest.approx(losses[SPIKE_STEP - 2 : SPIKE_STEP])
    (record,) = spike["records"]
    assert (record["file"], record["line"]) == (str(tmp_path / "rows.jsonl"), SPIKE_LINE)
    assert record["loss"] > spike["loss"] and f"rows.jsonl:{SPIKE_LINE}" in said(run)


def test_a_skipped_spike_leaves_the_weights_also_just_after_a_resume(tmp_path):
    settings = {"trainer__on_spike": "skip", "trainer__replicas": 2}
    run = spiking(tmp_path, **settings).run(f"run.steps={SPIKE_STEP - 1}")
    before = run.weights_hash()
    assert run.run(f"run.steps={SPIKE_STEP}").weights_hash() == before
    assert [(each["step"], each["skipped"]) for each in run.records("spike")] == [(SPIKE_STEP, True)]
    assert [(each["reason"], each["total"]) for each in run.records("skip")] == [("the loss spiked", 1)]
    assert before != run.run().weights_hash() == spiking(tmp_path, "unbroken", **settings).run().weights_hash()


# ---- Inspection ----


def spread(values):
    return {"std": statistics.stdev(values), "mean": statistics.fmean(values)}


@pytest.mark.parametrize(
    ("family", "kind", "replicas"),
    [("llama", "full", 1), ("gpt2", "full", 2), ("bloom", "lora", 2), ("llama", "deep_prompt", 1)],
)
def test_inspection_agrees_with_the_checkpoints(tmp_path, family, kind, replicas):
    """Under plain SGD at a rate of 1, the gradient is what a step takes off the weights."""
    base = make_base(tmp_path / "base", FAMILIES[family])
    sgd = {"optimizer": "sgd", "lr": 1, "schedule": "constant", "clip": 0, "weight_decay": 0, "replicas": replicas}
    settings = {f"trainer__{key}": value for key, value in sgd.items()}
    run = tuning(tmp_path, base, kind, run__steps=3, trainer__inspect_every=2, checkpointer__every=1, **settings).run()
    read = adapter_weights if kind != "full" else lambda folder: read_safetensors(folder / "model.safetensors")
    before, after = read(run.checkpoint(1)), read(run.checkpoint(2))
    expected = read_safetensors(base / "model.safetensors") | before
    (record,) = run.records("inspect")
    assert (record["step"], sorted(each["name"] for each in record["tensors"])) == (2, sorted(expected))
    for found in record["tensors"]:
        name = found.pop("name")
        shape, values = expected[name]
        figures = {"max": max(values), "min": min(values)} | spread(values)
        if name in after:
            gradient = [old - new for old, new in zip(values, after[name][1], strict=True)]
            figures |= {f"grad_{key}": value for key, value in spread(gradient).items()}
        assert (found.pop("shape"), found) == (shape, pytest.approx(figures, rel=1e-3, abs=1e-7)), name
    assert " nan" not in said(run)
