"""What Gemma 4 has beyond the tests of all families."""

import array
import json
import random
import struct

import pytest

from cases import TOLERANCE
from family_case import FAMILY_CASES
from harness import Run, read_safetensors, refused, write_json, write_records, write_safetensors
from servers import Server

CASE = FAMILY_CASES["gemma4"]
SHARDED = ["trainer.replicas=2", "trainer.zero=3", "trainer.offload=all", "trainer.recompute=true"]


def random_tensors(tmp_path, config):
    model = write_json(tmp_path / "random/config.json", config)
    return read_safetensors(CASE.run(tmp_path, "first", model, run__steps=1).run().folder / "final/model.safetensors")


def test_layer_scalars_never_change_and_unused_keys_and_values_are_passed_over(tmp_path):
    scalars = {f"model.layers.{layer}.layer_scalar": ([1], [0.5 + layer / 8]) for layer in range(6)}
    tensors = random_tensors(tmp_path, CASE.config) | scalars
    unused = {f"model.layers.3.self_attn.{name}.weight": ([1], [0]) for name in ("k_proj", "v_proj", "k_norm")}
    folder = write_json(tmp_path / "model/config.json", CASE.config).parent
    write_safetensors(folder / "model.safetensors", tensors | unused)
    run = CASE.run(tmp_path, model=folder, run__steps=2, trainer__optimizer="adamw", trainer__weight_decay=0.5).run()
    exported = read_safetensors(run.folder / "final/model.safetensors")
    assert exported.keys() == tensors.keys()
    assert {name for name in tensors if exported[name] == tensors[name]} == scalars.keys()
    write_safetensors(folder / "model.safetensors", tensors | {"model.layers.2.self_attn.v_norm.weight": ([1], [0])})
    refused("run", CASE.run(tmp_path, "again", folder).manifest, naming=["layers.2.self_attn.v_norm", "has no place"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_kv_shared_layers": 5}, ["num_kv_shared_layers", "no full layer"]),
        ({"num_kv_shared_layers": 7}, ["num_kv_shared_layers", "limit of 6"]),
        ({"global_head_dim": 7}, ["global_head_dim", "even"]),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, ["num_global_key_value_heads", "divide"]),
        ({"per_layer_config": {"1": {"head_dim": 4}}}, ["per_layer_config", "layer 5"]),
        ({"per_layer_config": {"6": {"head_dim": 4}}}, ["per_layer_config", '"6"']),
        ({"per_layer_config": {"0": {"intermediate_size": 4}}}, ["per_layer_config", "only head_dim"]),
        ({"vocab_size_per_layer_input": 256}, ["vocab_size_per_layer_input", "257 tokens"]),
        ({"use_bidirectional_attention": "all"}, ["use_bidirectional_attention"]),
        ({"final_logit_softcapping": 0}, ["final_logit_softcapping", "1e-30"]),
        ({"enable_moe_block": True, "num_experts": 4}, ["top_k_experts", "must be given"]),
    ],
)
def test_a_config_that_cannot_be_built(tmp_path, changes, words):
    model = write_json(tmp_path / "config.json", CASE.config | changes)
    refused("check", Run(tmp_path, run__model=model).manifest, naming=words)


def test_a_server_refuses_what_must_cross_layers(tmp_path):
    model = write_json(tmp_path / "config.json", CASE.config | {"hidden_size_per_layer_input": 0})
    refused("check", Server(tmp_path, model, "0:2").manifest, naming=["run.model", "num_kv_shared_layers"])


@pytest.mark.long
@pytest.mark.parametrize(
    "tuning",
    [
        {"trainer__tune": "deep_prompt", "trainer__prompt_len": 3},
        {"trainer__tune": "lora", "trainer__lora_targets": "k_proj"},
        {"trainer__tune": "lora", "trainer__lora_targets": "per_layer_model_projection"},
        {"trainer__tune": "lora", "trainer__lora_targets": "layers.4.self_attn.q_proj"},
    ],
    ids=["prompts", "keys", "inputs", "late"],
)
def test_carried_tensors_where_little_trains(tmp_path, tuning):
    model = write_json(tmp_path / "config.json", CASE.config | {"initializer_range": 0.15})
    validating = {"loader__valid": write_records(tmp_path / "valid.jsonl", [{"text": "held out"}] * 3)}
    plain, run = (CASE.run(tmp_path, each, model, trainer__eval_every=1, **validating, **tuning) for each in "ab")
    assert min(plain.run().series("grad_norm")) > 0
    assert run.run(*SHARDED).series("grad_norm") == pytest.approx(plain.series("grad_norm"), rel=TOLERANCE)
    ours, expected = ([record["loss"] for record in each.records("eval")] for each in (run, plain))
    assert len(ours) >= 3 and ours == pytest.approx(expected, rel=TOLERANCE)


def write_sparse_bf16(path, shapes, rows_of):
    """Zeros, but for the rows that `rows_of(name, shape)` gives."""
    header, end = {}, 0
    for name, shape in shapes.items():
        size = 2 * shape[0] * (shape[1:] or [1])[0]
        header[name], end = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + size]}, end + size
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            for row, values in rows_of(name, shape):
                file.seek(8 + len(text) + header[name]["data_offsets"][0] + 2 * row * len(values))
                file.write(array.array("H", array.array("f", values).tobytes())[1::2].tobytes())
        file.truncate(8 + len(text) + end)


@pytest.mark.long
def test_rows_of_the_per_layer_table_beyond_2_to_the_31(tmp_path):
    """The last four tokens are copies of the first four, so they must give the same loss. It takes 5 GB."""
    vocabulary, small = 2**18, CASE.config | {"hidden_size_per_layer_input": 1400, "hidden_size": 4}
    shapes = {name: shape for name, (shape, _) in random_tensors(tmp_path, small).items()}
    shapes |= {name: [vocabulary, shape[1]] for name, shape in shapes.items() if "embed_tokens" in name}
    assert (vocabulary - 4) * shapes["model.embed_tokens_per_layer.weight"][1] > 2**31

    def rows_of(name, shape):
        draw, is_table = random.Random(name), shape[0] == vocabulary
        for row in range(4 if is_table else shape[0]):
            values = [draw.gauss(0, 0.5) for _ in range((shape[1:] or [1])[0])]
            yield from [(row, values)] + [(vocabulary - 4 + row, values)] * is_table

    config = small | {"vocab_size": vocabulary, "vocab_size_per_layer_input": vocabulary}
    folder = write_json(tmp_path / "model/config.json", config).parent
    write_sparse_bf16(folder / "model.safetensors", shapes, rows_of)
    records = [{"input_ids": [first + place for place in (2, 0, 3, 1)]} for first in (0, vocabulary - 4)]
    run = CASE.run(tmp_path, "run", folder, records, run__steps=2, loader__batch=1, trainer__tune="lora", trainer__lr=0)
    run.run()
    for field in ("loss", "grad_norm"):
        assert run.series(field)[1] == pytest.approx(run.series(field)[0], rel=1e-6)
