"""A vision trainer that trains nothing, to show what the loader deals to one.

Its argument is a JSON file: the fact `model`, the `wants` as [split, number], and a `step` and `cursor` to open at.
It plays each replica on a lane, and leaves the facts and each batch's shares beside that file.
"""

import json
import sys

if "--describe" in sys.argv or "--check" in sys.argv:  # imports would take most of a test's time
    ports, commands = [{"type": "batches", "direction": "in"}], ["run", "check", "data"]
    description = {"protocol": 1, "commands": commands, "options": [], "ports": ports, "facts": ["model"]}
    print(json.dumps({"processes": 1, "values": {}} if "--check" in sys.argv else description))
    sys.exit()

import os
import pickle

import msgpack

lifeline = os.fdopen(3, "rb")
with open(sys.argv[1]) as notes:
    plan = json.load(notes)
lanes = range(plan["model"]["replicas"])


def pack(kind, step=0, **fields):
    return msgpack.packb({"v": 1, "type": kind, "step": step, **fields})


def tell(kind, **fields):
    raw = pack(kind, **fields)
    os.write(3, len(raw).to_bytes(4, "little") + raw)


def hear():
    size = int.from_bytes(lifeline.read(4), "little")
    message = msgpack.unpackb(lifeline.read(size)) if size else {"type": "finish"}
    return sys.exit() if message["type"] == "finish" else message


def read(array):
    size = 1 if array["dtype"] == "uint8" else 4
    for length in array["shape"]:
        size *= length
    return array | {"bytes": os.pread(loader["segment"], size, array["offset"])}


def fetch(wants):
    """All at once, so that several batches are being decoded together."""
    for slot, (split, number) in enumerate(wants):
        for lane in lanes:
            link.send(pack("want", number, generation=hello["generation"], split=split, slot=slot, lane=lane))
    shares = {}
    while len(shares) < len(wants) * len(lanes):
        if 3 in zmq.select([link, 3], [], [])[0]:
            hear()
            continue
        share = msgpack.unpackb(link.recv())
        shares[share["slot"], share["lane"]] = share | {"arrays": {k: read(v) for k, v in share["arrays"].items()}}
    return [[shares[slot, lane] for lane in lanes] for slot in range(len(wants))]


hello, seen = hear(), {"batches": []}
tell("fact", name="model", value=plan["model"])
tell("ready")
while (message := hear())["type"] != "go":
    if message["type"] == "fact":
        seen[message["name"]] = message["value"]
seen["identity"] = message["identity"]

import zmq  # noqa: E402

if "remove" in plan:
    os.remove(plan["remove"])
loader = hello["ports"][0]["peers"][0]
link = zmq.Context.instance().socket(zmq.DEALER)
link.routing_id, link.linger = hello["name"].encode(), 0
link.connect(loader["connect"])
for lane in lanes:
    start = {"step": plan.get("step", 0), "cursor": plan.get("cursor")}
    link.send(pack("open", generation=hello["generation"], replica=lane, lane=lane, **start))
for first in range(0, len(plan["wants"]), 6):
    seen["batches"] += fetch(plan["wants"][first : first + 6])
with open(sys.argv[1] + ".seen", "wb") as out:
    pickle.dump(seen, out)
tell("end", outcome="finished")
