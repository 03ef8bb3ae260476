"""A loader that streams a Hugging Face `datasets` set. A record's text is a row, cut to seq_len, in the set's order.

The cursor is the library's own state, so a resume or restart goes on at the next record without reading the earlier
shards. Each lane has a stream to itself, and tokenizes only its share of a step.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradpipe_stage import BadInput, Message, Option, Stage, main, positive

OPTIONS = [
    Option("run.steps", "The run's length, over as many epochs as that takes.", None, positive, "length", needed=True),
    Option("path", "The set: a hub id, or a folder of files.", needed=True),
    Option("name", "Its configuration, if it has several."),
    Option("split", "The split to train on.", "train"),
    Option("valid", "The split to validate on."),
    Option("valid_rows", "The most records to take from that.", "256", positive),
    Option("text_field", "The column that holds the text.", "text"),
    Option("batch", "Rows in a step, over all replicas.", "16", positive),
    Option("seq_len", "The most tokens in a row.", "512", positive),
]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]


class Loader:
    def __init__(self, stage: Stage) -> None:
        from tokenizers import Tokenizer  # these imports are slow, and --describe does not need them

        self.stage, self.options, self.model = stage, stage.options, stage.fact("model")
        folder = Path(self.model["folder"])
        self.files = {name: {"path": str(folder / name)} for name in TOKENIZER_FILES if (folder / name).exists()}
        end = self.model["config"].get("eos_token_id")
        self.end_id = end[0] if isinstance(end, list) else end
        if "tokenizer.json" not in self.files or self.end_id is None:
            raise BadInput(f"{folder} needs a tokenizer.json, and an eos_token_id in its config")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def open(self, key: str) -> Any:
        from datasets import load_dataset

        try:
            return load_dataset(self.options["path"], self.options["name"], split=self.options[key], streaming=True)
        except (FileNotFoundError, ValueError) as cause:
            raise BadInput(str(cause), key if isinstance(cause, ValueError) else "path") from None

    def texts(self, records: Any) -> Iterator[str]:
        field = self.options["text_field"]
        for record in records:
            self.stage.beat()
            if not isinstance(record.get(field), str):
                raise BadInput(f"a record has no text in `{field}`; it has {', '.join(record)}", "text_field")
            yield record[field]

    def steps(self, cursor: Message | None) -> Iterator[tuple[list[str], Message]]:
        """The texts of each step after the cursor, with the fields of its `batch`."""
        for epoch in itertools.count(cursor["epoch"] if cursor else 1):
            records = self.open("split")
            if cursor and cursor["epoch"] == epoch and cursor["state"]:
                records.load_state_dict(cursor["state"])
            stream = self.texts(records)
            ahead = list(itertools.islice(stream, 1))
            if not ahead:
                raise BadInput("the split has no record, or fewer than it had", "split")
            while ahead:
                texts = ahead + list(itertools.islice(stream, self.options["batch"] - 1))
                state = records.state_dict()  # before looking whether the epoch goes on
                ahead = list(itertools.islice(stream, 1))
                after = {"epoch": epoch, "state": state} if ahead else {"epoch": epoch + 1, "state": None}
                yield texts, {"epoch": epoch, "ends_epoch": not ahead, "cursor": after}

    def share(self, texts: list[str], replica: int) -> tuple[int, dict[str, Any]]:
        """The place of this replica's first row, and its arrays."""
        first, end = (-(-len(texts) * rank // self.model["replicas"]) for rank in (replica, replica + 1))
        rows = [[*self.tokenizer.encode(text).ids, self.end_id][: self.options["seq_len"]] for text in texts[first:end]]
        return first, {
            "input_ids": [token for row in rows for token in row],
            "labels": [token for row in rows for token in (-100, *row[1:])],
            "records": [0, *itertools.accumulate(map(len, rows))],
            "rows": range(len(rows) + 1),
        }


def run(stage: Stage) -> None:
    loader, options = Loader(stage), stage.options
    batch, longest = options["batch"], options["seq_len"]
    next(loader.steps(None))  # so that bad input is refused before the run starts
    valid = (
        list(itertools.islice(loader.texts(loader.open("valid")), options["valid_rows"])) if options["valid"] else []
    )
    stage.publish("tokenizer", {"files": loader.files, "begin_id": -1, "end_id": loader.end_id})
    sizes = {
        "steps": options["run.steps"],
        "micro_batch": max(1, min(-(-batch // loader.model["replicas"]), loader.model["pass_tokens"] // longest)),
        "longest_row": longest,
    }
    held_out = {"valid_batches": -(-len(valid) // batch), "test_batches": 0}
    stage.publish("data", {**sizes, **held_out, "reads_replica": True, "reads_lane": True})
    stage.ready(**sizes, valid_rows=len(valid))

    replicas, streams = {}, {}
    for port, peer, message in stage.messages():
        lane, step = (peer, message.get("lane", 0)), message["step"]
        if message["type"] == "open":
            replicas[lane], streams[lane] = message.get("replica", peer), loader.steps(message["cursor"])
        elif message["type"] == "want":
            is_training = message["split"] == "train"
            texts, fields = next(streams[lane]) if is_training else (valid[step * batch : (step + 1) * batch], {})
            first, arrays = loader.share(texts, replicas.get(lane, peer))
            described = port.segment.put((lane, message["slot"]), arrays)
            port.send(peer, "batch", step, {**message, **fields, "first_row": first, "arrays": described})


if __name__ == "__main__":
    main(
        run,
        OPTIONS,
        commands=["run", "check"],
        ports=[{"type": "batches", "direction": "out", "serves": True, "segment": True}],
        facts=["tokenizer", "data"],
    )
