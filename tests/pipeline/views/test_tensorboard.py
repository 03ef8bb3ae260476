"""Event files, read by TensorBoard's own readers, and the terminal's view of the same records."""

import json
import math
import os
import shutil
import signal

import pytest
from tensorboard import context
from tensorboard.backend.event_processing import (
    data_provider,
    event_accumulator,
    plugin_event_accumulator,
    plugin_event_multiplexer,
)
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from harness import Run, gradpipe, is_alive, wait_until
from run_files import scored_evaluation

STATISTICS = {"max": 2, "min": -1.5, "std": 0.25, "mean": 1e-5, "grad_std": 0.125, "grad_mean": None}
HOSTILE = "a\033[31m\nstep 9 <b>"
MADE = [
    {"event": "start", "step": 0, "steps": 9, "parameters": 2000000, "trainable": 5000, "replicas": 2}
    | {"precision": "bf16", "device": "NVIDIA H100 (78 GiB)", "threads": 4, "kernels": "cuda"},
    {"event": "step", "step": 1, "loss": None, "loss_scale": 65536, "mfu": 0.375, "real_share": 1, "target_share": 0.25}
    | {"task_loss": {"maths": 1.5, "idle": None, HOSTILE: 2.5}, "device_bytes": 3 << 30, "step_seconds": 2}
    | {"forward_seconds": 0.5, "backward_seconds": 1, "optimizer_seconds": 0.3, "wait_seconds": {"loader": 0.2}},
    {"event": "eval", "step": 1, "split": "test", "loss": 0.5, "accuracy": 0.875},
    {"event": "inspect", "step": 1}
    | {"tensors": [{"name": f"layers.{i}.weight" if i else HOSTILE, "shape": [8, 4], **STATISTICS} for i in range(30)]},
    {"event": "spike", "step": 1, "task": "maths", "loss": 9, "previous": 1.5, "skipped": True}
    | {"records": [{"file": HOSTILE if i else "sums.jsonl", "line": 7 + i, "loss": 12.5} for i in range(7)]},
    {"event": "spike", "step": 1, "loss": 8, "previous": 2, "skipped": False, "records": []},
]


def read(run):
    return event_accumulator.EventAccumulator(str(run.folder / "tensorboard"), {"scalars": 0}).Reload()


def points(charts, tag):
    return [(each.step, each.value) for each in charts.Scalars(tag)]


def recorded(run, event, field):
    return [(each["step"], pytest.approx(each[field], rel=1e-6)) for each in run.records(event)]


def event_files(run):
    return sorted((run.folder / "tensorboard").iterdir())


def bookmarks(run):
    return run.folder / "metrics.bookmarks.json"


def charted_steps(run):
    """Without the forgetting that a reader does at the start of a file."""
    events = [event for path in event_files(run) for event in LegacyEventFileLoader(str(path)).Load()]
    return [event.step for event in events for value in event.summary.value if value.tag == "train/loss"]


def add_records(run, records):
    with (run.folder / "metrics.jsonl").open("a") as metrics:
        metrics.writelines(json.dumps({"time": 1e9, **each}, separators=(",", ":")) + "\n" for each in records)


def test_tensorboard_reads_the_run(tmp_path):
    run = Run(tmp_path, run__steps=130, loader__valid="synthetic", loader__rows=2, trainer__eval_every=50).run()
    charts = read(run)
    for tag in ("train/loss", "train/lr", "train/grad_norm", "data/tokens", "time/step_seconds", "memory/host_bytes"):
        assert points(charts, tag) == recorded(run, "step", tag.partition("/")[2])
    assert points(charts, "valid/loss") == recorded(run, "eval", "loss")
    assert [each.wall_time for each in charts.Scalars("train/loss")] == run.series("time")
    assert {"wait_seconds/loader", "phase_bytes/backward", "speed/tflops"} <= set(charts.Tags()["scalars"])


def test_the_hparams_tab_compares_runs(tmp_path):
    """Through the plugin's own back end, as its page asks."""
    runs = {rate: Run(tmp_path, f"lr-{rate}", trainer__lr=rate).run() for rate in (0.01, 0.002)}
    add_records(runs[0.01], [{"event": "sample", "step": 1, "prompt": "Why?", "answer": "**So**\n<b>"}])
    bookmarks(runs[0.01]).unlink()
    runs[0.01].run("run.steps=7")
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(tmp_path))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(slice_size=9, allowed_statuses=api_pb2.Status.values())
    groups = list_session_groups.Handler(context.RequestContext(), backend, "", request).run().session_groups
    assert [group.name for group in groups] == ["lr-0.002/tensorboard", "lr-0.01/tensorboard"]
    for group, rate in zip(groups, (0.002, 0.01), strict=True):
        keys = group.hparams
        assert (keys["trainer.lr"].number_value, keys["trainer.optimizer"].string_value) == (rate, "adamw")
        assert keys["loader.shuffle"].bool_value and "run.dir" not in keys
        (loss,) = [each.value for each in group.metric_values if each.name.tag == "train/loss"]
        assert loss == pytest.approx(runs[rate].series("loss")[-1])
    (tag,) = [tag for tag in events.PluginRunToTagToContent("text")[groups[1].name] if tag.startswith("samples/")]
    (shown,) = events.Tensors(groups[1].name, tag)[0].tensor_proto.string_val
    assert shown.decode().splitlines()[1:] == ["      > Why?", "      | **So**", "      | <b>"]


