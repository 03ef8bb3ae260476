"""bf16 and fp16 on the CPU, the loss scale, and a machine without a GPU."""

import json
import re

import pytest

from cases import CASES, first_weights, gradpipe_run, write_model
from harness import Run, gradpipe, refused, write_records, write_safetensors


def saved_state(run, step):
    return json.loads((run.checkpoint(step) / "index.json").read_text())["state"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_follow_the_fp32_curve(tmp_path, precision):
    settings = {"run__steps": 150, "loader__batch": 8, "loader__seq_len": 32, "trainer__lr": 3e-3}
    wide, narrow = (Run(tmp_path, each, trainer__precision=each, **settings).run() for each in ("fp32", precision))
    assert wide.series("loss")[-1] < 0.6 * wide.series("loss")[0]
    assert narrow.series("loss") == pytest.approx(wide.series("loss"), rel=0.02)
    assert narrow.series("loss") != pytest.approx(wide.series("loss"), rel=1e-6)
    assert not narrow.records("skip")
    assert ("loss_scale" in narrow.records("step")[0]) == (precision == "fp16")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_layout_hardly_changes_a_16_bit_gradient(tmp_path, precision):
    norms = []
    for replicas, micro_batch in [(1, "auto"), (3, 1)]:
        run = gradpipe_run(tmp_path, CASES["qwen3"], f"run{replicas}")
        layout = [f"trainer.replicas={replicas}", f"loader.micro_batch={micro_batch}"]
        norms.append(run.run(f"trainer.precision={precision}", "run.steps=1", *layout).series("grad_norm")[0])
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_many_targets_do_not_overflow_fp16(tmp_path):
    """The summed gradient of these 8,160 equal targets, times the scale, is far beyond 65,504."""
    data = write_records(tmp_path / "rows.jsonl", [{"input_ids": [7] * 52}] * 160)
    settings = {"loader__data": data, "loader__batch": 160, "loader__seq_len": 52, "run__steps": 1}
    wide, narrow = (Run(tmp_path, each, trainer__precision=each, **settings).run() for each in ("fp32", "fp16"))
    assert narrow.series("grad_norm") == pytest.approx(wide.series("grad_norm"), rel=0.01)


def test_updates_too_small_for_bf16_add_up(tmp_path):
    """Adam moves a norm's weight of 1 by up to 1e-4 a step; bf16 has steps of 1/256 there."""
    data = write_records(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3]}])
    config = {**CASES["qwen2"].config, "num_hidden_layers": 1}
    model, weights = write_model(tmp_path / "model", config), first_weights(config)
    shape, values = weights["lm_head.weight"]
    write_safetensors(model / "model.safetensors", {**weights, "lm_head.weight": (shape, [1.0] * len(values))})
    settings = {"trainer__lr": 1e-4, "trainer__schedule": "constant", "trainer__weight_decay": 0, "run__steps": 100}
    run = Run(tmp_path, run__model=model, loader__data=data, trainer__precision="bf16", **settings).run()
    assert min(run.weights()["lm_head.weight"][1]) == pytest.approx(0.99, abs=1e-3)


def test_the_scale_halves_at_each_overflow_and_doubles_after_clean_steps(tmp_path):
    """More than twenty overflows in a row, which would be divergence if the scale were not still falling."""
    run = Run(tmp_path, run__steps=60, trainer__precision="fp16", trainer__loss_scale=2**45)
    run.run("trainer.loss_scale_steps=3")
    skipped = {record["step"] for record in run.records("skip")}
    expected, scale, clean = [], 2**45, 0
    for step in range(1, 61):
        expected.append(scale)
        clean = 0 if step in skipped else (clean + 1) % 3
        scale *= 0.5 if step in skipped else 1 if clean else 2
    assert run.series("loss_scale") == expected
    assert skipped > set(range(1, 22)) and len(skipped) < 45
    assert "loss scale" in run.records("skip")[0]["reason"]
    assert saved_state(run, 60)["updates"] == 60 - len(skipped)


def test_by_default_1024_clean_steps_double_it_up_to_the_bound(tmp_path):
    settings = {"loader__batch": 1, "loader__seq_len": 4, "trainer__lr": 1e-4, "trainer__precision": "fp16"}
    run = Run(tmp_path, run__steps=2050, trainer__loss_scale=4, trainer__max_loss_scale=8, **settings).run()
    assert run.series("loss_scale") == [4] * 1024 + [8] * 1026


