"""gradpipe and huggingface_hub share one cache."""

import contextlib
import json
import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from tokenizers import Tokenizer

from downloads import skipping_without_hub
from harness import Run, gradpipe
from mock_hub import MockHub

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def test_huggingface_hub_finds_a_model_that_we_downloaded(tmp_path, monkeypatch):
    with skipping_without_hub(SMOLLM2):
        hf_hub_download(SMOLLM2, "config.json", cache_dir=tmp_path / "probe")
    cache = tmp_path / "cache"
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    sample = gradpipe("generate", SMOLLM2, "--prompt", "One, two, three,", "--tokens", 1, "--temperature", 0)
    assert sample.stdout == "One, two, three, four\n"

    folder = Path(snapshot_download(SMOLLM2, cache_dir=cache, local_files_only=True))
    weights = hf_hub_download(SMOLLM2, "model.safetensors", cache_dir=cache, local_files_only=True)
    assert Path(weights).parent == folder and not (folder / "README.md").exists()
    report = scan_cache_dir(cache)
    assert not report.warnings and [(each.repo_id, list(each.refs)) for each in report.repos] == [(SMOLLM2, ["main"])]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    ids = json.loads(gradpipe("tokenize", SMOLLM2, input='"Hello, hub"').stdout)
    assert ids == Tokenizer.from_file(str(folder / "tokenizer.json")).encode("Hello, hub").ids


@pytest.mark.parametrize("whole", [True, False])
def test_we_find_what_huggingface_hub_downloaded(tmp_path, monkeypatch, whole):
    final = Run(tmp_path).run().folder / "final"
    files = {path.name: path.read_bytes() for path in final.iterdir()}
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with contextlib.closing(MockHub()) as hub:
        hub.push("acme/tiny", files)
        where = {"cache_dir": tmp_path / "cache", "endpoint": hub.url, "token": False}
        if whole:
            snapshot_download("acme/tiny", **where)
        else:
            for name in files:
                hf_hub_download("acme/tiny", name, **where)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        hub.sent.clear()
        for offline in ("1", "0"):
            monkeypatch.setenv("HF_HUB_OFFLINE", offline)
            ours = gradpipe("generate", "acme/tiny", "--tokens", 8)
            assert (ours.stdout, ours.stderr) == (gradpipe("generate", final, "--tokens", 8).stdout, "")
        assert hub.sent == []
