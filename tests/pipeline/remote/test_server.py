"""A block server by itself: where it places itself, what it shows, and what it does with bad callers."""

import contextlib
import os
import socket
import struct

import pytest

from callers import Caller, message, packed
from harness import TINY_LLAMA, gradpipe, refused, write_json
from servers import (
    Server,
    make_key,
    new_endpoint,
    peak_resident_bytes,
    serve,
    table,
    through,
    wait_for,
    wait_for_warning,
    warnings,
)
from tuning_models import tuning


@pytest.fixture
def model(tmp_path):
    return write_json(tmp_path / "model/config.json", TINY_LLAMA | {"num_hidden_layers": 6})


def test_servers_that_start_together_share_the_layers_out(tmp_path, model):
    servers = serve(tmp_path, model, 2, 2, 2, server__speed=1000)
    assert sorted(server.serving() for server in servers) == ["0:2", "2:4", "4:6"]
    expected = {(server.endpoint, server.serving(), "serving") for server in servers}
    last = servers[-1]
    wait_for(last, lambda: {(row.get("server"), row.get("layers"), row["state"]) for row in table(last)} == expected, 0)
    assert all(server.endpoint in gradpipe("status", last.folder).stdout for server in servers)

    gap = servers[0].serving()
    servers[0].kill()  # the one that the others were told of
    wait_for(last, lambda: {"layers": gap, "state": "missing"} in table(last), "the gap")
    assert Server(tmp_path, model, 2, server__peers=last.endpoint).start().serving() == gap


def test_a_newcomer_is_passed_on_before_it_has_answered(tmp_path, model):
    with socket.create_server(("127.0.0.1", 0)) as silent, Caller(serve(tmp_path, model, "0:1")[0]) as caller:
        endpoint = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        for named in (f"ipc://{tmp_path}/no-endpoint", endpoint):
            caller.socket.send(message("describe", endpoint=named))
            listed = caller.receive("card")[0]["servers"]
        assert listed == [endpoint]


@pytest.mark.long
@pytest.mark.parametrize("attempt", range(10))
def test_six_that_start_together_never_collide(tmp_path, model, attempt):
    assert len({server.serving() for server in serve(tmp_path, model, *[1] * 6)}) == 6


def test_a_count_goes_where_the_throughput_is_least(tmp_path, model):
    first = Server(tmp_path, model, "0:2", server__speed=1000).start()
    others = {"2:4": (model, 100), "4:6": (model, 500)}
    others["2:5"] = (write_json(tmp_path / "other/config.json", TINY_LLAMA | {"num_hidden_layers": 5}), 10**6)
    for span, (served, speed) in others.items():
        Server(tmp_path, served, span, server__speed=speed, server__peers=first.endpoint).start().serving()
    wait_for_warning(first, "has another model: its config's num_hidden_layers is 5, not 6")
    wait_for(first, lambda: len(first.records("server")) == 2, "the others")
    assert Server(tmp_path, model, 3, server__peers=first.endpoint).start().serving() == "2:5"


