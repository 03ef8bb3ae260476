"""Training through the CUDA back end's own host code."""

import json
import os

import pytest

from cases import CASES, gradpipe_run
from harness import TINY_LLAMA, Run, gradpipe, write_json, write_records
from stored_reference import REFERENCE, assert_follows_reference
from tuning_models import VARIANTS

CUDA = ["run.device=cuda", "trainer.replicas=1"]
FP32 = [*CUDA, "trainer.precision=fp32"]
TINY_GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64}
TINY_BLOOM = {"model_type": "bloom", "vocab_size": 257, "hidden_size": 24, "n_head": 3, "hidden_dropout": 0.1}


# Under the sanitizers each takes ten seconds, so the host runner has one for each kind of layer.
FAMILIES = CASES if "GRADPIPE_TEST_GPU" in os.environ else ["mistral-window", "qwen2", "gpt2", "bloom"]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_follows_pytorch(tmp_path, name):
    run = gradpipe_run(tmp_path, CASES[name]).run(*FP32)
    assert run.records("start")[0]["kernels"] == "cuda"
    assert_follows_reference(run, name)


@pytest.mark.parametrize(("replicas", "micro_batch"), [(1, 4), (3, 1)])
def test_replicas_that_share_a_gpu_sum_on_the_host(tmp_path, replicas, micro_batch):
    layout = [f"trainer.replicas={replicas}", f"loader.micro_batch={micro_batch}", "trainer.reduce=host"]
    run = gradpipe_run(tmp_path, CASES["qwen3-plain-sgd"]).run("run.device=cuda", "trainer.precision=fp32", *layout)
    assert_follows_reference(run, "qwen3-plain-sgd")


@pytest.mark.parametrize(("precision", "name"), [("bf16", "mistral-window"), ("fp16", "qwen2")])
def test_16_bits_follow_the_fp32_curve(tmp_path, precision, name):
    run = gradpipe_run(tmp_path, CASES[name]).run(*CUDA, f"trainer.precision={precision}")
    assert run.series("loss") == pytest.approx(REFERENCE[name]["loss"], rel=0.02)
    assert run.series("grad_norm") == pytest.approx(REFERENCE[name]["grad_norm"], rel=0.02)
    assert run.series("loss") != pytest.approx(REFERENCE[name]["loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("config", "tune", "precision", "tolerance"),
    [
        (TINY_GPT2, "full", "fp32", 1e-4),
        (TINY_GPT2, "lora", "bf16", 2e-2),
        (TINY_BLOOM, "deep_prompt", "fp32", 1e-4),
        (TINY_LLAMA, "prompt", "fp16", 5e-3),
    ],
)
def test_tuning_with_dropout_follows_the_cpu(tmp_path, config, tune, precision, tolerance):
    settings = {
        "run__model": write_json(tmp_path / "config.json", config),
        "run__steps": 3,
        "trainer__tune": tune,
        "trainer__optimizer": "sgd",  # Adam's first steps follow each gradient's sign, and so magnify rounding
        "trainer__lr": 0.5,
        "trainer__precision": precision,
        "trainer__lora_dropout": 0.1 if tune == "lora" else None,
    }
    here, there = Run(tmp_path, "cpu", **settings).run("run.device=cpu"), Run(tmp_path, "cuda", **settings).run(*CUDA)
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=tolerance)


