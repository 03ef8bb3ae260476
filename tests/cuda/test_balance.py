"""A mixture's balancing loss and load on the CUDA back end, whose passes have fillers and are replayed as graphs."""

import pytest

from cases import TOLERANCE
from family_case import FAMILY_CASES


@pytest.mark.long
def test_fillers_and_graphs_change_neither(tmp_path):
    case = FAMILY_CASES["mixtral"]
    records = [{"input_ids": [(step + 7 * at) % 256 for at in range(size)]} for step in range(6) for size in (13, 6)]
    settings = {"run__steps": 6, "loader__batch": 2, "trainer__precision": "fp32", "trainer__recompute": "true"}
    here, there = (case.run(tmp_path, each, records=records, **settings) for each in ("cpu", "cuda"))
    here.run("run.device=cpu")
    there.run("run.device=cuda", "trainer.replicas=1")
    assert any(calls["pass"].get("graph") for calls in there.series("kernel_calls"))
    for field in ("loss", "grad_norm", "balance_loss"):
        assert there.series(field) == pytest.approx(here.series(field), rel=TOLERANCE)
    assert [each["choices"] for each in there.records("experts")] == [
        each["choices"] for each in here.records("experts")
    ]
