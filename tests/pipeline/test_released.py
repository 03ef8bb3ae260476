"""Run folders as earlier releases wrote them, one for each format version. Never write them again with a later build.

Each has its manifest and inputs, a run that finished at step 4, and that release's first ten steps in unbroken.json.
format-2 was written by two hosts with ZeRO-3 across them and tensor parallelism.

Those in tests/stopped left their rate, length, batch and outer step to that release's defaults, and were stopped halfway.
resumed.json has the steps with which it went on.
"""

import json
import shutil

import pytest

from harness import ROOT, Run, gradpipe, read_safetensors

FORMATS = sorted((ROOT / "tests/released").iterdir())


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
