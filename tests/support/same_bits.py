"""Shows that a change has kept the maths: trains every family, kind of tuning and layout with two builds.

    GRADPIPE_BIN=before/bin python tests/support/same_bits.py --save before.json
    GRADPIPE_BIN=build/bin python tests/support/same_bits.py --against before.json

The losses, the gradients' norms and `weights_hash` must be equal, and the memory plan no larger. `make same-bits
BEFORE=FOLDER` does both. The cases named cuda/ run on the host runner that lies beside the programs.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from cases import CASES, gradpipe_run, write_model
from group import Group, uneven
from harness import BIN, Run, write_records
from peers import DILOCO, SWARM
from resnets import BASIC, BOTTLENECK, resnet_run
from servers import serve, through
from tuning_models import tuning

DROPOUT = {
    "llama": {"attention_dropout": 0.1},
    "qwen3": {"attention_dropout": 0.1},
    "gpt2": {"embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1},
    "bloom": {"hidden_dropout": 0.1, "attention_dropout": 0.1},
}
LAYOUTS = {
    "plain": {},
    "accumulate-recompute": {"loader__micro_batch": 1, "trainer__recompute": "true"},
    "replicas": {"trainer__replicas": 2},
    "zero1": {"trainer__replicas": 2, "trainer__zero": 1, "trainer__offload": "optimizer"},
    "zero2": {"trainer__replicas": 3, "trainer__zero": 2, "loader__micro_batch": 1},
    "zero3": {"trainer__replicas": 2, "trainer__zero": 3, "trainer__offload": "all"},
    "split": {"trainer__tensor_parallel": 2},
    "bf16": {"trainer__precision": "bf16"},
    "fp16": {"trainer__precision": "fp16"},
    "ref": {"trainer__kernels": "ref"},
}
ON_CUDA = {"run__device": "cuda", "trainer__replicas": 1, "run__steps": 3}


def stored_case(name, base):
    return gradpipe_run(base, CASES[name]), []


def tuned(family, kind, settings, base):
    model = write_model(base / "model", CASES[family].config | DROPOUT[family] | {"vocab_size": 101})
    rows = [{"input_ids": [(7 * row + at * at) % 101 for at in range(3 + row % 11)]} for row in range(20)]
    usual = {"run__steps": 4, "loader__split": "80/20", "logger__tensorboard": "false"}
    if settings.get("run__task") == "classify":
        rows = [record | {"label": "abc"[row % 3]} for row, record in enumerate(rows)]
    usual["loader__data"] = write_records(base / "data.jsonl", rows)
    return tuning(base, model, kind, **usual | settings), []


def images(config, settings, base):
    return resnet_run(base, config=config, **settings), []


def remote(family, kind, base):
    run, _ = tuned(family, kind, {"loader__micro_batch": 1}, base)
    return run, through(*serve(base, base / "model", "0:1", "1:2"))


def hosts(kind, settings, base):
    return Group(base, **uneven(base, kind) | settings), []


def lone_peer(mode, base):
    return Run(base, **mode, loader__batch=8), []


def all_cases():
    cases = {f"stored/{name}": partial(stored_case, name) for name in CASES}
    for family, kind, layout in itertools.product(DROPOUT, ("full", "lora"), LAYOUTS):
        cases[f"{kind}/{family}/{layout}"] = partial(tuned, family, kind, LAYOUTS[layout])
    for family, kind in itertools.product(DROPOUT, ("prompt", "deep_prompt")):
        cases[f"{kind}/{family}/plain"] = partial(tuned, family, kind, {})
        cases[f"remote/{family}/{kind}"] = partial(remote, family, kind)
    for family, kind in itertools.product(("llama", "gpt2"), ("full", "lora", "prompt")):
        cases[f"classify/{family}/{kind}"] = partial(tuned, family, kind, {"run__task": "classify"})
    for layout in ("plain", "accumulate-recompute", "replicas", "zero3", "bf16"):
        cases[f"images/basic/{layout}"] = partial(images, BASIC, LAYOUTS[layout])
    cases["images/bottleneck/smoothed"] = partial(images, BOTTLENECK, {"trainer__label_smoothing": 0.1})
    cases["hosts/full"] = partial(hosts, "full", {})
    cases["hosts/sharded"] = partial(hosts, "lora", {"run__shard_across_hosts": "true", "trainer__zero": 3})
    cases["swarm/rounds"], cases["swarm/diloco"] = partial(lone_peer, SWARM), partial(lone_peer, DILOCO)
    for family, kind, precision in (("llama", "lora", "bf16"), ("gpt2", "full", "fp32"), ("qwen3", "full", "fp16")):
        cases[f"cuda/{family}/{kind}"] = partial(tuned, family, kind, ON_CUDA | {"trainer__precision": precision})
    cases["cuda/images/basic"] = partial(images, BASIC, ON_CUDA | {"run__steps": 2})
    return cases


def outcome(name, case):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        os.environ["GRADPIPE_PLUGINS"] = str(BIN.parent / "host-runner") if name.startswith("cuda/") else folder
        try:
            run, overrides = case(Path(folder))
            planned = {} if isinstance(run, Group) else run.check(*overrides)
            run.run(*overrides)
            return {
                "weights_hash": run.weights_hash(),
                "loss": run.series("loss"),
                "grad_norm": run.series("grad_norm"),
                "valid_loss": [record["loss"] for record in run.records("eval")],
                "device_bytes": planned.get("device_bytes", 0),
            }
        finally:
            while Run.started:
                process = Run.started.pop()
                process.terminate()
                process.wait()


def differences(before, after):
    worse = [key for key in before if after[key] != before[key] and key != "device_bytes"]
    worse += ["device_bytes"] * (after["device_bytes"] > before["device_bytes"])
    return [f"{key} was {before[key]} and is {after[key]}" for key in worse]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--save", type=Path)
    action.add_argument("--against", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help="the cases to run, such as 'lora/*/plain'")
    arguments = parser.parse_args()
    cases = {name: case for name, case in all_cases().items() if any(fnmatch(name, p) for p in arguments.patterns)}
    if not cases:
        parser.error("no case has such a name")
    if arguments.save:
        arguments.save.write_text(json.dumps({name: outcome(name, case) for name, case in cases.items()}))
        return 0
    before, changed = json.loads(arguments.against.read_text()), 0
    for name in sorted(cases.keys() - before.keys()):
        print(f"{name}: new, with nothing to compare")
        del cases[name]
    for name, case in cases.items():
        found = differences(before[name], outcome(name, case))
        changed += bool(found)
        for line in found:
            print(f"{name}: {line}")
    print(f"{len(cases) - changed} of {len(cases)} cases are as before")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
