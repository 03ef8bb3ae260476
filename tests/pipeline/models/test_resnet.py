"""ResNets through the whole pipeline. tests/parity/test_resnet.py checks their numbers."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest

from group import ENDLESS, Group, assert_stopped_as_undisturbed
from harness import ROOT, Run, gradpipe, read_safetensors, refused, wait_until, write_json
from resnets import BASIC, BOTTLENECK, resnet_run, write_classes

FASHION = Path("/usr/share/datasets/fashion-mnist")
SAVING = {"checkpointer__every": 1, "checkpointer__keep": "all"}


def running_statistics(run, step):
    tensors = read_safetensors(run.checkpoint(step) / "model.safetensors")
    return {name: values for name, (_, values) in tensors.items() if "running_" in name or "num_batches" in name}


def safetensors_bytes(path):
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    return {name: raw[start:][slice(*each["data_offsets"])] for name, each in header.items() if "data_offsets" in each}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    base = tmp_path_factory.mktemp("trained")
    return resnet_run(base, run__steps=40, loader__valid=write_classes(base / "others", contrast=63)).run()


def test_it_learns_and_eval_and_predict_agree(trained):
    last, photos, final = trained.records("eval")[-1], trained.folder.parent / "others", trained.folder / "final"
    assert last["accuracy"] == last["top5_accuracy"] == 1 and last["loss"] < trained.records("eval")[0]["loss"] / 2
    assert trained.records("step")[-1]["images_per_second"] > 0
    names = {"README.md", "config.json", "gradpipe.json", "model.safetensors", "preprocessor_config.json"}
    assert {path.name for path in final.iterdir()} == names
    report = json.loads(gradpipe("eval", final, f"loader.valid={photos}", "--json").stdout)
    assert (report["loss"], report["top5_accuracy"]) == pytest.approx((last["loss"], 1), rel=1e-5)

    files = [photos / "c/0.png", photos / "a/1.png"]
    lines = gradpipe("predict", trained.folder, *files, "--top", 2).stdout.splitlines()
    assert [line.split()[:2] for line in lines[::2]] == [[f"{files[0]}:", "c"], [f"{files[1]}:", "a"]]
    every = gradpipe("predict", final, files[0], "--top", 10**15).stdout.splitlines()
    assert sorted(line.split()[-2] for line in every) == list("abc")
    answer = json.loads(gradpipe("predict", final, "--json", input=f"{files[0]}\n").stdout)
    assert (answer["file"], answer["label"]) == (str(files[0]), "c")
    likeliest = sorted(answer["probabilities"].values(), reverse=True)[:2]
    assert [float(line.split()[-1]) for line in lines[:2]] == pytest.approx(likeliest, abs=1e-4)


def test_the_views_speak_of_images(trained):
    assert "images/s" in trained.output.stdout and "top-5 100.0%" in trained.output.stdout
    gradpipe("report", trained.folder)
    report = (trained.folder / "report.html").read_text().replace("chunk_tokens", "")  # a key, among the settings
    assert "images a second" in report and "top-5" in report and "tokens" not in report + trained.output.stdout
    charted = b"".join(path.read_bytes() for path in (trained.folder / "tensorboard").iterdir())
    assert b"valid/top5_accuracy" in charted and b"speed/images_per_second" in charted


def test_the_shipped_manifest_validates_keeps_the_best_and_tests_at_the_end(tmp_path):
    """The images are all alike, so there is nothing to learn but the training rows' noise."""
    photos = write_classes(tmp_path / "photos", each=20, side=8, contrast=0)
    (photos / ".DS_Store").write_text("stray")
    (photos / "b/cut.png").write_bytes((photos / "b/0.png").read_bytes()[:60])
    run = resnet_run(tmp_path)
    run.manifest = ROOT / "pipelines/resnet50.pipe"
    keys = [f"run.dir={run.folder}", f"run.model={tmp_path}/resnet/config.json", f"loader.data={photos}"]
    refused("check", run.manifest, *keys, naming=["b/cut.png", "cut short"])
    keys += ["loader.on_bad_record=skip", "loader.image_size=8", "loader.batch=20", "run.epochs=20", "trainer.lr=0.02"]
    run.run(*keys, "checkpointer.keep=1")
    assert [Path(each["file"]).name for each in run.records("bad_record")] == ["cut.png"]
    assert run.series("rows") == [20, 20, 11] * 20 and run.records("start")[0]["zero"] == 3
    *valid, test, of_best = run.records("eval")
    assert [(each["split"], each["step"], each["rows"]) for each in valid] == [("valid", 3 * n, 6) for n in range(21)]
    assert (test["split"], test["step"], test["rows"]) == ("test", 60, 3)

    best = min(valid[1:], key=lambda each: each["loss"])
    assert run.checkpoints() == [best["step"], 60] and (of_best["best_step"], of_best["rows"]) == (best["step"], 3)
    gradpipe("export", run.folder, tmp_path / "best", "--step", "best")
    assert (tmp_path / "best/preprocessor_config.json").exists()
    exported, saved = (
        safetensors_bytes(each / "model.safetensors") for each in (tmp_path / "best", run.checkpoint(best["step"]))
    )
    assert all(exported[name] == saved[name] for name in saved if "num_batches" not in name)


