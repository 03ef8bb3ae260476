"""A trainer that trains nothing, to show what the loader tells one.

It publishes the fact `model` that the file $TRAINER_NOTES holds, asks for the first step, and leaves the loader's facts
and that batch's arrays in the same file.
"""

import json
import os
import socket
import struct
import sys
from pathlib import Path

import msgpack
import zmq

if "--describe" in sys.argv:
    ports = [{"type": "batches", "direction": "in"}]
    print(
        json.dumps(
            {"protocol": 1, "commands": ["run", "check", "data"], "options": [], "ports": ports, "facts": ["model"]}
        )
    )
    sys.exit()
if "--check" in sys.argv:
    print(json.dumps({"processes": 1, "values": {}}))
    sys.exit()

notes = Path(os.environ["TRAINER_NOTES"])
lifeline = socket.socket(fileno=3).makefile("rwb")


def pack(kind, step=0, **fields):
    return msgpack.packb({"v": 1, "type": kind, "step": step, **fields})


def tell(kind, **fields):
    raw = pack(kind, **fields)
    lifeline.write(struct.pack("<I", len(raw)) + raw)
    lifeline.flush()


def hear():
    size = lifeline.read(4)
    message = msgpack.unpackb(lifeline.read(*struct.unpack("<I", size))) if size else {"type": "finish"}
    if message["type"] == "finish":
        sys.exit()
    return message


hello, seen = hear(), {}
tell("fact", name="model", value=json.loads(notes.read_text()))
tell("ready")
while (message := hear())["type"] != "go":
    if message["type"] == "fact":
        seen[message["name"]] = message["value"]

loader = hello["ports"][0]["peers"][0]
link = zmq.Context.instance().socket(zmq.DEALER)
link.routing_id = hello["name"].encode()
link.connect(loader["connect"])
link.send(pack("open", generation=hello["generation"], cursor=None))
link.send(pack("want", 1, generation=hello["generation"], split="train", slot=1))
seen["arrays"] = {
    name: struct.unpack(f"<{array['shape'][0]}i", os.pread(loader["segment"], 4 * array["shape"][0], array["offset"]))
    for name, array in msgpack.unpackb(link.recv())["arrays"].items()
}
notes.write_text(json.dumps(seen))
tell("end", outcome="finished")
