"""What is peculiar to the families with a recurrent state or a convolution. test_families.py has the rest."""

import json

import pytest

from family_case import FAMILY_CASES
from harness import Run, gradpipe, read_safetensors, refused, write_json, write_safetensors

QWEN3_5, LFM2 = FAMILY_CASES["qwen3_5"].config, FAMILY_CASES["lfm2"].config
GRANITE_4 = FAMILY_CASES["granite4"].config


@pytest.mark.parametrize("config", [QWEN3_5, LFM2], ids=["qwen3_5", "lfm2"])
def test_the_plans_memory_is_linear_in_the_length(tmp_path, config):
    def planned(length):
        model = write_json(tmp_path / "config.json", config | {"max_position_embeddings": 1 << 16})
        return Run(tmp_path, run__model=model, loader__batch=1, loader__seq_len=length).check()["device_bytes"]

    short, middle, long = (planned(length) for length in (4096, 8192, 16384))
    assert long - middle == pytest.approx(2 * (middle - short), rel=0.01) and middle > 1.5 * short


def test_split_sections_are_saved_in_their_places(tmp_path):
    plain, split = (FAMILY_CASES["qwen3_5"].run(tmp_path, each, run__steps=1) for each in ("plain", "split"))
    expected = read_safetensors(plain.run().folder / "final/model.safetensors")
    saved = read_safetensors(split.run("trainer.tensor_parallel=2").folder / "final/model.safetensors")
    assert expected["model.layers.0.linear_attn.conv1d.weight"][0] == [80, 1, 4]
    for name, (shape, values) in expected.items():
        assert saved[name] == (shape, pytest.approx(values, abs=1e-6)), name


def test_a_qwen3_5_without_a_wrapper_passes_over_its_draft_layer_and_tower(tmp_path):
    case = FAMILY_CASES["qwen3_5"]
    tensors = read_safetensors(case.run(tmp_path, run__steps=1).run().folder / "final/model.safetensors")
    folder = write_json(tmp_path / "model/config.json", QWEN3_5).parent
    unused = {name: ([1], [0]) for name in ("mtp.fc.weight", "model.visual.pos_embed.weight")}
    write_safetensors(folder / "model.safetensors", tensors | unused)
    exported = case.run(tmp_path, "again", folder, run__steps=1).run().folder / "final/model.safetensors"
    assert read_safetensors(exported).keys() == tensors.keys()
    write_safetensors(folder / "model.safetensors", tensors | {"model.mtp.weight": ([1], [0])})
    refused("check", case.run(tmp_path, "other", folder).manifest, naming=["model.mtp.weight", "has no place"])


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
def test_generating_past_the_context_starts_the_state_afresh(tmp_path, name):
    """Each id must be what its last 12 ids give as a prompt of their own."""
    config = FAMILY_CASES[name].config | {"max_position_embeddings": 12, "initializer_range": 0.3}
    model = write_json(tmp_path / "short/config.json", config)
    text = [{"text": "abcdefgabcdefgabcdefg"[start:][:11]} for start in range(7)] * 2
    settings = {"loader__seq_len": 12, "run__steps": 20, "trainer__optimizer": "adamw", "trainer__lr": 0.01}
    folder = FAMILY_CASES[name].run(tmp_path, "run", model, text, **settings).run().folder

    def continued(prompts, count):
        options = ["--tokens", count, "--temperature", 0, "--json"]
        lines = gradpipe("generate", folder, *options, input="\n".join(prompts) + "\n").stdout.splitlines()
        return [json.loads(line)["text"] for line in lines]

    whole = "abcd" + continued(["abcd"], 16)[0]
    assert len(whole) > 8
    assert continued([whole[:end][-12:] for end in range(4, len(whole))], 1) == list(whole[4:])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (QWEN3_5 | {"linear_num_value_heads": 3}, "does not divide the 3 value heads"),
        (QWEN3_5 | {"linear_key_head_dim": 256}, "linear_key_head_dim"),
        (QWEN3_5 | {"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim"),
        (QWEN3_5 | {"layer_types": ["conv"] * 3}, "only full_attention and linear_attention"),
        (QWEN3_5 | {"hidden_act": "gelu_pytorch_tanh"}, "must be silu"),
        (QWEN3_5 | {"output_gate_type": "sigmoid"}, 'output_gate_type "sigmoid" is not supported'),
        (QWEN3_5 | {"attn_output_gate": False}, "attn_output_gate must be true"),
        (LFM2 | {"layer_types": ["conv"]}, "each of the 3 layers"),
        (LFM2 | {"layer_types": None, "full_attn_idxs": "all"}, "full_attn_idxs"),
        (LFM2 | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 0}, "a width of 0"),
        (GRANITE_4 | {"layer_types": ["attention", "mamba"]}, "Mamba layers are not supported"),
        (GRANITE_4 | {"layer_types": None}, "Mamba layers are not supported"),
        (GRANITE_4 | {"layers_block_type": ["mamba"] * 2}, "layers_block_type"),
        (GRANITE_4 | {"num_local_experts": 4}, "num_local_experts must be 0"),
    ],
)
def test_a_config_that_is_not_built_is_refused(tmp_path, config, cause):
    refused("check", Run(tmp_path, run__model=write_json(tmp_path / "config.json", config)).manifest, naming=[cause])


def test_tensor_parallelism_must_divide_the_key_heads(tmp_path):
    model = write_json(tmp_path / "config.json", QWEN3_5 | {"linear_num_key_heads": 1})
    run = Run(tmp_path, run__model=model, trainer__tensor_parallel=2)
    refused("check", run.manifest, naming=["1 key heads of the model's linear attention"])
