"""A swarm on real sockets, among kills, freezes, partitions and peers that do not belong."""

import json
import os
import shutil
import signal

import msgpack
import pytest
import zmq

from harness import PATIENCE_SECONDS, TINY_LLAMA, Run, write_json, write_records
from internet import Internet
from peers import DILOCO, ENDLESS, PATIENT, SWARM, Swarm, assert_agree, meet
from timeouts import growing_timeouts


def hasty(seconds):
    return {"averager__peer_timeout": f"{seconds}s"}


def test_a_peer_that_cannot_join_says_why_and_never_trains(tmp_path):
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            swarm, strangers = (
                Swarm(folder, **SWARM | ENDLESS),
                Swarm(folder / "other", **SWARM | ENDLESS | hasty(seconds)),
            )
            founder = swarm.add(averager__min_peers=2).start().wait_for_words("waiting for peers: 1 of")
            wider = write_json(folder / "wider/config.json", TINY_LLAMA | {"intermediate_size": 64})
            ids = write_records(folder / "ids.jsonl", [{"input_ids": [1, 2, 3]}])
            nowhere = strangers.add()
            cases = [
                (swarm.add(run__model=wider), 2, "run.model differs"),
                (swarm.add(run__tokenizer=None, loader__data=ids), 2, "run.tokenizer differs"),
                (swarm.add(trainer__lr=0.02), 2, "trainer.lr differs: it is 0.01 there, and 0.02 here"),
                (swarm.add(trainer__label_smoothing=0.1), 2, "trainer.label_smoothing differs"),
                (swarm.add(trainer__eps=1e-6), 2, "trainer.eps differs"),
                (swarm.add(averager__target_batch=9), 2, "averager.target_batch differs"),
                (strangers.add(through=founder), 2, "it has another run.key"),
                (
                    strangers.add(through=nowhere, averager__join_timeout=f"{seconds}s"),
                    1,
                    f"{nowhere.endpoint} cannot be reached",
                ),
                (swarm.add(averager__listen=founder.endpoint), 2, "averager.listen: cannot listen"),
            ]
            for peer, code, words in [(peer.start(), *rest) for peer, *rest in cases]:
                assert words in peer.end(code) and not peer.records("step")
    for words in ("run.model differs", "run.tokenizer differs", "trainer.lr differs", "it has another run.key"):
        founder.wait_for(lambda words=words: words in json.dumps(founder.records("warning")), words)
    assert not founder.records("step") and len(founder.table()["rows"]) == 1
    founder.ctl("stop")
    assert "stopped" in founder.end(75)


def test_an_earlier_experiment_is_refused_and_what_a_state_replaces_is_kept(tmp_path):
    swarm = Swarm(tmp_path, **SWARM | ENDLESS, checkpointer__every=20, checkpointer__keep=1)
    live, old, member = swarm.add(), swarm.add(), swarm.add()
    old.start("averager.peers=").wait_for_step(5).ctl("stop")
    old.end(75)
    live.start().wait_for_step(1)
    assert "of another experiment; set another run.dir" in old.start().end(2)
    assert not live.records("resync") and not old.records("resync")

    member.start().wait_for_share(2)
    member.ctl("stop")
    member.end(75)
    left = member.records("stopped")[-1]["step"]
    weights = (member.checkpoint(left) / "model.safetensors").read_bytes()
    replaced = member.folder / "replaced/checkpoints"
    earlier = [shutil.copytree(member.checkpoint(left), replaced / f"step-{step:06}") for step in (0, left)]
    live.wait_for_step(left + 100)  # past what its log holds
    member.start().wait_for(lambda: left not in member.checkpoints(), "its own checkpoint to be pruned")
    for folder in (*earlier, replaced / f"step-{left:06}.1"):
        assert (folder / "model.safetensors").read_bytes() == weights


