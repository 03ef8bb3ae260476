"""Steps of gpu-check. Without GRADPIPE_TEST_GPU they rehearse, small, with the host runner and PyTorch on the CPU."""

import os

import pytest

from harness import BIN


@pytest.fixture(autouse=True)
def plug_in(monkeypatch):
    if "GRADPIPE_TEST_GPU" not in os.environ and "GRADPIPE_PLUGINS" not in os.environ:
        monkeypatch.setenv("GRADPIPE_PLUGINS", str(BIN.parent / "host-runner"))
