"""Counts that reach the trainer from outside, in a checkpoint or a loader's fact, and cannot be counts."""

import ctypes
import json
import sys

import pytest

from harness import STAND_INS, Run, refused


def reseal(index, **state):
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.argtypes, xxh3.restype = [ctypes.c_char_p, ctypes.c_size_t], ctypes.c_uint64
    content = json.loads(index.read_text())
    del content["index_xxh3"]
    text = json.dumps(content | {"state": content["state"] | state})[:-1]
    index.write_text(f'{text},\n "index_xxh3": "{xxh3(text.encode(), len(text)):016x}"\n}}\n')


def test_in_a_checkpoint(tmp_path):
    trunk = Run(tmp_path, "trunk", run__steps=1).run().checkpoint(1)
    branch = Run(tmp_path, "branch", run__from=trunk, run__steps=2)
    for name, count in (("updates", -1), ("skipped", 2**63 - 1)):  # with -1, Adam's next update would divide by 0
        reseal(trunk / "index.json", **{"updates": 1, name: count})
        refused("run", branch.manifest, naming=["run.from", f"{name} = {count}, which is no count"])
    reseal(trunk / "index.json", skipped=0)
    assert branch.run().series("step") == [2]


@pytest.mark.parametrize("odd", [{"steps": -2}, {"steps": 2**63 - 1}, {"valid_batches": -1}], ids=str)
def test_in_a_loaders_fact(tmp_path, odd):
    fact = json.dumps({"steps": 2, "micro_batch": 1, "longest_row": 4} | odd)
    loader = f"{sys.executable} {STAND_INS / 'python_claimant.py'} batches out data '{fact}'"
    unused = dict.fromkeys(["run__tokenizer", "run__steps", "loader__data", "loader__batch", "loader__seq_len"])
    run = Run(tmp_path, loader__command=loader, run__epochs=None, **unused)
    refused("check", run.manifest, naming=["the loader's fact `data`", "must be counts"])
