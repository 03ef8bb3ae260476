"""What a swarm computes. test_swarm_faults.py disturbs one."""

import math
import re
import sys

import pytest

from group import with_dropout
from harness import ROOT, Run, assert_same_run, gradpipe, numbered_records, read_safetensors, refused, write_records
from peers import DILOCO, ENDLESS, PATIENT, SWARM, Swarm, assert_agree

SGD = {"trainer__optimizer": "sgd", "trainer__lr": 0.5}  # Adam's first steps would magnify rounding


def flat(weights):
    return [value for _, values in weights.values() for value in values]


def ragged_records(count, salt):
    return [{"input_ids": [(salt + 7 * row + i) % 256 for i in range(3 + (row + salt) % 9)]} for row in range(count)]


def test_a_lone_peer_equals_ordinary_training(tmp_path):
    data = write_records(tmp_path / "rows.jsonl", numbered_records(20))  # each epoch ends with a short step
    usual = {"run__model": with_dropout(tmp_path), "loader__data": data, "loader__valid": data, "run__steps": 7}
    usual |= {"trainer__eval_every": 2, "trainer__base_batch": 4}
    plain = Run(tmp_path, "plain", **usual, loader__batch=8).run()
    lone = Run(tmp_path, "lone", **usual | SWARM, loader__batch=8, averager__compress="int8").run()
    assert lone.weights_hash() == plain.weights_hash() == lone.series("weights_hash")[-1]
    assert lone.series("loss") == plain.series("loss") and lone.series("peers") == [1] * 7
    assert [record["loss"] for record in lone.records("eval")] == [record["loss"] for record in plain.records("eval")]
    halves = Run(tmp_path, "halves", **usual | SWARM, loader__batch=4).run()
    assert halves.series("rows") == plain.series("rows") == [8, 8, 4, 8, 8, 4, 8]
    assert halves.series("loss") == pytest.approx(plain.series("loss"), rel=1e-4)


@pytest.mark.parametrize("mode", [SWARM, DILOCO])
def test_a_lone_peer_resumes_exactly(tmp_path, mode):
    settings = mode | {"trainer__schedule": "constant", "checkpointer__every": 3}
    resumed = Run(tmp_path, "resumed", **settings).run().run("run.steps=12")
    assert_same_run(resumed, Run(tmp_path, "unbroken", **settings, run__steps=12).run())
    assert resumed.checkpoints() == [6, 9, 12]


