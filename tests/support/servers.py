"""Block servers on loopback."""

import signal
from pathlib import Path

from group import free_port
from harness import Run, gradpipe, wait_until


def new_endpoint():
    return f"tcp://127.0.0.1:{free_port()}"


def make_key(path):
    if not path.exists():
        gradpipe("keygen", path)
    return path


def warnings(run):
    return [record["message"] for record in run.records("warning")]


def wait_for(run, condition, what):
    def reached():
        assert run.process.poll() is None, run.process.stderr.read()
        return condition()

    return wait_until(reached, what)


def wait_for_warning(run, *words):
    return wait_for(run, lambda: next((text for text in warnings(run) if all(w in text for w in words)), None), words)


def table(run):
    """The rows of the one stage that shows a table."""
    return next((stage["table"]["rows"] for stage in run.status()["stages"] if "table" in stage), [])


def peak_resident_bytes(pid):
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


class Server(Run):
    """Settings are keywords, as a Run's."""

    def __init__(self, base, model, blocks, name=None, **settings):
        self.key = settings.get("run__key") or make_key(base / "blocks.key")
        self.listen = settings.get("server__listen") or new_endpoint()
        self.endpoint = settings.get("server__announce") or self.listen
        name = name or f"server-{self.listen.rpartition(':')[2]}"
        others = ["run__tokenizer", "run__steps", "run__epochs", "loader__data", "loader__batch", "loader__seq_len"]
        others.append("trainer__lr")
        usual = dict.fromkeys([*others, "trainer__threads"]) | {
            "run__model": model,
            "run__key": self.key,
            "server__listen": self.listen,
            "server__blocks": blocks,
            "server__threads": 1,
            "server__max_tokens": 512,
            "logger__tensorboard": "false",
        }
        super().__init__(base, name, **usual | settings)
        self.manifest.write_text(self.manifest.read_text() + "[wiring]\n* -> logger\n")

    def serving(self, times=1):
        """Waits until it does, and returns its layers."""
        wait_for(self, lambda: len(self.records("serving")) >= times, "the server")
        return self.records("serving")[-1]["layers"]

    def stop(self):
        """Returns how many calls it has answered."""
        self.process.send_signal(signal.SIGTERM)
        self.end(75)
        return sum(record["calls"] for record in self.records("served"))


def serve(base, model, *spans, **settings):
    """Servers that have learned of each other through the first."""
    first = Server(base, model, spans[0], **settings).start()
    rest = [Server(base, model, span, server__peers=first.endpoint, **settings).start() for span in spans[1:]]
    for server in (first, *rest):
        server.serving()
    wait_for(first, lambda: len(first.records("server")) >= len(rest), "the others")
    return [first, *rest]


def through(*servers):
    """A run's overrides."""
    return [f"run.key={servers[0].key}", "trainer.remote=" + ",".join(server.endpoint for server in servers)]
