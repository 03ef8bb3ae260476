"""Two trainers that only talk to the checkpointer, as the JSON file $SHARD_SCRIPT tells each rank.

A rank sends its list of messages; a chunk's `values` go into its segment, as the struct format `packing`.
It then waits for an answer to each snapshot, and leaves their types and causes in SCRIPT.RANK.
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
    ports = [{"type": "snapshots", "direction": "out", "segment": True}]
    print(json.dumps({"protocol": 1, "commands": ["run"], "options": [], "ports": ports, "facts": ["model"]}))
    sys.exit()
if "--check" in sys.argv:
    print(json.dumps({"processes": 2, "values": {}}))
    sys.exit()

script = Path(os.environ["SHARD_SCRIPT"])
lifeline = socket.socket(fileno=3).makefile("rwb")


def tell(kind, **fields):
    raw = msgpack.packb({"v": 1, "type": kind, "step": 0, **fields})
    lifeline.write(struct.pack("<I", len(raw)) + raw)
    lifeline.flush()


def hear():
    size = lifeline.read(4)
    message = msgpack.unpackb(lifeline.read(*struct.unpack("<I", size))) if size else {"type": "finish"}
    if message["type"] == "finish":
        sys.exit()
    return message


hello = hear()
tell("fact", name="model", value={"config": {}, "folder": str(script.parent)})
tell("ready")
while hear()["type"] != "go":
    pass

port, messages, offset = hello["ports"][0], json.loads(script.read_text())[hello["rank"]], 0
link = zmq.Context.instance().socket(zmq.DEALER)
link.routing_id = hello["name"].encode()
link.connect(port["peers"][0]["connect"])
for message in messages:
    if values := message.pop("values", None):
        data = struct.pack(f"<{len(values)}{message.pop('packing')}", *values)
        message |= {"offset": offset, "bytes": os.pwrite(port["segment"], data, offset)}
        offset += message["bytes"]
    link.send(msgpack.packb({"v": 1, "generation": hello["generation"], **message}))

answers = []
while len(answers) < sum(message["type"] == "snapshot" for message in messages):
    if 3 in dict(zmq.zmq_poll([(link, zmq.POLLIN), (3, zmq.POLLIN)])):
        hear()
    elif (answer := msgpack.unpackb(link.recv()))["type"] != "taken":
        answers.append([answer["type"], answer.get("cause")])
script.with_suffix(f".{hello['rank']}").write_text(json.dumps(answers))
tell("end", outcome="finished")
