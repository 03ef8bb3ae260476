"""The maths, against values that PyTorch gave (tests/support/torch_reference.py)."""

import math
from pathlib import Path

import pytest

from cases import CASES, first_weights, gradpipe_run, write_model
from harness import ROOT, TINY_LLAMA, Run, shared_file, write_json, write_records, write_safetensors
from matrices import covering
from stored_reference import assert_follows_reference


@pytest.mark.parametrize("name", CASES)
def test_each_family_follows_pytorch(tmp_path, name):
    assert_follows_reference(gradpipe_run(tmp_path, CASES[name]).run(), name)


@pytest.mark.parametrize(
    ("name", "layout"),
    covering(
        ["llama", "mistral-window", "qwen2-yarn-late-window", "qwen3"],
        [(1, 1), (1, 4), (2, "auto"), (2, 2), (3, 1), (4, 1), (7, 1)],
    ),
    ids=str,
)
def test_the_layout_does_not_change_the_maths(tmp_path, name, layout):
    replicas, micro_batch = layout
    run = gradpipe_run(tmp_path, CASES[name]).run(f"trainer.replicas={replicas}", f"loader.micro_batch={micro_batch}")
    assert_follows_reference(run, name)


@pytest.mark.parametrize("kernels", ["ref", "sse2", "avx2"])
def test_each_kernel_table_follows_pytorch(tmp_path, kernels):
    if kernels == "avx2" and "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this processor has no AVX2")
    name = "qwen3-plain-sgd"
    run = gradpipe_run(tmp_path, CASES[name]).run(f"trainer.kernels={kernels}")
    assert run.records("start")[0]["kernels"] == kernels
    assert_follows_reference(run, name)


def test_threads_do_not_change_a_bit(tmp_path):
    settings = {"loader__batch": 16, "loader__seq_len": 64, "trainer__kernels": "sse2"}
    hashes = {Run(tmp_path, f"run{n}", trainer__threads=n, **settings).run().weights_hash() for n in (1, 2, 3)}
    assert len(hashes) == 1


def test_the_seed_decides_the_run(tmp_path):
    first, again, other = (Run(tmp_path, f"run{i}", run__seed=seed).run() for i, seed in enumerate((1, 1, 2)))
    assert first.weights_hash() == again.weights_hash() != other.weights_hash()


