"""The stage protocol of docs/protocol.md, for the examples beside this file. It needs pyzmq, msgpack and numpy."""

import json
import math
import mmap
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import msgpack
import numpy as np
import zmq
from numpy.typing import NDArray

Message = dict[str, Any]
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class BadInput(Exception):
    """Ends the run with exit code 2 and no restart. Any other exception is a crash, and the stage is started again."""

    def __init__(self, cause: str, key: str = "") -> None:
        self.cause, self.key = cause, key


@dataclass
class Option:
    name: str
    help: str
    default: str | None = None
    read: Callable[[str], Any] = str  # raises ValueError for a bad value
    resume: str = "fixed"
    needed: bool = False

    def value(self, text: str | None) -> Any:
        text = self.default if text is None else text
        if text is None and self.needed:
            raise BadInput(f"is needed. {self.help}", self.name)
        try:
            return None if text is None else self.read(text)
        except ValueError as cause:
            raise BadInput(str(cause), self.name) from None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{text} is not a whole number from 1")
    return int(text)


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def pack(kind: str, step: int, fields: Message) -> bytes:
    return bytes(msgpack.packb({**fields, "v": 1, "type": kind, "step": step}))


class Segment:
    """Shared memory, which only grows. One process writes it, and its peers read it."""

    def __init__(self, descriptor: int, writes: bool) -> None:
        self.descriptor = descriptor
        self.access = mmap.ACCESS_WRITE if writes else mmap.ACCESS_READ
        self.memory: mmap.mmap | bytes = b""
        self.places: dict[object, tuple[int, int]] = {}

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def reserve(self, offset: int, size: int) -> None:
        os.posix_fallocate(self.descriptor, offset, size)

    def view(self, dtype: str, offset: int, count: int) -> NDArray[Any]:
        if offset + count * np.dtype(dtype).itemsize > len(self.memory):
            self.memory = mmap.mmap(self.descriptor, 0, access=self.access)
        return np.frombuffer(self.memory, dtype, count, offset) if count else np.empty(0, dtype)

    def get(self, arrays: Message) -> dict[str, NDArray[Any]]:
        """Views of a batch's `arrays`."""
        return {
            name: self.view(each["dtype"], each["offset"], math.prod(each["shape"])).reshape(each["shape"])
            for name, each in arrays.items()
        }

    def put(self, slot: object, arrays: dict[str, Any]) -> Message:
        """Overwrites the slot's last batch, and returns `arrays` for the message. New room is taken from the end, since
        a trainer may still be reading what a predecessor wrote."""
        typed = {name: np.asarray(each, "uint8" if name == "pixels" else "int32") for name, each in arrays.items()}
        needed = sum(round_up(each.nbytes, 4) for each in typed.values())
        offset, room = self.places.get(slot, (0, 0))
        if needed > room:
            offset, room = self.places[slot] = round_up(self.size(), 64), 2 * needed
            self.reserve(offset, room)
        described = {}
        for name, values in typed.items():
            self.view(values.dtype.name, offset, values.size)[:] = values.ravel()
            described[name] = {"dtype": values.dtype.name, "shape": list(values.shape), "offset": offset}
            offset += round_up(values.nbytes, 4)
        return described


class Port:
    """One kind of edge. Peers are numbered in rank order."""

    def __init__(self, wiring: Message, hello: Message) -> None:
        self.hello = hello
        self.type, self.direction, self.serves = wiring["type"], wiring["direction"], "bind" in wiring
        self.peers = [peer["name"] for peer in wiring["peers"]]
        self.segment = Segment(wiring.get("segment", -1), writes=True)
        self.peer_segments = [Segment(peer.get("segment", -1), writes=False) for peer in wiring["peers"]]
        if self.serves:
            self.sockets = [self.new_socket(zmq.ROUTER)]
            self.sockets[0].bind(wiring["bind"])
        else:
            self.sockets = [self.dial(peer["connect"]) for peer in wiring["peers"]]

    def new_socket(self, kind: int) -> zmq.Socket[bytes]:
        made: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        made.sndhwm = made.rcvhwm = made.linger = 0
        made.reconnect_ivl = 10
        return made

    def dial(self, endpoint: str) -> zmq.Socket[bytes]:
        dealer = self.new_socket(zmq.DEALER)
        dealer.routing_id = self.hello["name"].encode()
        dealer.connect(endpoint)
        return dealer

    def send(self, peer: int, kind: str, step: int, fields: Message) -> None:
        raw = pack(kind, step, {**fields, "generation": self.hello["generation"]})
        if self.serves:
            self.sockets[0].send_multipart([self.peers[peer].encode(), raw])
        else:
            self.sockets[peer].send(raw)

    def receive(self, link: zmq.Socket[bytes]) -> tuple[int, Message]:
        *sender, raw = link.recv_multipart()
        peer = self.peers.index(sender[0].decode()) if self.serves else self.sockets.index(link)
        return peer, msgpack.unpackb(raw)


