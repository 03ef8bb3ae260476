"""Which kernels serve a run, what it says when slow ones do, and graphs over ragged rows."""

import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from harness import TINY_LLAMA, Run, gradpipe, refused, write_json, write_records

# Attention is most of its work.
MODEL = {**TINY_LLAMA, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 16}
MODEL |= {"num_hidden_layers": 1, "max_position_embeddings": 256}
ONE_STEP = ["run.steps=1"]
ROUNDING = 1e-4 if "GRADPIPE_TEST_GPU" in os.environ else 1e-5  # a GPU's exponentials are approximate


def run_on(tmp_path, lengths, name="run", config=MODEL, **settings):
    """Records of these lengths, four to a step."""
    draw = random.Random(1)
    records = [{"input_ids": [draw.randrange(16) for _ in range(length)]} for length in lengths]
    usual = {
        "run__model": write_json(tmp_path / "model/config.json", config),
        "run__tokenizer": None,
        "run__device": "cuda",
        "run__steps": 3,
        "loader__data": write_records(tmp_path / "rows.jsonl", records),
        "loader__seq_len": max(lengths),
        "loader__pack": "false",
        "trainer__replicas": 1,
    }
    return Run(tmp_path, name, **usual | settings)


RAGGED = [random.Random(number).randrange(14, 22) for number in range(48)]
EQUAL = [16] * 12


def paths(run):
    """Such as {"matmul": {"cublaslt"}}, over all steps."""
    found = {}
    for calls in run.series("kernel_calls"):
        for kernel, counts in calls.items():
            found.setdefault(kernel, set()).update(counts)
    return found


def test_a_healthy_run_counts_its_calls_and_says_nothing(tmp_path):
    run = run_on(tmp_path, EQUAL, trainer__deterministic="false").run()
    first, replayed, _ = run.series("kernel_calls")
    # Three products for each of a layer's four matrices and for the head.
    assert first == {
        "matmul": {"cublaslt": 15},
        "attention": {"cudnn": 1},
        "attention_grad": {"cudnn": 1},
        "pass": {"launched": 1},
    }
    assert replayed == first | {"pass": {"graph": 1}}
    assert not run.records("slow_path") and not run.records("warning") and not run.records("profile")


@pytest.mark.parametrize("width", [8, 6])
def test_all_experts_take_one_call_for_each_product(tmp_path, host_runner, width):
    """Rows that are no multiple of 16 bytes are a slow path. A graph serves the later steps, whatever they choose."""
    config = MODEL | {"model_type": "mixtral", "num_local_experts": 24, "intermediate_size": width}
    run = run_on(tmp_path, EQUAL, config=config).run()
    for calls in run.series("kernel_calls"):
        assert calls["grouped_matmul"] == {"own": 4} and calls["grouped_weight_grad"] == {"own": 2}
    assert "graph" in paths(run)["pass"]
    assert any("element by element" in each["cause"] for each in run.records("slow_path")) == (width == 6)


@pytest.mark.parametrize(("dropout", "lowerings", "of_first_layer"), [(0, 4, 1), (0.1, 7, 3)])
def test_lora_lowers_an_input_once_unless_each_module_has_a_mask(tmp_path, dropout, lowerings, of_first_layer):
    """A frozen matrix has two products, and an A or a B three. The first layer's input needs no gradient."""
    run = run_on(tmp_path, EQUAL, trainer__tune="lora", trainer__lora_dropout=dropout).run(*ONE_STEP)
    assert run.series("kernel_calls")[0]["matmul"] == {"cublaslt": 2 * 5 + 3 * (7 + lowerings) - 1 - of_first_layer}