def test_random_weights_are_those_that_transformers_would_draw(tmp_path):
    config = {**TINY_LLAMA, "hidden_size": 64, "attention_bias": True, "initializer_range": 0.05, "pad_token_id": 2}
    model = write_json(tmp_path / "config.json", config)
    weights = Run(tmp_path, run__model=model, run__steps=1, trainer__lr=0).run().weights()
    table = weights["model.embed_tokens.weight"][1]
    assert table[128:192] == [0] * 64
    assert math.sqrt(sum(x * x for x in table) / len(table)) == pytest.approx(0.05, rel=0.03)
    assert set(weights["model.norm.weight"][1]) == {1}
    assert set(weights["model.layers.1.self_attn.k_proj.bias"][1]) == {0}
    assert weights["model.layers.0.mlp.up_proj.weight"] != weights["model.layers.1.mlp.up_proj.weight"]


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "constant"}, [1, 1, 1, 1, 1, 1]),
        ({"schedule": "linear", "min_lr_ratio": 0}, [1, 0.8, 0.6, 0.4, 0.2, 0]),
        ({"schedule": "linear", "warmup": "30%", "decay_steps": 4, "min_lr_ratio": 0.5}, [0.5, 1, 0.75, 0.5, 0.5, 0.5]),
        ({"schedule": "cosine", "warmup": 3, "min_lr_ratio": 0}, [1 / 3, 2 / 3, 1, 0.75, 0.25, 0]),
        ({"schedule": "cosine", "warmup": 12}, [1 / 12, 2 / 12, 3 / 12, 4 / 12, 5 / 12, 6 / 12]),
    ],
)
def test_schedules(tmp_path, settings, rates):
    run = Run(tmp_path, **{f"trainer__{key}": value for key, value in settings.items()}).run()
    assert run.series("lr") == pytest.approx([0.01 * rate for rate in rates])


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_step_without_targets_changes_nothing(tmp_path, replicas):
    first, second = {"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6, 7]}
    bare = {"input_ids": [8, 9], "labels": [-100, -100]}
    settings = {"loader__batch": 1, "loader__shuffle": "false", "trainer__schedule": "constant", "run__steps": None}
    with_gap, without = (
        Run(tmp_path, name, loader__data=write_records(tmp_path / f"{name}.jsonl", records), **settings)
        for name, records in (("gap", [first, bare, second]), ("plain", [first, second]))
    )
    with_gap.run(f"trainer.replicas={replicas}")
    assert [record["step"] for record in with_gap.records("skip")] == [2]
    assert with_gap.series("loss")[1] is None
    assert with_gap.weights_hash() == without.run(f"trainer.replicas={replicas}").weights_hash()


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_gradient_that_is_not_finite_is_skipped_but_not_for_ever(tmp_path, replicas):
    config = CASES["qwen2"].config
    weights = first_weights(config)
    weights["model.embed_tokens.weight"][1][50 * config["hidden_size"]] = math.inf
    model = write_model(tmp_path / "model", config)
    write_safetensors(model / "model.safetensors", weights)
    good, poisoned = {"input_ids": [1, 2, 3]}, {"input_ids": [1, 50, 3]}
    data = write_records(tmp_path / "rows.jsonl", [good, poisoned] + [good] * 2 + [poisoned] * 60)
    run = Run(tmp_path, run__model=model, loader__data=data, loader__batch=2, loader__shuffle="false", run__steps=30)
    run.run(f"trainer.replicas={replicas}", "checkpointer.every=1", code=1)
    assert run.checkpoints() == [2]
    assert [record["step"] for record in run.records("skip")] == [1, *range(3, 23)]
    assert math.isfinite(run.series("grad_norm")[1])
    assert "not finite for 20 steps in a row" in run.output.stderr.splitlines()[-1]
    if replicas > 1:
        return
    for number, (rows, failed) in enumerate(
        [(".xxxxxxxxx", 9), ("..xxxxxxxxx.", 9), ("........xx", 2), ("x..x.....x", 0)]
    ):
        write_records(data, [poisoned if row == "x" else good for row in rows])
        short = Run(tmp_path, f"short{number}", run__model=model, loader__data=data, loader__batch=1, run__steps=None)
        short.run("loader.shuffle=false", "run.epochs=1", code=1 if failed else 0)
        assert (short.folder / "final").exists() == (not failed)
        assert not failed or f"not finite for {failed} of the last 10 steps" in short.output.stderr


def test_the_plan_is_the_real_peak(tmp_path):
    run = Run(tmp_path, loader__micro_batch=2)
    plan = run.check()
    assert plan["device_bytes"] == pytest.approx(max(run.run().series("device_bytes")), abs=64)
    assert len(set(run.series("device_bytes"))) == 1
    saved = sum(path.stat().st_size for path in run.checkpoint(6).glob("*.safetensors"))
    assert plan["checkpoint_bytes"] == pytest.approx(saved, rel=0.05)
    assert plan["parameters"] == sum(len(values) for _, values in run.weights().values())


def test_a_model_too_large_for_this_machine_is_planned_but_not_started(tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 2000}
    run = Run(tmp_path, run__model=write_json(tmp_path / "config.json", config))
    assert run.check()["parameters"] == 2000 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096) + 2 * 32000 * 4096 + 4096
    assert "of memory and this machine has" in run.run(code=2).output.stderr
    write_json(tmp_path / "config.json", {**config, "hidden_size": 1 << 26})
    assert "hidden_size is over the limit" in run.run(code=2).output.stderr


@pytest.mark.long
def test_it_learns_shakespeare(tmp_path):
    run = Run(tmp_path)
    run.manifest = ROOT / "pipelines/pretrain.pipe"
    run.run(
        f"run.dir={run.folder}", f"loader.data={shared_file('text/tinyshakespeare.txt')}", "trainer.eval_every=never"
    )
    assert [record["step"] for record in run.records("eval")] == [0, 400]
    assert run.records("eval")[-1]["loss"] <= 1.95
