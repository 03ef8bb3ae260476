"""The peers of a swarm, each a whole run: on loopback, or on the hosts of an Internet."""

import json
import subprocess

from group import free_port
from harness import GRADPIPE, PATIENCE_SECONDS, Run, gradpipe, wait_until

SWARM = {"averager__mode": "swarm", "averager__target_batch": 8}
# With a momentum, which is state that peers must hand over.
DILOCO = {"averager__mode": "diloco", "averager__local_steps": 3, "averager__outer_momentum": 0.9}
# Nobody is lost or late on a loaded machine.
PATIENT = {"averager__peer_timeout": "10m"}
# It goes on until it is stopped.
ENDLESS = {"run__steps": 1000000, "trainer__schedule": "constant"}


class Peer(Run):
    def __init__(self, base, name, entry, endpoint, **settings):
        super().__init__(base, name, **settings)
        self.entry, self.endpoint, self.errors_path = entry, endpoint, base / f"{name}.errors"

    def start(self, *overrides):
        with self.errors_path.open("w") as errors:
            command = [*self.entry, GRADPIPE, "run", self.manifest, *map(str, overrides)]
            self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        Run.started.append(self.process)
        return self

    def end(self, code=0, seconds=PATIENCE_SECONDS):
        """Returns its last line."""
        assert self.process.wait(seconds) == code, self.errors_path.read_text()
        return "".join(self.errors_path.read_text().splitlines()[-1:])

    def wait_for(self, condition, what):
        def reached():
            has_ended, result = self.process.poll() is not None, condition()
            assert result or not has_ended, (what, self.errors_path.read_text(), self.log())
            return result

        return wait_until(reached, what)

    def log(self):
        path = self.folder / "logs/averager.log"
        return path.read_text() if path.exists() else ""

    def wait_for_words(self, words, count=1):
        self.wait_for(lambda: self.log().count(words) >= count, words)
        return self

    def last_update(self):
        """Its newest record of one, without reading them all."""
        path = self.folder / "metrics.jsonl"
        if not path.exists():
            return {"step": 0}
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - 30000, 0))
            lines = [line for line in file.read().split(b"\n")[1:-1] if b'"own_rows"' in line]
        return json.loads(lines[-1]) if lines else {"step": 0}

    def wait_for_step(self, step):
        self.wait_for(lambda: self.last_update()["step"] >= step, f"step {step}")
        return self

    def wait_for_share(self, peers):
        """Until, from now on, it has had rows in an update of that many peers. Returns the step."""
        after = self.last_update()["step"]

        def shares():
            last = self.last_update()
            return last["step"] > after and last["peers"] == peers and last["own_rows"] and last["step"]

        return self.wait_for(shares, f"a share among {peers}")

    def hashes(self):
        return {record["step"]: record["weights_hash"] for record in self.records() if "own_rows" in record}

    def stage(self, name):
        return next((stage for stage in self.status()["stages"] if stage["name"] == name), {"state": None})

    def table(self):
        return self.stage("averager").get("table", {})


class Swarm:
    def __init__(self, base, internet=None, **settings):
        base.mkdir(exist_ok=True)
        self.base, self.internet, self.peers = base, internet, []
        self.key = base / "swarm.key"
        gradpipe("keygen", self.key)
        self.settings = {"run__key": self.key, **settings}

    def add(self, through=None, listens=True, host=None, **settings):
        """A peer that has yet to start. It joins through the first, unless it is the first."""
        number = len(self.peers)
        host = number if host is None else host
        if self.internet:
            entry, endpoint = self.internet.entries[host], f"tcp://{self.internet.addresses[host]}:7000"
        else:
            entry, endpoint = [], f"tcp://127.0.0.1:{free_port()}"
        through = through or next(iter(self.peers), None)
        own = {"averager__listen": endpoint if listens else None, "averager__peers": through and through.endpoint}
        self.peers.append(Peer(self.base, f"peer{number}", entry, endpoint, **self.settings | own | settings))
        return self.peers[-1]

    def run(self, *each_ones_settings, seconds=PATIENCE_SECONDS):
        """All from the first step to the last, which must leave them with the same weights."""
        for settings in each_ones_settings:
            self.add(averager__min_peers=len(each_ones_settings), **settings).start()
        for peer in self.peers:
            peer.end(seconds=seconds)
        assert len({peer.weights_hash() for peer in self.peers}) == 1
        return self.peers


def assert_agree(*peers, since=0):
    """At each step that they all have a record of."""
    hashes = [peer.hashes() for peer in peers]
    common = [step for step in set.intersection(*map(set, hashes)) if step >= since]
    assert common and all(len({each[step] for each in hashes}) == 1 for step in common)


def meet(*peers):
    """Until all share in an update, and have the same weights after it."""
    step = max(peer.wait_for_share(len(peers)) for peer in peers)

    def agree():
        last = [peer.last_update() for peer in peers]
        at = min(record["step"] for record in last)
        hashes = {peer.hashes().get(at) for peer in peers} if at >= step else set()
        return len(hashes) == 1 and None not in hashes and at

    return peers[0].wait_for(agree, "one weights_hash")
