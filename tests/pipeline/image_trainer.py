"""A vision trainer that trains nothing, to show what the loader deals to one.

Its argument is a JSON file: the fact `model`, the `wants` as [split, number], and a `step` and `cursor` to open at.
It plays each replica on a lane, and leaves the facts and the batches, joined over the replicas, beside that file.
"""

import json
import os
import pickle
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

PORTS = [{"type": "batches", "direction": "in"}]
COMMANDS = ["run", "check", "data", "eval"]
if "--describe" in sys.argv or "--check" in sys.argv:  # without the imports, which take most of a test's time
    description = {"protocol": 1, "commands": COMMANDS, "options": [], "ports": PORTS, "facts": ["model"]}
    print(json.dumps({"processes": 1, "values": {}} if "--check" in sys.argv else description))
    sys.exit()

import numpy as np  # noqa: E402

from gradpipe_stage import Stage  # noqa: E402

notes = Path(sys.argv[1])
plan = json.loads(notes.read_text())
stage = Stage({}, PORTS)
(loader,) = stage.ports
lanes = range(plan["model"]["replicas"])


def fetch(wants):
    """All at once, so that several batches are being decoded together."""
    for slot, (split, number) in enumerate(wants):
        for lane in lanes:
            loader.send(0, "want", number, {"split": split, "slot": slot, "lane": lane})
    shares = {}
    for _, _, message in stage.messages():
        shares[message["slot"], message["lane"]] = message
        if len(shares) == len(wants) * len(lanes):
            break
    for slot in range(len(wants)):
        described = [shares[slot, lane]["arrays"] for lane in lanes]
        yield shares[slot, 0] | {
            name: np.concatenate([read(each[name]) for each in described]) for name in described[0]
        }


def read(array):
    return (
        loader.peer_segments[0].view(array["dtype"], array["offset"], np.prod(array["shape"])).reshape(array["shape"])
    )


stage.publish("model", plan["model"])
facts = {name: stage.fact(name) for name in ("data", "tokenizer")}
stage.ready()
if "remove" in plan:
    os.remove(plan["remove"])
if stage.hello["command"] == "run":
    for lane in lanes:
        loader.send(0, "open", plan.get("step", 0), {"cursor": plan.get("cursor"), "replica": lane, "lane": lane})
batches = [batch for first in range(0, len(plan["wants"]), 6) for batch in fetch(plan["wants"][first : first + 6])]
notes.with_suffix(".seen").write_bytes(pickle.dumps(facts | {"batches": batches, "identity": stage.identity}))
stage.tell("end", outcome="finished")
