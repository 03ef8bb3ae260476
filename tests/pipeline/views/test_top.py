"""`gradpipe top`, and `tail -f` beside a run that goes back."""

import contextlib
import fcntl
import json
import math
import os
import pty
import random
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import unicodedata
from pathlib import Path

import pytest

from harness import GRADPIPE, Run, gradpipe, refused, wait_until
from run_files import HOSTILE, MANIFEST, SHOWN_HOSTILE, STEERING, RunFiles, as_lines, hostile_run, record, step

START = record("start", step=0, steps=100)
ENTER, LEAVE = "\033[?1049h\033[?25l\033[?7l", "\033[?7h\033[?25h\033[?1049l"
REPEATED = ("step", "eval", "skip", "inspect", "spike")
BRAILLE = "[\u2801-\u28ff]"


def top(folder, columns=200, locale="C.UTF-8"):
    return gradpipe("top", folder, env={**os.environ, "COLUMNS": str(columns), "LC_ALL": locale}).stdout


def row_of(frame, name):
    """state, pid, memory and its unit, CPU, restarts, queue, and the words of what it does"""
    return re.search(rf"^[ ▸] {re.escape(name)} +(.*)$", frame, re.MULTILINE)[1].split()


def process_state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: process_state(pid) == "T", "the freeze")


@contextlib.contextmanager
def child(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Terminal:
    """`top` on a pseudo-terminal of its own. It knows just the sequences that `top` may use."""

    def __init__(self, folder, rows=24, columns=80, **environment):
        self.ours, self.theirs = pty.openpty()
        self.found, self.output = termios.tcgetattr(self.theirs), b""
        self.resize(rows, columns)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", GRADPIPE, "top", folder],
            stdin=self.theirs,
            stdout=self.theirs,
            env={**os.environ, "TERM": "xterm", "LC_ALL": "C.UTF-8", "NO_COLOR": "", **environment},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)
        os.close(self.theirs)

    def resize(self, rows, columns):
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def text(self):
        while select.select([self.ours], [], [], 0)[0]:
            self.output += os.read(self.ours, 65536)
        return self.output.decode(errors="ignore")

    def rows(self):
        drawn = re.findall("\033\\[(\\d+)H(.*?)\033\\[K", self.text().rpartition("\033[2J")[2])
        rows = {int(number): re.sub("\033\\[\\d*m", "", row) for number, row in drawn}
        return [rows.get(number + 1, "") for number in range(max(rows, default=0))]

    def wait_for(self, words):
        wait_until(lambda: words in "\n".join(self.rows()) or self.process.poll() is not None, words)
        assert self.process.poll() is None

    def is_restored(self):
        return self.text().endswith(LEAVE) and termios.tcgetattr(self.theirs) == self.found


def test_a_finished_run(tmp_path):
    run = Run(tmp_path, loader__split="99/1").run()
    frame = top(run.folder)
    assert frame == gradpipe("top", run.folder, "--once", env={"COLUMNS": "200", "LANG": "en_GB.utf8"}).stdout
    assert frame.startswith("finished   step 6/6") and not re.search(STEERING, frame)
    assert f"loss {run.series('loss')[-1]:.4f}   valid {run.records('eval')[-1]['loss']:.4f}" in frame
    assert re.search(BRAILLE, frame) and frame.count("●") == 3  # two points and their key
    assert all(row_of(frame, name)[:2] == ["exited", str(pid)] for name, pid in run.pids().items())
    assert "MEMORY" not in frame and frame.endswith(f"done at step 6; weights_hash {run.weights_hash()}\n")
    plain = top(run.folder, locale="C")
    assert plain.isascii() and "o valid" in plain
    refused("top", tmp_path / "nowhere", naming=["nowhere", "No such file"])
    refused("top", tmp_path, naming=["not a run folder"])


def test_a_live_run_and_its_killed_supervisor(tmp_path):
    run = Run(tmp_path, run__steps=10_000_000).start().wait_for_step(2)
    wait_until(lambda: run.status()["state"] == "running", "the status")
    pids = run.pids()
    freeze(pids["trainer.0"])
    frame = top(run.folder)
    assert re.match(r"running   step [\d,]+/10,000,000   \w+ left", frame)
    assert all(row_of(frame, name)[1:4:2] == [str(pid), "MiB"] for name, pid in pids.items())
    assert row_of(frame, "trainer.0")[0] == "frozen" and "trainer.0 holds the run back: it is frozen" in frame
    run.kill()
    frame = top(run.folder)
    assert frame.startswith("failed") and "its supervisor was killed" in frame and "MiB" not in frame


