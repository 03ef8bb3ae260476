"""A 4-bit base on the CUDA back end, against the CPU."""

import pytest

from cases import TOLERANCE
from wide_cases import SMALL_RATE, wide_case


@pytest.mark.parametrize(
    ("name", "precision", "tolerance", "layout"),
    [
        ("gpt_oss", "bf16", 0.02, ""),
        pytest.param("gpt_oss", "fp32", TOLERANCE, "", marks=pytest.mark.long),
        pytest.param("qwen3_moe", "fp16", 0.005, "trainer.offload=all", marks=pytest.mark.long),
        pytest.param(
            "mixtral", "fp32", TOLERANCE, "trainer.tensor_parallel=2 trainer.reduce=host", marks=pytest.mark.long
        ),
    ],
)
def test_nf4_follows_the_cpu(tmp_path, name, precision, tolerance, layout):
    records = [{"input_ids": list(range(row, row + 9))} for row in range(4)]
    settings = {"run__steps": 2, "loader__batch": 2, "trainer__lr": SMALL_RATE, "trainer__precision": precision}
    settings |= {"trainer__tune": "lora", "trainer__quantize": "nf4", "trainer__replicas": 1}
    here, there = (wide_case(name).run(tmp_path, each, records=records, **settings) for each in ("cpu", "cuda"))
    here.run("run.device=cpu")
    assert there.run("run.device=cuda", *layout.split()).records("start")[0]["kernels"] == "cuda"
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=tolerance)