def test_each_step_stands_once_after_a_rollback(tmp_path):
    run = Run(tmp_path, checkpointer__every=2, checkpointer__keep="all", run__steps=8).run()
    watching = plugin_event_accumulator.EventAccumulator(str(run.folder / "tensorboard")).Reload()
    add_records(run, [{**each, "step": 7} for each in MADE[3:]])
    for lost in (run.folder / "final", run.checkpoint(8), run.checkpoint(6)):
        shutil.rmtree(lost)
    os.truncate(event_files(run)[0], 1001)  # as a power cut may leave it
    run.run("run.steps=6")
    assert run.series("step") == [1, 2, 3, 4, 5, 6] and not run.records("inspect") and not run.records("spike")
    assert points(read(run), "train/loss") == recorded(run, "step", "loss")
    assert [each.wall_time for each in watching.Reload().Tensors("train/loss")] == run.series("time")
    assert charted_steps(run) == run.series("step")


def spoil_step_one(run):
    """Far before any bookmark's hash. A logger that read the line again would drop it."""
    path = run.folder / "metrics.jsonl"
    path.write_bytes(path.read_bytes().replace(b'{"event":"step"', b'?"event":"step"', 1))


def mend_step_one(run):
    path = run.folder / "metrics.jsonl"
    assert b'\n?"event":"step"' in path.read_bytes(), "the start of the file was read again"
    path.write_bytes(path.read_bytes().replace(b'?"event":"step"', b'{"event":"step"', 1))


def test_a_resume_reads_only_the_end_of_the_record_and_goes_on_in_its_event_file(tmp_path):
    run = Run(tmp_path, run__steps=30).run()
    watching = plugin_event_accumulator.EventAccumulator(str(run.folder / "tensorboard")).Reload()
    files = event_files(run)
    spoil_step_one(run)
    mend_step_one(run.run("run.steps=33"))
    assert event_files(run) == files and charted_steps(run) == run.series("step") == list(range(1, 34))
    assert [each.wall_time for each in watching.Reload().Tensors("train/loss")] == run.series("time")


def test_a_rollback_starts_from_a_bookmark_before_its_checkpoint(tmp_path):
    run = Run(tmp_path, run__steps=30, checkpointer__every=2, checkpointer__keep="all").run().run("run.steps=36")
    watching = plugin_event_accumulator.EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for lost in (run.folder / "final", run.checkpoint(36), run.checkpoint(34)):
        shutil.rmtree(lost)
    spoil_step_one(run)
    mend_step_one(run.run("run.steps=36"))
    assert charted_steps(run) == run.series("step") == list(range(1, 37))
    assert [each["step"] for each in run.records("done")] == [30, 36]
    assert [each.wall_time for each in watching.Reload().Tensors("train/loss")] == run.series("time")


def test_saves_leave_bookmarks_that_outlast_a_logger_and_a_supervisor(tmp_path):
    run = Run(tmp_path, run__steps=10_000_000, loader__batch=1, checkpointer__keep="all").start().wait_for_step(200)
    run.ctl("pause")
    os.kill(run.pids()["logger"], signal.SIGKILL)
    wait_until(lambda: run.records("restart") and charted_steps(run) == run.series("step"), "the next logger")
    run.ctl("save")
    (saved,) = run.checkpoints()
    wait_until(bookmarks(run).exists, "the bookmark")
    assert json.loads(bookmarks(run).read_text())["bookmarks"][0]["highest_step"] == saved
    run.ctl("continue")
    pids = run.wait_for_step(saved + 5).pids()
    run.process.kill()
    wait_until(lambda: not any(map(is_alive, pids.values())), "the stages' end")
    spoil_step_one(run)
    mend_step_one(run.run(f"run.steps={saved + 2}"))
    assert run.series("step") == list(range(1, saved + 3))
    assert [each for each in charted_steps(run) if each > 1] == run.series("step")[1:]  # they may have been behind


def test_a_bookmark_does_not_vouch_for_a_file_that_has_changed(tmp_path):
    run = Run(tmp_path).run()
    metrics, ahead = run.folder / "metrics.jsonl", {"event": "bad_record", "time": 1, "step": 7}
    metrics.write_text(json.dumps(ahead) + "\n" + metrics.read_text())
    assert not run.run("run.steps=8").records("bad_record")
    assert charted_steps(run) == run.series("step")


@pytest.mark.parametrize("damage", ["", '{"bookmarks": [7, {"records": {"bytes": -1}}, {"records": {"bytes": 9}}]}'])
def test_damaged_bookmarks_are_passed_over(tmp_path, damage):
    run = Run(tmp_path).run()
    bookmarks(run).write_text(damage)
    assert charted_steps(run.run("run.steps=7")) == run.series("step") == list(range(1, 8))


