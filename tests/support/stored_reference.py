"""Holds a run against the values that PyTorch gave (tests/support/torch_reference.py)."""

import json

import pytest

from cases import CASES, assert_same_steps, movements
from harness import ROOT

REFERENCE = json.loads((ROOT / "tests/support/reference_values.json").read_text())


def assert_follows_reference(run, name):
    assert_same_steps(run, REFERENCE[name])
    weights = run.weights()
    assert weights.keys() == REFERENCE[name]["movements"].keys()
    moved = movements(CASES[name].config, {key: values for key, (_, values) in weights.items()})
    for key, (length, along) in REFERENCE[name]["movements"].items():
        assert moved[key] == pytest.approx([length, along], abs=1e-3 * length), key
