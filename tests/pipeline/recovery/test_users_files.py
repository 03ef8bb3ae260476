"""gradpipe destroys only what it wrote, and passes on only what it was asked to."""

import json
import os
import shutil
import subprocess

import pytest

from harness import GRADPIPE, TINY_LLAMA, Run, gradpipe, refused, write_json, write_records


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def texts(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    model = {**TINY_LLAMA, "_name_or_path": "/home/somebody/llama"}
    base = tmp_path_factory.mktemp("finished")
    return Run(base, run__model=write_json(base / "config.json", model), checkpointer__every=2).run()


@pytest.fixture
def run(finished, tmp_path):
    copy = Run(tmp_path, run__model=None)
    shutil.copytree(finished.folder, copy.folder)
    return copy


def test_a_longer_run_keeps_every_file_of_the_users(run, tmp_path):
    final = run.folder / "final"
    added = [put(final / name) for name in ("README.md", "model.gguf", ".git/HEAD")]
    added += [put(run.folder / name) for name in ("metrics.jsonl.tmp", "rejected/step-000008/notes.txt")]
    gradpipe("export", run.folder, final / "half", "--dtype", "bf16")
    settings = (final / "generation_config.json").read_text().replace("256", "255")  # of the same size
    put(final / "generation_config.json", settings)
    for name in ("checkpoints/step-000004/scores/a.json", "peers.json", "report.html", "checkpoints/step-000008/x"):
        put(run.folder / name)
    manifest = (run.folder / "run.pipe").read_text() + "# the good one\n"
    put(run.folder / "run.pipe", manifest)
    run.checkpoint(2).symlink_to(run.checkpoint(2).rename(tmp_path / "archived"))
    final.chmod(0o700)
    (final / "model.safetensors").chmod(0o600)
    (run.folder / "metrics.jsonl").chmod(0o600)
    with open(run.folder / "metrics.jsonl", "a") as metrics:
        metrics.write("{torn")  # so that it is written anew

    run.run("run.steps=8", "checkpointer.keep=1")
    gradpipe("report", run.folder)
    assert json.loads((final / "gradpipe.json").read_text())["step"] == 8 and run.checkpoints() == [2, 8]
    assert all(path.read_text() == "mine" for path in added) and (final / "half/model.safetensors").exists()
    assert texts(run.folder / "kept") == {
        "final/generation_config.json": settings,
        "step-000004/scores/a.json": "mine",
        "peers.json": "mine",
        "report.html": "mine",
        "run.pipe": manifest,
    }
    assert (run.folder / "rejected/step-000008.1/x").exists()
    assert sum("/kept/" in record["message"] for record in run.records("warning")) == 2
    assert [mode(final), mode(run.folder / "kept/final"), mode(run.folder / "metrics.jsonl")] == [0o700, 0o700, 0o600]
    assert mode(final / "model.safetensors") == 0o600 and not list(run.folder.glob(".*"))


def test_edits_in_final_that_are_passed_over_are_named(run, tmp_path):
    final, asking = run.folder / "final", ["--prompt", "a", "--tokens", "1"]
    put(final / "notes.txt")
    assert "your changes" not in gradpipe("generate", run.folder, *asking).stderr
    put(final / "generation_config.json", (final / "generation_config.json").read_text().replace("256", "255"))
    put(final / "README.md")
    line = f"using {run.checkpoint(6)}, without your changes to README.md, generation_config.json in {final};"
    assert gradpipe("generate", run.folder, *asking).stderr.count(line) == 1
    assert gradpipe("export", run.folder, tmp_path / "out").stderr.count(line) == 1
    assert "your changes" not in gradpipe("export", final, tmp_path / "edited").stderr


def test_the_closing_line_does_not_pass_off_an_earlier_final(run):
    closing = run.run("run.steps=7", "checkpointer.at_end=false").output.stdout.splitlines()[-1]
    assert closing == f"finished at step 7; the records are in {run.folder}; {run.folder / 'final'} still holds step 6"
    closing = run.run("run.steps=7", "checkpointer.at_end=true").output.stdout.splitlines()[-1]
    assert closing == f"finished at step 7; the model is in {run.folder / 'final'}"


@pytest.mark.parametrize("left", [".final.draft", ".final.draft.old"])
def test_a_replacement_that_was_cut_short_is_completed(run, left):
    """The stamp is as the first release wrote it, without a list."""
    old = shutil.copytree(run.folder / "final", run.folder / left)
    stamp = json.loads((old / "gradpipe.json").read_text())
    write_json(old / "gradpipe.json", {key: value for key, value in stamp.items() if key != "files"})
    put(old / "README.md")
    put(old / "model.safetensors", "my weights")
    if left.endswith(".old"):
        shutil.rmtree(run.folder / "final")
    put(run.checkpoint(2).rename(run.folder / ".step-000002.draft") / "notes.txt")
    run.run("run.steps=7")
    assert (run.folder / "final/README.md").read_text() == "mine"
    assert texts(run.folder / "kept") == {"step-000002/notes.txt": "mine", "final/model.safetensors": "my weights"}
    assert not list(run.folder.glob(".*"))


def test_a_file_named_lock_does_not_make_a_folder_ours(tmp_path):
    run = Run(tmp_path)
    put(run.folder / "lock", ""), put(run.folder / "metrics.jsonl")
    refused("run", run.manifest, naming=["metrics.jsonl", "no run wrote"])


@pytest.mark.parametrize("stamped", [True, False])
def test_an_export_has_the_models_files_alone(run, tmp_path, stamped):
    source = run.folder / "final"
    ours = set(os.listdir(source)) - {"gradpipe.json"}
    for name in ("train.json", "notes.txt", "TODO.md", "trainer_state.json", "README.md", "LICENSE.txt"):
        put(source / name)
    if not stamped:
        (source / "gradpipe.json").unlink()
    bystander = put(tmp_path / ".out.draft/notes.txt")
    gradpipe("export", source, tmp_path / "out")
    assert set(os.listdir(tmp_path / "out")) == ours | {"README.md", "LICENSE.txt"} and bystander.exists()


def test_an_empty_folder_stays_itself(finished, tmp_path):
    out = tmp_path / "out"
    out.mkdir(0o700)
    put(out / ".gradpipe-draft/left by a killed export")
    before = out.stat()
    gradpipe("export", finished.folder, ".", cwd=out)
    assert (out.stat().st_ino, mode(out)) == (before.st_ino, 0o700)
    assert set(os.listdir(out)) == set(os.listdir(finished.folder / "final")) - {"gradpipe.json"}


def test_an_export_to_a_mount_point(finished, tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    script = 'mount -t tmpfs none "$1" && mkdir "$1/lost+found" && "$0" export "$2" "$1" && ls "$1"'
    listed = subprocess.check_output(["unshare", "-rm", "sh", "-c", script, GRADPIPE, tmp_path, finished.folder])
    assert {b"config.json", b"model.safetensors"} <= set(listed.split())


def test_no_absolute_path_is_passed_on(finished, tmp_path):
    data = put(tmp_path / "Secret Customer/notes.txt", "one two three four " * 20)
    branch = Run(tmp_path, run__from=finished.checkpoint(6), run__model=None, run__steps=7, loader__data=data).run()
    gradpipe("export", branch.folder, tmp_path / "out")
    gradpipe("report", branch.folder)
    assert "data = …/notes.txt" in (branch.folder / "report.html").read_text()
    for path in [branch.folder / "report.html", *tmp_path.glob("out/*"), *branch.folder.glob("final/*")]:
        for private in (str(tmp_path.parent), "Customer", "/home/somebody"):
            assert private.encode() not in path.read_bytes(), path


def test_a_record_cannot_reverse_the_terminals_text(tmp_path):
    data = write_records(tmp_path / "rows.jsonl", [{"text": "a \u202e b \u2066 c"}])
    assert r" \xe2\x80\xae b \xe2\x81\xa6 c" in gradpipe("data", Run(tmp_path, loader__data=data).manifest).stdout