def test_unlike_peers_take_the_step_of_one_process_with_all_their_rows(tmp_path):
    """Their rows differ in targets, and they in batch, kernels, replicas and whether they listen."""
    batches, steps = [2, 3, 4], 4
    rows = [ragged_records(batch * steps, 50 * peer) for peer, batch in enumerate(batches)]
    together = [row for step in range(steps) for own in rows for row in own[: len(own) // steps]]
    usual = SGD | {"run__steps": steps, "loader__shuffle": False}
    unlike = [{"trainer__kernels": "ref"}, {"trainer__replicas": 3}, {"trainer__kernels": "sse2", "listens": False}]
    for peer, settings in enumerate(unlike):
        data = write_records(tmp_path / f"{peer}.jsonl", rows[peer][: batches[peer]])
        settings |= {"loader__batch": batches[peer], "loader__data": data}
    peers = Swarm(tmp_path, **usual | SWARM | PATIENT | {"averager__target_batch": 9}).run(*unlike)
    one = Run(tmp_path, **usual, loader__batch=9, loader__data=write_records(tmp_path / "all.jsonl", together)).run()
    for peer, batch in zip(peers, batches, strict=True):
        assert peer.series("own_rows") == [batch] * steps and peer.series("peers") == [3] * steps
        assert peer.series("targets") == one.series("targets") and peer.series("lr") == one.series("lr")
        assert peer.series("loss") == pytest.approx(one.series("loss"), rel=1e-5)
        assert peer.series("weights_hash") == peers[0].series("weights_hash")
    assert flat(peers[0].weights()) == pytest.approx(flat(one.weights()), abs=1e-5)


def test_peers_with_the_same_data_draw_different_rows(tmp_path):
    """Row N has 2^N targets, so a step's targets say which rows it had."""
    data = write_records(tmp_path / "rows.jsonl", [{"input_ids": [1] * (1 + 2**row)} for row in range(6)])
    settings = {"loader__data": data, "loader__batch": 1, "loader__seq_len": 64, "averager__target_batch": 2}
    peers = Swarm(tmp_path, **SWARM | PATIENT | settings, run__steps=3).run({}, {})
    assert sum(peers[0].series("targets")) == 2**6 - 1 and peers[1].series("own_rows") == [1, 1, 1]


def test_diloco_takes_a_nesterov_step_on_the_weighted_change(tmp_path):
    """Under plain SGD on rows that repeat, a peer's inner steps are an ordinary run from the outer weights."""
    data = [write_records(tmp_path / f"{peer}.jsonl", ragged_records(4, 4 * peer)) for peer in range(2)]
    usual = SGD | {"trainer__schedule": "constant", "checkpointer__every": 3, "checkpointer__keep": "all"}
    start = Run(tmp_path, "start", trainer__lr=0, run__steps=1).run().folder / "final"
    peers = Swarm(tmp_path, **usual | DILOCO | PATIENT, run__model=start).run(
        {"loader__data": data[0]}, {"loader__data": data[1], "trainer__replicas": 2}
    )
    assert_agree(*peers)
    assert peers[0].series("step") == [1, 2, 3, 4, 5, 6] and list(peers[1].hashes()) == [3, 6]
    assert peers[0].series("weights_hash")[2:] == [peers[0].hashes()[3]] * 3 + [peers[0].weights_hash()]
    momentum = 0
    for step in (3, 6):
        outer = read_safetensors(start / "model.safetensors")
        inner = [
            Run(tmp_path, f"inner{step}{each.stem}", **usual, run__model=start, loader__data=each, run__steps=3).run()
            for each in data
        ]
        shares = [sum(run.series("targets")) for run in inner]
        start = peers[0].checkpoint(step)
        got, ends = read_safetensors(start / "model.safetensors"), [run.weights() for run in inner]
        before, after, first, second = (flat({name: each[name] for name in outer}) for each in (outer, got, *ends))
        change = [
            w - (a * shares[0] + b * shares[1]) / sum(shares) for w, a, b in zip(before, first, second, strict=True)
        ]
        momentum = [0.9 * m + c for m, c in zip(momentum or [0] * len(change), change, strict=True)]
        expected = [w - 0.7 * (c + 0.9 * m) for w, c, m in zip(before, change, momentum, strict=True)]
        assert after == pytest.approx(expected, abs=1e-5)


def test_compression_sends_less_and_learns_alike(tmp_path):
    def run(name, **settings):
        first, second = Swarm(tmp_path / name, **PATIENT | settings, run__steps=40, loader__split="99/1").run({}, {})
        sent = sum(record.get("sent_bytes", 0) for record in first.records() + second.records())
        return sent, first.records("eval")[-1]["loss"]

    plain_bytes, plain_loss = run("none", **SWARM)
    for name, share in (("fp16", 0.53), ("int8", 0.3)):
        sent, loss = run(name, **SWARM, averager__compress=name)
        assert sent < share * plain_bytes and loss == pytest.approx(plain_loss, rel=0.03) and loss != plain_loss
    sent, loss = run("diloco", **DILOCO | {"averager__local_steps": 20}, averager__compress="int8")
    assert sent < 0.02 * plain_bytes and loss < math.log(257) - 1


@pytest.mark.parametrize("mode", [SWARM, DILOCO | {"trainer__tune": "lora", "trainer__precision": "bf16"}])
def test_a_newcomer_takes_the_state_and_the_swarm_outlives_its_founder(tmp_path, mode):
    swarm = Swarm(tmp_path, **mode | ENDLESS)
    founder = swarm.add().start().wait_for_step(3)
    second = swarm.add(trainer__replicas=2)
    announced = second.endpoint.replace("127.0.0.1", "localhost")
    second.start(f"averager.announce={announced}")
    third = swarm.add(through=second, listens=False).start()
    third.wait_for_share(3)
    assert all("took the state of step" in peer.log() for peer in (second, third))
    second.wait_for(lambda: sum(bool(row["share"]) for row in second.table().get("rows", [])) == 3, "the table")
    for shown in (gradpipe("status", second.folder).stdout, gradpipe("top", second.folder).stdout):
        assert re.search(r"PEER +STATE +STEP +SHARE +ROWS PER SECOND +LAST CONTACT +ADDRESS", shown)
        assert len(re.findall(r"\n  [0-9a-f]{6} +[a-z ]+ [\d,]+ +[\d.]+% +[\d,.]+ ", shown)) == 3
    assert announced in founder.log()
    founder.kill()
    step = third.wait_for_share(2)
    second.wait_for_step(step).ctl("stop")
    third.wait_for_words("has left; this peer is alone now").wait_for_share(1)
    assert second.records()[-1]["weights_hash"] == third.hashes()[second.checkpoints()[-1]]
    assert_agree(founder, second, third)
    assert_agree(second, third)
    assert "swarm: peer " in gradpipe("tail", third.folder).stdout


def test_a_peer_reads_a_stream_and_another_has_a_filter(tmp_path):
    rows = write_records(tmp_path / "rows.jsonl", numbered_records(10))
    swarm = Swarm(tmp_path, **SWARM | PATIENT, averager__min_peers=2)
    filtered = swarm.add(filter__command=f"{sys.executable} {ROOT}/examples/repeats_filter.py")
    wiring = "[wiring]\nloader -> filter -> trainer\ntrainer <-> averager\ntrainer -> checkpointer\n* -> logger\n"
    filtered.manifest.write_text(filtered.manifest.read_text() + wiring)
    streaming = swarm.add(loader__data=None, loader__source=f"cat {rows}")
    for peer in [each.start() for each in swarm.peers]:
        peer.end()
    assert filtered.weights_hash() == streaming.weights_hash() and streaming.series("epoch")[-1] >= 2


@pytest.mark.parametrize(
    ("overrides", "naming"),
    [
        ("averager.mode=sync", ["averager.target_batch", "is for averager.mode = swarm"]),
        ("averager.target_batch=", ["averager.target_batch", "is needed"]),
        ("averager.mode=diloco averager.target_batch=", ["averager.local_steps", "is needed"]),
        ("averager.outer_momentum=0", ["averager.outer_momentum", "diloco"]),
        ("run.epochs=1", ["run.steps", "is needed in a swarm"]),
        ("averager.peers=tcp://127.0.0.1:1 run.key=", ["run.key", "gradpipe keygen"]),
        ("run.key=absent.key", ["run.key", "absent.key"]),
        ("averager.peers=127.0.0.1:1", ["averager.peers", "tcp://HOST:PORT"]),
        ("averager.peers=tcp://0.0.0.0:1", ["averager.peers", "cannot be dialled"]),
        ("averager.announce=tcp://127.0.0.1:1", ["averager.announce", "averager.listen"]),
        ("averager.min_peers=2", ["averager.min_peers", "cannot be reached"]),
        ("averager.peer_timeout=never", ["averager.peer_timeout", "1s or more"]),
        ("trainer.replicas=2 trainer.zero=1", ["trainer.zero", "swarm"]),
        ("trainer.tensor_parallel=2", ["trainer.tensor_parallel", "swarm"]),
        ("trainer.tune=prompt trainer.prompt_len=2 trainer.remote=tcp://127.0.0.1:1", ["trainer.remote", "swarm"]),
        ("trainer.offload=optimizer", ["trainer.offload", "swarm"]),
        ("run.hosts=2 run.host_rank=0 run.leader=tcp://127.0.0.1:1", ["averager.mode", "run.hosts"]),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, overrides, naming):
    refused("check", Swarm(tmp_path, **SWARM).add(listens=False).manifest, *overrides.split(), naming=naming)


@pytest.mark.parametrize("name", ["swarm", "diloco"])
def test_the_shipped_manifests_run(tmp_path, name):
    gradpipe("keygen", "swarm.key", cwd=tmp_path)
    done = gradpipe("run", name, "run.steps=1", "loader.seq_len=8", "loader.split=99.9/0.1", cwd=tmp_path)
    assert "1 peer" in done.stdout and "done at step 1" in done.stdout
