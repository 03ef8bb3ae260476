"""`make install` and `make deb`, and what they bring beside the programs."""

import json
import os
import re
import shutil
import subprocess

import pytest

from harness import BIN, PATIENCE_SECONDS, ROOT, gradpipe

TINY = ["run.dir=run", "run.steps=2", "loader.batch=2", "loader.seq_len=16", "loader.split=", "trainer.eval_every="]


def call(*command, **options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS, env=environment, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def make(*arguments):
    return call("make", "-s", "-C", ROOT, "NVCC=", *arguments)


def assert_trains(prefix, folder):
    call(prefix / "bin/gradpipe", "run", "pretrain", *TINY, cwd=folder)
    assert json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])["event"] == "done"
    resolved = call(prefix / "bin/gradpipe", "check", "pretrain", "--json", cwd=folder)
    assert str(ROOT) not in resolved + (folder / "run/run.pipe").read_text()


def complete(prefix, *words):
    script = '. "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _gradpipe "$1"; printf "%s\\n" "${COMPREPLY[@]}"'
    source = prefix / "share/bash-completion/completions/gradpipe"
    return call("bash", "-c", script, source, prefix / "bin/gradpipe", *words, cwd=prefix).split()


def check_completion(prefix):
    assert complete(prefix, "ex") == ["export"]
    assert complete(prefix, "run", "finetune") == ["finetune-full", "finetune-lora"]
    assert complete(prefix, "run", "pretrain", "trainer.lora_r") == ["trainer.lora_r="]
    assert complete(prefix, "run", "pretrain", "run.st") == ["run.stall_timeout=", "run.steps="]
    assert complete(prefix, "check", "pretrain", "trainer.optimizer", "=") == ["adamw", "adamw8bit", "sgd"]
    assert complete(prefix, "check", "pretrain", "loader.shuffle", "=", "f") == ["false"]
    assert complete(prefix, "export", "a", "b", "--m") == ["--merge"]
    assert complete(prefix, "ctl", "a", "s") == ["save", "stop", "swap"]


def check_manual_page(prefix):
    page = call("groff", "-man", "-ww", "-Tascii", "-P-cbou", prefix / "share/man/man1/gradpipe.1")
    for command in re.findall(r"^  (\w+) ", gradpipe("--help").stdout, re.MULTILINE):
        assert re.search(rf"^ +gradpipe {command}\b", page, re.MULTILINE), command
    for key in ("run.model", "loader.seq_len", "trainer.lora_r", "--merge"):
        assert re.search(rf"^ +{key}\b", page, re.MULTILINE), key


def test_installing_and_packing(tmp_path):
    """One test, since two makes at once would write the same files."""
    if not (BIN == ROOT / "build/bin" and shutil.which("groff") and shutil.which("dpkg-shlibdeps")):
        pytest.skip("it needs the plain build, groff and dpkg-dev")
    places = [f"DESTDIR={tmp_path}/a stage", "PREFIX=/opt/été"]
    make("install", *places)
    prefix = tmp_path / "a stage/opt/été"
    assert_trains(prefix, tmp_path)
    check_completion(prefix)
    check_manual_page(prefix)
    assert os.access(prefix / "lib/gradpipe/parquet-helper", os.X_OK)
    make("uninstall", *places)
    assert not [path for path in prefix.rglob("*") if not path.is_dir()]

    package = make("deb", f"DEB={tmp_path}").strip()
    assert f"gradpipe {call('dpkg-deb', '-f', package, 'Version')}" == gradpipe("--version").stdout
    depends = call("dpkg-deb", "-f", package, "Depends")
    assert "libzmq5" in depends and "cuda" not in depends
    call("dpkg-deb", "-x", package, tmp_path / "root")
    assert_trains(tmp_path / "root/usr", tmp_path / "root")
