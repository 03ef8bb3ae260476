"""A trainer whose gradient is 0, 1, 2, ... It sends the averager the messages in the JSON file that its first argument
names, and writes the first answer there instead."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))

from gradpipe_stage import main  # noqa: E402

FLOATS = 1 << 16


def run(stage):
    script, averager = Path(sys.argv[1]), stage.ports[0]
    averager.segment.reserve(0, 4 * FLOATS)
    averager.segment.view("float32", 0, FLOATS)[:] = range(FLOATS)
    stage.ready()
    for message in json.loads(script.read_text()):
        averager.send(0, message["type"], 1, message | {"round": 0})
    for _, _, answer in stage.messages():
        script.write_text(json.dumps(answer))
        stage.tell("end", outcome="finished")
        return


main(run, commands=["run"], ports=[{"type": "gradients", "direction": "both", "segment": True}])
