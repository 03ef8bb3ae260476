"""The manifests for large models, on tiny ones; and the record `speed`."""

import json
import statistics

import pytest

from harness import ROOT, TINY_LLAMA, Run, gradpipe, refused, write_json

FIGURES = ["step_seconds", "forward_seconds", "backward_seconds", "optimizer_seconds"]
FIGURES += ["tokens_per_second", "tflops", "device_bytes", "host_bytes"]


def shipped(tmp_path, name):
    assert gradpipe("new", name).stdout == (ROOT / f"pipelines/{name}.pipe").read_text()
    model = write_json(tmp_path / "m/config.json", {**TINY_LLAMA, "max_position_embeddings": 256})
    run = Run(tmp_path)
    run.manifest = name
    return run, [f"run.dir={run.folder}", f"run.model={model}", "trainer.threads=1"]


@pytest.mark.parametrize("layout", [[], ["trainer.replicas=2", "trainer.tensor_parallel=2", "trainer.recompute=true"]])
def test_the_speed_test_ends_with_medians_and_saves_nothing(tmp_path, layout):
    run, keys = shipped(tmp_path, "speedtest-llama")
    run.run(*keys, "loader.seq_len=20", *layout)
    speed, steps = run.records()[-2], run.records("step")[3:]
    assert (speed["event"], speed["measured_steps"], len(steps)) == ("speed", 10, 10)
    for name in FIGURES:
        assert speed[name] == pytest.approx(statistics.median(step[name] for step in steps))
    for words in ("10 steps", "forward", "backward", "optimizer", "tokens/s", "TFLOPS", speed["flops_formula"]):
        assert words in run.output.stdout[run.output.stdout.index("median") :]
    # The formula that it states, whatever the layout.
    layer = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 56
    flops = 8 * (2 * (6 * layer * 20 + 12 * 32 * (20 * 21 // 2)) + 6 * 257 * 32 * 19)
    for step in steps:
        assert step["tflops"] == pytest.approx(flops / step["tokens"] * step["tokens_per_second"] / 1e12, abs=1e-6)
    assert not list(run.folder.glob("**/*.safetensors")) and run.status()["state"] == "finished"
    assert run.output.stdout.endswith(f"the records are in {run.folder}\n")


def test_the_speed_test_runs_again_with_other_settings_and_saves_if_asked(tmp_path):
    run, keys = shipped(tmp_path, "speedtest-llama")
    run.run(*keys, "loader.seq_len=8").run(*keys, "loader.seq_len=12", "checkpointer.at_end=true")
    assert run.series("tokens") == [8 * 12] * 13 and len(run.records("speed")) == 1
    assert run.weights()


def test_a_run_that_does_not_save_at_its_end_goes_on_from_a_scheduled_checkpoint(tmp_path):
    run = Run(
        tmp_path, checkpointer__every=4, checkpointer__at_end="false", run__steps=100_000, trainer__schedule="constant"
    )
    run.stop_after(5)
    assert run.records()[-1]["event"] == "stopped"
    assert {record["reason"] for record in run.records("checkpoint")} == {"scheduled"}
    last = run.checkpoints()[-1]
    run.run(f"run.steps={last + 2}")
    assert (run.records("start")[-1]["step"], run.checkpoints()[-1]) == (last, last)
    assert not (run.folder / "final").exists()


@pytest.mark.parametrize(("model", "parameters"), [(None, 6_738_415_616), ("134m", 134_105_856), ("16m", 15_830_208)])
def test_the_shapes_that_the_speed_test_ships(model, parameters):
    keys = [f"run.model=share:models/llama-{model}/config.json"] if model else []
    report = json.loads(gradpipe("check", "speedtest-llama", *keys, "--json").stdout)
    assert (report["parameters"], report["longest_row"]) == (parameters, 2048)


def test_a_warm_up_that_leaves_no_step_is_refused(tmp_path):
    refused("run", Run(tmp_path).manifest, "trainer.speed_warmup=6", naming=["trainer.speed_warmup", "6 steps"])


def test_the_fsdp_manifest_runs(tmp_path):
    run, keys = shipped(tmp_path, "fsdp")
    run.run(*keys, "run.tokenizer=bytes", "run.steps=2")
    assert (run.series("step"), len(run.records("eval")), run.records("warning")) == ([1, 2], 2, [])
    assert run.records("start")[0]["replicas"] == 2 and run.weights()
