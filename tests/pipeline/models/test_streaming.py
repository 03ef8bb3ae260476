"""Exports never hold the model whole. final/ is written by the same code as a plain one."""

import os
import subprocess
import sys

import pytest

from harness import GRADPIPE, PATIENCE_SECONDS, TINY_LLAMA, Run, write_json

LARGE = {**TINY_LLAMA, "hidden_size": 256, "intermediate_size": 1021, "num_hidden_layers": 24}
# A child starts with its parent's peak, so the parent is a bare interpreter rather than this one.
LAUNCHER = """
import os, sys
_, status, use = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(status, use.ru_maxrss * 1024)
"""


def peak_bytes(*arguments):
    command = [sys.executable, "-S", "-c", LAUNCHER, GRADPIPE, *arguments]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=PATIENCE_SECONDS)
    status, peak = map(int, done.stdout.splitlines()[-1].split())
    assert status == 0, done.stderr
    return peak, done.stdout


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer keeps memory that was freed")
def test_exporting_and_merging_need_less_than_half_of_the_model(tmp_path):
    settings = {"run__steps": 1, "loader__batch": 1, "trainer__optimizer": "sgd", "checkpointer__every": "never"}
    base = Run(tmp_path, "base", run__model=write_json(tmp_path / "config.json", LARGE), **settings).run()
    tuned = Run(tmp_path, "tuned", run__model=base.folder, trainer__tune="lora", **settings).run()
    limit = (base.folder / "final/model.safetensors").stat().st_size / 2
    assert peak_bytes("export", base.folder, tmp_path / "plain")[0] < limit
    peak, printed = peak_bytes("export", tuned.folder, tmp_path / "merged", "--merge")
    assert peak < limit and "largest logit change" in printed