def test_an_overflow_on_one_replica_skips_the_update_on_all(tmp_path):
    """The loss is a mean, so only the replica with a single target has a gradient that passes fp16's range."""
    many, one = {"input_ids": list(range(60))}, {"input_ids": [1, 2]}
    data = write_records(tmp_path / "rows.jsonl", [many, many, many, one, many, many])
    settings = {"loader__data": data, "loader__batch": 2, "loader__seq_len": 60, "loader__shuffle": "false"}
    run = Run(tmp_path, run__steps=3, trainer__precision="fp16", trainer__loss_scale=2**17, **settings)
    run.run("trainer.replicas=2", "checkpointer.every=1")
    assert [record["step"] for record in run.records("skip")] == [2]
    assert run.series("loss_scale") == [2**17, 2**17, 2**16]
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (run.checkpoint(1) / name).read_bytes() == (run.checkpoint(2) / name).read_bytes()


def test_the_scale_its_counter_and_the_skips_survive_a_resume(tmp_path):
    settings = {"trainer__precision": "fp16", "trainer__loss_scale": 2**24, "trainer__loss_scale_steps": 5}
    settings |= {"trainer__schedule": "constant", "run__steps": 30}
    whole, parts = Run(tmp_path, "whole", **settings).run(), Run(tmp_path, "parts", **settings).run("run.steps=14")
    state = saved_state(parts, 14)
    assert state["loss_scale"] < 2**24 and state["clean_steps"] > 0 and state["skipped"] > 0
    assert parts.run().weights_hash() == whole.weights_hash()
    assert parts.series("loss_scale") == whole.series("loss_scale")
    assert [each["total"] for each in parts.records("skip")] == list(range(1, len(whole.records("skip")) + 1))
    refused("run", parts.manifest, "trainer.precision=bf16", "run.steps=31", naming=["trainer.precision", "fp16"])


def test_overflows_at_the_least_scale_stop_the_run(tmp_path):
    run = Run(tmp_path, run__steps=50, trainer__precision="fp16", trainer__loss_scale=2**42)
    run.run(f"trainer.min_loss_scale={2**40}", code=1)
    assert len(run.records("skip")) == 22
    assert re.search("not finite for 20 steps in a row.*fp16", run.output.stderr.splitlines()[-1])


def test_the_loss_scale_keys_are_checked_and_never_silently_idle(tmp_path):
    run = Run(tmp_path, run__steps=1, trainer__loss_scale=64)
    refused("run", run.manifest, "trainer.min_loss_scale=128", naming=["trainer.min_loss_scale", "64"])
    refused("run", run.manifest, "trainer.max_loss_scale=2", naming=["trainer.max_loss_scale", "64"])
    assert "no effect on precision = fp32" in run.run().records("warning")[0]["message"]


def test_without_a_gpu_cuda_is_refused_and_auto_says_why_it_chose_the_cpu(tmp_path):
    run = Run(tmp_path, run__steps=1)
    cause = refused("run", run.manifest, "run.device=cuda", naming=["run.device: "]).partition("run.device: ")[2]
    assert re.search("driver|no GPU|plug-in", cause)
    assert re.search(f"on the CPU .*{re.escape(cause)}", run.run().output.stdout)
    assert cause in gradpipe("doctor", "--device", "cuda", code=2).stderr
    refused("run", run.manifest, "run.steps=2", "trainer.reduce=nccl", naming=["trainer.reduce", "needs GPUs"])


def test_a_missing_plug_in_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADPIPE_PLUGINS", str(tmp_path))
    refused("run", Run(tmp_path).manifest, "run.device=cuda", naming=["no cuda plug-in", "nvcc"])


def test_check_plans_for_a_gpu_that_is_not_here(tmp_path):
    run = Run(tmp_path, run__device="cuda", loader__batch=512, loader__seq_len=64, loader__micro_batch=512)
    narrow, wide = run.check(), run.check("trainer.precision=fp32")
    assert narrow["parameters"] == wide["parameters"] and narrow["device_bytes"] != wide["device_bytes"]
    assert narrow["host_bytes"] == narrow["checkpoint_bytes"]


def test_doctor(tmp_path):
    report = json.loads(gradpipe("doctor", "--trials", 1, "--json").stdout)
    assert report["ok"] and "ZeroMQ" in report["libraries"] and report["gpu"].startswith("none: ")
    assert [each["wrong"] for each in report["devices"][0]["precisions"]] == [[], [], []]
