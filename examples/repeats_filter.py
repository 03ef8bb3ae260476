"""A filter between loader and trainers: a token is no target if it only repeats what its record has said before.

It passes each trainer's conversation through on a lane of its own. What it does to a record depends on that record
alone, so it has no state to add to the cursor, and any number of replicas learns the same.
"""

from typing import Any

from numpy.typing import NDArray

from gradpipe_stage import BadInput, Option, Stage, main, positive

OPTIONS = [Option("length", "How many tokens in a row must have come before.", "8", positive)]


def change(arrays: dict[str, NDArray[Any]], options: dict[str, Any]) -> dict[str, NDArray[Any]]:
    """One training batch. The arrays are the loader's, and cannot be written to."""
    ids, borders, length = arrays["input_ids"].tolist(), arrays["records"].tolist(), options["length"]
    labels = arrays["labels"].copy()
    for start, end in zip(borders, borders[1:], strict=False):
        seen = set()
        for last in range(start + length - 1, end):
            phrase = tuple(ids[last + 1 - length : last + 1])
            if phrase in seen:
                labels[last] = -100
            seen.add(phrase)
    return {**arrays, "labels": labels}


def run(stage: Stage) -> None:
    loader, trainers = stage.ports
    count = len(trainers.peers)
    if count > 1 and not stage.fact("data").get("reads_lane"):
        raise BadInput("this loader cannot serve several trainers through a filter")
    stage.ready()
    for port, peer, message in stage.messages():
        kind, step, lane = message["type"], message["step"], message.get("lane", 0)
        if port is trainers and kind in ("open", "want"):
            loader.send(0, kind, step, {"replica": peer, **message, "lane": lane * count + peer})
        elif port is loader and kind == "batch":
            arrays = loader.peer_segments[0].get(message["arrays"])
            if message["split"] == "train":
                arrays = change(arrays, stage.options)
            described = trainers.segment.put((lane, message["slot"]), arrays)
            trainers.send(lane % count, kind, step, {**message, "lane": lane // count, "arrays": described})


DESCRIPTION: dict[str, Any] = {
    "commands": ["run", "check", "eval"],
    "ports": [
        {"type": "batches", "direction": "in"},
        {"type": "batches", "direction": "out", "serves": True, "segment": True},
    ],
}

if __name__ == "__main__":
    main(run, OPTIONS, **DESCRIPTION)