class Stage:
    """A running stage: the lifeline, the facts, and the ports in the order of the description."""

    def __init__(self, options: Message, ports: Sequence[Message]) -> None:
        self.options = options
        self.lifeline = socket.socket(fileno=3)
        self.lifeline.set_inheritable(False)
        self.facts: Message = {}
        self.identity: Message = {}
        self.kept: Message = {}  # from go on: what this stage's predecessors sent with `keep`
        self.going = self.finishing = False
        self.spoke = time.monotonic()
        self.signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup)
        for number in SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        self.hello = self.hear()
        wired = {(port["type"], port["direction"]): port for port in self.hello["ports"]}
        self.ports = [Port(wired[port["type"], port["direction"]], self.hello) for port in ports]

    def tell(self, kind: str, step: int = 0, **fields: Any) -> None:
        raw = pack(kind, step, fields)
        self.lifeline.sendall(len(raw).to_bytes(4, "little") + raw)
        self.spoke = time.monotonic()

    def read(self, size: int) -> bytes:
        raw = b""
        while len(raw) < size:
            raw += self.lifeline.recv(size - len(raw)) or sys.exit("the supervisor is gone")
        return raw

    def hear(self) -> Message:
        message: Message = msgpack.unpackb(self.read(int.from_bytes(self.read(4), "little")))
        if message["type"] == "fact":
            self.facts[message["name"]] = message["value"]
        if message["type"] == "go":
            self.going, self.identity, self.kept = True, message["identity"], message.get("kept", {})
        self.finishing |= message["type"] == "finish"
        if self.finishing and not self.going:
            sys.exit(0)
        return message

    def beat(self, idle: bool = False) -> None:
        """The heartbeat. Call it in any loop that may take long."""
        if time.monotonic() - self.spoke >= self.hello["heartbeat_seconds"] / 2:
            self.tell("alive", idle=idle)

    def wait(self, links: Sequence[zmq.Socket[bytes]] = ()) -> list[Any]:
        """Attends to the supervisor for a moment, and returns what is readable."""
        watched: list[Any] = [self.lifeline.fileno(), self.signals, *links]
        readable: list[Any] = zmq.select(watched, [], [], self.hello["heartbeat_seconds"] / 2)[0]
        if self.signals in readable and (number := os.read(self.signals, 1)[0]) in SIGNALS:
            self.tell("signal", number=number)
        if self.lifeline.fileno() in readable:
            self.hear()
        self.beat(idle=not readable)
        return readable

    def publish(self, name: str, value: Any) -> None:
        self.tell("fact", name=name, value=value)

    def finish_run(self, cause: str, step: int = 0) -> None:
        """Ends the run as finished, with final/: after `step`, or at once if it is past that. Go on serving until
        `messages` ends."""
        self.tell("finish_run", step, cause=cause)

    def fact(self, name: str) -> Message:
        """Waits for it. It is empty if no stage publishes it."""
        while name in self.hello["facts"] and name not in self.facts:
            self.wait()
        return dict(self.facts.get(name, {}))

    def ready(self, **report: Any) -> None:
        """Returns at `go`. The run folder may be changed only from then on."""
        self.tell("ready", report=report)
        while not self.going:
            self.wait()

    def messages(self) -> Iterator[tuple[Port, int, Message]]:
        """What the peers say, with the port and the peer's number, until `finish`."""
        links = {link: port for port in self.ports for link in port.sockets}
        while not self.finishing:
            for link in filter(links.__contains__, self.wait(list(links))):
                peer, message = links[link].receive(link)
                if message["generation"] == self.hello["generation"]:
                    yield links[link], peer, message


def answer(value: Message, code: int = 0) -> NoReturn:
    print(json.dumps(value))
    sys.exit(code)


def main(run: Callable[[Stage], None], options: Sequence[Option] = (), **description: Any) -> None:
    """Answers --describe and --check, or joins the pipeline and calls `run`."""
    if "--describe" in sys.argv:
        listed = [{key: vars(each)[key] for key in ("name", "help", "default", "resume")} for each in options]
        answer({"protocol": 1, "options": listed, "heartbeat": True, "restarts_in_place": True, **description})
    given = dict(word.removeprefix("--").split("=", 1) for word in sys.argv[1:] if "=" in word)
    try:
        values = {each.name: each.value(given.get(each.name)) for each in options}
    except BadInput as bad:
        answer({"key": bad.key, "cause": bad.cause}, 2)
    if "--check" in sys.argv:
        answer({"processes": 1, "values": {name: None if each is None else str(each) for name, each in values.items()}})
    if "GRADPIPE_LIFELINE" not in os.environ:
        sys.exit("this program is one stage of a pipeline; name it as a `command` in a manifest")
    stage = Stage(values, description["ports"])
    try:
        run(stage)
    except BadInput as bad:
        stage.tell("fail", code=2, cause=bad.cause, key=bad.key)
        sys.exit(2)