@pytest.mark.parametrize(
    ("variant", "precision", "tolerance"),
    [
        ("dora", "fp32", 1e-4),
        pytest.param("dora", "bf16", 2e-2, marks=pytest.mark.long),
        pytest.param("tokens", "fp32", 1e-4, marks=pytest.mark.long),
        pytest.param("tokens", "fp16", 5e-3, marks=pytest.mark.long),
        pytest.param("tied", "bf16", 2e-2, marks=pytest.mark.long),
    ],
)
def test_variants_of_lora_follow_the_cpu(tmp_path, variant, precision, tolerance):
    settings = VARIANTS[variant] | {
        "run__model": write_json(tmp_path / "config.json", {**TINY_LLAMA, "tie_word_embeddings": True}),
        "run__steps": 3,
        "trainer__tune": "lora",
        "trainer__optimizer": "sgd",
        "trainer__lr": 0.5,
        "trainer__precision": precision,
        "trainer__lora_dropout": 0.1 if precision == "bf16" else None,
    }
    here, there = Run(tmp_path, "cpu", **settings).run("run.device=cpu"), Run(tmp_path, "cuda", **settings).run(*CUDA)
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=tolerance)
    if precision == "fp32":
        asked = [
            "generate",
            there.folder,
            "--prompt",
            "a",
            "--tokens",
            4,
            "--temperature",
            0,
            "--json",
            "--precision",
            "fp32",
            "--device",
        ]
        assert json.loads(gradpipe(*asked, "cuda").stdout) == json.loads(gradpipe(*asked, "cpu").stdout)


def test_a_frozen_16_bit_classifier_under_fp32_follows_the_cpu(tmp_path):
    base = Run(tmp_path, "base", run__steps=1, checkpointer__dtype="bf16").run("run.device=cpu").folder / "final"
    data = write_records(tmp_path / "rows.jsonl", [{"text": "ab" * (1 + i % 5), "label": i % 3} for i in range(12)])
    settings = {"run__model": base, "run__task": "classify", "run__steps": 3, "trainer__tune": "lora"}
    settings["trainer__label_smoothing"] = 0.1
    here, there = (Run(tmp_path, name, loader__data=data, loader__valid=data, **settings) for name in ("cpu", "cuda"))
    here.run("run.device=cpu"), there.run(*FP32)
    assert there.series("grad_norm") == pytest.approx(here.series("grad_norm"), rel=1e-4)
    assert [each["accuracy"] for each in there.records("eval")] == [each["accuracy"] for each in here.records("eval")]
    assert there.records("eval")[-1]["confusion"] == here.records("eval")[-1]["confusion"]


@pytest.mark.parametrize(("problem", "score"), [("multi_label", "micro_f1"), ("regression", "rmse")])
def test_a_head_with_values_follows_the_cpu(tmp_path, problem, score):
    labels = [["a"], ["b", "c"], ["a", "c"]] if problem == "multi_label" else [0.5, -1.5, 2.5]
    records = [{"text": "ab" * (1 + i % 5), "label": labels[i % 3]} for i in range(11)]
    data = write_records(tmp_path / "rows.jsonl", records)
    settings = {"run__task": "classify", "run__steps": 3, "loader__problem": problem, "loader__micro_batch": 2}
    settings["trainer__optimizer"] = "sgd"  # Adam would turn the rounding of gradients near 0 into whole steps
    here, there = (Run(tmp_path, name, loader__data=data, loader__valid=data, **settings) for name in ("cpu", "cuda"))
    here.run("run.device=cpu"), there.run(*FP32)
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=1e-4)
    assert there.records("eval")[-1][score] == pytest.approx(here.records("eval")[-1][score], rel=1e-4)


def test_a_background_save_holds_its_own_step_and_resumes_bit_for_bit(tmp_path):
    settings = {"trainer__schedule": "constant", "trainer__precision": "fp16", "trainer__loss_scale_steps": 2}
    whole = Run(tmp_path, "whole", run__steps=4, checkpointer__every=1, checkpointer__keep="all", **settings).run(*CUDA)
    parts = Run(tmp_path, "parts", run__steps=3, **settings).run(*CUDA)
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (whole.checkpoint(3) / name).read_bytes() == (parts.checkpoint(3) / name).read_bytes()
    assert parts.run(*CUDA, "run.steps=4").weights_hash() == whole.weights_hash()


