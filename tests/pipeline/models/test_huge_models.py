"""A config may ask for any amount of memory. It is refused before that is taken."""

import pytest

from harness import TINY_LLAMA, Run, refused, write_json
from resnets import resnet_run
from tuning_models import make_base, tuning

VAST = {"hidden_size": 2**18, "intermediate_size": 2**20}  # 8 TB of weights


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), TINY_LLAMA)


def test_more_parameters_than_can_be_counted(tmp_path):
    model = write_json(tmp_path / "config.json", TINY_LLAMA | VAST | {"num_hidden_layers": 4096})
    refused("run", Run(tmp_path, run__model=model).manifest, naming=[model, "parameters, over the limit of 17,592"])


def test_a_config_is_held_against_its_weights_first(tmp_path, base):
    (tmp_path / "model").mkdir()
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / "model" / name).write_bytes((base / name).read_bytes())
    folder = write_json(tmp_path / "model/config.json", TINY_LLAMA | VAST).parent
    manifest = Run(tmp_path, run__model=folder).manifest
    for command in (["generate", folder], ["run", manifest]):
        refused(*command, naming=["embed_tokens.weight has the shape [257, 32]", "[257, 262144]"])


def test_generate_refuses_weights_that_do_not_fit(tmp_path):
    """Its base is random, so there is no file to hold the config against."""
    model = write_json(tmp_path / "config.json", TINY_LLAMA)
    adapter = tuning(tmp_path, model, "prompt", run__tokenizer="bytes", run__steps=1).run().folder
    write_json(model, TINY_LLAMA | VAST)
    refused("generate", adapter, "--device", "cpu", naming=["weights need", "TiB of memory, and this machine has"])


def test_offload_auto_plans_for_the_most_layers(tmp_path):
    """Trying its 8,196 rungs one by one took many minutes."""
    model = write_json(tmp_path / "config.json", TINY_LLAMA | {"num_hidden_layers": 4096})
    run = Run(tmp_path, run__model=model, trainer__offload="auto", trainer__recompute="true", loader__micro_batch=1)
    plan = run.check("trainer.device_memory=100M")
    assert plan["offload"] == "all" and 0 <= plan["spare_bytes"] < 4 * 4 * plan["parameters"] / 4096


def test_pixels_beyond_a_floats_range(tmp_path):
    run = resnet_run(tmp_path)
    write_json(tmp_path / "resnet/preprocessor_config.json", {"image_std": 1e-300})
    refused("check", run.manifest, naming=["preprocessor_config.json:2: image_std", "float's range"])
