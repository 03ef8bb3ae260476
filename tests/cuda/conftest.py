"""These tests run the CUDA back end: on a GPU with GRADPIPE_TEST_GPU=1, else on the host runner, which checks logic
and is no GPU result."""

import os

import pytest

from harness import BIN

ON_GPU = "GRADPIPE_TEST_GPU" in os.environ


@pytest.fixture(autouse=True)
def plug_in(monkeypatch):
    if not ON_GPU and "GRADPIPE_PLUGINS" not in os.environ:
        monkeypatch.setenv("GRADPIPE_PLUGINS", str(BIN.parent / "host-runner"))


@pytest.fixture
def host_runner(monkeypatch):
    """Sets what the host runner pretends to be: host_runner(gpus=2)."""
    if ON_GPU:
        pytest.skip("this needs a device that can be made up")
    return lambda **settings: [
        monkeypatch.setenv(f"HOST_RUNNER_{name.upper()}", str(value)) for name, value in settings.items()
    ]
