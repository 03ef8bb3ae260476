"""Run folders as earlier releases wrote them, one for each format version. Never write them again with a later build.

Each has its manifest and inputs, a run that finished at step 4, and that release's first ten steps in unbroken.json.
format-2 was written by two hosts with ZeRO-3 across them and tensor parallelism. `derived` has a LoRA run on format-1's
final/, a branch of format-1 and three ResNets' runs, each with the losses of that release's next steps.

Those in tests/stopped left their rate, length, batch and outer step to that release, and were stopped halfway.
resumed.json has the steps with which it went on.
"""

import json
import shutil

import pytest

from harness import ROOT, Run, gradpipe, read_safetensors, refused
from resnets import write_classes

FORMATS = sorted((ROOT / "tests/released").glob("format-*"))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def run(request, tmp_path, monkeypatch):
    released = Run(tmp_path)
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return released


def test_todays_format_is_among_them(tmp_path):
    def version(folder):
        return json.loads(next(folder.glob("run/checkpoints/*/index.json")).read_text())["version"]

    Run(tmp_path).run()
    assert version(tmp_path) in map(version, FORMATS)


@pytest.mark.parametrize("layout", [[], ["trainer.replicas=2", "trainer.zero=3"]])
def test_it_resumes_and_follows_that_release(run, tmp_path, layout):
    before = run.records()
    assert run.run().records() == before  # it is finished
    run.run("run.steps=10", *layout)
    assert run.records("step")[:4] == [record for record in before if record["event"] == "step"]
    for field in ("step", "loss", "grad_norm"):
        unbroken = [step[field] for step in json.loads((tmp_path / "unbroken.json").read_text())]
        assert run.series(field) == pytest.approx(unbroken, rel=1e-5)


