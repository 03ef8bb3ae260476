"""Remote blocks: speed on loopback and over a slow network, and memory. docs/remote.md explains the method.

`make bench-remote` runs it, with tests/support on the path for its network namespaces.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from pathlib import Path

from contestant import Contestant, Record, family

GRADPIPE = str(Path(os.environ.get("GRADPIPE_BIN", "build/bin")).resolve() / "gradpipe")
SMALL = {"model_type": "llama", "vocab_size": 2048, "hidden_size": 192, "intermediate_size": 512}
SMALL |= {"num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": True}
ENDLESS = ["run.steps=1000000", "trainer.speed_warmup=", "checkpointer.every=never"]
WAYS = ["", "forward_", "backward_"]
TRIALS = [
    ("one by one", 1, "fp32", 1),
    ("in flight", 16, "fp32", 1),
    ("in flight", 16, "bf16", 1),
    ("two clients, summed", 16, "bf16", 2),
]
LOCAL = ["trainer.remote=", "run.key=", "trainer.recompute=true"]


class Bench:
    """Starts the shipped manifests in a scratch folder. All that it has started ends with it."""

    def __init__(self, stack: ExitStack, model: str | None, layers: int = 6) -> None:
        self.stack, self.runs = stack, 0
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.model = model or str(self.folder / "config.json")
        (self.folder / "config.json").write_text(json.dumps(SMALL | {"num_hidden_layers": layers}))
        subprocess.run([GRADPIPE, "keygen", self.folder / "key"], check=True, capture_output=True)
        self.common = [f"run.model={self.model}", f"run.key={self.folder}/key", "run.device=cpu"]
        plan = subprocess.check_output([GRADPIPE, "check", "serve-blocks", *self.common, "server.blocks=1", "--json"])
        self.layers: int = json.loads(plan)["model_layers"]

    def start(self, manifest: str, overrides: Sequence[str], entry: Sequence[str] = ()) -> Contestant:
        self.runs += 1
        folder = self.folder / f"run{self.runs}"
        command = [*entry, GRADPIPE, "run", manifest, *self.common, f"run.dir={folder}", *overrides]
        return self.stack.enter_context(closing(Contestant(manifest, command, {}, folder / "metrics.jsonl")))

    def serve(self, endpoints: Sequence[str], entries: Sequence[Sequence[str]] = ()) -> list[Contestant]:
        """Equal spans."""
        servers = []
        for index, endpoint in enumerate(endpoints):
            span = ":".join(str(self.layers * place // len(endpoints)) for place in (index, index + 1))
            keys = [f"server.listen={endpoint}", f"server.blocks={span}", f"server.peers={endpoints[0]}"]
            servers.append(self.start("serve-blocks", keys, entries[index] if entries else ()))
        while not all(
            server.records("serving") and len(server.records("server")) >= len(servers) - 1 for server in servers
        ):
            time.sleep(0.1)
        return servers

    def train(self, endpoints: Sequence[str], *overrides: str, entry: Sequence[str] = ()) -> Contestant:
        where = ["trainer.remote=" + ",".join(endpoints)] if endpoints else LOCAL
        return self.start("remote-prompt-tune", [*ENDLESS, *where, *overrides], entry)


@contextmanager
def bench(model: str | None, layers: int = 6) -> Iterator[Bench]:
    with ExitStack() as stack:
        yield Bench(stack, model, layers)


def loopback(count: int) -> list[str]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"tcp://127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def steps_of(run: Contestant, count: int) -> list[Record]:
    while len(run.records()) < count:
        time.sleep(0.05)
    return run.records()[:count]


def median_of(steps: Sequence[Record], field: str) -> float:
    return float(statistics.median(step[field] for step in steps))


def report_loopback(model: str | None, steps: int, overrides: list[str]) -> None:
    """The two take turns on the cores, since a shared machine's speed drifts."""
    with bench(model) as runs:
        endpoints = loopback(3)
        servers = runs.serve(endpoints)
        remote, local = runs.train(endpoints, *overrides), runs.train([], *overrides)
        for run in (remote, local):
            while not run.records("start"):
                time.sleep(0.05)
            run.pids = family(run.process.pid)
        remote.pids += [pid for server in servers for pid in family(server.process.pid)]
        for run in (remote, local):
            run.take_turn(0)
            run.turns.clear()
        while waiting := [run for run in (remote, local) if not run.turns or len(run.spans()) < steps]:
            for run in waiting:
                run.take_turn(1)
        tokens = local.records()[0]["tokens"]
        print(f"on loopback, {runs.layers} layers{'tokens/s':>22}")
        print(f"  {'local, recompute = true':<34}{tokens / local.step_seconds():>10,.0f}")
        print(f"  {'three servers':<34}{tokens / remote.step_seconds():>10,.0f}", end="")
        print(f"{local.step_seconds() / remote.step_seconds():>8.2f} times", flush=True)


