"""ViT and timm's ResNets through the CUDA back end."""

import pytest

from resnets import write_classes
from vision_models import ODD_VIT, TIMM_BASIC, VIT, vit_run

LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("config", "precision", "tune"),
    [
        pytest.param(VIT | {"patch_size": 8}, "bf16", "full", id="vit-bf16"),
        pytest.param(ODD_VIT | {"hidden_dropout_prob": 0.1}, "fp32", "full", id="odd-vit", marks=LONG),
        pytest.param(VIT, "fp32", "lora", id="vit-lora", marks=LONG),
        pytest.param(
            TIMM_BASIC | {"pretrained_cfg": {"input_size": [3, 35, 35]}}, "fp32", "full", id="timm", marks=LONG
        ),
    ],
)
def test_it_follows_the_cpu(tmp_path, config, precision, tune):
    """The later steps are replayed from a graph."""
    settings = {
        "config": config,
        "loader__batch": 4,
        "loader__test": write_classes(tmp_path / "others", each=1, contrast=63),
        "trainer__replicas": 1,
        "trainer__precision": precision,
        "trainer__tune": tune,
        "trainer__lr": 0.01,
    }
    tolerance = 1e-4 if precision == "fp32" else 2e-2
    here, there = (vit_run(tmp_path, device, run__device=device, **settings).run() for device in ("cpu", "cuda"))
    assert there.records("start")[0]["kernels"] == "cuda"
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=tolerance)
    assert there.records("eval")[0]["loss"] == pytest.approx(here.records("eval")[0]["loss"], rel=tolerance)