def test_a_run_moves_between_the_devices_and_keeps_its_precision(tmp_path):
    run = Run(tmp_path, run__steps=1).run(*CUDA).run("run.device=cpu", "run.steps=2")
    assert [(each["kernels"] == "cuda", each["precision"]) for each in run.records("start")] == [
        (True, "bf16"),
        (False, "bf16"),
    ]
    other = Run(tmp_path, "other", run__steps=1).run("run.device=cpu").run(*CUDA, "run.steps=2")
    assert other.records("start")[-1]["precision"] == "fp32"


def test_graphs_do_not_change_a_bit(tmp_path, monkeypatch):
    """With dropout, whose keys differ from step to step, and with an evaluation between replays."""
    settings = {
        "run__model": write_json(tmp_path / "config.json", TINY_GPT2),
        "run__steps": 4,
        "loader__data": "synthetic",
        "loader__rows": 40,
        "loader__split": "90/10",
        "loader__micro_batch": 2,
        "trainer__eval_every": 2,
    }
    replayed = Run(tmp_path, "replayed", **settings).run(*CUDA)
    monkeypatch.setenv("GRADPIPE_CUDA_OFF", "graphs,pinning")
    launched = Run(tmp_path, "launched", **settings).run(*CUDA)
    assert replayed.weights_hash() == launched.weights_hash()
    for field in ("loss", "device_bytes"):
        assert replayed.series(field) == launched.series(field)
    assert [each["loss"] for each in replayed.records("eval")] == [each["loss"] for each in launched.records("eval")]


def test_the_host_waits_once_a_step_and_replays_the_rest(tmp_path, host_runner):
    host_runner(log=1)
    counts = []
    for steps in (2, 5):
        run = Run(tmp_path, f"run{steps}", run__steps=steps, loader__data="synthetic", loader__micro_batch=2).run(*CUDA)
        log = (run.folder / "logs/trainer.0.log").read_text()
        counts.append((log.count("host runner: wait"), log.count("host runner: graph")))
    assert (counts[1][0] - counts[0][0], counts[1][1] - counts[0][1]) == (3, 3 * 2 * 2)


def test_inspect_and_generate_agree_with_the_cpu(tmp_path):
    here = Run(tmp_path, "cpu", run__steps=2, trainer__inspect_every=2).run("run.device=cpu")
    there = Run(tmp_path, "cuda", run__steps=2, trainer__inspect_every=2).run(*FP32)
    for field in ("std", "grad_std"):
        ours, theirs = ([each[field] for each in run.records("inspect")[0]["tensors"]] for run in (there, here))
        assert ours == pytest.approx(theirs, rel=1e-3)
    asked = ["generate", here.folder, "--prompt", "Once", "--tokens", 5, "--precision", "fp32", "--json", "--device"]
    assert json.loads(gradpipe(*asked, "cuda").stdout) == json.loads(gradpipe(*asked, "cpu").stdout)


@pytest.mark.parametrize(("config", "ranks", "tune"), [(TINY_BLOOM, 3, "lora"), (TINY_GPT2, 2, "full")])
def test_a_split_model_has_the_slopes_and_masks_of_one_cpu_process(tmp_path, config, ranks, tune):
    settings = {
        "run__model": write_json(tmp_path / "config.json", {**config, "attention_dropout": 0.2, "n_layer": 1}),
        "run__steps": 2,
        "trainer__tune": tune,
        "trainer__lora_dropout": 0.2 if tune == "lora" else None,
        "trainer__optimizer": "sgd",
        "trainer__lr": 0.5,
        "trainer__label_smoothing": 0.1,
    }
    whole = Run(tmp_path, "whole", **settings).run("run.device=cpu")
    split = Run(tmp_path, "split", **settings).run(*FP32, f"trainer.tensor_parallel={ranks}", "trainer.reduce=host")
    for field in ("loss", "grad_norm"):
        assert split.series(field) == pytest.approx(whole.series(field), rel=1e-4)
