"""A logger on the examples' library, which finishes the run: at `step`, or else when it has seen ten steps. It can also
kill the run's first trainer, which cannot end before this logger has answered."""

import json
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))

from gradpipe_stage import Option, main


def run(stage):
    if stage.options["step"]:
        stage.finish_run("far enough", stage.options["step"])
    stage.ready()
    for port, peer, message in stage.messages():
        if message["type"] == "event" and message["step"] == 10 and not stage.options["step"]:
            stage.finish_run("seen enough")
        if message["step"] == stage.options["kill"] and not stage.hello["generation"]:
            stages = json.loads((Path(stage.hello["folder"]) / "status.json").read_text())["stages"]
            os.kill(next(each["pid"] for each in stages if each["name"] == "trainer.0"), signal.SIGKILL)
            stage.options["kill"] = None
        if answer := {"event": "written", "secure": "secured"}.get(message["type"]):
            port.send(peer, answer, 0, {key: message[key] for key in ("sequence", "incarnation")})


ports = [{"type": "events", "direction": "in", "serves": True, "many": True}]
options = [
    Option(name, f"The step at which to {what}.", read=int, resume="free")
    for name, what in (("step", "finish"), ("kill", "kill"))
]
main(run, options, commands=["run"], ports=ports)
