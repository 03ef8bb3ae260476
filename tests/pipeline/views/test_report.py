"""`gradpipe report`, read back with an HTML parser."""

import json
import os
import random
import re
import subprocess

import pytest

from harness import GRADPIPE, Run, gradpipe, refused
from report_page import Page
from run_files import HOSTILE, SHOWN_HOSTILE, STEERING, RunFiles, as_lines, hostile_run, record, scored_evaluation, step

START = record("start", step=0, steps=100)


def test_a_real_run(tmp_path):
    command = 'true "a # b"; gradpipe-loader'
    run = Run(tmp_path, loader__split="98/1/1", trainer__replicas=2).run(f"loader.command={command}")
    page = Page(run.folder)
    losses = {f"{each['step']} {each['step']}": [f"{each['loss']:.4f}"] for each in run.records("step")}
    assert page["loss"].values()["training"] == losses
    assert list(page["loss"].values()["validation"]) == ["0 0", "6 6"]
    summary = page.summary()
    assert (page["state"].text(), summary["Step"], [summary["Loss"]]) == ("finished", "6", losses["6 6"])
    assert summary["Test loss"] == f"{run.records('eval')[-1]['loss']:.4f}"
    assert page.named.keys() >= {"rate", "grad-norm", "throughput", "memory", "waits", "checkpoints", "evaluations"}
    assert not page.named.keys() & {"accuracy", "task-loss", "restarts", "cause"}
    assert sum(float(row[-1].removesuffix("%")) for row in page["time"].rows()) == pytest.approx(100, abs=0.5)
    assert ["loader", command, "0"] in page["stages"].rows() and "trainer ×2" in page["graph"].text()
    assert page["manifest"].all("pre")[0].text() == re.sub(r"= /.*/", "= …/", (run.folder / "run.pipe").read_text())
    assert run.weights_hash() in page.root.text()
    assert re.findall(r"(?:href|src)=\S+?>|url\(.*?\)|@import|//", page.source.replace("url(#arrow)", "")) == [
        "href='data:,'>"
    ]