def test_memory_and_processor_cover_a_process_group_of_this_run_only(tmp_path):
    busy = "import sys; held = b'x' * 2**27; print(flush=True)\nwhile True: pass"
    wrapper = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, busy]
    with subprocess.Popen(wrapper, stdout=subprocess.PIPE, start_new_session=True) as stage:
        try:
            stage.stdout.readline()
            stages = [{"name": "loader", "pid": stage.pid, "state": "running", "restarts": 2, "queue": 5, "doing": "x"}]
            files = RunFiles(tmp_path, state="running", stages=stages)
            with files.held():
                _, _, memory, unit, _, *rest = row_of(top(tmp_path), "loader")
                assert 128 < float(memory) < 200 and unit == "MiB" and rest == ["2", "5", "x"]
                wait_until(lambda: int(row_of(top(tmp_path), "loader")[4].removesuffix("%")), "it to be seen at work")
                files.set_status("running", stages, pid=1)  # as from another machine
                assert row_of(top(tmp_path), "loader")[2:4] == ["-", "-"]
        finally:
            os.killpg(stage.pid, signal.SIGKILL)


def waiting(for_whom, seconds=7):
    return {"state": "waiting", "waits_for": for_whom, "waited": seconds}


@pytest.mark.parametrize(
    ("waits", "stages", "verdict"),
    [
        ({"loader": 0.01}, {}, "No stage holds the run back: the trainers compute 99.0%"),
        ({"checkpointer": 3, "loader": 1}, {}, "checkpointer holds the run back: the trainers wait for it 60%"),
        ({"loader": 1}, {"loader": {"queue": 0}}, "loader holds the run back: the trainers wait for it 50%"),
        ({"loader": 1}, {"loader": {"queue": 3}}, "dedupe holds the run back: the trainers wait for it 50%"),
        ({"loader": 1}, {}, "dedupe, or a stage before it, holds the run back"),
        ({}, {"trainer.0": waiting("dedupe"), "loader": {"state": "restarting"}}, "loader holds the run back"),
        ({}, {"trainer.0": waiting("averager", 0.1)}, "No stage holds"),
        (
            {"checkpointer": 3},
            {
                "trainer.0": waiting("averager", 9),
                "averager": waiting("trainer.1"),
                "trainer.1": waiting("dedupe"),
                "dedupe": {"doing": "hashing"},
            },
            "dedupe holds the run back: trainer.0 has waited 9.0s for averager, which waits for trainer.1, which "
            "waits for dedupe (hashing)",
        ),
        ({}, {"trainer.0": waiting("dedupe"), "dedupe": waiting("trainer.0")}, "dedupe holds the run back"),
        (
            {},
            {"trainer.1": waiting("averager"), "averager": {**waiting("trainer.0"), "state": "restarting"}},
            "averager holds the run back: trainer.1 has waited 7.0s for averager, which is restarting",
        ),
    ],
)
def test_who_holds_the_run_back(tmp_path, waits, stages, verdict):
    """A slow logger long ago does not count."""
    records = [START, step(1, {"logger": 500}), *(step(number, waits) for number in range(2, 90))]
    names = ["loader", "dedupe", "trainer.0", "trainer.1", "averager", "checkpointer", "logger"]
    listed = [{"name": name, "state": "running", **stages.get(name, {})} for name in names]
    manifest = MANIFEST.replace("loader -> trainer", "loader -> dedupe\ndedupe -> trainer")
    with RunFiles(tmp_path, records, manifest, "running", listed).held():
        frame = top(tmp_path)
    assert f"\n{verdict}" in frame
    assert re.findall(r"^▸ (\S+)", frame, re.MULTILINE) == [name for name in names if verdict.startswith(name)]