@pytest.mark.parametrize(
    ("major", "version", "lengths", "deterministic", "forward", "backward"),
    [
        (9, 91900, RAGGED, "true", "cudnn", "cudnn"),
        (8, 91900, RAGGED, "false", "cudnn", "own"),
        (8, 91900, EQUAL, "true", "cudnn", "own"),
        (12, 92500, RAGGED, "false", "own", "own"),
        (12, 92500, EQUAL, "false", "cudnn", "cudnn"),
    ],
)
def test_each_gpu_gets_only_the_attention_that_is_safe_on_it(
    tmp_path, host_runner, major, version, lengths, deterministic, forward, backward
):
    host_runner(major=major, cudnn_version=version)
    run = run_on(tmp_path, lengths, trainer__deterministic=deterministic).run(*ONE_STEP)
    assert (paths(run)["attention"], paths(run)["attention_grad"]) == ({forward}, {backward})


@pytest.mark.parametrize(
    ("machine", "kernel", "cause", "cure", "fault"),
    [
        ({"cublas": "declines"}, "matmul", "cuBLASLt has no algorithm for", "multiples of 8", True),
        ({"cudnn": "declines"}, "attention_grad", "the stand-in was told to", "a newer cuDNN", True),
        ({"cudnn": "wrong"}, "attention", "differs from that of our own kernel", "a newer cuDNN", True),
        ({"cudnn": "varying"}, "attention_grad", "other bits the second time", "a newer cuDNN", True),
        ({"major": 8}, "attention_grad", "on sm_80 cuDNN cannot add in a fixed order", "deterministic = false", False),
    ],
)
def test_a_costly_slow_path_is_named_once(tmp_path, host_runner, machine, kernel, cause, cure, fault):
    host_runner(**machine)
    run = run_on(tmp_path, [64] * 10, loader__batch=2).run("run.steps=5")
    (said,) = [each for each in run.records("slow_path") if each["kernel"] == kernel]
    assert cause in said["cause"] and cure in said["cure"] and (said["fault"], said["step"]) == (fault, 2)
    assert sum(said["cause"] in each["message"] for each in run.records("warning")) == 1
    assert said["cure"] in run.output.stdout + run.output.stderr
    assert paths(run)[kernel] == {"fallback" if fault else "own"}


def test_a_cheap_slow_path_is_only_counted(tmp_path, host_runner):
    host_runner(major=8)
    run = run_on(tmp_path, EQUAL, config=MODEL | {"hidden_size": 512, "head_dim": 8, "intermediate_size": 512}).run()
    assert paths(run)["attention_grad"] == {"own"} and not run.records("slow_path") and not run.records("warning")


def test_a_wrong_plan_is_named_at_once_and_leaves_our_own_result(tmp_path, host_runner, monkeypatch):
    host_runner(cudnn="wrong")
    misled = run_on(tmp_path, RAGGED, "misled").run(*ONE_STEP)
    assert "is wrong" in misled.records("warning")[0]["message"]
    monkeypatch.setenv("GRADPIPE_CUDA_OFF", "cudnn")
    assert misled.weights_hash() == run_on(tmp_path, RAGGED, "own").run(*ONE_STEP).weights_hash()


def test_a_ragged_plan_that_goes_wrong_later_ends_the_run(tmp_path, host_runner):
    host_runner(cudnn="later")
    run = run_on(tmp_path, RAGGED).run("run.steps=20", code=2)
    assert "earlier steps may be wrong too" in run.output.stderr and "GRADPIPE_CUDA_OFF=cudnn" in run.output.stderr
    assert not run.records("restart") and not (run.folder / "final").exists()
    host_runner(cudnn="mended")
    refused("run", run.manifest, "run.steps=20", naming=["may be wrong", "suspect.txt"])
    (run.folder / "suspect.txt").unlink()
    assert run.run("run.steps=20").weights_hash()