class Caller:
    """Has the swarm's key, and introduces itself as a member."""

    def __init__(self, swarm, peer, number):
        self.socket, self.number = zmq.Context.instance().socket(zmq.DEALER), number
        self.socket.curve_secretkey = secret = swarm.key.read_bytes().strip()
        self.socket.curve_publickey = self.socket.curve_serverkey = zmq.curve_public(secret)
        self.socket.rcvtimeo, self.socket.linger, self.socket.sndhwm = 1000 * PATIENCE_SECONDS, 0, 0
        self.socket.connect(peer.endpoint)
        self.send("hello", swarm=2)
        self.send("hello", swarm=2, terms=self.receive("welcome")["terms"])
        self.receive("beacon")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, kind, /, *payload, **fields):
        message = {"v": 1, "type": kind, "step": 0, "id": self.number, **fields}
        self.socket.send_multipart([msgpack.packb(message), *payload])

    def receive(self, kind):
        while (message := msgpack.unpackb(self.socket.recv_multipart()[0]))["type"] != kind:
            pass
        return message


def test_a_member_that_misbehaves_is_refused_and_the_others_go_on(tmp_path):
    swarm = Swarm(tmp_path, **SWARM | ENDLESS | PATIENT, averager__min_peers=2)
    first, second = swarm.add().start(), swarm.add().start()
    meet(first, second)
    with Caller(swarm, first, 1) as caller:
        caller.send("piece", bytes(2**20 + 1))
        first.wait_for_words("refused a connection with 127.0.0.1: it sent a frame of more than 1 MiB")
    with Caller(swarm, first, 2) as caller:
        caller.socket.send(b"\xdd\xff\xff\xff\xff")
        first.wait_for_words("it sent what is no message")
        caller.send("beacon", b"\x01\x02", number=1)
        assert caller.receive("refusal")["cause"] == "it sent a beacon of the wrong shape"
    with Caller(swarm, first, 3) as caller:
        caller.send("want", kind=0, key=1, have=-5)
        assert "wrong shape" in caller.receive("refusal")["cause"]
    with Caller(swarm, first, 4) as caller:
        while "is no longer heard" not in first.log():
            for _ in range(2000):
                caller.send("chatter")
            first.wait_for_step(first.last_update()["step"] + 1)
        assert caller.receive("refusal")["cause"] == "it floods this peer with messages"
    meet(first, second)
    assert_agree(first, second)
    assert set(first.series("peers")) == {2} and 5 <= len(first.records("warning")) < 10


@pytest.mark.parametrize("mode", [SWARM | {"averager__compress": "int8"}, pytest.param(DILOCO, marks=pytest.mark.long)])
def test_a_peer_comes_back_from_the_death_of_any_process(tmp_path, mode):
    swarm = Swarm(tmp_path, **mode | ENDLESS, averager__min_peers=2, checkpointer__every=6)
    founder, second = swarm.add().start(), swarm.add(trainer__replicas=2, listens=False).start()
    meet(founder, second)
    for count, name in enumerate(["averager", "loader", "trainer.1"], 1):
        second.wait_for(lambda name=name: second.stage(name)["state"] == "running", name)
        os.kill(second.stage(name)["pid"], signal.SIGKILL)
        second.wait_for(lambda count=count: len(second.records("restart")) == count, "the restart")
        meet(founder, second)
    assert [record["rollback"] for record in second.records("restart")] == [False, False, True]
    founder.wait_for(founder.checkpoints, "a checkpoint")
    founder.kill()
    step = second.wait_for_step(founder.last_update()["step"] + 12).last_update()["step"]
    founder.start("averager.min_peers=").wait_for(lambda: founder.last_update()["step"] > step, "its return")
    meet(founder, second)
    assert founder.records("resync")[-1]["step"] >= step
    assert all(steps == sorted(set(steps)) for steps in (peer.series("step") for peer in swarm.peers))


@pytest.mark.parametrize("mode", [pytest.param(SWARM, marks=pytest.mark.long), DILOCO])
def test_a_peer_is_steered_and_frozen_while_the_other_goes_on(tmp_path, mode):
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            swarm = Swarm(folder, **mode | ENDLESS | hasty(seconds), averager__min_peers=2, loader__split="99.9/0.1")
            first, second = swarm.add().start(), swarm.add().start()
            meet(first, second)
            second.ctl("eval"), second.ctl("save"), second.ctl("pause")
            assert second.checkpoints()[0] in second.hashes() and second.records("eval")[-1]["step"] in second.hashes()
            first.wait_for_step(second.last_update()["step"] + 450)  # past its own log and the other one
            resyncs = len(second.records("resync"))
            second.ctl("continue")
            meet(first, second)
            assert "state" in [record["took"] for record in second.records("resync")[resyncs:]]
            frozen = second.stage("averager")["pid"]
            os.kill(frozen, signal.SIGSTOP)
            first.wait_for_words(f"nothing came from it for {seconds}").wait_for_share(1)
            os.kill(frozen, signal.SIGCONT)
            meet(first, second)


