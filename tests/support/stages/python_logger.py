"""A logger stage on pyzmq and msgpack, which copies the run's records to a file."""

import json
import socket
import struct
import sys

import msgpack
import zmq

DESCRIPTION = {
    "protocol": 1,
    "commands": ["run"],
    "options": [{"name": "path", "resume": "free"}],
    "ports": [{"type": "events", "direction": "in", "serves": True, "many": True}],
}


def pack(kind, **fields):
    return msgpack.packb({"v": 1, "type": kind, "step": 0, **fields})


def hear(lifeline):
    (size,) = struct.unpack("<I", lifeline.recv(4, socket.MSG_WAITALL))
    return msgpack.unpackb(lifeline.recv(size, socket.MSG_WAITALL))


def run(out):
    lifeline = socket.socket(fileno=3)
    hello = hear(lifeline)
    router = zmq.Context().socket(zmq.ROUTER)
    router.bind(hello["ports"][0]["bind"])
    ready = pack("ready")
    lifeline.sendall(struct.pack("<I", len(ready)) + ready)
    while True:
        readable = zmq.select([router, 3], [], [])[0]
        if router in readable:
            sender, raw = router.recv_multipart()
            message = msgpack.unpackb(raw)
            if message["type"] == "event":
                print(json.dumps(message["record"]), file=out, flush=True)
            kind = {"event": "written", "secure": "secured"}[message["type"]]
            router.send_multipart([sender, pack(kind, generation=hello["generation"], sequence=message["sequence"])])
        elif hear(lifeline)["type"] == "finish":
            return


if __name__ == "__main__":
    values = dict(word.removeprefix("--").split("=", 1) for word in sys.argv[1:] if "=" in word)
    if "--describe" in sys.argv:
        print(json.dumps(DESCRIPTION))
    elif "--check" in sys.argv:
        print(json.dumps({"values": values}))
    else:
        with open(values["path"], "a") as file:
            run(file)
