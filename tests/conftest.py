import os
import socket
import tempfile
from collections import Counter
from pathlib import Path

import pytest

pytest.register_assert_rewrite(
    "harness",
    "group",
    "servers",
    "callers",
    "internet",
    "peers",
    "cases",
    "chats",
    "chaos",
    "stored_reference",
    "image_data",
)

from group import held_ports  # noqa: E402
from harness import Run, kill_started_runs  # noqa: E402


def pytest_collection():
    """Tests are about the CPU unless they say otherwise, also on a machine that has a GPU."""
    if "GRADPIPE_TEST_GPU" not in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_configure(config):
    config.pluginmanager.import_plugin("outcomes")
    # Parity tests keep their downloads in the user's cache, though XDG_CACHE_HOME moves.
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface")
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if (share := item.get_closest_marker("one_in")) and not item.get_closest_marker("long"):
            if seen[item.function] % share.args[0]:
                item.add_marker("long")
            seen[item.function] += 1


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only parity tests see the user's hub, token and cache. The others are offline, and behind that their endpoint is
    a port of our own that takes no calls. This is a hook so that it also covers fixtures of a wider scope."""
    if item.path.parent.name == "parity":
        return (yield)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as home, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("HF_HOME", home)
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # or each stage in Python starts threads for NumPy, which spin
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def socket_folder(monkeypatch):
    """Where this test's runs keep their sockets. No run outlives its test, and only one that was killed may leave its
    folder of sockets behind."""
    # The stages of a killed run may still be writing there.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)
        killed = kill_started_runs() + len(Run.abandoned)
        Run.abandoned.clear()
        while held_ports:
            held_ports.pop().close()
        assert len(list(Path(folder).glob("gradpipe-*"))) <= killed, "a run has left its sockets behind"