def test_a_long_past_is_charted_in_order_while_the_run_goes_on(tmp_path):
    run = Run(tmp_path, run__steps=700, loader__batch=1).run("logger.tensorboard=false")
    run.run("run.steps=720", "logger.tensorboard=true")
    assert points(read(run), "train/loss") == recorded(run, "step", "loss")
    shutil.rmtree(run.folder / "tensorboard")
    run.start("run.steps=1000000").wait_for_step(730).ctl("pause")
    wait_until(lambda: points(read(run), "train/loss") == recorded(run, "step", "loss"), "the charts")
    run.ctl("stop")


def test_it_can_be_turned_on_later_and_spares_other_files(tmp_path):
    run = Run(tmp_path).run("logger.tensorboard=false")
    assert not (run.folder / "tensorboard").exists()
    run.run("run.steps=7", "logger.tensorboard=true")
    assert points(read(run), "train/loss") == recorded(run, "step", "loss")
    (first,) = event_files(run)
    foreign = first.with_name("events.out.tfevents.1000000000.laptop")
    foreign.write_bytes(b"x" * 100)
    bookmarks(run).unlink()  # so that a new file is begun
    run.run("run.steps=8")
    for path in (first, foreign):
        os.utime(path, (0, 0))
    run.run("run.steps=9")
    assert foreign.read_bytes() == b"x" * 100 and not first.exists() and len(event_files(run)) == 2


def test_the_records_of_fine_tuning_are_charted(tmp_path):
    run = Run(tmp_path).run()
    add_records(run, MADE)
    charts = read(run.run("run.steps=7"))
    expected = {"train/loss_scale": 65536, "speed/mfu": 0.375, "data/real_share": 1, "data/target_share": 0.25}
    expected |= {"task_loss/maths": 1.5, "test/accuracy": 0.875, "inspect_grad_std/layers.29.weight": 0.125}
    for tag, value in expected.items():
        assert (1, value) in points(charts, tag)
    assert any(math.isnan(value) for _, value in points(charts, "train/loss"))
    assert "task_loss/idle" not in charts.Tags()["scalars"]
    assert charts.SummaryMetadata("notes/spike/maths").plugin_data.plugin_name == "text"
    lines = charts.Tensors("notes/spike/maths")[0].tensor_proto.string_val[0].decode().splitlines()
    assert "sums.jsonl:7" in lines[1] and all(line.startswith("    ") for line in lines)


def test_the_records_of_fine_tuning_on_the_terminal(tmp_path):
    run = Run(tmp_path).run()
    (run.folder / "metrics.jsonl").write_text("")
    add_records(run, [*MADE, {**MADE[0], "trainable": 2000000, "device": None, "precision": None}])
    shown = gradpipe("tail", run.folder).stdout
    start, step, evaluation, _, *table = shown.splitlines()[:18]
    *spikes, plain_start = shown.splitlines()[18:]
    safe = "a\\x1b[31m\\x0astep 9 <b>"
    assert start.endswith(": 5,000 trainable of 2,000,000 parameters (0.25%), 2 replicas, NVIDIA H100 (78 GiB), bf16")
    assert plain_start.endswith(": 2,000,000 parameters, 2 replicas of 4 threads, cuda kernels")
    assert step.endswith(
        f"  maths loss 1.5000  {safe} loss 2.5000  loss scale 65536  mfu 37.5%  real 100.0%  targets 25.0%"
        "  device 3.0 GiB  2.00 s (forward 25%, backward 50%, optimizer 15%, waiting 10%)"
    )
    assert evaluation == "step 1  test loss 0.5000  accuracy 87.5%"
    assert table[0].split() == ["tensor", "shape", *STATISTICS] and safe in table[1] and "18 more" in table[7]
    assert table[-1].split() == ["layers.29.weight", "8x4", "2", "-1.5", "0.25", "1e-05", "0.125", "nan"]
    assert spikes[:3] == [
        "step 1  loss spike in maths: 9.0000 after 1.5000; the update was skipped",
        "  sums.jsonl:7  loss 12.5000",
        f"  {safe}:8  loss 12.5000",
    ]
    assert spikes[6:] == [
        "  and 2 more in metrics.jsonl",
        "step 1  loss spike: 8.0000 after 2.0000; the update was applied",
    ]


def test_a_classifiers_scores_are_charted(tmp_path):
    run = Run(tmp_path, run__steps=2).run()
    add_records(run, [scored_evaluation(["no", "yes"], step=1)])
    bookmarks(run).unlink()
    charts = read(run.run("run.steps=3"))
    assert points(charts, "valid/macro_f1") == [(1, 0.75)]
    assert points(charts, "valid_f1/yes") == [(1, pytest.approx(0.99))]
    assert b"\n      precision" in charts.Tensors("notes/eval/valid")[0].tensor_proto.string_val[0]
