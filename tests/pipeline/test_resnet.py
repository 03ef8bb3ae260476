"""ResNets through the whole pipeline. tests/parity/test_resnet.py checks their numbers."""

import json
import os
import signal
from pathlib import Path

import pytest

from harness import ROOT, Run, assert_same_run, gradpipe, read_safetensors, refused, write_json
from resnets import BASIC, BOTTLENECK, resnet_run, write_classes

FASHION = Path("/usr/share/datasets/fashion-mnist")
SAVING = {"checkpointer__every": 1, "checkpointer__keep": "all"}


def running_statistics(run, step):
    tensors = read_safetensors(run.checkpoint(step) / "model.safetensors")
    return {name: values for name, (_, values) in tensors.items() if "running_" in name or "num_batches" in name}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    base = tmp_path_factory.mktemp("trained")
    return resnet_run(base, run__steps=40, loader__valid=base / "photos").run()


def test_it_learns_and_eval_and_predict_agree(trained):
    last, photos, final = trained.records("eval")[-1], trained.folder.parent / "photos", trained.folder / "final"
    assert last["accuracy"] == last["top5_accuracy"] == 1 and last["loss"] < trained.records("eval")[0]["loss"] / 2
    assert trained.records("step")[-1]["images_per_second"] > 0
    names = {"config.json", "gradpipe.json", "model.safetensors", "preprocessor_config.json"}
    assert {path.name for path in final.iterdir()} == names
    report = json.loads(gradpipe("eval", final, f"loader.valid={photos}", "--json").stdout)
    assert (report["loss"], report["top5_accuracy"]) == pytest.approx((last["loss"], 1), rel=1e-5)

    files = [photos / "c/0.png", photos / "a/1.png"]
    lines = gradpipe("predict", trained.folder, *files, "--top", 2).stdout.splitlines()
    assert [line.split()[:2] for line in lines[::2]] == [[f"{files[0]}:", "c"], [f"{files[1]}:", "a"]]
    answer = json.loads(gradpipe("predict", final, "--json", input=f"{files[0]}\n").stdout)
    assert (answer["file"], answer["label"]) == (str(files[0]), "c")
    likeliest = sorted(answer["probabilities"].values(), reverse=True)[:2]
    assert [float(line.split()[-1]) for line in lines[:2]] == pytest.approx(likeliest, abs=1e-4)


def test_other_classes_get_a_new_head(tmp_path, trained):
    final, other = trained.folder / "final", write_classes(tmp_path / "other", "wxyz")
    same = resnet_run(tmp_path, "same", run__model=final, run__steps=1).run()
    assert not same.records("warning") and same.series("accuracy") == [1]
    run = resnet_run(tmp_path, run__model=final, run__steps=1, loader__data=other, **SAVING).run()
    assert ["new head" in each["message"] for each in run.records("warning")] == [True]
    assert list(json.loads((run.folder / "final/config.json").read_text())["id2label"].values()) == list("wxyz")
    assert {values[0] for name, values in running_statistics(run, 1).items() if "num_batches" in name} == {41}
    branch = resnet_run(tmp_path, "branch", run__model=None, run__from=run.folder)
    refused("check", branch.manifest, naming=["run.from", "other classes"])


def test_no_layout_changes_the_bits_and_a_resumed_run_ends_the_same(tmp_path):
    settings = {"config": BOTTLENECK, "trainer__replicas": 2, "trainer__schedule": "constant", "trainer__clip": 0}
    settings |= {"loader__micro_batch": 3, "loader__augment": "crop_flip", "trainer__warmup": 0, **SAVING}
    plain = resnet_run(tmp_path, "plain", **settings).run()
    run = resnet_run(tmp_path, **settings)
    for steps, layout in enumerate([["zero=3", "recompute=true"], ["offload=all"], ["zero=1", "threads=2"], []], 1):
        run.run(f"run.steps={steps}", *(f"trainer.{each}" for each in layout))
    assert run.weights_hash() == plain.weights_hash()
    assert running_statistics(run, 4) == running_statistics(plain, 4) != running_statistics(plain, 3)


def test_a_killed_averager_or_trainer_changes_nothing(tmp_path):
    settings = {"run__steps": 600, "trainer__replicas": 2, "checkpointer__every": 100}
    run = resnet_run(tmp_path, **settings).start()
    for step, victim in ((20, "averager"), (120, "trainer.1")):
        os.kill(run.wait_for_step(step).pids()[victim], signal.SIGKILL)
    run.end(0)
    assert [each["rollback"] for each in run.records("restart")] == [False, True]
    assert_same_run(run, resnet_run(tmp_path, "unbroken", **settings).run())


