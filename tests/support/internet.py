"""Hosts in network namespaces, joined by tests/support/relay.c with a given round trip and rate."""

import subprocess
from contextlib import ExitStack
from itertools import permutations
from pathlib import Path

import pytest

from group import entry, ip, namespace
from harness import BIN

RELAY = BIN.parent / "tests/relay"
VANISHES, PASSES, PASSES_UNLESS_OPENING = range(3)


class Internet:
    """Host N is at `addresses[N]`, and `entries[N]` is the command that enters it. Each has a line of `bits_per_second`
    in either direction. The hosts in `outbound` take no connections, as behind NAT."""

    def __init__(self, count, round_trip=0.0, bits_per_second=1e10, outbound=()):
        self.count, self.line, self.outbound = count, (round_trip, bits_per_second), outbound
        self.addresses = [f"10.0.0.{host + 1}" for host in range(count)]

    def __enter__(self):
        if not Path("/dev/net/tun").exists():
            pytest.skip("this machine has no /dev/net/tun")
        assert RELAY.exists(), f"make {RELAY}"
        with ExitStack() as stack:
            holders = [stack.enter_context(namespace()) for _ in range(self.count)]
            self.entries = [entry(holder) for holder in holders]
            command = [RELAY, *map(str, (*self.line, *holders))]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.relay = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            assert self.sent_bytes() == [0] * self.count
            for holder, address in zip(holders, self.addresses, strict=True):
                assert ip(holder, f"address add {address}/24 dev eth0", "link set eth0 mtu 9000 txqueuelen 5000 up")
            self.mend()
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def ask(self, line):
        print(line, file=self.relay.stdin, flush=True)
        return [int(word) for word in self.relay.stdout.readline().split()]

    def sent_bytes(self):
        """By host, with the headers of IP and TCP."""
        return self.ask("count")

    def cut(self, side, other_side=None):
        """Packets between the hosts of `side` and those of `other_side`, or all the rest, vanish."""
        for one in side:
            for other in set(range(self.count)) - set(side) if other_side is None else other_side:
                self.ask(f"pass {one} {other} {VANISHES}")
                self.ask(f"pass {other} {one} {VANISHES}")

    def mend(self):
        for sender, receiver in permutations(range(self.count), 2):
            self.ask(f"pass {sender} {receiver} {PASSES_UNLESS_OPENING if receiver in self.outbound else PASSES}")
