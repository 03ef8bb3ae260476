"""Chats, small templates, and rows as text that can be read."""

import itertools
from pathlib import Path

from harness import TINY_LLAMA, Run, write_json, write_records

END = 256
MARKS = {"</s>": "$", "<|end|>": "$", "<s>": "^"}
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
PLAIN_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}" + PROMPT
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}" + PROMPT
)


def turns(*contents, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(itertools.cycle(roles), contents)]


def tokenizer_with(template, folder=Path("m")):
    """A token for each byte, end-of-text 256, <|end|> 257, and the BOS 258, which it puts before a text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    begin = {"<s>": {"id": "<s>", "ids": [258], "tokens": ["<s>"]}}
    tokenizer = {
        "added_tokens": [{"id": END + at, "content": name, "special": True} for at, name in enumerate(MARKS)],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        "post_processor": {"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": begin},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template})
    return folder


def chatting(*records, template=None, positions=64, **settings):
    """A run over the records in file order; without a template, its tokenizer is `bytes`."""
    if template:
        config = TINY_LLAMA | {"vocab_size": 259, "eos_token_id": END, "max_position_embeddings": positions}
        settings |= {
            "run__tokenizer": tokenizer_with(template),
            "run__model": write_json(Path("m/config.json"), config),
        }
    usual = {"run__steps": None, "loader__shuffle": "false", "loader__seq_len": 400}
    return Run(Path.cwd(), **usual | {"loader__data": write_records(Path("a.jsonl"), records)} | settings)


def text_of(ids):
    marks = [*MARKS.values()]
    return b"".join(bytes([id]) if id < END else marks[id - END].encode() for id in ids).decode()


def marked(row):
    """Targets are in [], the BOS is ^, and the end of a turn is $."""
    runs = itertools.groupby(zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[0] == pair[1])
    pieces = [(learned, text_of(id for id, _ in run)) for learned, run in runs]
    return "".join(f"[{text}]" if learned else text for learned, text in pieces)