def test_a_misspelt_feature_is_not_taken_for_off(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADPIPE_CUDA_OFF", "cudnn,graph")
    refused("run", run_on(tmp_path, EQUAL).manifest, naming=["GRADPIPE_CUDA_OFF", "`graph`", "graphs, cudnn"])


@pytest.mark.parametrize(("broken", "cause"), [("cublas", "cuBLASLt has no algorithm"), ("cudnn", "cuDNN declines")])
def test_doctor_fails_when_a_library_should_serve_and_does_not(host_runner, broken, cause):
    host_runner(**{broken: "declines"})
    report = json.loads(gradpipe("doctor", "--device", "cuda", "--trials", 0, "--json", code=1).stdout)
    bf16 = report["devices"][0]["precisions"][1]
    assert not report["ok"] and not bf16["wrong"] and cause in bf16["unserved"][0]


def test_doctor_fails_without_cudnn_unless_it_is_turned_off(tmp_path, host_runner, monkeypatch):
    shutil.copy(Path(os.environ["GRADPIPE_PLUGINS"], "cuda.so"), tmp_path)
    monkeypatch.setenv("GRADPIPE_PLUGINS", str(tmp_path))
    assert "install cuDNN" in gradpipe("doctor", "--device", "cuda", "--trials", 0, code=1).stdout
    monkeypatch.setenv("GRADPIPE_CUDA_OFF", "cudnn")
    assert "GRADPIPE_CUDA_OFF names cudnn" in gradpipe("doctor", "--device", "cuda", "--trials", 0).stdout


def test_short_rows_fill_the_room_of_long_ones(tmp_path):
    lengths = [60] + [10] * 7
    settings = {"loader__batch": 8, "loader__micro_batch": 2, "trainer__precision": "fp32", "run__steps": 1}
    filled, plain = run_on(tmp_path, lengths, **settings).run(), run_on(tmp_path, lengths, "cpu", **settings)
    assert filled.series("kernel_calls")[0]["pass"] == {"launched": 2}
    assert filled.series("grad_norm") == pytest.approx(plain.run("run.device=cpu").series("grad_norm"), rel=ROUNDING)


def test_a_profile_has_every_call_and_changes_nothing(tmp_path):
    plain, timed = (
        run_on(tmp_path, EQUAL, "plain").run(),
        run_on(tmp_path, EQUAL, "timed").run("trainer.profile_every=3"),
    )
    (profile,) = timed.records("profile")
    calls = {(each["name"], each.get("path")): each["calls"] for each in profile["kernels"]}
    assert calls["matmul", "cublaslt"] == 15 and calls["cross_entropy", None] == 1 and calls["adamw", None] > 0
    assert ("softmax_sums", None) not in calls
    seconds = [each["seconds"] for each in profile["kernels"]]
    assert seconds == sorted(seconds, reverse=True) and sum(seconds) == pytest.approx(profile["seconds"], abs=1e-6)
    assert "matmul, cublaslt" in timed.output.stdout and timed.weights_hash() == plain.weights_hash()


@pytest.mark.parametrize("tune", ["full", "deep_prompt"])
def test_graphs_serve_ragged_rows_and_fillers_change_nothing(tmp_path, monkeypatch, tune):
    config = MODEL | {"attention_bias": True}
    settings = {"run__steps": 12, "trainer__tune": tune, "trainer__precision": "fp32", "trainer__optimizer": "sgd"}
    replayed = run_on(tmp_path, RAGGED, "replayed", config, **settings).run()
    passes = sum((Counter(calls["pass"]) for calls in replayed.series("kernel_calls")), Counter())
    shapes = list(zip(replayed.series("tokens"), replayed.series("targets"), strict=True))
    assert passes["graph"] >= 6 > len(shapes) - len(set(shapes))
    unrounded = run_on(tmp_path, RAGGED, "cpu", config, **settings).run("run.device=cpu")
    for field in ("loss", "grad_norm"):
        assert replayed.series(field) == pytest.approx(unrounded.series(field), rel=ROUNDING)
    monkeypatch.setenv("GRADPIPE_CUDA_OFF", "graphs")
    assert run_on(tmp_path, RAGGED, "launched", config, **settings).run().weights_hash() == replayed.weights_hash()