def test_other_classes_get_a_new_head(tmp_path, trained):
    final, other = trained.folder / "final", write_classes(tmp_path / "other", "wxyz")
    same = resnet_run(tmp_path, "same", run__model=final, run__steps=1).run()
    assert not same.records("warning") and same.series("accuracy") == [1]
    run = resnet_run(tmp_path, run__model=final, run__steps=1, loader__data=other, **SAVING).run()
    assert ["new head" in each["message"] for each in run.records("warning")] == [True]
    assert list(json.loads((run.folder / "final/config.json").read_text())["id2label"].values()) == list("wxyz")
    assert {values[0] for name, values in running_statistics(run, 1).items() if "num_batches" in name} == {41}
    branch = resnet_run(tmp_path, "branch", run__model=None, run__from=run.folder)
    assert "run.from: was trained on other classes" in gradpipe("check", branch.manifest, code=2).stderr


def test_known_classes_keep_their_rows_and_eval_refuses_unknown_folders(tmp_path, trained):
    final, other = trained.folder / "final", write_classes(tmp_path / "other", ["0new", "a", "c"])
    settings = {"loader__data": other, "trainer__lr": 1e-30, "trainer__replicas": 2, "trainer__zero": 3, **SAVING}
    run = resnet_run(tmp_path, run__model=final, run__steps=1, **settings).run()
    before, after = (safetensors_bytes(each / "model.safetensors") for each in (final, run.folder / "final"))
    for name in ("classifier.1.weight", "classifier.1.bias"):
        row = len(before[name]) // 3
        assert after[name][row:] == before[name][:row] + before[name][2 * row :]
        assert after[name][:row] not in before[name]
    renamed = f"loader.valid={write_classes(tmp_path / 'renamed', 'zyx')}"
    refused("eval", final, renamed, naming=["none of the 3 classes: a, b, c"])
    assert json.loads(gradpipe("eval", final, renamed, "loader.classes=z,y,x", "--json").stdout)["accuracy"] == 1


def test_no_layout_changes_the_bits_and_a_resumed_run_ends_the_same(tmp_path):
    settings = {"config": BOTTLENECK, "trainer__replicas": 2, "trainer__schedule": "constant", "trainer__clip": 0}
    settings |= {"loader__micro_batch": 3, "loader__augment": "crop_flip", "trainer__warmup": 0, **SAVING}
    plain = resnet_run(tmp_path, "plain", **settings).run()
    run = resnet_run(tmp_path, **settings)
    for steps, layout in enumerate(
        [["zero=3", "recompute=true", "offload_inputs=2"], ["offload=all"], ["zero=1", "threads=2"], []], 1
    ):
        run.run(f"run.steps={steps}", *(f"trainer.{each}" for each in layout))
    assert run.weights_hash() == plain.weights_hash()
    assert running_statistics(run, 4) == running_statistics(plain, 4) != running_statistics(plain, 3)


def trains_again(run, restarts):
    events = [record["event"] for record in run.records()]
    return events.count("restart") == restarts and events[::-1][: events[::-1].index("restart")].count("step") > 8


def test_a_killed_loader_averager_or_trainer_changes_nothing(tmp_path):
    settings = ENDLESS | {"trainer__replicas": 2, "loader__augment": "imagenet"}
    run = resnet_run(tmp_path, **settings).start().wait_for_step(7)
    for count, victim in enumerate(["loader", "averager", "trainer.1"], 1):
        os.kill(run.pids()[victim], signal.SIGKILL)
        wait_until(partial(trains_again, run, count), f"steps after the end of {victim}")
    run.process.send_signal(signal.SIGTERM)
    run.end(75)
    assert [each["rollback"] for each in run.records("restart")] == [False, False, True]
    assert_stopped_as_undisturbed(run, resnet_run(tmp_path, "unbroken", **settings))