def report_round_trip(model: str | None, steps: int, overrides: list[str]) -> None:
    with import_module("internet").Internet(5, round_trip=0.1, bits_per_second=1e8) as net, bench(model) as runs:
        endpoints = [f"tcp://{address}:7400" for address in net.addresses[:3]]
        runs.serve(endpoints, net.entries)
        print(f"\n{'100 ms, 100 Mbit/s':<36}{'tokens/s':>10}{'forward':>10}{'backward':>10}")
        for name, in_flight, dtype, clients in TRIALS:
            keys = [f"trainer.remote_in_flight={in_flight}", f"trainer.remote_dtype={dtype}", *overrides]
            started = [runs.train(endpoints, *keys, entry=entry) for entry in net.entries[3 : 3 + clients]]
            measured = [steps_of(run, 1 + steps)[1:] for run in started]
            for run in started:
                run.close()
            speeds = [sum(median_of(each, f"{way}tokens_per_second") for each in measured) for way in WAYS]
            print(f"  {name:<26}{dtype:<8}" + "".join(f"{speed:>10,.0f}" for speed in speeds), flush=True)


def peak_mib(run: Contestant, stage: str) -> float:
    stages = json.loads(run.path.with_name("status.json").read_text())["stages"]
    status = Path(f"/proc/{next(each['pid'] for each in stages if each['name'] == stage)}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def report_memory(overrides: list[str]) -> None:
    print(f"\n{'peak resident memory':<36}{'MiB':>10}")
    for layers in (3, 12, 48):
        with bench(None, layers) as runs:
            endpoints = loopback(3)
            runs.serve(endpoints)
            run = runs.train(endpoints, *overrides)
            steps_of(run, 2)
            print(f"  {f'a client, {layers} layers':<34}{peak_mib(run, 'trainer.0'):>10.1f}", flush=True)
    for count in (1, 4, 16):
        with bench(None, 3) as runs:
            endpoints = loopback(1)
            server = runs.serve(endpoints)[0]
            for run in [runs.train(endpoints, *overrides) for _ in range(count)]:
                steps_of(run, 2)
            print(f"  {f'a server, clients: {count}':<34}{peak_mib(server, 'server'):>10.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["loopback", "round-trip", "memory"])
    parser.add_argument("--model", help="for the speeds; unless set, a small Llama with random weights")
    parser.add_argument("--steps", type=int, default=3, help="that are measured")
    parser.add_argument("overrides", nargs="*", help="for each client, and for the local run")
    asked = parser.parse_args()
    if asked.only in (None, "loopback"):
        report_loopback(asked.model, asked.steps, asked.overrides)
    if asked.only in (None, "round-trip"):
        report_round_trip(asked.model, asked.steps, asked.overrides)
    if asked.only in (None, "memory"):
        report_memory(asked.overrides)


if __name__ == "__main__":
    main()
