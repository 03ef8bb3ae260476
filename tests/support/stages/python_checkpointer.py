"""A checkpointer that is never asked to save, and leaves nothing for a successor."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))

from gradpipe_stage import main


def run(stage):
    stage.publish("start", {"step": 0})
    stage.publish("saving", {"every": "10m", "not_at_end": False, "merges": True})
    stage.ready()
    while not stage.finishing:
        stage.wait()


PORTS = [{"type": "snapshots", "direction": "in", "serves": True}, {"type": "events", "direction": "out", "many": True}]
main(run, commands=["run"], ports=PORTS, facts=["start", "saving"], redials=True)