def test_the_time_left_leaves_out_a_pause(tmp_path):
    later = [{**step(number), "time": 2e9 + number} for number in range(11, 21)]
    records = [START, *map(step, range(1, 11)), record("pause", step=10), record("continue", step=10), *later]
    with RunFiles(tmp_path, records, state="paused").held():
        assert top(tmp_path).startswith("paused   step 20/100   1m20s left")


def test_odd_runs(tmp_path):
    files = RunFiles(tmp_path, state="failed", cause="trainer.0: out of memory")
    files.metrics.unlink()
    assert top(tmp_path).splitlines()[1:] == ["trainer.0: out of memory"]
    files.append(START, step(1, loss=None), b"\0\0\n", b"[]\n", record("step"), record("novel", size=3), b'{"event":')
    frame = top(tmp_path)
    assert "step 1/100" in frame and "loss null" in frame and '"event":"novel"' in frame
    files.replace([START, step(1, loss=1e308), step(2, loss=None), step(3, loss=-1e308), step(2**52, loss=0)])
    assert "x no loss" in top(tmp_path)
    files.metrics.unlink()
    files.metrics.mkdir()
    for command in ("top", "tail", "report"):
        refused(command, tmp_path, naming=["metrics.jsonl", "Is a directory"])


def test_one_spike_in_many_steps_shows(tmp_path):
    RunFiles(tmp_path, (step(number, loss=7.25 if number == 2345 else 2) for number in range(1, 5001)))
    assert re.search(f"^ +7.25┤ +{BRAILLE}$", top(tmp_path), re.MULTILINE)


def test_text_stays_text(tmp_path):
    files = hostile_run(tmp_path / "run\033[31m")
    ended, lines = top(files.folder, 1000), gradpipe("tail", files.folder).stdout
    files.set_status("running", [{"name": HOSTILE, "state": HOSTILE, "doing": HOSTILE}])
    with files.held():
        live = top(files.folder, 1000)
    for shown in (ended, live, lines):
        assert shown.count(SHOWN_HOSTILE) >= 5 and not re.search(STEERING, shown)


def test_a_stage_shows_a_table_of_its_own(tmp_path):
    units = {"peer": None, "share": "share", "sent": "bytes", "last_contact": "seconds", "listens": None}
    rows = [{"peer": "near", "share": 0.25, "sent": 2048, "last_contact": 75, "listens": True}, {"peer": HOSTILE}, 7]
    table = {"columns": [*({"name": name, "unit": unit} for name, unit in units.items()), {}], "rows": rows}
    files = RunFiles(tmp_path, state="running", stages=[{"name": "averager", "state": "running", "table": table}])
    with files.held():
        for shown in (top(tmp_path, 1000), gradpipe("status", tmp_path).stdout):
            assert re.search(r"PEER +SHARE +SENT +LAST CONTACT +LISTENS\n +near +25.0% +2.0 KiB +1m15s +yes\n", shown)
            assert SHOWN_HOSTILE in shown and not re.search(STEERING, shown)
    assert "PEER" not in top(tmp_path) + gradpipe("status", tmp_path).stdout  # its supervisor is gone


def test_the_screen_follows_a_run_and_its_rollback(tmp_path):
    files = RunFiles(tmp_path, [START, *map(step, range(1, 41))], state="running")
    with files.held(), Terminal(tmp_path) as terminal:
        terminal.wait_for("step 40/100")
        assert terminal.text().startswith(ENTER) and "\033[32mrunning" in terminal.text()
        torn = as_lines([step(41)])
        files.append(record("warning", message="first"), torn[:30])
        terminal.wait_for("warning: first")
        assert terminal.text().count("tokens/s") == 1  # a row that stays the same is not written again
        files.append(torn[30:])
        terminal.wait_for("step 41/100")
        restart = record("restart", stage="trainer.0", cause="killed", step=41, rollback=True, count=1)
        files.replace([START, *map(step, range(1, 11)), restart, {**START, "step": 10}])
        terminal.wait_for("step 10/100")
        terminal.wait_for("step 41  restart 1, rolling back: trainer.0: killed")
        assert terminal.text().count("\033[2J") == 1


