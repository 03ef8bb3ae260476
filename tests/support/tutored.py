"""A tiny model that has learned a few chats by heart, and the base that it started from."""

import functools
import json

from chats import turns
from harness import TINY_LLAMA, Run, gradpipe, write_records
from tuning_models import make_base

ESCAPES = "\x1b[2J\u009b\x07!"
ANSWERS = {"a": "yes", "b": "two\nlines", "c": "is 1,250.0", "d": ESCAPES, "é": '{"k": 1}'}
FOLLOW_UP = ("a", "yes", "b", "again")
SYSTEM = {"role": "system", "content": "s"}


@functools.cache
def tutored(folder):
    """Its fields are `ask` and `reply`. `folder` is pytest's base folder, so that the tests of one process share it."""
    folder /= "tutored"
    base = make_base(folder / "base", TINY_LLAMA | {"max_position_embeddings": 96})
    records = [{"ask": ask, "reply": reply} for ask, reply in ANSWERS.items()]
    records.append({"ask": turns(*FOLLOW_UP[:3]), "reply": FOLLOW_UP[3]})
    records.append({"ask": [SYSTEM, *turns("a")], "reply": "sir"})
    data = write_records(folder / "chats.jsonl", records)
    settings = {"loader__prompt_field": "ask", "loader__response_field": "reply", "loader__seq_len": 96}
    settings |= {"run__steps": 200, "loader__batch": 7, "checkpointer__every": 100, "trainer__lr": 0.006}
    return Run(folder, run__model=base, loader__data=data, **settings).run()


def answers(model, *flags, code=0, **options):
    """The lines of a greedy `generate --json`."""
    done = gradpipe("generate", model, "--temperature", 0, "--json", *flags, code=code, **options)
    return [json.loads(line) for line in done.stdout.splitlines()]
