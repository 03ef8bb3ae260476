"""A second logger, which forwards the run's figures to Weights & Biases. WANDB_MODE and WANDB_API_KEY work as usual.

One run here is one run there, through restarts, rollbacks and resumes. The client sends in the background and loses
what it holds when it is killed, so figures go to a file first, and each start sends those that W&B lacks. W&B takes
each step once, in rising order; steps trained again after a rollback have the same losses, and are passed over.
"""

import json
import uuid
from pathlib import Path
from typing import Any

from gradpipe_stage import Message, Option, Stage, main

OPTIONS = [
    Option("project", "The project in W&B.", "gradpipe", resume="free"),
    Option("name", "The run's name there; unset, that of its folder.", resume="free"),
]


def figures_of(record: Message) -> Message:
    """Such as train/loss, train/wait_seconds/loader and valid/loss."""
    section, flat = record.get("split", "train"), {}
    for name, value in record.items():
        for path, figure in value.items() if isinstance(value, dict) else [("", value)]:
            if name not in ("step", "time") and isinstance(figure, int | float):
                flat[f"{section}/{name}/{path}".rstrip("/")] = figure
    return flat


def forward(tracked: Any, line: str) -> None:
    try:
        step, figures = json.loads(line)
    except ValueError:  # torn by a kill before it was acknowledged, so it comes again
        return
    if step >= tracked.step:
        tracked.log(figures, step=step)


def run(stage: Stage) -> None:
    import wandb  # slow, and --describe does not need it

    hello = stage.hello
    is_fresh = not (stage.fact("start").get("step") or hello["restarted"] or hello["generation"])
    stage.ready()
    folder = Path(hello["folder"]) / hello["name"]
    folder.mkdir(exist_ok=True)
    spool, id_file = folder / "figures.jsonl", folder / "id"
    if is_fresh or not (id_file.exists() and id_file.read_text()):
        spool.write_text("")
        id_file.write_text(uuid.uuid4().hex[:12])
    tracked = wandb.init(
        id=id_file.read_text(),
        resume="allow",
        project=stage.options["project"],
        name=stage.options["name"] or folder.resolve().parent.name,
        config=stage.identity,
        dir=folder,
        settings=wandb.Settings(console="off"),
    )
    with open(spool, "r+") as file:
        for line in file:
            forward(tracked, line)
            stage.beat()
        for port, peer, message in stage.messages():
            if message["type"] == "event" and message["record"]["event"] in ("step", "eval"):
                line = json.dumps([message["record"]["step"], figures_of(message["record"])])
                print("\n" + line, end="", file=file, flush=True)
                forward(tracked, line)
            if kind := {"event": "written", "secure": "secured"}.get(message["type"]):
                port.send(peer, kind, 0, {"sequence": message["sequence"], "incarnation": message["incarnation"]})
    tracked.finish()


if __name__ == "__main__":
    main(run, OPTIONS, commands=["run"], ports=[{"type": "events", "direction": "in", "serves": True, "many": True}])