def test_every_size_of_terminal(tmp_path):
    stages = [{"name": f"trainer.{rank}", "state": "running", "doing": "読み込み中" * 30} for rank in range(12)]
    records = [START, *map(step, range(1, 41)), record("warning", message="é" + "警告" * 90)]
    with RunFiles(tmp_path, records, state="running", stages=stages).held(), Terminal(tmp_path, NO_COLOR="1") as shown:
        shown.wait_for("more")
        for rows, columns in [(1, 1), (2, 9), (5, 20), (9, 25), (12, 41), (16, 60), (19, 33), (24, 81), (70, 250)]:
            frames = shown.text().count("\033[2J")
            shown.resize(rows, columns)
            wait_until(lambda frames=frames: shown.text().count("\033[2J") > frames and shown.rows(), "a new frame")
            widths = [sum(1 + (unicodedata.east_asian_width(each) == "W") for each in row) for row in shown.rows()]
            assert len(widths) <= rows and max(widths) <= columns
        shown.wait_for("trainer.11")
        assert not re.search("\033\\[\\d*m", shown.text())


@pytest.mark.parametrize("ending", [b"q", b"\x03", signal.SIGTERM])
def test_the_terminal_is_left_as_it_was(tmp_path, ending):
    with Terminal(RunFiles(tmp_path).folder) as terminal:
        terminal.wait_for("finished")
        assert not terminal.is_restored()
        os.write(terminal.ours, b"\x1a")  # Ctrl-Z
        wait_until(lambda: process_state(terminal.process.pid) == "T" and terminal.is_restored(), "the suspension")
        terminal.process.send_signal(signal.SIGCONT)
        wait_until(lambda: terminal.text().count(ENTER) == 2, "the screen again")
        if isinstance(ending, bytes):
            os.write(terminal.ours, ending)
        else:
            terminal.process.send_signal(ending)
        assert terminal.process.wait() == 0
        wait_until(terminal.is_restored, "the last output")


def test_tail_words_the_records_of_recovery(tmp_path):
    records = [
        record("restart", stage="loader", cause="loader was killed", step=4, rollback=False, count=2),
        record("swap", stage="dedupe", command="python3 new.py", step=5, in_place=True),
        record("pause", step=6),
        record("continue", step=6),
    ]
    assert gradpipe("tail", RunFiles(tmp_path, records).folder).stdout.splitlines() == [
        "step 4  restart 2, in place: loader was killed",
        "step 5  dedupe swapped in place for python3 new.py",
        "step 6  paused",
        "step 6  continued",
    ]


def test_tail_writes_figures_as_printf_does(tmp_path):
    """It has a quick reader and a quick writer of its own, which must agree with Python's at and beside every tie."""
    draw = random.Random(0)
    ties = [(draw.randrange(10 ** draw.randint(1, 14)) + 0.5) / 10_000 for _ in range(1000)]
    ties += [float(f"{draw.randrange(100, 1000)}.5e{draw.randint(-16, 2)}") for _ in range(1000)]
    ties += [float(f"{start}e{exponent}") for start in (1, 9.995, 1.2) for exponent in range(-14, 5)]
    ties += [number / 32 for number in range(1, 200, 2)]
    values = [each for tie in ties for each in (math.nextafter(tie, 0), tie, math.nextafter(tie, math.inf))]
    values += [draw.random() * 10 ** draw.randint(-13, 4) for _ in range(1000)] + [0.0, -0.0, -1.5, 0.99995, 1e300]
    files = RunFiles(tmp_path, [step(1, loss=each, lr=each, grad_norm=each, accuracy=each) for each in values])
    shown = re.findall(r"  (?:loss|lr|grad norm|accuracy) ([^ %]+)", gradpipe("tail", files.folder).stdout)
    assert shown == [text for x in values for text in (f"{x:.4f}", f"{x:.2e}", f"{x:.3g}", f"{100 * x:.1f}")]


def test_tail_says_when_it_cannot_write(tmp_path):
    folder = RunFiles(tmp_path, [START, step(1)]).folder
    for options in ([], ["--json"]):
        with open("/dev/full", "w") as full:
            done = subprocess.run([GRADPIPE, "tail", folder, *options], stdout=full, stderr=subprocess.PIPE, text=True)
        assert done.returncode == 1 and "writing the output: No space left" in done.stderr


