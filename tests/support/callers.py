"""A caller that speaks the block servers' protocol, and a go-between that can meddle with it. Both need pyzmq."""

import struct
import threading

import msgpack
import zmq

from harness import PATIENCE_SECONDS
from servers import Server, new_endpoint, through, wait_for


def curve_socket(kind, key):
    socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.curve_secretkey = secret = key.read_bytes().strip()
    if kind == zmq.ROUTER:
        socket.curve_server = True
    else:
        socket.curve_publickey = socket.curve_serverkey = zmq.curve_public(secret)
    return socket


def message(kind, step=0, **fields):
    return msgpack.packb({"v": 1, "type": kind, "step": step, **fields})


def packed(values):
    return struct.pack(f"<{1 + len(values)}f", 1, *values)


class Caller:
    """A client written from docs/protocol.md."""

    def __init__(self, server):
        self.socket = curve_socket(zmq.DEALER, server.key)
        self.socket.connect(server.listen)
        self.socket.send(message("describe"))
        self.card, self.number = self.receive("card")[0], 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def receive(self, *kinds):
        while True:
            assert self.socket.poll(1000 * PATIENCE_SECONDS)
            first, *payload = self.socket.recv_multipart()
            if (fields := msgpack.unpackb(first))["type"] in kinds:
                return fields, b"".join(payload)

    def call(self, body=None, **changes):
        """Unless changed, forward, with one record of 4 tokens of width 32."""
        self.number += 1
        fields = {key: self.card[key] for key in ("first", "end", "weights")}
        fields |= {"backward": False, "trains": False, "dtype": "fp32", "width": 32, "tokens": 4, "records": 1}
        self.socket.send(message("call", self.number, **fields | {"prompt_rows": 0} | changes))
        body = struct.pack("<2i", 0, 4) + packed([0.5] * 4 * 32) if body is None else body
        if body:
            self.socket.send_multipart([message("piece", self.number), body])
        return self

    def refusal(self):
        fields = self.receive("refusal", "answer")[0]
        assert fields["type"] == "refusal"
        return fields

    def answer(self):
        fields = self.receive("refusal", "answer")[0]
        assert fields["type"] == "answer", fields
        body = self.receive("piece")[1]
        self.socket.send(message("receipt", fields["step"]))
        return body


class GoBetween(threading.Thread):
    """A server that all reach through this thread. `meddle` sees each message in either direction, with its frames,
    and returns the frames to pass on. Once it has called `vanish`, the server and its address are gone."""

    was_called = False

    def __init__(self, base, model, blocks, meddle, **settings):
        super().__init__(daemon=True)
        self.server = Server(base, model, blocks, server__announce=new_endpoint(), **settings)
        self.key, self.endpoint, self.meddle, self.ended = self.server.key, self.server.endpoint, meddle, False

    def __enter__(self):
        self.front, self.backs = curve_socket(zmq.ROUTER, self.key), {}
        self.front.bind(self.endpoint)
        self.unlocked = threading.Event()
        self.unlocked.set()
        self.server.start().serving()
        self.start()
        return self

    def __exit__(self, *_):
        self.ended = True
        self.join()

    def vanish(self):
        self.server.kill()
        self.ended = True

    def run_with_spares(self, run, others, spares):
        """The spares start once the run has called this server, which answers once the run knows of them."""
        self.unlocked.clear()
        run.start(*through(self, *others, *spares), "trainer.remote_timeout=5m")
        wait_for(run, lambda: self.was_called, "a call")
        for spare in spares:
            spare.start()
        wait_for(run, lambda: len(run.records("server")) == 1 + len(others) + len(spares), "the spares")
        self.unlocked.set()
        run.end(0)
        return run

    def pass_on(self, frames, to, *envelope):
        if msgpack.unpackb(frames[0])["type"] == "call":
            self.was_called = True
            self.unlocked.wait(PATIENCE_SECONDS)
        if (frames := self.meddle(self, msgpack.unpackb(frames[0]), frames)) and not self.ended:
            to.send_multipart([*envelope, *frames])

    def run(self):
        while not self.ended:
            ready = zmq.select([self.front, *self.backs.values()], [], [], 0.05)[0]
            for caller, back in self.backs.items():
                if back in ready:
                    self.pass_on(back.recv_multipart(), self.front, caller)
            if self.front in ready:
                caller, *frames = self.front.recv_multipart()
                if caller not in self.backs:
                    self.backs[caller] = curve_socket(zmq.DEALER, self.key)
                    self.backs[caller].connect(self.server.listen)
                self.pass_on(frames, self.backs[caller])
        for socket in (self.front, *self.backs.values()):
            socket.close()
