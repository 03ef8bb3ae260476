"""Shared by the Python tests, on the standard library alone: running gradpipe, reading its files, small models."""

import array
import json
import os
import random
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
STAND_INS = ROOT / "tests/support/stages"
BIN = Path(os.environ.get("GRADPIPE_BIN", ROOT / "build/bin")).resolve()
GRADPIPE = BIN / "gradpipe"
STORIES = ROOT / "share/text/stories.txt"
PATIENCE_SECONDS = int(
    os.environ.get("GRADPIPE_TEST_PATIENCE", 300)
)  # only so that a hang ends; nothing is asserted about speed

TINY_LLAMA = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}

# For a resume in one plain process, which would otherwise keep the run's layout.
PLAIN_LAYOUT = [f"trainer.{key}=" for key in ("replicas", "tensor_parallel", "zero", "offload")]


def shared_file(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"../shared/data/{name} is not here")
    return path


def hub_model(name):
    from downloads import download

    return download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def gradpipe(*arguments, code=0, **options):
    done = subprocess.run(
        [GRADPIPE, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=PATIENCE_SECONDS, **options
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def refused(*arguments, naming):
    """Bad input: exit 2, and one line that has all the words in `naming`."""
    lines = gradpipe(*arguments, code=2).stderr.splitlines()
    assert len(lines) == 1, lines
    for word in naming:
        assert str(word) in lines[0]
    return lines[0]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return result


def kill_started_runs():
    """Returns how many were still running."""
    running = [process for process in Run.started if process.poll() is None]
    for process in Run.started:
        process.kill()
        process.wait()
        if process.stderr:
            process.stderr.close()
    Run.started.clear()
    return len(running)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2))
    return path


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def numbered_records(count, length=6):
    """Records of token ids whose first id is their number."""
    draw = random.Random(count)
    return [{"input_ids": [number] + [draw.randrange(256) for _ in range(length - 1)]} for number in range(count)]


def write_safetensors(path, tensors):
    """`tensors` maps a name to (shape, floats)."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, (shape, values) in tensors.items():
        raw = array.array("f", values).tobytes()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def read_safetensors(path):
    raw = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    header = json.loads(raw[8:start])
    header.pop("__metadata__", None)
    assert {entry["dtype"] for entry in header.values()} == {"F32"}
    data = raw[start:]
    return {
        name: (entry["shape"], array.array("f", data[slice(*entry["data_offsets"])]).tolist())
        for name, entry in header.items()
    }


def assert_same_run(run, unbroken):
    assert run.weights_hash() == unbroken.weights_hash()
    for event, fields in (
        ("step", ("step", "epoch", "loss", "grad_norm", "lr", "targets")),
        ("eval", ("step", "loss")),
    ):
        for field in fields:
            assert [record[field] for record in run.records(event)] == [
                record[field] for record in unbroken.records(event)
            ]


class Run:
    """A manifest and its run folder. Settings are keywords, with __ for the dot: Run(tmp, trainer__lr=0.1).
    None leaves a key unset. Unless told otherwise, a run without steps has one epoch, and none validates on the way."""

    started = []  # conftest.py ends these after each test
    abandoned = []  # those that a test has killed, and need not start again to sweep their sockets away

    def __init__(self, base, name="run", **settings):
        self.folder = base / name
        self.manifest = base / f"{name}.pipe"
        usual = {
            "run__dir": self.folder,
            "run__model": write_json(base / "tiny/config.json", TINY_LLAMA),
            "run__tokenizer": "bytes",
            "run__steps": 6,
            "loader__data": STORIES,
            "loader__batch": 4,
            "loader__seq_len": 16,
            "trainer__lr": 0.01,
            "trainer__threads": 1,
        }
        settings = usual | settings
        if settings["run__steps"] is None:
            settings.setdefault("run__epochs", 1)
        if (settings.get("loader__split") or settings.get("loader__valid")) and "trainer__command" not in settings:
            settings.setdefault("trainer__eval_every", "never")
        sections = {}
        for key, value in settings.items():
            section, _, key = key.partition("__")
            if value is not None:
                sections.setdefault(section, []).append(f"{key} = {value}\n")
        self.manifest.write_text("".join(f"[{name}]\n{''.join(lines)}" for name, lines in sections.items()))

    def run(self, *overrides, code=0):
        self.output = gradpipe("run", self.manifest, *overrides, code=code)
        return self

    def start(self, *overrides):
        command = [GRADPIPE, "run", self.manifest, *map(str, overrides)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, encoding="utf-8")
        # On busy cores it would otherwise take many more steps before the test has acted.
        os.setpriority(os.PRIO_PROCESS, self.process.pid, min(os.nice(0) + 5, 19))
        Run.started.append(self.process)
        return self

    def end(self, code):
        """Waits for a started run, and returns its standard error."""
        errors = self.process.communicate(timeout=PATIENCE_SECONDS)[1]
        assert self.process.returncode == code, errors
        return errors

    def kill(self):
        """With its supervisor, so it does not come back."""
        self.process.kill()
        self.process.wait()
        Run.abandoned.append(self.process)

    def last_step(self):
        """It parses only the last records, since it is asked hundreds of times a second."""
        newest_first = map(json.loads, reversed(self.lines()))
        return next((record["step"] for record in newest_first if record["event"] == "step"), 0)

    def wait_for_step(self, step):
        def reached():
            assert self.process.poll() is None, self.process.stderr.read()
            return self.last_step() >= step

        wait_until(reached, f"step {step}")
        return self

    def stop_after(self, step, *overrides):
        self.start(*overrides).wait_for_step(step).process.send_signal(signal.SIGTERM)
        self.end(75)
        return self

    def status(self):
        return json.loads(gradpipe("status", self.folder, "--json").stdout)

    def pids(self):
        return {stage["name"]: stage["pid"] for stage in self.status()["stages"]}

    def ctl(self, *words, code=0):
        done = gradpipe("ctl", self.folder, *words, code=code)
        return (done.stderr if code else done.stdout).strip()

    def check(self, *overrides):
        return json.loads(gradpipe("check", self.manifest, *overrides, "--json").stdout)

    def rows(self, *arguments):
        return [json.loads(line) for line in gradpipe("data", self.manifest, *arguments, "--json").stdout.splitlines()]

    def lines(self):
        path = self.folder / "metrics.jsonl"
        return path.read_bytes().split(b"\n")[:-1] if path.exists() else []

    def records(self, event=None):
        quoted = f'"{event}"'.encode() if event else b""
        lines = [line for line in self.lines() if quoted in line]
        return [record for record in map(json.loads, lines) if event in (None, record["event"])]

    def series(self, field):
        return [record[field] for record in self.records("step")]

    def weights_hash(self):
        last = self.records()[-1]
        assert last["event"] == "done"
        return last["weights_hash"]

    def checkpoints(self):
        return [int(path.name.removeprefix("step-")) for path in sorted(self.folder.glob("checkpoints/*"))]

    def checkpoint(self, step):
        return self.folder / f"checkpoints/step-{step:06}"

    def weights(self):
        return read_safetensors(self.folder / "final/model.safetensors")
