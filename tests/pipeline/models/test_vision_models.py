"""ViT under each layout, and what is refused of it and of timm's folders. tests/parity holds the plain runs."""

import json

import pytest

from cases import TOLERANCE
from harness import assert_same_run, refused, write_json
from peers import PATIENT, SWARM, Swarm
from resnets import resnet_run, write_classes
from servers import make_key, new_endpoint
from vision_models import ODD_VIT, TIMM_BASIC, TRANSFORM, VIT, vit_run

DROPPING = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
LORA = {"trainer__tune": "lora", "trainer__lr": 0.3}
ALL_AT_ONCE = "replicas=2 zero=3 offload=all recompute=true tensor_parallel=2 chunk_tokens=7 offload_inputs=9"


def try_layouts(tmp_path, config, layouts, tolerance=TOLERANCE, **settings):
    plain = vit_run(tmp_path, "plain", config, **settings).run()
    assert max(plain.series("device_bytes")) == pytest.approx(plain.check()["device_bytes"], rel=0.01)
    for number, layout in enumerate(layouts):
        run = vit_run(tmp_path, f"run{number}", config, loader__micro_batch=2, **settings)
        run.run(*(f"trainer.{key}" for key in layout.split()))
        for field in ("loss", "grad_norm"):
            assert run.series(field) == pytest.approx(plain.series(field), rel=tolerance), layout


def test_all_layouts_at_once_and_the_plan(tmp_path):
    try_layouts(tmp_path, VIT | DROPPING, [ALL_AT_ONCE])


@pytest.mark.long
@pytest.mark.parametrize("tuning", [{}, LORA], ids=["full", "lora"])
def test_each_layout(tmp_path, tuning):
    layouts = ["tensor_parallel=2", "replicas=3 zero=2", "offload=optimizer", "recompute=true", ALL_AT_ONCE]
    try_layouts(tmp_path, ODD_VIT | DROPPING, layouts, **tuning)


@pytest.mark.long
def test_16_bits_follow_the_fp32_curve(tmp_path):
    try_layouts(tmp_path, VIT, ["precision=bf16", "precision=fp16 loss_scale=128"], 0.02)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings", [{}, LORA, {"config": TIMM_BASIC, "loader__image_size": 24}], ids=["full", "lora", "timm"]
)
def test_a_longer_run_on_other_threads_changes_no_bit(tmp_path, settings):
    settings = {"config": VIT | DROPPING, "trainer__schedule": "constant", **settings}
    run, unbroken = (vit_run(tmp_path, name, **settings) for name in ("run", "unbroken"))
    assert_same_run(run.run().run("run.steps=5", "trainer.threads=3"), unbroken.run("run.steps=5"))


@pytest.mark.parametrize("names_model", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_branch_of_a_timm_run_keeps_its_image_size(tmp_path, names_model):
    parent = resnet_run(tmp_path, "parent", TIMM_BASIC, loader__image_size=24, run__steps=1).run()
    unset = {"loader__image_size": None} | ({} if names_model else {"run__model": None})
    branch = resnet_run(tmp_path, "branch", TIMM_BASIC, run__from=parent.folder, run__steps=2, **unset).run()
    assert json.loads((branch.folder / "final/config.json").read_text())["pretrained_cfg"]["input_size"] == [3, 24, 24]


@pytest.mark.long
def test_the_peers_of_a_swarm_agree(tmp_path):
    images = {"run__tokenizer": None, "loader__seq_len": None, "loader__data": write_classes(tmp_path / "photos")}
    settings = SWARM | PATIENT | images | {"run__model": write_json(tmp_path / "vit/config.json", VIT), "run__steps": 3}
    peers = Swarm(tmp_path, **settings).run({}, {"trainer__kernels": "sse2"})
    assert peers[0].series("peers") == [2] * 3 and len(set(peers[0].series("weights_hash"))) == 3


def test_what_a_vit_cannot_do_is_refused(tmp_path):
    run, remote = vit_run(tmp_path), [f"run.key={make_key(tmp_path / 'key')}", f"trainer.remote={new_endpoint()}"]
    refused("check", run.manifest, "loader.image_size=20", naming=["loader.image_size", "must be 16"])
    refused("check", run.manifest, "trainer.tune=prompt", naming=["trainer.tune", "LoRA"])
    refused("check", run.manifest, *remote, naming=["trainer.remote", "vit"])
    write_json(tmp_path / "resnet/preprocessor_config.json", {"size": 20})
    refused("check", run.manifest, naming=["preprocessor_config.json", "image_size is 16"])


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (VIT | {"image_size": [16, 20]}, ["image_size", "square"]),
        (VIT | {"patch_size": 17}, ["patch_size"]),
        (VIT | {"hidden_act": "quick_gelu"}, ["hidden_act", "quick_gelu"]),
        (TIMM_BASIC | {"architecture": "resnet50d"}, ["architecture", "resnet50d", "resnet18"]),
        (TIMM_BASIC | {"model_args": {"drop_path_rate": 0.1}}, ["model_args", "drop_path_rate"]),
        (TIMM_BASIC | {"label_names": ["one", "two"]}, ["label_names", "7 classes"]),
        (TIMM_BASIC | {"pretrained_cfg": TRANSFORM | {"crop_mode": "border"}}, ["crop_mode", "squash"]),
        (TIMM_BASIC | {"pretrained_cfg": TRANSFORM | {"input_size": [3, 16, 20]}}, ["input_size"]),
        (TIMM_BASIC | {"pretrained_cfg": TRANSFORM | {"std": [1, 0, 1]}}, ["std", "above 0"]),
    ],
)
def test_a_config_that_is_not_built_is_refused(tmp_path, config, words):
    refused("check", resnet_run(tmp_path, config=config).manifest, naming=words)
