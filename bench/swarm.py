"""A swarm on hosts in network namespaces: what it learns, sends and waits. docs/swarm.md explains the method."""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from harness import STORIES, Run
from internet import Internet
from peers import Swarm

Settings = dict[str, Any]
LONGEST_SECONDS = 1800
STEPS, ROWS, SEQ_LEN = 400, 32, 64
SWARM = {"averager__mode": "swarm", "averager__target_batch": ROWS}


def usual(text: Path) -> Settings:
    return {
        "run__model": "share:models/tiny/config.json",
        "run__steps": STEPS,
        "loader__data": text,
        "loader__split": "95/5",
        "loader__seq_len": SEQ_LEN,
        "trainer__lr": 3e-3,
        "trainer__warmup": "10%",
    }


def valid_loss(run: Any) -> float:
    return float(run.records("eval")[-1]["loss"])


def alone(base: Path, text: Path, rows: int) -> float:
    """The validation loss of one process after as many rows."""
    settings = usual(text) | {"run__steps": round(rows / ROWS), "loader__batch": ROWS, "trainer__threads": "auto"}
    return valid_loss(Run(base, "alone", **settings).run())


def report_faults(base: Path, text: Path) -> None:
    with Internet(4, round_trip=0.01, outbound=[3]) as internet:
        swarm = Swarm(base, internet, **usual(text) | SWARM, loader__batch=4, averager__peer_timeout="2s")
        founder = swarm.add().start().wait_for_step(10)
        second = swarm.add(trainer__kernels="avx2").start().wait_for_step(40)
        slow = swarm.add(through=second, trainer__kernels="sse2", loader__batch=2).start().wait_for_step(70)
        hidden = swarm.add(listens=False, trainer__recompute="true").start().wait_for_step(130)
        founder.kill()
        second.wait_for_step(170)
        internet.cut([2])
        second.wait_for_step(220)
        internet.mend()
        slow.wait_for_step(260)
        hidden.kill()
        second.wait_for_step(290)
        hidden.start()
        for peer in (second, slow, hidden):
            peer.end(seconds=LONGEST_SECONDS)
    hashes = {peer.weights_hash() for peer in (second, slow, hidden)}
    head = json.loads((second.checkpoint(STEPS) / "index.json").read_text())["state"]["swarm"]["head"]
    rows, loss = head["targets"] // (SEQ_LEN - 1), valid_loss(second)
    print("rows by peer:", [sum(peer.series("own_rows")) for peer in swarm.peers])
    print("states taken by peer:", [peer.log().count("took the state") for peer in swarm.peers])
    single = alone(base, text, rows)
    print(
        f"{len(hashes)} weights_hash; {rows} rows; loss {loss:.4f}, one process {single:.4f}: {loss / single - 1:+.1%}"
    )


def report_compression(base: Path, text: Path) -> None:
    diloco = {"averager__mode": "diloco", "averager__compress": "int8"}
    variants: dict[str, Settings] = {
        "none": SWARM,
        "int8": SWARM | {"averager__compress": "int8"},
        "diloco-20": diloco | {"averager__local_steps": 20},
        "paper-20": diloco | {"averager__local_steps": 20, "averager__outer_momentum": 0.9},
        "paper-50": diloco | {"averager__local_steps": 50, "averager__outer_momentum": 0.9},
    }
    figures = []
    for name, settings in variants.items():
        with Internet(4) as internet:
            swarm = Swarm(base / name, internet, **usual(text) | settings, loader__batch=ROWS // 4)
            loss = valid_loss(swarm.run({}, {}, {}, {}, seconds=LONGEST_SECONDS)[0])
            sent = sum(internet.sent_bytes())
        figures.append((sent, loss))
        rows = sum(record["rows"] for record in swarm.peers[0].records() if "own_rows" in record)
        print(f"{name:<10}{sent / 2**20:9.1f} MiB{sent / figures[0][0]:8.4f}{rows:8} rows", end="")
        print(f"  loss {loss:.4f} {loss / figures[0][1] - 1:+.1%}", flush=True)


def report_waiting(base: Path, text: Path) -> None:
    for peers, model, rows, compress in [
        (2, "tiny", 4096, "int8"),
        (4, "tiny", 4096, "int8"),
        (2, "small", 1024, "int8"),
    ]:
        settings = usual(text) | SWARM | {"run__model": f"share:models/{model}/config.json", "run__steps": 4}
        settings |= {"loader__seq_len": 128, "loader__split": None, "loader__batch": 8}
        settings |= {"averager__target_batch": rows, "averager__compress": compress}
        with Internet(peers, round_trip=0.1, bits_per_second=1e8) as internet:
            swarm = Swarm(base / f"{peers}-{model}", internet, **settings)
            steps = [peer.records("step")[1:] for peer in swarm.run(*[{}] * peers, seconds=LONGEST_SECONDS)]
        shares = [
            sum(step[f"{phase}_seconds"] for step in own for phase in ("forward", "backward", "optimizer"))
            / (own[-1]["time"] - own[0]["time"] + own[0]["step_seconds"])
            for own in steps
        ]
        seconds = sum(step["step_seconds"] for step in steps[0]) / len(steps[0])
        print(f"{peers} peers, {model}, target_batch {rows}, {compress}: {seconds:.1f} s a step; computing", end="")
        print("".join(f" {share:.1%}" for share in shares), flush=True)


def main() -> None:
    reports = {"faults": report_faults, "compression": report_compression, "waiting": report_waiting}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=reports)
    parser.add_argument("--text", type=Path, default=STORIES)
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name, report in reports.items():
        if arguments.only not in (None, name):
            continue
        with tempfile.TemporaryDirectory() as base:
            try:
                report(Path(base), arguments.text.resolve())
            finally:
                for process in Run.started:
                    process.terminate()
                    process.wait()


if __name__ == "__main__":
    main()
