"""Which copy of NVIDIA's libraries the plug-ins get. The copies are made up, for a CUDA 99 that no machine has."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from harness import BIN, PATIENCE_SECONDS, ROOT

PARTS = [
    f"libcudnn_{part}.so.9"
    for part in ["graph", "ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled", "later"]
]
CUDNN = ["libcudnn.so.9", *PARTS]
TOOLKIT = ["libcudart.so.99", "libcublasLt.so.99", "libnvrtc.so.99", "libnvrtc-builtins.so.99.0"]
NCCL = ["libnccl.so.77"]
SITE = f"lib/python{sysconfig.get_python_version()}/site-packages"


def compile_library(*arguments, output):
    subprocess.run(["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", *arguments, "-ldl", "-o", output], check=True)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    compile_library("-c", ROOT / "tests/support/nvidia_stand_in.c", output=folder / "code.o")
    for name in CUDNN + TOOLKIT + NCCL:
        compile_library(folder / "code.o", f"-Wl,-soname,{name}", output=folder / name)
    for plugin, names in {"cuda": TOOLKIT[:2], "cudnn": [CUDNN[0], TOOLKIT[0], TOOLKIT[2]], "nccl": NCCL}.items():
        linking = f"-Wl,--no-as-needed,--enable-new-dtags,-rpath,{folder}/built-with"
        compile_library(folder / "code.o", linking, *(folder / name for name in names), output=folder / f"{plugin}.so")
    return folder


class Machine:
    def __init__(self, made, root):
        self.made, self.root = made, root
        (root / "gradpipe/bin").mkdir(parents=True)
        self.program = root / "gradpipe/bin/load_plugins"
        shutil.copy(BIN.parent / "tests/load_plugins", self.program)

    def install(self, folder, names, version=91900, cuda=99):
        folder = self.root / folder
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            shutil.copy(self.made / name, folder)
        (folder / "release").write_text(f"{version} {cuda}")
        return folder

    def load(self, *plugins, code=0, **variables):
        """The folder of each library, and of each part as its library would open it."""
        variables = {"GRADPIPE_PLUGINS": self.made, "HOME": self.root, "ASAN_OPTIONS": "detect_leaks=0", **variables}
        done = subprocess.run(
            [self.program, *plugins],
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
            cwd=self.root,
            env=variables,
        )
        assert done.returncode == code, done.stdout + done.stderr
        self.said = done.stderr
        return {name: Path(folder) for name, _, folder in (line.split(" ", 2) for line in done.stdout.splitlines())}


@pytest.fixture
def machine(made, tmp_path):
    return Machine(made, tmp_path)


def test_each_environment_and_layout_is_found_without_python(machine):
    places = [
        (f"gradpipe/{SITE}/nvidia/cu99/lib", {}),
        (f"a [venv]/{SITE}/nvidia/cublas/lib", {"VIRTUAL_ENV": "a [venv]"}),
        ("conda/lib", {"CONDA_PREFIX": "conda"}),
        ("conda/targets/x86_64-linux/lib", {"CONDA_PREFIX": "conda"}),
        (f".local/{SITE}/nvidia/cu99/lib", {}),
        (machine.made / "built-with", {}),
        ("toolkit/lib64", {"CUDA_HOME": "toolkit"}),
    ]
    variables = {name: machine.root / value for _, each in places for name, value in each.items()}
    folders = [machine.install(place, TOOLKIT) for place, _ in places]
    for folder in folders:  # of equal releases, the first
        assert machine.load("cuda", **variables) == {"cudart": folder, "cuBLASLt": folder}
        shutil.rmtree(folder)


def test_a_python_behind_a_wrapper_is_asked_and_the_current_folder_is_not(machine):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", machine.root / "venv"], check=True)
    (machine.root / "wrappers").mkdir()
    (machine.root / "wrappers/python").write_text(
        f'#!/bin/sh\necho welcome\nexec {machine.root}/venv/bin/python "$@"\n'
    )
    for name in ["python3", "sitecustomize.py"]:
        (machine.root / name).write_text(f"#!{sys.executable}\nopen('{machine.root}/ran', 'w')\n")
    for program in ["wrappers/python", "python3"]:
        (machine.root / program).chmod(0o755)
    wheels = {"cu99": TOOLKIT, "cudnn": CUDNN, "nccl": NCCL}
    toolkit, cudnn, nccl = (machine.install(f"venv/{SITE}/nvidia/{name}/lib", each) for name, each in wheels.items())
    for folder in [".", "lib", "nvidia/cudnn/lib"]:
        machine.install(folder, TOOLKIT + CUDNN + NCCL, version=99900)
    relative = {"LD_LIBRARY_PATH": ":.:lib", "VIRTUAL_ENV": ".", "CONDA_PREFIX": "", "PYTHONPATH": "."}
    found = machine.load("cuda", "cudnn", "nccl", PATH=f".::{machine.root}/wrappers", **relative)
    assert {found[name] for name in ["cudart", "cuBLASLt", "NVRTC", TOOLKIT[3]]} == {toolkit}
    assert {found[name] for name in ["cuDNN", *PARTS]} == {cudnn} and found["NCCL"] == nccl
    assert not (machine.root / "ran").exists()


def test_the_newest_usable_cudnn_wins_with_all_its_parts_unless_the_user_names_one(machine):
    machine.install("gradpipe/lib", TOOLKIT + CUDNN, version=91900)
    newest = machine.install("conda/lib", CUDNN, version=92500)
    machine.install(".local/lib", CUDNN, version=93000, cuda=98)
    machine.install("toolkit/lib", [name for name in CUDNN if "heuristic" not in name], version=93100)
    old, named = machine.install("old", CUDNN, version=91800), machine.install("named", CUDNN, version=91801)
    variables = {"CONDA_PREFIX": machine.root / "conda", "CUDA_HOME": machine.root / "toolkit"}
    for path, expected in [("", newest), (old, newest), (f"{old}:{named}:{newest}", named)]:
        found = machine.load("cudnn", LD_LIBRARY_PATH=path, **variables)
        assert {found[name] for name in ["cuDNN", *PARTS]} == {expected}


def test_a_preloaded_library_is_the_one_reported(machine):
    if "libasan" in subprocess.check_output(["ldd", machine.program], text=True):
        pytest.skip("the sanitizer must be loaded first")
    machine.install("gradpipe/lib", NCCL, version=23000)
    preloaded = machine.install("own", NCCL, version=22000)
    assert machine.load("nccl", LD_PRELOAD=preloaded / NCCL[0]) == {"NCCL": preloaded}


def test_what_is_missing_is_named_with_its_pip_command(machine):
    machine.load("cuda", code=2)
    assert "libcudart.so.99 or libcublasLt.so.99" in machine.said
    assert "pip install 'nvidia-cuda-runtime==99.*' 'nvidia-cublas==99.*'" in machine.said
    folder = machine.install("gradpipe/lib", TOOLKIT[:3] + CUDNN + NCCL, cuda=98)
    with open(folder / NCCL[0], "ab") as library:
        library.write(b"NCCL version 2.50.1+cuda100.0\0")
    broken = machine.install(".local/lib", NCCL)
    os.truncate(broken / NCCL[0], 100)
    machine.load("cudnn", "nccl", code=2)
    assert "pip install 'nvidia-cuda-nvrtc==99.*' 'nvidia-cudnn-cu99>=9.18.1,<10'" in machine.said
    assert f"{folder}: it lacks libnvrtc-builtins.so.99.0" in machine.said
    assert f"cuDNN in {folder}: it is for CUDA 98" in machine.said
    assert "pip install nvidia-nccl-cu99" in machine.said
    assert f"NCCL in {folder}: it is for CUDA 100; not the NCCL in {broken}: " in machine.said


def test_a_python_that_is_killed_does_not_change_the_choice(machine):
    machine.install("gradpipe/lib", TOOLKIT)
    (machine.root / "python3").write_text("#!/bin/sh\nkill -9 $$\n")
    (machine.root / "python3").chmod(0o755)
    machine.load("cuda", code=1, PATH=machine.root)
    assert "python3 was killed" in machine.said
    assert machine.load("cuda", PATH=machine.root, LD_LIBRARY_PATH=machine.root / "gradpipe/lib")
