"""Which failures of a download may skip a test."""

import contextlib
import os
import socket

import pytest
from huggingface_hub import snapshot_download

from downloads import skipping_without_hub
from mock_hub import MockHub


def test_only_a_hub_that_is_out_of_reach_or_lacks_the_model_skips(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def fetch(name, endpoint, cache=tmp_path / "cache"):
        with skipping_without_hub(name):
            snapshot_download(name, endpoint=endpoint, cache_dir=cache, token=False)

    with contextlib.closing(MockHub()) as hub, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub.push("acme/tiny", {"config.json": b"{}"})
        for name, endpoint in [("acme/absent", hub.url), ("acme/tiny", f"http://127.0.0.1:{closed.getsockname()[1]}")]:
            with pytest.raises(pytest.skip.Exception, match=f"out of reach or lacks {name}"):
                fetch(name, endpoint)
        (tmp_path / "file").touch()
        for name, cache, kind in [("a/b/c", tmp_path, ValueError), ("acme/tiny", tmp_path / "file", OSError)]:
            with pytest.raises((kind, pytest.skip.Exception)) as raised:
                fetch(name, hub.url, cache)
            assert isinstance(raised.value, kind)