def test_servers_on_one_machine_share_its_cores(tmp_path, model):
    cores = len(os.sched_getaffinity(0))
    for spans in (["0:6"], ["0:1", "1:6"]):
        servers = serve(tmp_path, model, *spans, server__threads=None)
        with Caller(servers[0]) as caller:
            caller.call().answer()
        servers[0].stop()
        assert servers[0].records("served")[0]["threads"] == max(cores // len(spans), 1)


def test_it_loads_only_its_layers(tmp_path, model):
    wide = write_json(tmp_path / "wide/config.json", TINY_LLAMA | {"num_hidden_layers": 600, "vocab_size": 10**6})
    plans = [Server(tmp_path, each, blocks).check() for each, blocks in ((model, 2), (wide, "7:9"), (model, 4))]
    assert plans[0]["device_bytes"] == plans[1]["device_bytes"] < plans[2]["device_bytes"]
    assert Server(tmp_path, model, 4).check("server.recompute=true")["device_bytes"] < plans[2]["device_bytes"]


def test_its_plan_counts_the_calls_that_it_holds(tmp_path, model):
    server, tensor = Server(tmp_path, model, 2, server__max_prompt_len=1), 512 * 32 * 4
    few, many = (server.check(f"server.queue={queue}")["host_bytes"] for queue in (1, 11))
    assert many - few == pytest.approx(10 * 4 * tensor, rel=0.05)  # an input, a gradient and two answers each


@pytest.mark.long
def test_a_call_that_trickles_in_gives_way(tmp_path, model):
    server = serve(tmp_path, model, "0:1", server__queue=1)[0]
    with Caller(server) as slow, Caller(server) as other:
        card_of(slow.call(body=b"1"))
        assert other.call().refusal()["retry"]
        wait_for(server, lambda: other.call().receive("refusal", "answer")[0]["type"] == "answer", "an answer")
        assert "too slowly" in slow.refusal()["cause"]


def test_dead_endpoints_make_room_for_a_server(tmp_path, model):
    first = serve(tmp_path, model, "0:1")[0]
    with contextlib.ExitStack() as stack, Caller(first) as caller:
        for _ in range(128):
            deaf = stack.enter_context(socket.socket())
            deaf.bind(("127.0.0.1", 0))
            caller.socket.send(message("describe", endpoint=f"tcp://127.0.0.1:{deaf.getsockname()[1]}"))
            caller.receive("card")
        second = Server(tmp_path, model, "1:2", server__peers=first.endpoint).start()
        assert wait_for(first, lambda: first.records("server"), "the second")[0]["endpoint"] == second.endpoint


def test_stray_pieces_are_a_flood(tmp_path, model):
    server = serve(tmp_path, model, "0:1")[0]
    with Caller(server) as caller:

        def flood():
            for _ in range(1100):
                caller.socket.send_multipart([message("piece", 7), b"1"])
            return caller.socket.poll(100)

        wait_for(server, flood, "a refusal")
        assert "bring no work" in caller.refusal()["cause"]


def test_answers_that_are_not_taken_count_until_their_connection_closes(tmp_path, model):
    """Each newcomer takes the place of one of the first caller's answers."""
    server = serve(tmp_path, model, "0:1", server__queue=2, server__max_tokens=4, server__max_prompt_len=1)[0]
    with Caller(server) as other:

        def leave_one_owed(debtor):
            debtor.call().receive("piece")
            other.call().answer()
            card_of(other)  # so its receipt has come

        with Caller(server) as debtor:
            debtor.call().receive("piece")
            for _ in range(3):
                leave_one_owed(debtor)
            refusal = debtor.call().refusal()
            assert refusal["retry"] and "not taken" in refusal["cause"]
            debtor.socket.send(message("receipt", 2))
            leave_one_owed(debtor)
        with Caller(server) as debtor:
            wait_for(server, lambda: card_of(debtor)["window"] == 2, "the hang-up")
            debtor.call().receive("piece")
            for _ in range(3):
                leave_one_owed(debtor)


def card_of(caller):
    caller.socket.send(message("describe"))
    return caller.receive("card")[0]


def test_bad_calls_are_refused_and_logged(tmp_path, model):
    server = serve(tmp_path, model, "1:3")[0]
    values = packed([0.5] * 4 * 32)
    with Caller(server) as caller:
        expected = caller.call().answer()
        assert len(expected) == len(values) and expected != values
        for changes, words in [
            ({"tokens": 513}, "512 tokens a call"),
            ({"tokens": 2**62}, "`tokens`"),
            ({"tokens": 400, "prompt_rows": 257}, "max_prompt_len"),
            ({"records": 5}, "`records`"),
            ({"prompt_rows": -1}, "`prompt_rows`"),
            ({"width": 33}, "the model's is 32"),
            ({"first": 0}, "layers 0:3, and the server has 1:3"),
            ({"end": 1}, "`end`"),
            ({"dtype": "\x1b[2J"}, "`dtype`"),
            ({"tokens": "4"}, "its fields"),
            ({"backward": True}, "`trains`"),
            ({"weights": "0"}, "other weights"),
            ({"body": struct.pack("<2i", 0, 4) + values + b"1"}, "bytes that its shape has"),
            ({"body": struct.pack("<2i", 0, 400) + values}, "offsets"),
            ({"body": struct.pack("<3i", 0, -7, 4) + values, "records": 2}, "offsets"),
        ]:
            refusal = caller.call(**changes).refusal()
            assert words in refusal["cause"] and refusal["step"] == caller.number and not refusal["retry"]
        caller.socket.send(b"\xdd\xff\xff\xff\xff")
        assert "cannot be read" in caller.refusal()["cause"]
        caller.socket.send_multipart([message("describe"), b"one", b"too many"])
        assert "cannot be read" in caller.receive("refusal", "card")[0]["cause"]
        caller.socket.send(message("unheard of"))
        caller.call(body=struct.pack("<2i", 0, 4) + packed([float("nan")] * 4 * 32)).answer()
        assert caller.call().answer() == expected
        with Caller(server) as other:
            other.socket.send_multipart([message("piece"), bytes(1 << 20)])
            wait_for_warning(server, "refused a frame from 127.0.0.1", "oversized")
        assert caller.call().answer() == expected
    kinds = [text.split(" from ")[0] for text in warnings(server)]
    assert kinds == ["refused an oversized call", "refused a misshapen call", "refused a message", "refused a frame"]
    server.stop()
    assert server.records("served")[0]["refusals"] == 18


def test_a_flood_is_refused_and_the_others_go_on(tmp_path, model):
    server = serve(tmp_path, model, "0:6", server__queue=4)[0]
    with Caller(server) as flooder, Caller(server) as chatterer:
        for _ in range(4):
            flooder.call(body=b"")  # which take all the room, and never end
        refusal = flooder.call().refusal()
        assert refusal["retry"] and "queue is full" in refusal["cause"]
        run = tuning(tmp_path, model, "prompt", loader__micro_batch=1).start(*through(server))

        def flood():
            for _ in range(300):
                flooder.call()
                chatterer.socket.send(message("describe"))
            while flooder.socket.poll(0) or chatterer.socket.poll(0):
                (flooder if flooder.socket.poll(0) else chatterer).socket.recv_multipart()
            return run.process.poll() is not None and any("a flood" in text for text in warnings(server))

        wait_for(server, flood, "the run")
    run.end(0)
    assert run.weights_hash() == tuning(tmp_path, model, "prompt", "local", loader__micro_batch=1).run().weights_hash()
    assert "refused a call from 127.0.0.1: the queue is full" in warnings(server)[0]


def test_more_clients_than_room_all_finish(tmp_path, model):
    server = serve(tmp_path, model, "0:6", server__queue=1)[0]
    runs = [tuning(tmp_path, model, "prompt", f"run{n}", loader__micro_batch=1, run__steps=3) for n in range(3)]
    for run in runs:
        run.start(*through(server))
    for run in runs:
        run.end(0)
    assert len({run.weights_hash() for run in runs}) == 1


def test_its_memory_does_not_grow_with_the_callers(tmp_path, model):
    """Each begins a call of 4 MB and sends most of it. Held for all 40, that would be 160 MB."""
    server = serve(tmp_path, model, "0:1", server__queue=2, server__max_tokens=32768)[0]
    pid, callers, peaks = server.pids()["server"], [], []
    for _ in range(42):
        callers.append(Caller(server).call(body=b"", tokens=32768))
        for _ in range(15):
            callers[-1].socket.send_multipart([message("piece", 1), bytes(1 << 18)])
        callers[-1].socket.send(message("describe"))
        callers[-1].receive("card")
        peaks.append(peak_resident_bytes(pid))
    for caller in callers:
        caller.socket.close()
    assert peaks[-1] - peaks[1] < 16 << 20


def test_bad_settings_are_refused_by_name(tmp_path, model):
    server, other = Server(tmp_path, model, 2), serve(tmp_path, model, "0:1")[0]
    adapter = tuning(tmp_path, model, "prompt", run__steps=1).run().folder / "final"
    for override, words in [
        ("server.blocks=", ["server.blocks", "A:B"]),
        ("server.blocks=3:3", ["server.blocks", "3:3"]),
        ("server.blocks=0", ["server.blocks", "above 0"]),
        ("server.blocks=1:2:3", ["server.blocks", "A:B"]),
        ("server.blocks=4:7", ["server.blocks", "6 layers"]),
        ("server.blocks=7", ["server.blocks", "6 layers"]),
        ("server.listen=", ["server.listen", "needed"]),
        (f"server.listen={other.listen}", ["server.listen", "in use"]),
        ("server.listen=tcp://0.0.0.0:1", ["server.announce", "dial"]),
        (f"server.peers={new_endpoint()},x", ["server.peers", "tcp://HOST:PORT"]),
        ("run.key=", ["run.key", "keygen"]),
        (f"run.key={make_key(tmp_path / 'k').with_name('absent')}", ["run.key", "absent"]),
        ("run.model=share:models/resnet-8/config.json", ["run.model", "language models"]),
        (f"run.model={adapter}", ["run.model", "adapter"]),
    ]:
        refused("run", server.manifest, override, naming=words)
    huge = write_json(tmp_path / "huge/config.json", TINY_LLAMA | {"hidden_size": 2**20, "intermediate_size": 2**20})
    refused("check", server.manifest, f"run.model={huge}", naming=["server.blocks", "2 layers need"])
    assert "no stage of this run takes the order" in other.ctl("save", code=1)
    assert other.ctl("stop").startswith("stopped") and other.status()["state"] == "stopped"