def test_where_it_is_written(tmp_path):
    folder = RunFiles(tmp_path / "run").folder
    assert gradpipe("report", folder, "--out", tmp_path / "a.html").stdout == f"{tmp_path}/a.html\n"
    (tmp_path / "link").symlink_to(tmp_path / "b.html")
    gradpipe("report", folder, "--out", tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and not (folder / "report.html").exists()
    assert all((tmp_path / name).read_text().endswith("</html>\n") for name in ("a.html", "b.html"))
    (tmp_path / "rows.jsonl").write_text("{}\n")
    refused("report", folder, "--out", tmp_path / "rows.jsonl", naming=["rows.jsonl", "exists"])
    assert (tmp_path / "rows.jsonl").read_text() == "{}\n"
    assert "nowhere/c.html" in gradpipe("report", folder, "--out", tmp_path / "nowhere/c.html", code=1).stderr
    refused("report", tmp_path / "nowhere", naming=["nowhere", "No such file"])
    refused("report", tmp_path, naming=["not a run folder"])


def test_what_happened(tmp_path):
    culprits = [{"file": "a.jsonl", "line": 7, "loss": 12.5}, {"file": "b.txt", "line": 0, "loss": 8}]
    records = [
        START,
        step(1, task_loss={"chat": 1.5, "code": None}, accuracy=0.25),
        record("restart", stage="loader", cause="killed", step=1, rollback=False, count=1),
        step(2, task_loss={"chat": 9, "code": 3}),
        record("spike", step=2, task="chat", loss=9, previous=1.5, skipped=True, records=culprits),
        record("skip", step=2, reason="a spike"),
        record("warning", stage="checkpointer", message="the disk is full"),
        record("eval", step=2, split="valid", loss=1.25, accuracy=0.5, task_loss={"code": 2}),
        record("checkpoint", step=2, path="c/2", reason="best", bytes=2048, seconds=0.25),
        record("restart", stage="trainer.1", cause="frozen", step=9, rollback=True, count=2),
        {**START, "step": 2},
        record("swap", stage="loader", command="./mine", step=2, in_place=True),
        step(3, loss=None),
        step(4),
    ]
    page = Page(RunFiles(tmp_path, records).folder)

    def untimed(name):
        return [[number, *rest] for number, _, *rest in page[name].rows()]

    assert untimed("restarts") == [["1", "loader", "in place", "killed"], ["9", "trainer.1", "rolled back", "frozen"]]
    assert untimed("swaps") == [["2", "loader", "in place", "./mine"]]
    assert untimed("skips") == [["2", "a spike"]]
    assert untimed("warnings") == [["2", "checkpointer", "the disk is full"]]
    assert untimed("checkpoints") == [["2", "best", "2.0 KiB", "250 ms", "c/2"]]
    assert page["spikes"].rows() == [
        ["2", "chat", "9.0000", "1.5000", "skipped", "a.jsonl:7 loss 12.5000b.txt loss 8.0000"]
    ]
    marked = {"restart": [1, 9], "swap": [2], "spike": [2], "no loss": [3], "skip": [2], "warning": [2], "saved": [2]}
    assert page["loss"].marks() == [f"{kind} at step {each}" for kind, steps in marked.items() for each in steps]
    assert page["loss"].all("path", "line")[0].attributes["d"].count("M") == 2  # a gap at the null
    assert page["task-loss"].values() == {"chat": {"1 1": ["1.5000"], "2 2": ["9.0000"]}, "code": {"2 2": ["3.0000"]}}
    assert page["valid-task-loss"].values() == {"code": {"2 2": ["2.0000"]}}
    assert page["accuracy"].values()["validation"] == {"2 2": ["50.0%"]}
    assert {row[0]: row[2] for row in page["stages"].rows() if row[2] != "0"} == {"loader": "1", "trainer": "1"}


def test_where_the_time_went(tmp_path):
    """A day between two starts is not part of it."""
    records = [START, *({**step(number, {"loader": 1}), "time": 1e9 + 2.5 * number} for number in range(1, 5))]
    records += [{**each, "time": each["time"] + 86400} for each in records]
    page = Page(RunFiles(tmp_path, records).folder)
    assert [(row[0].partition(":")[0], *row[1:]) for row in page["time"].rows()] == [
        ("forward", "2.4 s", "300 ms", "12.0%"),
        ("backward", "4 s", "500 ms", "20.0%"),
        ("optimizer", "800 ms", "100 ms", "4.0%"),
        ("waiting for loader", "8 s", "1 s", "40.0%"),
        ("other work in steps", "800 ms", "100 ms", "4.0%"),
        ("between steps", "4 s", "500 ms", "20.0%"),
    ]
    assert "loader held the run back: the trainers waited for it 50%" in page["time"].text()
    assert (page.summary()["Time"], page.summary()["Throughput"]) == ("20s", "500")


def test_the_top_has_the_settings_and_no_zeros(tmp_path):
    device = "on the CPU with 2 threads and avx2 kernels (no NVIDIA driver was found: libcuda.so.1 is missing)"
    manifest = "[run]\nseed = 3\n[trainer]\nlr = 0.01\nweight_decay = 0\nthreads = 2\n"
    files = RunFiles(tmp_path, [START | {"device": device}, step(1)], manifest)
    page = Page(tmp_path)
    assert page.root.all(kind="about")[0].text() == device.partition(" (")[0] and device in page["starts"].text()
    assert list(page.summary()) == ["Step", "Loss", "Time", "Throughput"]
    assert [each.text() for each in page["settings"].all("div")] == ["lr0.01", "seed3"]
    files.append(record("restart", step=1), record("finish", step=1, cause="<enough>"))
    page = Page(tmp_path)
    assert page.summary()["Restarts"] == "1" and page["early"].text() == "Finished early: <enough>"


def test_samples(tmp_path):
    records = [record("sample", step=number, prompt="a\n/b/c", answer=f"answer {number}") for number in range(100)]
    records += [record("sample", step=1, prompt=HOSTILE, answer="\0\t" + HOSTILE + "y" * 10**5), record("sample")]
    records += [record("sample", step=1, prompt=str(number), answer="") for number in range(30)]
    page = Page(RunFiles(tmp_path, records).folder)
    usual, hostile, *others = page["samples"].all(kind="sample")
    assert usual.all(kind="prompt")[0].text() == "a\n/b/c"
    steps = [99, *range(96, -1, -16)]
    assert [each.text() for each in usual.all(kind="turn")] == [f"step {each}answer {each}" for each in steps]
    assert hostile.all(kind="answer")[0].text().startswith(r"\x00    " + SHOWN_HOSTILE.removesuffix(r"\x0a") + "\nyyy")
    assert "the rest is in metrics.jsonl" in hostile.text() and len(page.source) < 50_000
    assert len(others) == 14 and "first 16 prompts" in page["samples"].text()
    assert not re.search(STEERING, page.source) and len(page.root.all("script")) == 1 and not page.root.all("img")


def test_the_graph(tmp_path):
    edges = ["loader -> dedupe", "dedupe -> trainer", "averager <-> trainer", "trainer -> checkpointer"]
    edges += ["* -> logger", "* -> forward", "loader -> checkpointer"]
    manifest = '[dedupe]\ncommand = old\n[forward]\ncommand = "say ""#"" # this"\n[wiring]\n' + "\n".join(edges)
    files = RunFiles(tmp_path, manifest=manifest, stages=[{"name": "dedupe", "command": "swapped in"}])
    page = Page(files.folder)
    assert [edge.text() for edge in page["graph"].all(kind="edge")] == edges
    places = {
        node.all("title")[0].text(): tuple(map(int, re.findall(r"\d+", node.attributes["transform"])))
        for node in page["graph"].all(kind="node")
    }
    depths = [places[name][1] for name in ("loader", "dedupe", "trainer", "averager", "logger")]
    assert depths == sorted(set(depths)) and len(set(places.values())) == 7
    assert [row[1] for row in page["stages"].rows()[:3]] == ["swapped in", 'say "#" # this', "gradpipe-loader"]
    (tmp_path / "run.pipe").write_text("stray\n[wiring]\na -> b\nb -> a\na -> a\n->\n<->\n[")
    assert len(Page(tmp_path)["graph"].all(kind="edge")) == 3


def test_text_stays_text(tmp_path):
    page = Page(hostile_run(tmp_path / "<b>\udcff\033").folder)
    assert not re.search(STEERING, page.source) and len(page.root.all("script")) == 1 and not page.root.all("img")
    assert not [name for each in page.root.all() for name in each.attributes if name.startswith("on")]
    for name in ("cause", "restarts", "swaps", "spikes", "skips", "warnings", "bad-records", "checkpoints", "starts"):
        assert SHOWN_HOSTILE in page[name].text()
    for name in ("task-loss", "valid-task-loss", "waits", "time", "graph", "stages", "manifest", "evaluations"):
        assert SHOWN_HOSTILE[:60] in page[name].text()
    assert r"stray\xff\xc0" in page["task-loss"].values() and r"\xff" in page["manifest"].text()
    assert page.root.all("h1")[0].text() == r"<b>\xff\x1b"


def test_odd_runs(tmp_path):
    files = RunFiles(tmp_path, state="running")
    files.metrics.unlink()
    (tmp_path / "run.pipe").unlink()
    page = Page(tmp_path)
    assert "No step has been taken" in page.root.text() and "supervisor was killed" in page["cause"].text()
    files.append(START, step(1, loss=None), step(2, loss=None), record("novel"), b"[]\n", as_lines([step(3)])[:-1])
    page = Page(tmp_path)
    assert page.summary()["Loss"] == "null" and page["loss"].marks() == ["no loss at step 1", "no loss at step 2"]
    assert "that are no records: 1." in page.root.text()
    for losses in ([0], [3, 3], [1e308, -1e308], [1e-320, 1e300], [2, 1e6], [-1, -1], ["text", [1], {}]):
        files.replace(step(1 + number * 2**50, loss=loss, lr=loss) for number, loss in enumerate(losses))
        assert Page(tmp_path)["loss"].all(kind="plot")


def test_a_step_is_read_as_json_reads_it(tmp_path):
    """Steps have a quick reader of their own. Every cut of a line must be refused by it, and every spelling taken."""
    draw = random.Random(0)
    extra = {'a"\\': [{"loss": 9, "event": "eval"}, [], {}, "}\\", True, False, None, -1.5e-7], "é": {"step": 1}}
    losses = [draw.uniform(0.01, 9) * 10 ** draw.randrange(4) for _ in range(200)]
    lines = []
    for number, loss in enumerate(losses, 1):
        fields = list(step(number, loss="LOSS", **extra).items())
        draw.shuffle(fields)
        text = json.dumps(dict(fields), separators=draw.choice([(",", ":"), (" ,\t", " : ")]), ensure_ascii=number % 2)
        spelling = draw.choice(["{!r}", "{:.25f}", "{:.17e}", "{:.17E}"]).format(loss)
        lines.append(text.replace('"LOSS"', spelling).encode() + b"\n")
    cuts = [lines[0][:size] + b"\n" for size in range(len(lines[0]) - 1)]
    page = Page(RunFiles(tmp_path, lines + cuts + [b'{"a":' + b"[" * 100_000 + b"\n"]).folder)
    assert list(page["loss"].values()["training"].values()) == [[f"{loss:.4f}"] for loss in losses]
    assert f"that are no records: {len(cuts) + 1}." in page.root.text()


@pytest.mark.parametrize("steps", [20_000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_a_long_run_makes_a_small_page_that_keeps_its_spike(tmp_path, steps):
    files = RunFiles(tmp_path, [START])
    usual = as_lines([{**step(1, loss=2.0, task_loss={"TASK": 1}), "step": "STEP"}]).replace(b'"STEP"', b"%d")
    with files.metrics.open("ab") as metrics:
        for number in range(1, steps + 1):
            line = usual.replace(b"TASK", b"%d" % (number % 40)) % number
            metrics.write(line.replace(b'"loss": 2.0', b'"loss": 77') if number == 13_337 else line)
            if number % 10 == 0:
                metrics.write(b'{"event":"skip","time":1,"step":%d,"reason":"overflow"}\n' % number)
    page = Page(tmp_path)
    spiked = {span: rest[1:] for span, rest in page["loss"].values()["training"].items() if rest != ["2.0000"]}
    assert list(spiked.values()) == [["2.0000", "77.0000"]]
    first, last = map(int, next(iter(spiked)).split())
    assert first <= 13_337 <= last < first + steps / 300
    skips = [row[0] for row in page["skips"].rows()]
    assert skips[49:52] == ["500", f"{steps // 10 - 100:,} more in metrics.jsonl", f"{steps - 490:,}"]
    assert len(page.source) < 2**20 and "The first 16 tasks" in page.root.text()
    if "ASAN_OPTIONS" not in os.environ:  # the sanitizer maps terabytes
        for command in ("top", "report"):
            limited = ["sh", "-c", 'ulimit -d 16384; exec "$@"', "sh", GRADPIPE, command, tmp_path]
            subprocess.run(limited, check=True, stdout=subprocess.DEVNULL)
    files.metrics.unlink()


@pytest.mark.parametrize("count", [2, 77])
def test_a_classifiers_scores_keep_its_names_as_text(tmp_path, count):
    names = ["/Arts/Film", *(f"intent {number}" for number in range(count - 2)), HOSTILE]
    RunFiles(tmp_path, [START, step(1), scored_evaluation(names, step=1, macro_f1=0.5), scored_evaluation(names)])
    page = Page(tmp_path)
    parts = {part.attributes["class"]: part for part in page["valid-scores"].all("section")}
    assert page.summary()["Validation macro F1"] == "75.0%" and len(page["macro-f1"].values()["validation"]) == 2
    shown = [*names[:-1], SHOWN_HOSTILE]
    assert [row[0] for row in parts["per-class"].rows()] == (shown if count == 2 else shown[::-1])
    assert parts["mistakes"].rows()[0][1] == f"{SHOWN_HOSTILE} taken for /Arts/Film (90.0%)"
    assert not page.root.all("img") and not re.search(STEERING, page.source)
    if count == 2:
        assert [row[1:] for row in parts["matrix"].rows()] == [["199", "1"], ["2", "198"]]
    else:
        assert len(parts["matrix"].all("rect")) == 2 * count
        assert parts["confused"].rows() == [[SHOWN_HOSTILE, "/Arts/Film", "77"]]

    lines = gradpipe("tail", tmp_path).stdout
    assert lines.count("precision  recall") == 1 and not re.search(STEERING, lines)
    assert ("199   1  [0] /Arts/Film" if count == 2 else "(10 of 77, the lowest F1 first)") in lines
