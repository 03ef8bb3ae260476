"""A ResNet through the CUDA back end."""

import pytest

from resnets import BOTTLENECK, resnet_run, write_classes


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2)])
def test_a_resnet_follows_the_cpu(tmp_path, precision, tolerance):
    """The later steps are replayed from a graph."""
    settings = {
        "config": BOTTLENECK | {"depths": [1, 1]},
        "run__steps": 3,
        "loader__batch": 4,
        "loader__test": write_classes(tmp_path / "others", each=1, contrast=63),
        "trainer__replicas": 1,
        "trainer__optimizer": "sgd",
        "trainer__precision": precision,
        "trainer__label_smoothing": 0.1,
        "trainer__recompute": "true" if precision == "fp32" else "false",
    }
    here, there = (resnet_run(tmp_path, device, run__device=device, **settings).run() for device in ("cpu", "cuda"))
    assert there.records("start")[0]["kernels"] == "cuda"
    assert there.series("loss") == pytest.approx(here.series("loss"), rel=tolerance)
    assert there.series("grad_norm")[0] == pytest.approx(here.series("grad_norm")[0], rel=tolerance)
    assert there.records("eval")[0]["loss"] == pytest.approx(here.records("eval")[0]["loss"], rel=tolerance)
