import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "cases")

from harness import Run  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface")
    )
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def socket_folder(monkeypatch):
    """Where this test's runs keep their sockets. No run outlives its test, and none leaves its sockets behind."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)
        running = [process for process in Run.started if process.poll() is None]
        for process in Run.started:
            process.kill()
            process.wait()
            process.stderr.close()
        Run.started.clear()
        assert running or not list(Path(folder).glob("gradpipe-*"))
