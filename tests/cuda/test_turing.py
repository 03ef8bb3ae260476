"""Compute capability 7.5, as the host runner acts it: no bf16, and 64 KiB of shared memory."""

import json
import re

import pytest

from family_case import FAMILY_CASES
from harness import TINY_LLAMA, Run, gradpipe, refused, write_json
from tuning_models import answer


@pytest.fixture(autouse=True)
def turing(host_runner):
    host_runner(major=7, minor=5)


def case_of(model_type):
    return next(case for case in FAMILY_CASES.values() if case.config["model_type"] == model_type and not case.pack)


@pytest.mark.parametrize(
    "model_type",
    ["qwen3_5_moe_text", *(pytest.param(each, marks=pytest.mark.long) for each in ("gemma4_text", "gpt_oss"))],
)
def test_auto_trains_in_fp16_as_the_cpu_does(tmp_path, model_type):
    """The first has attention, DeltaNet layers and experts."""
    settings = {"run__steps": 2, "loader__batch": 2, "trainer__loss_scale": 256}
    here, there = (case_of(model_type).run(tmp_path, name, **settings) for name in ("cpu", "cuda"))
    here.run("run.device=cpu", "trainer.precision=fp16")
    start = there.run().records("start")[0]
    assert (start["kernels"], start["precision"]) == ("cuda", "fp16")
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=5e-3)
    assert there.records("step")[0]["kernel_calls"]["attention"].keys() == {"own"}
    assert max(there.series("device_bytes")) == pytest.approx(there.check()["device_bytes"], abs=64)


def test_bf16_is_refused_and_auto_generates(tmp_path):
    run = Run(tmp_path, run__steps=1)
    for device in ("auto", "cuda"):
        words = ["run", run.manifest, f"run.device={device}", "trainer.precision=bf16"]
        refused(*words, naming=["trainer.precision", "7.5", "no bf16", "fp16"])
    run.run("run.device=cpu", "trainer.precision=bf16")
    refused("run", run.manifest, "run.steps=2", "run.device=auto", naming=["no bf16", "the CPU"])
    greedy = ["generate", run.folder, "--prompt", "The", "--tokens", 2, "--temperature", 0]
    refused(*greedy, "--precision", "bf16", naming=["no bf16"])
    assert answer(*greedy, "--device", "cuda") == answer(*greedy, "--device", "cpu", "--precision", "fp16")


def test_what_fits_only_in_fp16_is_refused_in_fp32(tmp_path):
    hybrid = case_of("qwen3_5_moe_text").run(tmp_path, "hybrid")
    refused("run", hybrid.manifest, "trainer.precision=fp32", naming=["DeltaNet", "precision = fp16"])
    wide = Run(tmp_path, run__model=write_json(tmp_path / "wide/config.json", TINY_LLAMA | {"head_dim": 512}))
    refused("run", wide.manifest, "trainer.precision=fp32", naming=["512 wide", "256", "precision = fp16"])


@pytest.mark.long
def test_doctor_passes_without_bf16():
    report = json.loads(gradpipe("doctor", "--json").stdout)
    gpu = next(each for each in report["devices"] if "sm_75" in each["summary"])
    assert [each["precision"] for each in gpu["precisions"]] == ["fp32", "fp16"]


def test_a_run_that_does_not_fit_is_offered_fp16(tmp_path):
    run = Run(tmp_path, loader__batch=1, loader__seq_len=64, trainer__recompute="false", trainer__offload="none")
    keys = ["run.device=cuda", "trainer.precision=fp32"]
    needed = gradpipe("run", run.manifest, *keys, "trainer.device_memory=1M", code=2).stderr
    limit = int(re.search(r"\((\d+) bytes\)", needed)[1]) - 1024
    errors = gradpipe("run", run.manifest, *keys, f"trainer.device_memory={limit}", code=2).stderr
    assert "trainer.precision=fp16" in errors and "bf16" not in errors