@pytest.mark.parametrize("manifest", ["run.pipe", "run/run.pipe"])
def test_a_run_on_the_removed_onednn_kernels_resumes_on_ours(tmp_path, monkeypatch, manifest):
    run = Run(tmp_path)
    shutil.copytree(ROOT / "tests/released/format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    advice = ["trainer.kernels", "the onednn kernels were removed; delete this key"]
    refused("check", manifest, "trainer.kernels=onednn", naming=advice)
    shutil.copy("run/run.pipe", "mine.pipe")
    refused("check", "mine.pipe", naming=["mine.pipe:33", *advice])
    assert "was trained with the onednn kernels" in gradpipe("run", manifest, "run.steps=6").stderr
    assert run.records("start")[-1]["kernels"] in ("avx512", "avx2", "sse2")
    unbroken = [step["loss"] for step in json.loads((tmp_path / "unbroken.json").read_text())]
    assert run.series("loss") == pytest.approx(unbroken[:6], rel=1e-5)
    assert "onednn" not in gradpipe("check", manifest, "run.steps=8").stderr


def test_only_what_was_edited_in_its_final_is_kept(run):
    (run.folder / "final/generation_config.json").write_text("{}")
    assert "your changes to generation_config.json in" in gradpipe("export", "run", "out").stderr
    run.run("run.steps=6", "checkpointer.every=1", "checkpointer.keep=1")
    assert [path.name for path in run.folder.glob("kept/final/*")] == ["generation_config.json"]


def test_the_commands_read_it(run, tmp_path):
    assert (run.status()["state"], run.status()["step"]) == ("finished", 4)
    assert "step 4/4" in gradpipe("tail", "run").stdout
    assert "finished" in gradpipe("top", "run").stdout
    gradpipe("report", "run")
    assert "<svg" in (run.folder / "report.html").read_text()
    loss = json.loads(gradpipe("eval", "run", "--json").stdout)["loss"]
    assert loss == pytest.approx(run.records("eval")[-1]["loss"], rel=1e-5)
    gradpipe("export", "run", "out")
    assert read_safetensors(tmp_path / "out/model.safetensors") == run.weights()


@pytest.mark.parametrize("name", ["one-epoch", "diloco"])
def test_a_stopped_run_keeps_the_defaults_that_it_began_with(tmp_path, monkeypatch, name):
    run = Run(tmp_path)
    shutil.copytree(ROOT / "tests/stopped" / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    resumed = json.loads((tmp_path / "resumed.json").read_text())
    assert 0 < len(run.series("step")) < len(resumed) - 2
    run.run()
    for field in resumed[0]:
        assert run.series(field) == pytest.approx([step[field] for step in resumed], rel=1e-5)
    assert [record["step"] for record in run.records("eval")] == [0, len(resumed)]
    assert "already finished" in run.run().output.stdout


def test_one_that_was_killed_before_it_saved_keeps_them_too(tmp_path, monkeypatch):
    run = Run(tmp_path)
    shutil.copytree(ROOT / "tests/stopped/one-epoch", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(run.folder / "checkpoints")
    shorter = {**json.loads((tmp_path / "config.json").read_text()), "max_position_embeddings": 8}
    (tmp_path / "shorter.json").write_text(json.dumps(shorter))
    assert run.check("run.model=shorter.json")["longest_row"] == 4  # its seq_len of 64 would be refused
    resumed = json.loads((tmp_path / "resumed.json").read_text())
    assert run.run().series("loss") == pytest.approx([step["loss"] for step in resumed], rel=1e-5)


@pytest.fixture
def derived(tmp_path, monkeypatch):
    for name in ("format-1", "derived"):
        shutil.copytree(ROOT / "tests/released" / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos")
    return json.loads((tmp_path / "losses.json").read_text())


def last_losses(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if record["event"] == "step"][-2:]


@pytest.mark.parametrize("name", ["lora", "branch"])
def test_what_began_from_another_run_resumes_and_is_pinned_from_then_on(derived, tmp_path, name):
    gradpipe("run", f"{name}/run.pipe", "run.steps=7")
    shutil.rmtree("run")
    gradpipe("run", f"{name}/run.pipe", "run.steps=8")
    assert last_losses(tmp_path / name) == pytest.approx(derived[name], rel=1e-5)


def test_a_key_that_its_release_lacked_cannot_change_its_weights(derived):
    longer = ["check", "lora/run.pipe", "run.steps=7"]
    for key in ("trainer.quantize=nf4", "trainer.alpha_pattern=q_proj:64", "trainer.dora=true", "run.add_tokens=a"):
        refused(*longer, key, naming=["cannot resume", f"`{key.partition('=')[0]}=`"])
    gradpipe(*longer, "trainer.quantize=none", "trainer.dora=false")


def test_an_adapter_without_its_bases_hash_loads(derived):
    loss = json.loads(gradpipe("eval", "run/final", "trainer.adapter=lora", "loader.valid=notes.txt", "--json").stdout)
    assert loss != json.loads(gradpipe("eval", "run/final", "loader.valid=notes.txt", "--json").stdout)


def test_a_resnet_keeps_the_groups_that_its_manifest_states(derived, tmp_path):
    longer = ["resnet/run.pipe", "run.steps=8"]
    refused("run", *longer, "loader.micro_batch=2", naming=["loader.micro_batch=3", "trainer.replicas=1"])
    gradpipe("run", *longer)
    assert last_losses(tmp_path / "resnet") == pytest.approx(derived["resnet"], rel=1e-4)


@pytest.mark.parametrize("name", ["deit", "poolformer"])
def test_a_resnet_and_its_branch_keep_their_pixels(derived, tmp_path, name):
    """Today DeiT's class has other defaults, and PoolFormer's is refused."""
    manifest = f"{name}/run.pipe"
    assert "already finished" in gradpipe("run", manifest).stdout
    gradpipe("run", manifest, "run.dir=fork", f"run.from={name}", "run.steps=4")
    for steps in (3, 4):
        gradpipe("run", manifest, f"run.steps={steps}")
    assert last_losses(tmp_path / name) == last_losses(tmp_path / "fork") == pytest.approx(derived[name], rel=1e-5)


def logits(model):
    return json.loads(gradpipe("predict", model, "photos/a/0.png", "--json").stdout)["logits"]


def test_what_is_shown_or_exported_of_a_resnet_has_its_pixels(derived, tmp_path):
    name = "poolformer"
    manifest, trained = f"{name}/run.pipe", logits(name)
    gradpipe("export", name, "out")
    assert logits("out") == trained

    def rows(*overrides):
        return gradpipe("data", manifest, "--json", "--rows=1", *overrides).stdout

    assert rows() == rows("run.model=out") == rows("run.dir=fork", f"run.from={name}")
    assert rows() != rows("run.model=resnet.json")

    shutil.rmtree(tmp_path / name / "final")  # as if it had been killed as it finished
    gradpipe("run", manifest)
    assert logits(f"{name}/final") == trained


def test_a_resnets_final_keeps_its_pixels_while_the_run_goes_on(derived, tmp_path):
    trained = logits("deit/final")
    gradpipe("run", "deit/run.pipe", "run.steps=1000000", "--detach")
    gradpipe("ctl", "deit", "stop")
    assert "files" in json.loads((tmp_path / "deit/final/gradpipe.json").read_text())  # as a later release's has
    assert logits("deit/final") == trained
