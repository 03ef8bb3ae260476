"""The archive for cluster nodes, and gpu-check as such a node runs it."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BIN, PATIENCE_SECONDS, ROOT, is_alive, wait_until, write_records

RUN_TIME = re.compile(r"lib(c|m|mvec|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so")
FILES = ["all.log", "bench.json", "logs.tar.gz", "summary.txt"]


def node_environment(**variables):
    inherited = ("LD_LIBRARY_PATH", "GRADPIPE_", "MAKE", "MFLAGS", "PYTEST_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    return environment | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", **variables}


def call(*command, code=0, cwd=None, **variables):
    environment = node_environment(**variables)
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
    data = tmp_path_factory.mktemp("data")
    (data / "instruct").mkdir()
    sums = [{"question": f"What is {n} + {n}?", "answer": f"It is {n + n}." + " Yes." * n} for n in range(9)]
    write_records(data / "instruct/gsm8k-train-first2000.jsonl", sums)
    call(ROOT / "scripts/bundle", BIN.parent, path, BUNDLE_DATA=data)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def bundle(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node") / "another place"
    folder.mkdir()
    call("tar", "-C", folder, "-xf", archive)
    yield folder / "gradpipe"
    shutil.rmtree(folder)


def rehearsal(bundle, folder, *options):
    """The command and its variables."""
    runner = BIN.parent / "host-runner"
    assert (runner / "cuda.so").exists(), "make host-runner"
    return [bundle / "gpu-check", "--logs", folder / "logs", *options], {"GRADPIPE_PLUGINS": runner}


def rehearse(bundle, folder, *options, code):
    command, variables = rehearsal(bundle, folder, *options)
    call(*command, code=code, **variables)
    return (folder / "logs/summary.txt").read_text()


def verdicts(table):
    return dict(re.findall(r"^(\w+) +(pass|FAIL|skipped|unfinished) ", table, re.MULTILINE))


def replace_tests(bundle, text):
    """Those of the step nccl."""
    (bundle / "check/tests/cuda/test_nccl.py").write_text(text)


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
    assert "[exit 2]" in (tmp_path / "the logs/all.log").read_text()
    shutil.rmtree(archive.parent / "unpacked-bundle")


def test_the_steps_go_on_after_a_failure_and_a_rehearsal_says_what_it_is(bundle, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(
        '#!/bin/sh\n[ "$2" = racecheck ] && echo "========= RACECHECK SUMMARY: 0 hazards displayed" && exit\n'
        'echo "========= ERROR SUMMARY: 3 errors"; exit 99\n'
    )
    sanitizer.chmod(0o755)
    options = ["--parts=sanitizers", "--steps=kernels,speed", "--kernels=rows_*", "--bench=--only=lora --steps=2"]
    table = rehearse(bundle, tmp_path, *options, f"--sanitizer={sanitizer}", code=1)
    expected = {"device": "pass", "speed": "pass", "kernels": "pass", "memcheck": "FAIL", "racecheck": "pass"}
    assert list(verdicts(table).items()) == list(expected.items())
    assert "3 errors" in table and "NOT a GPU result" in table.splitlines()[0]
    assert re.search(r"calls of gradpipe.*matmul \d+ cublaslt", table) and re.search(r"\n +matmul cublaslt .*%", table)
    assert sorted(os.listdir(tmp_path / "logs")) == FILES
    ((run,),) = (work["runs"] for work in json.loads((tmp_path / "logs/bench.json").read_text()))
    assert len(run["tokens"]) == 2 and run["last"]["targets"] < run["last"]["tokens"] < 4 * 16
    assert "GSM8K" in (bundle / "share/licenses/INDEX.txt").read_text()


def test_a_gpu_also_gets_the_long_tests(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    python_tests = importlib.import_module("gpu_check.python_tests")
    for rehearsal in (False, True):
        monkeypatch.setattr(python_tests, "REHEARSAL", rehearsal)
        command = [*python_tests.pytest_command(tmp_path), "--collect-only", "tests/cuda/test_families.py"]
        listed = subprocess.check_output(command, cwd=ROOT, text=True)
        assert ("test_fp32_follows_the_cpu" in listed) != rehearsal


@pytest.mark.long
def test_a_failure_in_training_is_narrowed_down(bundle, tmp_path):
    replace_tests(bundle, "import os\ndef test_it():\n    assert os.environ.get('GRADPIPE_CUDA_OFF') == 'graphs'\n")
    table = rehearse(bundle, tmp_path, "--steps=nccl", code=1)
    assert "failed: tests/cuda/test_nccl.py::test_it" in table and "passes with GRADPIPE_CUDA_OFF=graphs\n" in table


HANGING_TESTS = """import os, time
def test_fails():
    assert not "the first cause"
def test_hangs(tmp_path):
    (tmp_path / "trainer.0.log").write_text(f"{dict(os.environ)} process {os.getpid()} hangs")
    time.sleep(600)
"""


def test_a_killed_check_leaves_its_logs_and_no_process_and_the_next_part_keeps_them(bundle, tmp_path):
    replace_tests(bundle, HANGING_TESTS)
    command, variables = rehearsal(bundle, tmp_path, "--steps=nccl")
    variables |= {"WANDB_API_KEY": "hunter2", "DATABASE": "sql://me:hunter2@localhost", "TMPDIR": tmp_path}
    report = tmp_path / "logs/all.log"

    def hanging():
        assert process.poll() is None
        text = report.read_text() if report.exists() else ""
        return "unfinished: tests/cuda/test_nccl.py::test_hangs" in text and re.search(r"process (\d+) hangs", text)

    with subprocess.Popen(command, env=node_environment(**variables), stdout=subprocess.DEVNULL) as process:
        try:
            pid = int(wait_until(hanging, "the test that hangs")[1])
            assert "another gpu-check" in call(*command, code=2, **variables).stderr
        finally:
            process.kill()
    wait_until(lambda: not is_alive(pid), "the test to end")
    left = report.read_text()
    assert verdicts(left) == {"device": "pass", "nccl": "unfinished"}
    assert "the first cause" in left and "Python 3." in left and "GRADPIPE_BIN" in left and "hunter2" not in left

    table = rehearse(bundle, tmp_path, "--steps=memcheck", code=0)
    assert verdicts(table) == {"device": "pass", "nccl": "unfinished", "memcheck": "skipped"}
    assert left[left.index("===== nccl/") :] in report.read_text() and sorted(os.listdir(report.parent)) == FILES


def test_doctor_fails_the_check_when_a_library_should_serve_and_does_not(bundle, tmp_path):
    precision = {"precision": "bf16", "kernels": 35, "wrong": [], "unserved": ["cuDNN declines attention"]}
    report = {"ok": False, "nccl": "2", "devices": [{"device": "gpu 0", "summary": "a GPU", "precisions": [precision]}]}
    program = tmp_path / "bin/gradpipe"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\n[ $1 = doctor ] && echo '{json.dumps(report)}'\nexit 1\n")
    program.chmod(0o755)
    table = call(bundle / "gpu-check", f"--build={tmp_path}", "--steps=doctor", code=1, cwd=tmp_path).stdout
    assert verdicts(table)["doctor"] == "FAIL" and "unserved in bf16: cuDNN declines attention" in table