def test_a_skipped_step_leaves_the_running_statistics(tmp_path):
    run = resnet_run(tmp_path, run__steps=2, trainer__precision="fp16", trainer__loss_scale=2**30, **SAVING).run()
    assert len(run.records("skip")) == 2
    for name, values in running_statistics(run, 2).items():
        assert set(values) == {1 if name.endswith("var") else 0}


def test_a_replica_without_rows_has_no_say_in_the_running_statistics(tmp_path):
    settings = {"loader__data": write_classes(tmp_path / "one", "a", 1), "loader__classes": "a,b", "run__steps": 1}
    alone = resnet_run(tmp_path, "alone", **settings, **SAVING).run()
    paired = resnet_run(tmp_path, "paired", trainer__replicas=2, **settings, **SAVING).run()
    assert running_statistics(paired, 1) == running_statistics(alone, 1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_follow_fp32(tmp_path, precision):
    settings = {"trainer__optimizer": "sgd", "trainer__weight_decay": 0, "trainer__loss_scale": 256}
    exact = resnet_run(tmp_path, "exact", **settings).run().series("loss")
    rounded = resnet_run(tmp_path, trainer__precision=precision, **settings).run().series("loss")
    assert rounded == pytest.approx(exact, rel=0.02) and rounded != exact


@pytest.mark.parametrize("layout", [[], ["trainer.recompute=true", "trainer.kernels=onednn"]])
def test_the_plan_is_what_a_run_takes(tmp_path, layout):
    run = resnet_run(tmp_path, loader__batch=5)
    assert set(run.run(*layout).series("device_bytes")) == {run.check(*layout)["device_bytes"]}


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.tune=lora", ["trainer.tune", "lora", "resnet"]),
        ("trainer.tune=prompt", ["trainer.tune", "prompt", "resnet"]),
        ("trainer.tensor_parallel=2", ["trainer.tensor_parallel", "resnet"]),
        ("trainer.device_memory=100K", ["trainer.device_memory", "6 images"]),
    ],
)
def test_what_a_resnet_cannot_do_is_refused(tmp_path, override, words):
    refused("check", resnet_run(tmp_path).manifest, override, naming=words)


def test_text_and_images_are_not_mixed_up(tmp_path, trained):
    refused("generate", trained.folder, naming=["images", "predict"])
    refused("predict", trained.folder, "--text", "a cat", naming=["images", "not text"])
    refused("predict", trained.folder, trained.manifest, naming=[trained.manifest])
    refused("check", Run(tmp_path).manifest, "trainer.label_smoothing=0.1", naming=["trainer.label_smoothing", "llama"])


@pytest.mark.parametrize(
    ("key", "value"),
    [("layer_type", "wide"), ("hidden_act", "gelu"), ("num_channels", 4), ("depths", [1]), ("hidden_sizes", [8, 0])],
)
def test_a_bad_config_is_named(tmp_path, key, value):
    refused("check", resnet_run(tmp_path, config=BASIC | {key: value}).manifest, naming=["config.json:", key])


def test_a_bad_preprocessor_file_is_named(tmp_path):
    write_json(tmp_path / "resnet/preprocessor_config.json", {"image_std": [1, 0, 1]})
    refused("check", resnet_run(tmp_path).manifest, naming=["preprocessor_config.json:2", "image_std"])


@pytest.mark.parametrize(("depth", "parameters"), [(18, 11_689_512), (50, 25_557_032)])
def test_the_shipped_configs_have_torchvisions_sizes(tmp_path, depth, parameters):
    overrides = [f"run.model=share:models/resnet-{depth}/config.json", f"run.dir={tmp_path}/run"]
    overrides += [f"loader.data={write_classes(tmp_path / 'photos', each=20, side=4)}"]
    overrides += ["loader.classes=" + ",".join([*"abc", *(f"class {number}" for number in range(997))])]
    assert json.loads(gradpipe("check", "resnet50", *overrides, "--json").stdout)["parameters"] == parameters


@pytest.mark.long
@pytest.mark.skipif(not FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_fashion_mnist_is_learned(tmp_path):
    run = Run(tmp_path)
    run.manifest = ROOT / "pipelines/fashion-mnist.pipe"
    (test,) = run.run(f"run.dir={run.folder}").records("eval")
    assert (test["split"], test["rows"]) == ("test", 10_000) and test["accuracy"] >= 0.905
