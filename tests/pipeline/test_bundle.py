"""The archive for cluster nodes, and gpu-check as such a node runs it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BIN, PATIENCE_SECONDS, ROOT

RUN_TIME = re.compile(r"lib(c|m|mvec|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so")


def call(*command, code=0, cwd=None, **variables):
    inherited = ("LD_LIBRARY_PATH", "GRADPIPE_", "MAKE", "MFLAGS", "PYTEST_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    environment |= {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", **variables}
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS, cwd=cwd, env=environment)
    assert done.returncode == code, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Not compressed, which would take longer than all the rest."""
    if not shutil.which("patchelf"):
        pytest.skip("patchelf is not installed")
    if "libasan" in call("ldd", BIN / "gradpipe").stdout:
        pytest.skip("a sanitized build is not for packing")
    path = tmp_path_factory.mktemp("archive") / "bundle.tar"
    call(ROOT / "scripts/bundle", BIN.parent, path)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def bundle(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node") / "another place"
    folder.mkdir()
    call("tar", "-C", folder, "-xf", archive)
    yield folder / "gradpipe"
    shutil.rmtree(folder)


def rehearse(bundle, folder, *options, code):
    """`make test` builds the host runner only under the sanitizers, and that one needs the programs beside it."""
    runner = BIN.parent / "sanitized/host-runner"
    if (runner / "cuda.so").exists():
        options = [*options, f"--build={runner.parent}"]
    elif not ((runner := BIN.parent / "host-runner") / "cuda.so").exists():
        pytest.skip("the host runner is not built")
    variables = {"GRADPIPE_PLUGINS": runner, "ASAN_OPTIONS": "detect_leaks=0"}
    call(bundle / "gpu-check", "--logs", folder / "logs", *options, code=code, **variables)
    return (folder / "logs/summary.txt").read_text()


def test_only_the_run_time_comes_from_the_node(bundle):
    listing = call("ldd", *bundle.glob("bin/*"), bundle / "tests/test_kernels").stdout
    libraries = dict(re.findall(r"(\S+) => (.*?)(?: \(0x\w+\))?$", listing, re.MULTILINE))
    assert "libstdc++.so.6" in libraries
    index = (bundle / "share/licenses/INDEX.txt").read_text()
    for name, path in libraries.items():
        inside = Path(path).resolve().is_relative_to(bundle)
        assert inside != bool(RUN_TIME.match(name)), f"{name} => {path}"
        assert not inside or ("-gradpipe.so" in name and name.replace("-gradpipe", "") in index)


def test_it_trains_from_another_folder(bundle, tmp_path):
    settings = ["run.dir=run", "run.steps=3", "loader.batch=2", "loader.seq_len=16", "trainer.replicas=2"]
    call(bundle / "bin/gradpipe", "run", "pretrain", *settings, cwd=tmp_path)
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["event"], last["step"]) == ("done", 3)


def test_a_tree_that_cannot_build_unpacks_the_archive_and_names_what_is_missing(archive, tmp_path):
    make = ["make", "-s", "-C", ROOT, "gpu-check", "NVCC=", f"LOGS={tmp_path / 'the logs'}"]
    assert "make bundle" in call(*make, f"BUNDLE={tmp_path / 'absent.tar'}", code=2).stderr
    assert "no usable GPU: " in call(*make, f"BUNDLE={archive}", code=2).stderr
    assert "doctor: exit 2" in (tmp_path / "the logs/all.log").read_text()
    shutil.rmtree(archive.parent / "unpacked-bundle")


def test_the_steps_go_on_after_a_failure_and_a_rehearsal_says_what_it_is(bundle, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(
        '#!/bin/sh\n[ "$2" = racecheck ] && echo "========= RACECHECK SUMMARY: 0 hazards displayed" && exit\n'
        'echo "========= ERROR SUMMARY: 3 errors"; exit 99\n'
    )
    sanitizer.chmod(0o755)
    options = ["--steps=kernels,memcheck,racecheck,bench", "--kernels=rows_*", "--bench=--no-peer --steps=2"]
    table = rehearse(bundle, tmp_path, *options, f"--sanitizer={sanitizer}", code=1)
    verdicts = dict(re.findall(r"^(\w+) +(pass|FAIL|skipped) ", table, re.MULTILINE))
    assert verdicts == {"doctor": "pass", "kernels": "pass", "memcheck": "FAIL", "racecheck": "pass", "bench": "pass"}
    assert "3 errors" in table and "NOT a GPU result" in table.splitlines()[0]
    assert sorted(os.listdir(tmp_path / "logs")) == ["all.log", "bench.json", "logs.tar.gz", "summary.txt"]


def test_a_failure_in_training_is_narrowed_down(bundle, tmp_path):
    (bundle / "check/tests/cuda").mkdir(exist_ok=True)
    (bundle / "check/tests/cuda/test_nccl.py").write_text(
        "import os\ndef test_it():\n    assert os.environ.get('GRADPIPE_CUDA_OFF') == 'cudnn'\n"
    )
    assert "test_it: passes with GRADPIPE_CUDA_OFF=cudnn\n" in rehearse(bundle, tmp_path, "--steps=nccl", code=1)
