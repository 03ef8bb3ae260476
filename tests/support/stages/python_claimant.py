"""A stage that only publishes a fact and waits: PORT_TYPE DIRECTION FACT_NAME FACT_JSON."""

import json
import socket
import struct
import sys

import msgpack

port, direction, name, value = sys.argv[1:5]
if "--describe" in sys.argv:
    ports = [{"type": port, "direction": direction, "serves": True, "segment": True}]
    print(json.dumps({"protocol": 1, "commands": ["run", "check"], "options": [], "ports": ports, "facts": [name]}))
    sys.exit()
if "--check" in sys.argv:
    print(json.dumps({"processes": 1, "values": {}}))
    sys.exit()

lifeline = socket.socket(fileno=3).makefile("rwb")
for fields in ({"type": "fact", "name": name, "value": json.loads(value)}, {"type": "ready"}):
    raw = msgpack.packb({"v": 1, "step": 0, **fields})
    lifeline.write(struct.pack("<I", len(raw)) + raw)
lifeline.flush()
while (size := lifeline.read(4)) and msgpack.unpackb(lifeline.read(*struct.unpack("<I", size)))["type"] != "finish":
    pass
