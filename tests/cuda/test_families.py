"""Every case of tests/support/families on the CUDA back end, against the CPU. gpu-check runs the long ones too."""

import os
from dataclasses import replace

import pytest

from cases import TOLERANCE
from family_case import DECODER_CASES, ENCODER_CASES, FAMILY_CASES, each_case, is_first_of_its_family, never
from tuning_models import answer

CUDA = ["run.device=cuda", "trainer.replicas=1"]
# Between them, they launch every kernel that the older families do not.
ON_HOST_RUNNER = {"gemma4_text", "qwen3_5_moe_text", "gpt_oss"}


def is_quick(name, case):
    return case.config["model_type"] in ON_HOST_RUNNER and not case.pack


def is_first_quick(name, case):
    return is_quick(name, case) and is_first_of_its_family(name, case)


def assert_follows_the_cpu(tmp_path, case, tolerance, **settings):
    here, there = (
        case.run(tmp_path, each, **{"run__steps": 2, "loader__batch": 2} | settings) for each in ("cpu", "cuda")
    )
    here.run("run.device=cpu")
    assert there.run(*CUDA).records("start")[0]["kernels"] == "cuda"
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=tolerance)
    return there


@each_case(is_quick)
def test_bf16_follows_the_cpu(tmp_path, name):
    assert_follows_the_cpu(tmp_path, FAMILY_CASES[name], 0.02, trainer__precision="bf16")


@each_case(never, ENCODER_CASES)
@pytest.mark.parametrize("tune", ["full", "lora"])
def test_an_encoder_in_fp32_follows_the_cpu(tmp_path, name, tune):
    """Its rows are rounded up with fillers, which must add nothing to the head's biases."""
    assert_follows_the_cpu(tmp_path, FAMILY_CASES[name], TOLERANCE, trainer__precision="fp32", trainer__tune=tune)


@pytest.mark.skipif("graphs" in os.environ.get("GRADPIPE_CUDA_OFF", ""), reason="graphs are turned off")
@pytest.mark.parametrize(
    "label", [lambda row: row % 2, pytest.param(lambda row: row / 7, marks=pytest.mark.long)], ids=["class", "number"]
)
def test_an_encoders_graph_replays_on_other_pairs(tmp_path, label):
    records = [
        {
            "input_ids": list(range(row, row + 6)),
            "token_type_ids": [int(at > row % 5) for at in range(6)],
            "label": label(row),
        }
        for row in range(8)
    ]
    case = replace(
        FAMILY_CASES["bert"],
        config=FAMILY_CASES["bert"].config | {"hidden_dropout_prob": 0.2, "initializer_range": 0.15},
    )
    there = assert_follows_the_cpu(tmp_path, case, TOLERANCE, records=records, run__steps=3, trainer__precision="fp32")
    assert there.records("step")[-1]["kernel_calls"]["pass"] == {"graph": 1}


@each_case(never, DECODER_CASES)
@pytest.mark.parametrize("tune", ["full", "lora"])
def test_fp32_follows_the_cpu_and_generates_alike(tmp_path, name, tune):
    run = assert_follows_the_cpu(tmp_path, FAMILY_CASES[name], TOLERANCE, trainer__precision="fp32", trainer__tune=tune)
    greedy = ["generate", run.folder, "--prompt", "The old crow", "--tokens", 4, "--temperature", 0]
    assert answer(*greedy, "--device", "cuda", "--precision", "fp32") == answer(*greedy, "--device", "cpu")


@pytest.mark.skipif("graphs" in os.environ.get("GRADPIPE_CUDA_OFF", ""), reason="graphs are turned off")
@each_case(is_first_quick, DECODER_CASES)
def test_graphs_replay_on_other_tokens_and_do_not_change_a_bit(tmp_path, monkeypatch, name):
    settings = {"loader__data": "synthetic", "loader__pack": False, "loader__seq_len": 8, "loader__batch": 1}
    replayed, launched = (FAMILY_CASES[name].run(tmp_path, each, **settings) for each in ("replayed", "launched"))
    assert replayed.run(*CUDA).records("step")[-1]["kernel_calls"]["pass"] == {"graph": 1}
    monkeypatch.setenv("GRADPIPE_CUDA_OFF", "graphs")
    assert replayed.weights_hash() == launched.run(*CUDA).weights_hash()
