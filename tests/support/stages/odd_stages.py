"""Stages that misbehave, or do what the examples do not. The first argument says how; most are the example filter with
one flaw."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))

import mean_averager  # noqa: E402
import repeats_filter  # noqa: E402
from gradpipe_stage import Option, Port, Stage, main, pack  # noqa: E402

FLAW = sys.argv[1]
FROM_STEP = 3


def before(owner, name):
    """Calls the decorated function before each call of a method, with the same arguments."""

    def decorate(extra):
        usual = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **named: (extra(*arguments), usual(*arguments, **named))[1])

    return decorate


def spoil_batch(port, peer, kind, step, fields):
    if kind != "batch" or fields["split"] != "train" or step < FROM_STEP:
        return
    ids = port.segment.get(fields["arrays"]).get("input_ids")
    if FLAW == "crashes":
        raise RuntimeError("out of cheese")
    elif FLAW == "leaves":
        sys.exit(0)
    elif FLAW == "says_end":
        raw = pack("end", step, {"outcome": "finished"})
        os.write(3, len(raw).to_bytes(4, "little") + raw)
        sys.exit(0)
    elif FLAW == "has_a_timer":
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.raise_signal(signal.SIGALRM)
    elif FLAW == "garbles":
        port.sockets[0].send_multipart([port.peers[peer].encode(), b"\xc1 is no msgpack"])
    elif FLAW == "garbles_lifeline":
        os.write(3, b"\x01\0\0\0\xc1")
    elif FLAW == "omits":
        del fields["cursor"]
    elif FLAW == "points_outside":
        fields["arrays"]["labels"]["offset"] = 1 << 40
    elif FLAW == "invents_ids":
        ids[0] = 257
    elif FLAW == "is_random":
        ids[:] = random.choices(range(256), k=len(ids))
    elif FLAW == "counts":  # a state that is in no cursor
        spoil_batch.count = getattr(spoil_batch, "count", 0) + 1
        ids[0] = spoil_batch.count
    elif FLAW == "sees_layout":
        ids[0] = 0


def wrap_cursor():
    """The same count, kept in the cursor as a filter's state must be."""
    counts = {}

    @before(Port, "send")
    def _(port, peer, kind, step, fields):
        if kind == "open":
            cursor = fields["cursor"] or {"count": 0, "inner": None}
            counts[fields["lane"]], fields["cursor"] = cursor["count"], cursor["inner"]
        if kind == "batch" and fields["split"] == "train":
            counts[peer] += 1
            fields["cursor"] = {"count": counts[peer], "inner": fields["cursor"]}
            port.segment.get(fields["arrays"])["input_ids"][0] = counts[peer]


def roam(stage):
    """A trainer that speaks for three replicas, which drift apart and open again, forwards and back."""
    stage.publish("model", {"vocabulary": 257, "max_positions": 64, "pass_tokens": 64, "replicas": 3})
    assert stage.fact("data")["reads_replica"] and stage.fact("data")["reads_lane"]
    stage.ready()
    (loader,), answers, cursors, messages = stage.ports, [], {0: None}, stage.messages()
    for lane, replica, done, last in [(0, 2, 0, 30), (1, 0, 0, 3), (0, 1, 28, 33), (5, 2, 2, 6), (1, None, 3, 5)]:
        if replica is not None:
            loader.send(0, "open", done, {"cursor": cursors[done], "replica": replica, "lane": lane})
        for step in range(done + 1, last + 1):
            loader.send(0, "want", step, {"split": "train", "slot": step % 6, "lane": lane})
            batch = next(messages)[2]
            assert (batch["step"], batch["lane"], batch["cursor"]) == (
                step,
                lane,
                cursors.setdefault(step, batch["cursor"]),
            )
            ids = loader.peer_segments[0].get(batch["arrays"])["input_ids"].tolist()
            answers.append([step, replica or 0, batch["first_row"], ids])
    Path("answers.json").write_text(json.dumps(answers))
    stage.tell("end", outcome="finished")


def spoil_stage():
    if FLAW == "writes_early":
        before(Stage, "ready")(lambda stage: (Path(stage.hello["folder"]) / "notes.txt").touch())
    elif FLAW == "dies_of_signals":
        before(Stage, "ready")(lambda _: signal.signal(signal.SIGUSR1, signal.SIG_DFL))
    elif FLAW == "copies_pixels":
        repeats_filter.change = lambda arrays, _: {**arrays, "pixels": arrays["pixels"][:, :15, :15, :3].copy()}
    elif FLAW == "is_never_ready":
        before(Stage, "ready")(lambda stage: [stage.wait() for _ in range(10**6)])
    elif FLAW == "is_mute":
        Stage.beat = lambda *_, **__: None
    elif FLAW == "hangs":
        before(Port, "send")(lambda *_: time.sleep(600))
    elif FLAW == "lingers":
        Stage.read = lambda stage, size: stage.lifeline.recv(size) or time.sleep(600)
    elif FLAW == "is_strict":
        usual = Port.receive
        Port.receive = lambda *link: (got := usual(*link), {"open": 0, "want": 0, "batch": 0}[got[1]["type"]])[0]


if FLAW == "roaming":
    main(roam, commands=["run"], ports=[{"type": "batches", "direction": "in"}], facts=["model"])
elif FLAW in ("unweighted", "forgets_verdict", "forgets_fact"):
    if FLAW == "unweighted":
        mean_averager.combine = lambda gradients, _: gradients[0]
    elif FLAW == "forgets_fact":
        Stage.publish = lambda *_: None
    else:
        before(Port, "send")(lambda port, peer, kind, step, fields: fields.pop("scale", None))
    port = {"type": "gradients", "direction": "both", "serves": True, "segment": True}
    main(mean_averager.run, commands=["run"], ports=[port], facts=["averaging"])
else:
    if FLAW == "wraps_cursor":
        wrap_cursor()
    before(Port, "send")(spoil_batch)
    spoil_stage()
    respelled = [Option("size", "It grows.", "1", lambda text: text + "0")] if FLAW == "respells" else []
    main(repeats_filter.run, repeats_filter.OPTIONS + respelled, **repeats_filter.DESCRIPTION)
