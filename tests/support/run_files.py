"""Run folders written by hand, for the tests of what looks at one: they can hold what no short run would."""

import fcntl
import json
import os

from harness import write_json

MANIFEST = """[run]
model = tiny
[wiring]
loader -> trainer
trainer <-> averager
trainer -> checkpointer
* -> logger
"""
HOSTILE = "</script><img src=x onerror=alert(1)>'\"&amp;%s%n\033]0;title\007\033[2J\x9b31m\u202egnp\u2066\r\n"
SHOWN_HOSTILE = (
    "</script><img src=x onerror=alert(1)>'\"&amp;%s%n"
    r"\x1b]0;title\x07\x1b[2J\xc2\x9b31m\xe2\x80\xaegnp\xe2\x81\xa6\x0d\x0a"
)
STEERING = "[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"


def record(event, **fields):
    return {"event": event, "time": 1e9 + fields.get("step", 0), **fields}


def step(number, waits=None, **fields):
    """It takes a second, and one more for each second of waiting."""
    waits = {"loader": 0, "averager": 0, **(waits or {})}
    seconds = 1 + sum(waits.values())
    usual = {
        "epoch": 1,
        "loss": 2 + 1 / number,
        "lr": 3e-4,
        "grad_norm": 0.5,
        "tokens": 1000,
        "tokens_per_second": 1000 / seconds,
        "step_seconds": seconds,
        "forward_seconds": 0.3,
        "backward_seconds": 0.5,
        "optimizer_seconds": 0.1,
        "wait_seconds": waits,
        "device_bytes": 2**20,
        "host_bytes": 2**30,
    }
    return record("step", step=number, **{**usual, **fields})


def as_lines(records):
    """Bytes stand as they are."""
    return b"".join(each if isinstance(each, bytes) else json.dumps(each).encode() + b"\n" for each in records)


class RunFiles:
    def __init__(self, folder, records=(), manifest=MANIFEST, state="finished", stages=(), **status):
        self.folder = folder
        self.metrics = folder / "metrics.jsonl"
        self.set_status(state, stages, **status)
        (folder / "run.pipe").write_bytes(manifest.encode(errors="surrogateescape"))
        self.replace(records)

    def set_status(self, state, stages=(), **more):
        status = {"state": state, "step": 0, "pid": os.getpid(), "stages": list(stages), **more}
        write_json(self.folder / "status.new", status).rename(self.folder / "status.json")

    def append(self, *records):
        with self.metrics.open("ab") as file:
            file.write(as_lines(records))

    def replace(self, records):
        (self.folder / "metrics.new").write_bytes(as_lines(records))
        (self.folder / "metrics.new").rename(self.metrics)

    def held(self):
        """This process stands for the supervisor until the returned file is closed."""
        lock = (self.folder / "lock").open("w")
        fcntl.lockf(lock, fcntl.LOCK_EX)
        return lock


def hostile_run(folder):
    """Every text that a run's files can hold is HOSTILE, and where a file can hold them, stray bytes follow."""
    text, one_line = HOSTILE, HOSTILE.rstrip() + "\udcff"
    records = [
        record("start", step=0, steps=3, parameters=5, device=text, precision=text),
        step(1, waits={text: 5}, task_loss={text: 1.0}),
        as_lines([step(2, waits={text: 5}, task_loss={"STRAY": 1.0})]).replace(b"STRAY", b"stray\xff\xc0"),
        record("eval", step=2, split=text, loss=1.0, task_loss={text: 1.0}),
        record("spike", step=2, task=text, loss=9, previous=1, records=[{"file": text, "line": 7, "loss": 9}]),
        record("skip", step=2, reason=text),
        record("checkpoint", step=2, path=text, reason=text),
        record("bad_record", file=text, line=1, cause=text),
        record("warning", stage=text, message=text),
        record(text, **{text: text}),
        record("swap", step=2, stage=text, command=text, in_place=True),
        record("restart", step=2, stage=text, cause=text, rollback=False, count=1),
        record("stopped", step=2, weights_hash=text),
    ]
    manifest = f"[run]\nmodel = {one_line}\n[loader]\ncommand = {one_line}\n[wiring]\nloader -> {one_line}\n"
    stages = [{"name": text, "pid": 0, "state": text, "doing": text, "command": text}]
    return RunFiles(folder, records, manifest, "failed", stages, cause=text)


def scored_evaluation(names, **fields):
    """A classifier's `eval`, in which class N has N + 1 of its 200 records taken for the next class."""
    count = len(names)
    matrix = [[0] * count for _ in names]
    for label, row in enumerate(matrix):
        row[label], row[(label + 1) % count] = 199 - label, label + 1
    classes = [
        {"id": id, "class": name, "precision": 0.5, "recall": 0.25, "f1": (199 - id) / 200, "support": 200}
        for id, name in enumerate(names)
    ]
    pair = {"label": names[-1], "predicted": names[0]}
    usual = {
        "step": 100,
        "split": "valid",
        "loss": 1,
        "rows": 200 * count,
        "classes": count,
        "macro_f1": 0.75,
        "per_class": classes,
        "confusion": matrix,
        "most_confused": [pair | {"count": count}],
        "mistakes": [pair | {"file": HOSTILE, "line": 7, "loss": 9, "probability": 0.9}],
    }
    return record("eval", **usual | fields)