@pytest.mark.parametrize(("hosts", "layout"), [(2, ["replicas=2", "zero=3"]), (3, ["replicas=1"])])
def test_hosts_pool_their_running_statistics_as_replicas_do(tmp_path, hosts, layout):
    """The shares are uneven, and in the second step some are empty. Each host evaluates its share of the rows."""
    others = write_classes(tmp_path / "others", contrast=63)
    settings = {"loader__batch": 10, "loader__valid": others, "run__steps": 3, **SAVING}
    settings |= {"trainer__optimizer": "sgd", "loader__data": write_classes(tmp_path / "photos")}
    group = resnet_run(tmp_path, "group", kind=Group, hosts=hosts, **settings).run(
        *(f"trainer.{each}" for each in layout)
    )
    single = resnet_run(tmp_path, trainer__replicas=hosts * int(layout[0][-1]), **settings).run()
    for name, values in running_statistics(single, 3).items():
        assert running_statistics(group, 3)[name] == pytest.approx(values, rel=1e-4, abs=1e-6)
    assert group.records("eval")[-1]["loss"] == pytest.approx(single.records("eval")[-1]["loss"], rel=1e-5)


@pytest.mark.parametrize("victim", ["trainer.0", pytest.param("averager", marks=pytest.mark.long)])
def test_a_kill_on_another_host_changes_nothing(tmp_path, victim):
    """Host 0's statistics are the ones saved, so this fails unless host 1 had the very same."""
    group = resnet_run(tmp_path, "group", kind=Group, **ENDLESS).start().wait_for_generation(0)
    os.kill(group.pid(1, victim), signal.SIGKILL)
    group.wait_for_generation(1).hosts[0].send_signal(signal.SIGTERM)
    group.end(75)
    assert_stopped_as_undisturbed(group, resnet_run(tmp_path, "unbroken", kind=Group, **ENDLESS))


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


@pytest.mark.parametrize("layout", [[], ["trainer.recompute=true", "trainer.kernels=sse2"]])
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


def test_text_and_images_are_not_mixed_up(trained):
    refused("generate", trained.folder, naming=["images", "predict"])
    refused("predict", trained.folder, "--text", "a cat", naming=["images", "not text"])
    refused("predict", trained.folder, trained.manifest, naming=[trained.manifest])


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


@pytest.mark.parametrize(
    ("kind", "depths", "parameters"),
    [("basic", [3, 4, 6, 3], 21_797_672), ("bottleneck", [3, 8, 36, 3], 60_192_808)],
    ids=["34", "152"],
)
def test_deeper_configs_have_torchvisions_sizes(tmp_path, kind, depths, parameters):
    widths = [(64 if kind == "basic" else 256) << stage for stage in range(4)]
    config = {"model_type": "resnet", "layer_type": kind, "depths": depths, "hidden_sizes": widths}
    run = resnet_run(tmp_path, config=config, loader__data="synthetic", loader__classes=1000)
    assert run.check()["parameters"] == parameters


@pytest.mark.parametrize(("name", "split"), [("resnet50", []), ("fashion-mnist", ["classes=", "test=others"])])
def test_the_shipped_manifests_run(tmp_path, name, split):
    write_classes(tmp_path / "photos", each=20)
    write_classes(tmp_path / "others", contrast=63)
    loader = [f"loader.{each}" for each in ("data=photos", "image_size=16", *split)]
    model = write_json(tmp_path / "config.json", BOTTLENECK)
    gradpipe("run", name, "run.dir=run", f"run.model={model}", "run.steps=2", *loader, cwd=tmp_path)
    assert (Run(tmp_path).series("step"), Run(tmp_path).records("eval")[-1]["split"]) == ([1, 2], "test")


@pytest.mark.long
@pytest.mark.skipif(not FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_fashion_mnist_is_learned(tmp_path):
    run = Run(tmp_path)
    run.manifest = ROOT / "pipelines/fashion-mnist.pipe"
    (test,) = run.run(f"run.dir={run.folder}").records("eval")
    assert (test["split"], test["rows"]) == ("test", 10_000) and test["accuracy"] >= 0.905