def test_a_paused_peer_keeps_its_records_and_one_stopped_at_the_last_step_is_unconfirmed(tmp_path):
    swarm = Swarm(tmp_path, **SWARM | PATIENT, averager__min_peers=2)
    paused = swarm.add().start().wait_for_words("waiting for peers: 1 of")
    paused.ctl("pause")
    second = swarm.add().start().wait_for_step(6)
    paused.wait_for(lambda: paused.records("peer"), "the record of its peer")
    second.process.send_signal(signal.SIGINT)
    second.end()
    assert "unconfirmed" in second.records("warning")[-1]["message"]
    paused.ctl("stop")
    paused.end(75)
    assert paused.records()[-1]["event"] == "stopped"


@pytest.mark.long
def test_branches_of_different_models_do_not_join(tmp_path):
    other = write_json(tmp_path / "other/config.json", TINY_LLAMA | {"rms_norm_eps": 0.01})
    trunks = [Run(tmp_path, "first").run(), Run(tmp_path, "second", run__model=other).run()]
    swarm = Swarm(tmp_path, **SWARM | ENDLESS, run__model=None, averager__min_peers=2)
    founder = swarm.add(run__from=trunks[0].checkpoint(6)).start()
    assert "the model of run.from differs" in swarm.add(run__from=trunks[1].checkpoint(6)).start().end(2)
    swarm.add(run__from=trunks[0].checkpoint(6)).start().wait_for_share(2)
    founder.wait_for_share(2)


def test_contributions_that_are_not_finite_are_left_out_and_reported(tmp_path):
    overflowing = {"trainer__precision": "fp16", "trainer__loss_scale": 2**24}
    first, second = Swarm(tmp_path, **SWARM | PATIENT, run__steps=20).run({}, overflowing)
    assert "overflowed fp16" in second.records("left_out")[0]["message"] and not first.records("left_out")
    # The scale falls with each batch, so it may be low enough before the first step ends.
    assert second.records("left_out")[0]["step"] == 0 and any(second.series("own_rows"))
    assert list(map(sum, zip(first.series("own_rows"), second.series("own_rows"), strict=True))) == first.series("rows")
    assert min(first.series("rows")) >= 8 and not first.records("skip") and None not in first.series("grad_norm")


def test_peers_that_all_have_the_same_list_find_each_other(tmp_path):
    """Also with seeds of their own, and so other first weights."""
    swarm = Swarm(tmp_path, **SWARM | PATIENT, averager__min_peers=3)
    peers = [swarm.add(run__seed=seed) for seed in range(3)]
    for peer in peers:
        peer.start("averager.peers=" + ",".join(each.endpoint for each in peers))
    for peer in peers:
        peer.end()
    assert len({peer.weights_hash() for peer in peers}) == 1
    assert all(peer.series("peers") == [3] * 6 for peer in peers)


def test_four_hosts_agree_after_joins_kills_and_a_partition(tmp_path):
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds), Internet(4, round_trip=0.01, outbound=[3]) as internet:
            swarm = Swarm(folder, internet, **SWARM | ENDLESS | hasty(seconds) | {"averager__target_batch": 32})
            founder = swarm.add(averager__listen="tcp://0.0.0.0:7000").start().wait_for_step(2)
            second = swarm.add(trainer__kernels="sse2").start()
            third = swarm.add(through=second, trainer__kernels="ref", loader__batch=1).start()
            hidden = swarm.add(listens=False).start()
            meet(*swarm.peers)
            founder.kill()
            meet(second, third, hidden)
            internet.cut([2])
            third.wait_for_words("this peer is alone now").wait_for_share(1)
            second.wait_for_share(2)
            before = [len(peer.records("resync")) for peer in swarm.peers]
            internet.mend()
            step = meet(second, third, hidden)
            resyncs = [
                each for peer, old in zip(swarm.peers, before, strict=True) for each in peer.records("resync")[old:]
            ]
            assert any("losing side of a partition" in each["message"] for each in resyncs)
            founder.start()
            assert meet(*swarm.peers) > step
