"""A second logger, which forwards the run's figures to Weights & Biases. WANDB_MODE and WANDB_API_KEY work as usual.

One run here is one run there, through restarts, rollbacks and resumes. The client sends in the background and loses
what it holds when it is killed, so figures go to a file first, and each start sends those that W&B lacks. W&B takes
each step once, in rising order; steps trained again after a rollback have the same losses, and are passed over.
"""

import contextlib
import json
import uuid
from pathlib import Path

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


def mark_of(message: Message) -> list[int]:
    return [message["incarnation"], message["sequence"]]


class Forwarder:
    def __init__(self, stage: Stage, is_fresh: bool) -> None:
        import wandb  # slow, and --describe does not need it

        folder = Path(stage.hello["folder"]) / stage.hello["name"]
        folder.mkdir(exist_ok=True)
        self.spool, id_file = folder / "figures.jsonl", folder / "id"
        if is_fresh or not (id_file.exists() and id_file.read_text()):
            self.spool.write_text("")
            id_file.write_text(uuid.uuid4().hex[:12])
        self.run = wandb.init(
            id=id_file.read_text(),
            resume="allow",
            project=stage.options["project"],
            name=stage.options["name"] or folder.resolve().parent.name,
            config=stage.identity,
            dir=folder,
            settings=wandb.Settings(console="off"),
        )
        self.step = self.run.step  # the first that W&B still takes
        self.written: dict[str, list[int]] = {}  # by sender: the incarnation and sequence of its last record
        with open(self.spool) as lines:
            for line in lines:
                with contextlib.suppress(json.JSONDecodeError):  # a line torn by a kill was never acknowledged
                    self.forward(*json.loads(line))
                stage.beat()
        if not stage.hello["restarted"]:
            self.written.clear()

    def forward(self, sender: str, mark: list[int], step: int, figures: Message) -> None:
        self.written[sender] = mark
        if figures and step >= self.step:
            self.step = step
            self.run.log(figures, step=step)

    def take(self, sender: str, mark: list[int], record: Message) -> None:
        entry = sender, mark, record.get("step", 0), figures_of(record) if record["event"] in ("step", "eval") else {}
        with open(self.spool, "a") as file:
            file.write("\n" + json.dumps(entry))
        self.forward(*entry)


def run(stage: Stage) -> None:
    hello = stage.hello
    is_fresh = not (stage.fact("start").get("step") or hello["restarted"] or hello["generation"])
    stage.ready()
    forwarder = Forwarder(stage, is_fresh)
    questions: dict[int, Message] = {}
    for port, peer, message in stage.messages():
        if message["type"] == "event":
            forwarder.take(port.peers[peer], mark_of(message), message["record"])
            port.send(peer, "written", 0, {key: message[key] for key in ("incarnation", "sequence")})
        elif message["type"] == "secure":
            questions[peer] = message
        # An answer waits for the records that it is about, so that no rollback passes over figures still to come.
        for asker, question in list(questions.items()):
            source = question["source"]
            is_owed = source in forwarder.written or (source in port.peers and not hello["restarted"])
            if not is_owed or forwarder.written.get(source, [0, 0]) >= mark_of(question):
                port.send(asker, "secured", 0, {"sequence": questions.pop(asker)["sequence"]})
    forwarder.run.finish()


if __name__ == "__main__":
    main(run, OPTIONS, commands=["run"], ports=[{"type": "events", "direction": "in", "serves": True, "many": True}])
