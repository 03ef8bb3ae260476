"""Where the checks lie, and what the machine has."""

import hashlib
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
IN_BUNDLE = (SOURCE.parent / "lib/bundled").is_dir()
REHEARSAL = "GRADPIPE_PLUGINS" in os.environ
PACKAGES = re.compile(r"torch|torchvision|triton|transformers|peft|pytest|pytest.xdist|nvidia.(cu(blas|dnn|da)|nccl).*")
SHOWN_VARIABLES = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "GRADPIPE_CUDA_OFF")
SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|COOKIE|KEY|JWT", re.IGNORECASE)
URL_WITH_LOGIN = re.compile(r"://[^/\s]+@")


def answer_of(*command: str | Path) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, text=True, timeout=10, stderr=subprocess.DEVNULL).strip()
    return ""


def ask_driver(fields: str) -> str:
    """A line for each GPU."""
    return answer_of("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")


def default_jobs() -> int:
    """One for every two cores and for every 8 GiB of the GPU."""
    first = ask_driver("memory.total,compute_mode").partition("\n")[0]
    if "Exclusive" in first:
        return 1
    jobs = len(os.sched_getaffinity(0)) // 2
    if memory := re.match(r"(\d+) MiB", first):
        jobs = min(jobs, int(memory[1]) // 8000)
    return max(jobs, 1)


def environment_without_secrets() -> dict[str, str]:
    """No check needs a login, and a program cannot print one that it was not given."""
    return {
        name: value
        for name, value in os.environ.items()
        if not SECRET_NAME.search(name) and not URL_WITH_LOGIN.search(value)
    }


def build_name(build: Path) -> str:
    """Tells results of this build from those that another left in the same folder."""
    plugins = Path(os.environ["GRADPIPE_PLUGINS"]) if REHEARSAL else build / "lib/gradpipe"
    files = [path.stat() for path in sorted([*build.glob("bin/gradpipe*"), *plugins.glob("*.so")])]
    return hashlib.sha256(repr([(each.st_size, each.st_mtime) for each in files]).encode()).hexdigest()[:8]


def versions(build: Path) -> list[str]:
    if IN_BUNDLE:
        origin = f"the archive of {(SOURCE.parent / 'VERSION').read_text().strip()}"
    else:
        origin = answer_of("git", "-C", SOURCE, "describe", "--always", "--dirty") or "an unknown commit"
    packages = {(each.metadata["Name"] or "").lower(): each for each in reversed([*importlib.metadata.distributions()])}
    named = [f"{name} {packages[name].version}" for name in sorted(packages) if PACKAGES.fullmatch(name)]
    return [
        f"{answer_of(build / 'bin/gradpipe', '--version')}, from {origin}; build {build_name(build)}",
        f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores",
        *(f"GPU, memory, driver: {line}" for line in ask_driver("name,memory.total,driver_version").splitlines()),
        f"Python {platform.python_version()} at {sys.executable}: {', '.join(named) or 'none of the packages'}",
        *(f"{name}={os.environ[name]}" for name in SHOWN_VARIABLES if name in os.environ),
    ]
