"""An averager that takes the mean of the replicas' gradients, weighted by their targets. To try another rule, change
`combine` and set CHANGES_GRADIENTS.

It waits for a whole step before it adds anything up, where the shipped one works while backward still runs.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradpipe_stage import Message, Port, Stage, main

CHANGES_GRADIENTS = False  # if true, no trainer goes round it: neither a lone one, nor GPUs that have NCCL


def combine(gradients: list[NDArray[Any]], targets: list[float]) -> NDArray[Any]:
    """One range of the gradient. Each replica's is the mean over its own targets."""
    mean: NDArray[Any] = np.average(gradients, axis=0, weights=np.maximum(targets, 1e-30))
    return mean


def number(figure: float | None) -> float:
    return math.nan if figure is None else figure


def pool(questions: list[Message]) -> Message:
    total: Message = {}
    for part, merge in (("sums", sum), ("peaks", max)):
        figures = [question.get(part, {}) for question in questions]
        total[part] = {name: merge(number(each.get(name, 0)) for each in figures) for one in figures for name in one}
    if tables := [question["counts"] for question in questions if "counts" in question]:
        total["counts"] = [sum(counts) for counts in zip(*tables, strict=True)]
    return total


def reduce(stage: Stage, trainers: Port, buckets: list[Message], targets: list[float]) -> float:
    """Leaves the mean, times all targets, in our segment, and returns the square of its norm."""
    if trainers.segment.size() < trainers.peer_segments[0].size():
        trainers.segment.reserve(0, trainers.peer_segments[0].size())
    square_sum = 0.0
    for bucket in buckets:
        where = "float32", 4 * bucket["first"], bucket["count"]
        means = [each.view(*where) / max(count, 1) for each, count in zip(trainers.peer_segments, targets, strict=True)]
        result = trainers.segment.view(*where)
        result[:] = combine(means, targets) * sum(targets)
        square_sum += float(np.square(result, dtype=np.float64).sum())
        stage.beat()
    return square_sum


def decide(total: Message, square_sum: float, clip: float) -> Message:
    sums = total["sums"]
    norm = math.sqrt(square_sum) / sums["targets"] if sums["targets"] > 0 else math.nan
    applies = math.isfinite(norm) and math.isfinite(sums["loss"])
    scale = (min(1, clip / (norm + 1e-6)) if clip else 1) / sums["targets"] if applies else 0.0
    votes = {name: sums.get(name, 0) > 0 for name in ("save", "evaluate", "stop")}
    return {**total, **votes, "apply": applies, "scale": scale, "grad_norm": norm}


def settle(stage: Stage, trainers: Port, questions: list[Message], buckets: list[Message]) -> Message:
    lead = questions[0]
    if lead["type"] == "share":
        return {"type": "shared", "value": lead.get("value")}
    if lead["type"] == "tally":
        return {"type": "total", "split": lead["split"], **pool(questions)}
    if "square_sum" in lead:  # the trainers have summed among themselves
        square_sum = number(lead["square_sum"])
    else:
        square_sum = reduce(stage, trainers, buckets, [question["sums"]["targets"] for question in questions])
    return {"type": "verdict", **decide(pool(questions), square_sum, lead["clip"])}


def run(stage: Stage) -> None:
    stage.publish("averaging", {"changes_gradients": CHANGES_GRADIENTS, "shares": True})
    stage.ready()
    answer = stage.kept.get("answer", {"round": -1})
    questions: dict[int, Message] = {}
    buckets: list[Message] = []
    for trainers, rank, message in stage.messages():
        is_question = message["type"] in ("summary", "tally", "share")
        if message.get("round") == answer["round"]:  # a predecessor's answer, which this trainer missed
            if is_question:
                trainers.send(rank, answer["type"], answer["step"], answer)
        elif message["type"] == "bucket" and rank == 0:  # all name the same ranges
            buckets.append(message)
        elif is_question:
            questions[rank] = message
        if len(questions) == len(trainers.peers):
            answer = settle(stage, trainers, [questions[rank] for rank in sorted(questions)], buckets)
            answer |= {"v": 1, "step": message["step"], "round": message["round"]}
            stage.tell("keep", value={"answer": answer})
            for rank in questions:
                trainers.send(rank, answer["type"], answer["step"], answer)
            questions, buckets = {}, []


if __name__ == "__main__":
    main(
        run,
        commands=["run", "check", "eval"],
        ports=[
            {"type": "gradients", "direction": "both", "serves": True, "segment": True},
            {"type": "events", "direction": "out", "many": True},  # with the shipped one's ports it swaps in place
        ],
        redials=True,  # it sends no event, so it has none to send again
        facts=["averaging"],
    )
