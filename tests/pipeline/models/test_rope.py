"""What the families with RoPE of their own refuse, and what their exports say. tests/parity holds the maths."""

import json

import pytest

from cases import TOLERANCE
from family_case import FAMILY_CASES
from harness import TINY_LLAMA, Run, refused, write_json

SLIDING, FULL = "sliding_attention", "full_attention"
LONG = {"type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported for this family"),
        ("llama", {"rope_scaling": LONG}, '"longrope", which is not supported'),
        ("llama", {"rope_parameters": {FULL: {}}}, "differs by layer type"),
        ("phi3", {"partial_rotary_factor": 0.4}, "turns 3 of a head's 8 columns"),
        ("phi3", {"partial_rotary_factor": 2}, "at most 1"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "default and longrope are"),
        ("phi3", {"rope_scaling": LONG | {"long_factor": [2]}}, "long_factor must list a number for each of the 4"),
        ("phi3", {"rope_scaling": LONG | {"short_factor": [1, 1, 0, 1]}}, "short_factor must be a list of numbers"),
        ("phi3", {"rope_scaling": LONG | {"original_max_position_embeddings": 8}}, "must also stand beside"),
        ("ministral3", {"rope_parameters": {"rope_theta": 100}}, "llama_4_scaling_beta must be given"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 100}}, "may hold only full_attention and sliding"),
        ("gemma3_text", {"rope_local_base_freq": 9, "rope_parameters": {SLIDING: {"rope_theta": 8}}}, "given twice"),
        ("gemma4_text", {"rope_theta": 100}, "rope_theta is not read by this family"),
        ("olmo3", {"rope_theta": 100}, "in transformers 4 but not in 5"),
        ("olmo3", {"rope_scaling": {"type": "yarn", "factor": 2, "truncate": False}}, "truncate must be true"),
    ],
)
def test_what_is_refused(tmp_path, kind, changes, cause):
    config = write_json(tmp_path / "config.json", TINY_LLAMA | {"model_type": kind, "pad_token_id": None} | changes)
    refused("generate", config, "--prompt", "a", naming=[cause])


def exported_config(tmp_path, config):
    run = Run(tmp_path, run__model=write_json(tmp_path / "config.json", config), run__steps=1).run()
    return json.loads((run.folder / "final/config.json").read_text())


def test_an_export_has_the_older_spelling_of_rope_by_layer_type(tmp_path):
    nested = {FULL: {"rope_type": "linear", "factor": 8, "rope_theta": 900}, SLIDING: {"rope_theta": 70}}
    config = exported_config(tmp_path, TINY_LLAMA | {"model_type": "gemma3_text", "rope_parameters": nested})
    assert (config["rope_theta"], config["rope_local_base_freq"]) == (900, 70)
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 8}


def test_an_export_has_longrope_as_transformers_4_demands_it(tmp_path):
    parameters = LONG | {"partial_rotary_factor": 1.0, "rope_theta": 70}
    phi = TINY_LLAMA | {"model_type": "phi3", "pad_token_id": None, "rope_parameters": parameters}
    config = exported_config(tmp_path, phi)
    assert (config["rope_scaling"], config["rope_theta"], config["partial_rotary_factor"]) == (LONG, 70, 1)


@pytest.mark.long
def test_phi3_drops_out_its_branches_alike_in_any_layout(tmp_path):
    case = FAMILY_CASES["phi3"]
    model = write_json(tmp_path / "dropping/config.json", case.config | {"resid_pdrop": 0.5})
    plain, run, split = (case.run(tmp_path, name, model if name != "plain" else None) for name in ("plain", "a", "b"))
    assert run.run().series("grad_norm") != pytest.approx(plain.run().series("grad_norm"), rel=0.01)
    split.run("trainer.tensor_parallel=2", "loader.micro_batch=2")
    assert split.series("grad_norm") == pytest.approx(run.series("grad_norm"), rel=TOLERANCE)
