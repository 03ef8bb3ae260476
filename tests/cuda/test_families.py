"""Every case of tests/support/families on the CUDA back end, against the CPU. A GPU runs them all."""

import os

import pytest

from cases import TOLERANCE
from family_case import FAMILY_CASES, each_case, never
from tuning_models import answer

CUDA = ["run.device=cuda", "trainer.replicas=1"]
# Between them, they launch every kernel that the older families do not.
ON_HOST_RUNNER = {"gemma4_text", "qwen3_5_moe_text", "gpt_oss"}


def is_quick(name, case):
    return "GRADPIPE_TEST_GPU" in os.environ or (case.config["model_type"] in ON_HOST_RUNNER and not case.pack)


def assert_follows_the_cpu(tmp_path, case, tolerance, **settings):
    here, there = (case.run(tmp_path, each, run__steps=2, loader__batch=2, **settings) for each in ("cpu", "cuda"))
    here.run("run.device=cpu")
    assert there.run(*CUDA).records("start")[0]["kernels"] == "cuda"
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=tolerance)
    return there


@each_case(is_quick)
def test_bf16_follows_the_cpu(tmp_path, name):
    assert_follows_the_cpu(tmp_path, FAMILY_CASES[name], 0.02, trainer__precision="bf16")


@each_case(never)
@pytest.mark.parametrize("tune", ["full", "lora"])
def test_fp32_follows_the_cpu_and_generates_alike(tmp_path, name, tune):
    run = assert_follows_the_cpu(tmp_path, FAMILY_CASES[name], TOLERANCE, trainer__precision="fp32", trainer__tune=tune)
    greedy = ["generate", run.folder, "--prompt", "The old crow", "--tokens", 4, "--temperature", 0]
    assert answer(*greedy, "--device", "cuda", "--precision", "fp32") == answer(*greedy, "--device", "cpu")