def test_tail_prints_each_record_once_across_rollbacks(tmp_path):
    early, late = (
        {**record("warning", message="early"), "time": 5.0},
        {**record("warning", message="late"), "time": 3e9},
    )
    first = [START, step(1), late, step(2), step(3), record("checkpoint", step=1)]
    files = RunFiles(tmp_path, first, state="running")
    lock = files.held()
    with child(GRADPIPE, "tail", "-f", "--json", tmp_path, stdout=subprocess.PIPE) as tail:

        def take(count):
            return [json.loads(tail.stdout.readline()) for _ in range(count)]

        assert take(6) == first
        freeze(tail.pid)
        files.append(step(4), b'{"event":"torn')
        kept, again = [START, step(1), late, first[-1]], [early, {**START, "step": 1}, step(2, loss=1)]
        files.replace([*kept, early, step(2, loss=5)])  # tail never sees this file
        files.replace(kept + again)
        tail.send_signal(signal.SIGCONT)
        last, rollback, *new = take(5)
        assert (last, rollback["event"], rollback["step"], new) == (step(4), "rollback", 1, again)

        files.append(step(3), b'{"event":"torn')
        assert take(1) == [step(3)]
        os.truncate(files.metrics, len(as_lines([*kept, *again, step(3)])))
        files.append(step(4), record("done", step=4))
        assert take(2) == [step(4), record("done", step=4)]
        files.replace([*kept, *again, step(3), step(4), step(5)])  # no step is dropped, so there is nothing to tell
        lock.close()
        assert tail.stdout.read() == as_lines([step(5)]) and tail.wait() == 0


def test_the_views_of_a_run_whose_stages_fail(tmp_path):
    run = Run(tmp_path, run__steps=10_000_000, checkpointer__every=50).start().wait_for_step(1)
    with (tmp_path / "tail").open("w") as out, child(GRADPIPE, "tail", "-f", "--json", run.folder, stdout=out) as tail:
        wait_until(lambda: run.checkpoints() and (tmp_path / "tail").stat().st_size, "a checkpoint")
        pids = run.pids()
        freeze(pids["loader"])
        wait_until(lambda: "for loader, which is frozen" in top(run.folder), "the verdict")
        os.kill(pids["loader"], signal.SIGKILL)
        run.wait_for_step(run.series("step")[-1] + 10)
        wait_until(lambda: run.pids()["loader"] != pids["loader"], "the new loader")
        assert re.findall(r"^[ ▸] (\S+) +[a-z]+ +\d+ ", top(run.folder), re.MULTILINE) == list(pids)
        os.kill(pids["trainer.0"], signal.SIGKILL)
        wait_until(lambda: len(run.records("start")) == 2, "the rollback")
        run.wait_for_step(run.series("step")[-1] + 10).process.terminate()
        run.end(75)
        assert tail.wait() == 0
    standing = []
    for each in map(json.loads, (tmp_path / "tail").read_text().splitlines()):
        if each["event"] == "rollback":
            standing = [old for old in standing if old["event"] not in REPEATED or old["step"] <= each["step"]]
        else:
            standing.append(each)
    assert standing == run.records()
    frame = top(run.folder)
    assert row_of(frame, "loader")[2] == row_of(frame, "trainer.0")[2] == "1" and "R restart" in frame


def test_frozen_viewers_do_not_stop_a_run(tmp_path):
    run = Run(tmp_path, run__steps=10_000_000).start().wait_for_step(1)
    with contextlib.ExitStack() as stack:
        command = [GRADPIPE, "tail", "-f", "--json", run.folder]
        tails = [stack.enter_context(child(*command, stdout=subprocess.PIPE, bufsize=0)) for _ in range(10)]
        terminal = stack.enter_context(Terminal(run.folder))
        terminal.wait_for("trainer.0")
        firsts = [tail.stdout.read(1) for tail in tails]
        for viewer in [*tails, terminal.process]:
            freeze(viewer.pid)
        run.wait_for_step(run.series("step")[-1] + 200).process.terminate()
        run.end(75)
        for tail, first in zip(tails, firsts, strict=True):
            tail.send_signal(signal.SIGCONT)
            assert first + tail.stdout.read() == (run.folder / "metrics.jsonl").read_bytes()
