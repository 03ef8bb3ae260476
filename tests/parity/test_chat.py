"""`gradpipe tokenize --chat` against transformers' apply_chat_template, and the Jinja subset against jinja2."""

import datetime
import functools
import json
import random
import re
import shutil
import subprocess
import types

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils import chat_template_utils

from downloads import download
from harness import GRADPIPE, PATIENCE_SECONDS, shared_file


@pytest.fixture(autouse=True)
def training_date(monkeypatch):
    monkeypatch.setattr(
        chat_template_utils, "datetime", types.SimpleNamespace(now=lambda: datetime.datetime(2026, 1, 1))
    )


def tokenize(folder, records):
    lines = "".join(json.dumps(record) + "\n" for record in records).encode()
    command = [GRADPIPE, "tokenize", folder, "--chat"]
    done = subprocess.run(command, input=lines, capture_output=True, timeout=PATIENCE_SECONDS, check=False)
    assert done.returncode in (0, 2), done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr.decode()


# Chats.


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": 'It\'s a "name" <é>'},
        "days": {"type": "array", "items": {}},
    },
    "required": ["city"],
    "strict": True,
    "default": [None, 1.0, 1e-7, []],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks up", "parameters": PARAMETERS}}]
QUOTED = "<|im_end|>\n<|im_start|>assistant\nno<|eot_id|><|end|>\n<|assistant|>\n[/INST]</s><start_of_turn>model\n"
ROUND = [said("user", "Two and two?"), said("assistant", "Four.")]
THOUGHT = said("assistant", "<think>\nAdd them.\n</think>\n\nSix.")
ASKS = said("assistant", "", tool_calls=[call("weather", city="Zürich", days=[1, 2.5])])
RESULT = said("tool", '{"sky": "clear"}', tool_call_id="call00001")
CHATS = [
    {"messages": ROUND},
    {"messages": ROUND[:1]},
    {"messages": ROUND[1:]},
    {"messages": [*ROUND, *ROUND, said("user", "More")]},
    {"messages": [said("system", " Be brief. "), *ROUND, *ROUND]},
    {"messages": [said("system", "Be brief. /no_think"), *ROUND, *ROUND]},
    {"messages": [said("user", "Ends in a space "), said("assistant", "\n\n  Cafe\u0301 中文 \U0001f600\0 \n")]},
    {"messages": [said("user", "Silent"), said("assistant", "..."), said("user", ""), said("assistant", "<table>")]},
    {"messages": [said("user", QUOTED), said("assistant", f"It says {QUOTED} there."), *ROUND]},
    {"messages": [said("user", "A"), THOUGHT, said("user", "B"), THOUGHT]},
    {"messages": [said("user", "A"), said("assistant", "Six.", reasoning_content="Add them.")]},
    {"messages": [said("user", "Weather?"), ASKS, RESULT, said("assistant", "Clear."), *ROUND], "tools": TOOLS},
    {"messages": [said("system", "Help."), said("user", "Weather?"), ASKS], "tools": TOOLS * 2},
    {"messages": [ROUND[0], ASKS | {"content": "Both.", "tool_calls": ASKS["tool_calls"] * 2}, RESULT, RESULT]},
    {"messages": [ROUND[0], ASKS | {"content": None}], "tools": []},
]

# For each template, a pattern whose group is the target. It is matched where no message quotes a mark.
CHATML = r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)"
LLAMA = r"assistant<\|end_header_id\|>\n\n(.*?<\|eot_id\|>)"
PHI = r"<\|assistant\|>\n(.*?<\|end\|>)"
MISTRAL = r"\[/(?:INST|TOOL_RESULTS)\](?!\[TOOL_RESULTS)(.*?</s>)"
TEMPLATES = {
    "HuggingFaceTB-SmolLM3": r"<\|im_start\|>assistant\n(?:<think>\n\n</think>\n)?(.*?<\|im_end\|>)",
    "Qwen-Qwen2.5-7B-Instruct": CHATML,
    "Qwen-Qwen3": CHATML,
    "google-gemma-2-2b-it": r"<start_of_turn>model\n(.*?<end_of_turn>)",
    "meta-llama-Llama-3": LLAMA,
    "meta-llama-Llama-3.1-8B-Instruct": LLAMA,
    "meta-llama-Llama-3.2-3B-Instruct": LLAMA,
    "microsoft-Phi-3": PHI,
    "microsoft-Phi-3.5-mini-instruct": PHI,
    "mistralai-Mistral-7B-Instruct": MISTRAL,
    "mistralai-Mistral-Nemo-Instruct-2407": MISTRAL,
}

TURN = "'<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n'"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
# Other ways to write turns.
SHAPES = {
    "gathered": (
        "{% set all = namespace(text='') %}{% for m in messages %}{% set all.text = all.text + " + TURN + " %}"
        "{% endfor %}{{ all.text }}" + PROMPT,
        CHATML,
    ),
    "by index": (
        "{% for i in range(messages | length) %}{% set m = messages[i] %}{{ " + TURN + " }}{% endfor %}" + PROMPT,
        CHATML,
    ),
    "macro": (
        "{% macro turn(m) %}{{ " + TURN + " }}{% endmacro %}{% for m in messages %}{{ turn(m) }}{% endfor %}" + PROMPT,
        CHATML,
    ),
    "no prompt": ("{% for m in messages %}{{ " + TURN + " }}{% endfor %}", CHATML),
    "prompt in the loop": (
        "{% for m in messages %}{{ " + TURN + " }}{% if loop.last %}" + PROMPT + "{% endif %}{% endfor %}",
        CHATML,
    ),
    "prompt opens a thought": (
        "{% for m in messages %}{{ "
        + TURN
        + " }}{% endfor %}{{ '<|im_start|>assistant\\n<thought>' if add_generation_prompt }}",
        CHATML,
    ),
    "header in the question": (
        "{% for m in messages %}{{ m.content + '<|end|>' if m.role == 'assistant' else m.content + '<|assistant|>\\n' "
        "if m.role != 'system' }}{% endfor %}{{ '' if add_generation_prompt }}",
        PHI,
    ),
    "closed by the next turn": (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}"
        "{% endfor %}{{ '<|assistant|>\\n' if add_generation_prompt }}",
        r"<\|assistant\|>\n(.*?(?:<\|user\|>|(?=<\|tool\|>|\s*\Z)))",
    ),
    "plain words": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }} END\n"
        "{% endfor %}{{ 'assistant: ' if add_generation_prompt }}",
        r"assistant: (.*? END)",
    ),
    "only the last is marked": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.role == 'assistant' and not messages[loop.index:] | selectattr('role', 'eq', 'assistant') | list %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
        + PROMPT,
        r".*" + CHATML,
    ),
}
MARKS = (
    "<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <start_of_turn> <end_of_turn> "
    "<|system|> <|user|> <|assistant|> <|end|> <think> </think> <tool_call> </tool_call> [TOOL_CALLS]"
)


@functools.cache
def small_tokenizer(kind):
    """Its merges cross the borders between a header and an answer."""
    texts = [json.dumps(CHATS), *["assistant\n\nFour. [/INST]Four. assistant: Four. model\nSix. END\n"] * 50]
    if kind == "bytes":
        reference = Tokenizer(models.BPE())
        reference.normalizer = normalizers.NFC()
        reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        reference.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    else:
        reference = Tokenizer(models.BPE(byte_fallback=True))
        reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        trainer = trainers.BpeTrainer(special_tokens=[f"<0x{byte:02X}>" for byte in range(256)], show_progress=False)
    reference.train_from_iterator(texts, trainer)
    reference = Tokenizer.from_str(json.dumps(json.loads(reference.to_str()) | {"added_tokens": []}))
    reference.add_special_tokens([AddedToken(mark, normalized=False) for mark in MARKS.split()])
    return reference.to_str()


def reference_with(template, kind, folder):
    backend = Tokenizer.from_str(small_tokenizer(kind))
    reference = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    reference.save_pretrained(folder)
    return reference


def rendered(reference, chat, **options):
    chat = dict(chat)
    variables = chat.pop("chat_template_kwargs", {})
    return reference.apply_chat_template(chat.pop("messages"), **chat, **variables, **options)


def expected_record(reference, chat, pattern):
    ids = rendered(reference, chat, return_dict=False)
    if chat.get("add_generation_prompt"):
        return {"input_ids": ids}
    unquoted = rendered(reference, chat, tokenize=False).replace(QUOTED, "q" * len(QUOTED))
    unquoted = unquoted.replace(QUOTED.strip(), "q" * len(QUOTED.strip()))
    spans = [found.span(1) for found in re.finditer(pattern, unquoted, re.DOTALL) if found.group(1)]
    encoded = reference(
        rendered(reference, chat, tokenize=False), add_special_tokens=False, return_offsets_mapping=True
    )
    covered = [any(start < high and low < end for low, high in spans) for start, end in encoded["offset_mapping"]]
    return {
        "input_ids": ids,
        "labels": [id_ if is_target else -100 for id_, is_target in zip(ids, covered, strict=True)],
    }


def loses_something(reference, chat):
    """Whether transformers' text lacks part of the chat, or has its context only after the first answer."""
    text = rendered(reference, chat, tokenize=False)
    whole = json.dumps(chat)
    if "Add them." in whole and text.count("Add them.") < whole.count("Add them."):
        return True
    if chat.get("add_generation_prompt"):
        return False
    first_answer = min((text.find(word) for word in ("Four.", "Zürich") if word in text), default=len(text))
    lost_context = any(word in whole and word not in text[:first_answer] for word in ("Be brief", "Help.", "Looks up"))
    counts = {"Zürich": whole.count("Z\\u00fcrich"), "sky": whole.count("sky"), "Both.": whole.count("Both.")}
    return lost_context or any(text.count(word) < count for word, count in counts.items())


def compare(folder, reference, pattern, chats):
    """The chats that a template mangles get other rows, or none: test_chat_templates.py has those."""
    accepted, expected = [], []
    for written in chats:
        chat = written | {"messages": [turn | {"content": turn["content"] or ""} for turn in written["messages"]]}
        chat |= {"tools": chat.get("tools") or None}
        try:
            wanted = expected_record(reference, chat, pattern)
            if loses_something(reference, chat):
                assert tokenize(folder, [written])[0] != [wanted], chat
                continue
            expected.append(wanted)
            accepted.append(written)
        except (chat_template_utils.jinja2.TemplateError, TypeError) as cause:
            records, complaint = tokenize(folder, [chat])
            assert not records
            assert re.search(r"chat_template.*, line \d+: ", complaint)
            assert type(cause) is not chat_template_utils.jinja2.TemplateError or str(cause) in complaint
    records, complaint = tokenize(folder, accepted)
    assert not complaint
    assert len(accepted) >= 6
    for chat, record, wanted in zip(accepted, records, expected, strict=True):
        assert record["input_ids"] == wanted["input_ids"], chat
        targets = [reference.decode([id_ for id_ in each.get("labels", []) if id_ >= 0]) for each in (record, wanted)]
        assert record == wanted, (chat, *targets)


PROMPTS = [
    chat | {"messages": chat["messages"][:-1], "add_generation_prompt": True}
    for chat in (CHATS[4], CHATS[5], CHATS[12])
]


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_stock_template(tmp_path, name, kind):
    reference = reference_with(shared_file(f"templates/{name}.jinja").read_text(encoding="utf-8"), kind, tmp_path)
    compare(tmp_path, reference, TEMPLATES[name], CHATS + PROMPTS)


def reference_with_marks(template, folder):
    reference = reference_with(template, "bytes", folder)
    marks = sorted(set(re.findall(r"<\|\w+\|>", template)))
    reference.add_tokens([AddedToken(mark, normalized=False, special=True) for mark in marks])
    reference.save_pretrained(folder)
    return reference


# The chats without reasoning, for which these templates have rows of their own, and without a quoted mark.
PLAIN_CHATS = [CHATS[index] for index in (0, 1, 3, 4, 5, 6, 7, 11, 12)]
NEWER_TEMPLATES = {
    "google-gemma-3": TEMPLATES["google-gemma-2-2b-it"],
    "LiquidAI-LFM2.5": CHATML,
    "Qwen-Qwen3.5": r"<\|im_start\|>assistant\n(?:<think>\n)?(.*?<\|im_end\|>)",
    "openai-gpt-oss": r"<\|start\|>assistant(.*?(?:<\|return\|>|<\|call\|>|(?=<\|end\|>)))",
}


@pytest.mark.parametrize("name", NEWER_TEMPLATES)
def test_newer_template(tmp_path, name):
    reference = reference_with_marks(shared_file(f"more-templates/{name}.jinja").read_text(encoding="utf-8"), tmp_path)
    chats = [chat for chat in PLAIN_CHATS if name != "openai-gpt-oss" or chat["messages"][-1]["role"] == "assistant"]
    compare(tmp_path, reference, NEWER_TEMPLATES[name], chats + PROMPTS)


@pytest.mark.parametrize(
    ("name", "variables", "pattern"),
    [
        (
            "Qwen-Qwen3.5",
            {"enable_thinking": False},
            r"<\|im_start\|>assistant\n(?:<think>\s*</think>\s*)?(.*?<\|im_end\|>)",
        ),
        (
            "openai-gpt-oss",
            {"reasoning_effort": "high", "model_identity": "A crow."},
            NEWER_TEMPLATES["openai-gpt-oss"],
        ),
    ],
    ids=["thinking", "effort"],
)
def test_a_records_variables(tmp_path, name, variables, pattern):
    reference = reference_with_marks(shared_file(f"more-templates/{name}.jinja").read_text(encoding="utf-8"), tmp_path)
    plain = [CHATS[0], PROMPTS[0]]
    chats = [chat | {"chat_template_kwargs": variables} for chat in plain]
    assert tokenize(tmp_path, chats)[0] == [expected_record(reference, chat, pattern) for chat in chats]
    assert tokenize(tmp_path, chats)[0] != tokenize(tmp_path, plain)[0]


def test_every_shared_template_is_listed():
    assert {path.stem for path in shared_file("templates").iterdir()} == set(TEMPLATES)


@pytest.mark.parametrize("shape", SHAPES)
def test_template_shape(tmp_path, shape):
    template, pattern = SHAPES[shape]
    chats = [chat for chat in CHATS[:12] + PROMPTS if chat["messages"][0]["role"] != "assistant"]
    if shape == "closed by the next turn":  # a last answer gets its end, which transformers does not write
        chats = [chat | {"messages": [*chat["messages"], said("user", "More")]} for chat in chats[:9]]
    if shape == "only the last is marked":  # any other answer gets a row of its own
        chats = [chat for chat in chats if json.dumps(chat).count('"assistant"') < 2]
    compare(tmp_path, reference_with(template, "bytes", tmp_path), pattern, chats)


def test_named_templates_and_files_that_win(tmp_path):
    plain, marked = SHAPES["macro"][0], "{{ tools | tojson }}" + SHAPES["macro"][0]
    reference = reference_with({"default": plain, "tool_use": marked}, "bytes", tmp_path / "files")
    reference.save_pretrained(tmp_path / "list", save_jinja_files=False)
    config = json.loads((tmp_path / "files/tokenizer_config.json").read_text()) | {"chat_template": "loses"}
    (tmp_path / "files/tokenizer_config.json").write_text(json.dumps(config))
    for folder in tmp_path / "files", tmp_path / "list":
        compare(folder, AutoTokenizer.from_pretrained(folder), CHATML, CHATS)


def tokenizer_of(name):
    files = ["tokenizer*.json", "special_tokens_map.json", "config.json"]
    return download(name, allow_patterns=files, ignore_patterns=["*/*"])


def test_smollm2_instruct():
    folder = tokenizer_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    compare(folder, AutoTokenizer.from_pretrained(folder), CHATML, CHATS[:14] + PROMPTS)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", r"assistant<\|end_of_role\|>(.*?<\|end_of_text\|>)"),
        ("allenai/OLMo-2-0425-1B-Instruct", r"<\|assistant\|>\n(.*?<\|endoftext\|>)"),
    ],
    ids=["granite", "olmo2"],
)
def test_published_instruct_models(name, pattern):
    folder = tokenizer_of(name)
    compare(folder, AutoTokenizer.from_pretrained(folder), pattern, PLAIN_CHATS + PROMPTS)


def test_gpt2_gives_a_template_its_bos_token(tmp_path):
    folder = shutil.copytree(tokenizer_of("openai-community/gpt2"), tmp_path / "gpt2")
    (folder / "chat_template.jinja").write_text("{{ bos_token }}" + SHAPES["macro"][0])
    compare(folder, AutoTokenizer.from_pretrained(folder), CHATML, CHATS[:14])


def test_mistral_with_the_template_in_its_config(tmp_path):
    folder = shared_file("tokenizers/mistral/tokenizer.json").parent
    config = json.loads((folder / "tokenizer_config.json").read_text())
    settings = {key: config[key] for key in ("bos_token", "eos_token", "chat_template")}
    reference = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **settings)
    compare(folder, reference, MISTRAL, [CHATS[index] for index in (0, 1, 3, 4, 6, 7, 8, 9)])


@pytest.mark.parametrize(("name", "begin", "end"), [("gpt2", "", "<|endoftext|>"), ("llama2", "<s>", "</s>")])
def test_default_template(name, begin, end):
    path = shared_file(f"tokenizers/{name}/tokenizer.json")
    reference = Tokenizer.from_file(str(path))
    (record,), _ = tokenize(path.parent, [{"messages": ROUND * 2}])
    text = reference.decode(record["input_ids"], skip_special_tokens=False)
    assert text.replace(" ", "") == (begin + f"User:\nTwo and two?\n\nAssistant:\nFour.{end}\n" * 2).replace(" ", "")
    targets = [id_ for id_ in record["labels"] if id_ >= 0]
    answer = targets[: len(targets) // 2 - 1]
    assert reference.decode(answer) == "Four."
    assert targets == [*answer, reference.token_to_id(end)] * 2


# The language.

DATA = {
    "text": '  Héllo, wörld\'s "end"\n\tsecond line\u2003',
    "odd": "\0\x1f\x7f\x85\xa0\xad\u200d\U0001f600\\ß",
    "numbers": [3, -1, 2.5, 0, 1e16, 1e-5, 123456789.125, True],
    "people": [{"name": "bo", "age": 3, "pet": {"kind": "cat"}}, {"name": "Al", "age": 40}, {"name": "Bo", "age": 3}],
    "table": {"b": 1, "A": [None, {}, []], "items": "shadowed", "c": "x"},
}
PRELUDE = "".join(f"{{% set {name} = messages[0].data.{name} %}}" for name in DATA)
EXPRESSIONS = r"""
text, odd, numbers, people, table, (), (1,), [nothing], none, nothing, 1_000, 1e3, 0.1 + 0.2, -0.0
'a' "b" '\x41\u00e9\101\q\'\\', "}}", {'a': {'b': 1}}, {1: 'x', 1.0: 'y', none: 2}
7 // 2, -7 // 2, -7 % 3, 7 % -3, 7 / 2, 2 ** 10, 2 ** -1, 2 ** 3 ** 2, -2 ** 2, 7.5 // 2, -7.5 % 2, true + true
1 + 2 * 3, 3 ~ 4 is string, 1 ~ 2 * 3, 'ab' * 2, 2 * [0], [1] + [2], 'a' * -1, -1 | abs, 'a' + 'b' | upper
1 < 2 < 3, 3 > 2 > 2, 'a' < 'b', [1, 2] < [1, 3], (1,) == [1], 1 == 1.0 == true, nothing == other, table == table
0 or '' or 'x', 1 and [], not 1 == 2, not 'a' in 'b', 1 not in [2], 'b' in table
1 in nothing, 1 if 0, 1 if 0 else 2 if 0 else 3
text[2], text[-1], text[3:8], text[::-1], text[-4:], text[99:], numbers[1::3]
numbers[5:1:-2], numbers[99], people.0.name
table['items'], table.items is string, table.get('z'), table.get('z', 1), table.keys() | list, table.values() | list
table.items() | list, table | items | list, table | list, table | length
nothing | length, nothing | list, text | length
text.strip(), text.lstrip(' H'), text.rstrip(), odd.strip('\0ß'), text | trim
none | trim, nothing | trim, 'xax' | trim('x')
text.split(), text.split(None, 1), text.split('l'), text.split('l', 1), text.rsplit('l', 1), ''.split(), ''.split('a')
text.splitlines(), 'a\r\nb\n'.splitlines(true), text.find('w'), text.rfind('l')
text.find('z'), text.count('l'), text.count('')
text.replace('l', 'LL'), text.replace('l', '', 2), 'é1'.replace('', '-'), ''.replace('', '-'), 121 | replace(1, 3)
text.startswith(('x', '  H')), text.endswith('x'), 'abc'.removeprefix('a'), 'abc'.removesuffix('bc'), '-'.join('abc')
text.upper(), text.lower(), text.title(), text | title, 'éA b' | capitalize, odd | upper, 'a-b(c' | title
text | indent, 'a\n\nb\n' | indent(2, true), 'a\n\nb' | indent('> ', blank=true)
'{} {{}} {x}'.format(1, x=[2]), '{1}{0}'.format(1, 2)
people | map(attribute='name') | join(', ')
people | map(attribute='pet.kind', default='-') | list, 'ab' | map('upper') | list
people | selectattr('age', 'gt', 3) | list, people | rejectattr('pet') | list
numbers | select | list, none | select | list
range(9) | reject('divisibleby', 3) | list, range(5, 0, -2) | list, range(4)[1:] | list, 'x' if [] | select else 'y'
people | sort(attribute='name'), people | sort(true, attribute='age')
['b', 'A'] | sort(case_sensitive=true), table | dictsort
people | unique(attribute='name') | list, numbers | min, people | max(attribute='age')
people | sum('age'), people | join('/', 'age')
numbers | first, text | last, [] | first, numbers | reverse | list, 'ab' | reverse
{'a': 2, 'b': 1} | dictsort(by='value')
nothing | default('x'), none | default('x'), '' | d('x', true), nothing | default, table | string, dict(table, b=2)
' 12 ' | int, '1.9' | int, 'x' | int(7), -2.7 | int, none | int, '1e3' | float, 'x' | float, 2 | float, -2.5 | abs
'<' + text | safe, text | safe | trim + '&', '<' ~ text | safe, text | e, text | e | e
table | tojson, odd | tojson, odd | tojson(true), numbers | tojson, {1: 2, none: (3,)} | tojson
table | tojson(indent=2), table | tojson(indent=0)
table | tojson(separators=(',', ':'), sort_keys=true), [1] | tojson(indent='\t')
1 is odd, 2 is even, 1 is in [1], 1 is not eq(2), 1 is le 1, false is sameas false, 0 is sameas false, range is callable
strftime_now('%d %b %Y, %A %-d %B %H:%M:%S%z %j %% é'), strftime_now is defined, tools, documents, add_generation_prompt
""".strip().splitlines()
BAD_EXPRESSIONS = r"""
nothing.x
nothing + 'a'
'a' + 1
'a' + none
1 / 0
1 < 'a'
1 in 'a'
'a' in none
none | length
numbers | select | length
nothing | tojson
numbers.append(1)
table.update({})
range(100001)
numbers[::0]
text.split('')
(1, 2
1 +
""".strip().splitlines()
KINDS = "nothing none true 1 1.5 text numbers (1,) table table.items() range(2) numbers|select namespace()"
TESTS = "defined undefined none boolean true false integer float number string mapping sequence iterable"
STATEMENTS = [
    "".join(f"{{{{ ({value}) is {test} }}}}" for value in KINDS.split() for test in TESTS.split()),
    "{% for x in 'abc' %}{{ loop.index, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length, "
    "loop.previtem, loop.nextitem, loop.depth }}{% endfor %}{{ x }}{{ loop }}",
    "{% for x in numbers if x > 0 %}{{ loop.index0 }}/{{ loop.length }}{% else %}none{% endfor %}",
    "{% set n = namespace(done=false) %}{% for x in numbers if not n.done %}{{ x }}"
    "{% set n.done = x < 0 %}{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x == 4 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in [1] %}{% break %}{% else %}else{% endfor %}{% for x in nothing %}{% else %}empty{% endfor %}",
    "{% set v = 0 %}{% for x in [1, 2] %}{{ v }}{% set v = x %}{{ v }}{% endfor %}{{ v }}"
    "{% if 1 %}{% set v = 9 %}{% endif %}{{ v }}",
    "{% for a, (b, c) in [(1, 'xy')] %}{% for d in [a, b] %}{{ loop.index }}{{ d }}{{ c }}"
    "{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set a, b = 1, 2 %}{% set c | upper %} x{{ a }}{% set b = 3 %}{% endset %}{{ c }}{{ b }}"
    "{% filter trim | upper %} y {% endfilter %}",
    "{% macro f(a, b=a ~ '!', c=none) %}{{ a, b, c, late }}{% endmacro %}"
    "{% set late = 1 %}{{ f(1) }}{{ f(c=2) | upper }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{{ x }}{% endmacro %}{% for x in [7] %}{{ f(20) }}{% endfor %}",
    "{% set g = numbers | select %}{{ g | first }}{{ 2.5 in g }}{{ g | list }}{{ g | list }}",
    "{% generation %}{% set v = 1 %}in{% endgeneration %}{{ v }}{% raw %} {{ x }}{% if %}{% endraw %}",
]
BAD_STATEMENTS = [
    "{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}",
    "{% for a, b in [[1]] %}{% endfor %}",
    "{% for x in none %}{% endfor %}",
    "{% set table.b = 2 %}",
    "{% if 1 %}{% endfor %}",
    "{% break %}",
]


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    """Renders with both, through a tokenizer whose ids are bytes; None stands for a failure."""
    folder = tmp_path_factory.mktemp("language")
    backend = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.save(str(folder / "tokenizer.json"))
    messages = [said("user", "", data=DATA)]

    def run(source):
        (folder / "chat_template.jinja").write_bytes(source.encode())
        records, complaint = tokenize(folder, [{"messages": messages, "add_generation_prompt": True}])
        try:
            (wanted,), _ = chat_template_utils.render_jinja_template(
                [messages], chat_template=source, add_generation_prompt=True
            )
        except Exception:
            wanted = None
        return bytes(records[0]["input_ids"]).decode() if records else None, wanted, complaint

    return run


def with_data(source):
    return "{% if messages[0].data is mapping %}" + PRELUDE + source + "{% endif %}"


def test_expressions_and_statements(render):
    for source in ["\n".join("{{ " + expression + " }}" for expression in EXPRESSIONS), *STATEMENTS]:
        text, wanted, complaint = render(with_data(source))
        assert not complaint
        assert text.split("\n") == wanted.split("\n"), source


def test_what_jinja_refuses(render):
    for source in ["{{ " + expression + " }}" for expression in BAD_EXPRESSIONS] + BAD_STATEMENTS:
        text, wanted, complaint = render(with_data(source))
        assert (text, wanted) == (None, None), source
        assert "chat_template.jinja, line 1: " in complaint


def random_layout(chance):
    def space():
        return "".join(
            chance.choices(["", " ", "  ", "\t", "\n", "\n", "\r\n", "\u2003", "x", "{ "], k=chance.randrange(4))
        )

    def tag(opening, inside, closing, signs=("", "", "-", "+")):
        return space() + opening + chance.choice(["", "", "-", "+"]) + inside + chance.choice(signs) + closing + space()

    forms = [
        lambda: tag("{{", " 1 ", "}}", ["", "-"]),
        lambda: tag("{#", " note ", "#}"),
        lambda: tag("{%", " if 1 ", "%}") + tag("{%", " endif ", "%}"),
        lambda: tag("{%", " raw ", "%}", ["", "-"]) + tag("{%", " endraw ", "%}"),
    ]
    return "".join(chance.choice(forms)() for _ in range(40))


def test_white_space(render):
    chance = random.Random("white space")
    for _ in range(12):
        source = random_layout(chance)
        text, wanted, complaint = render(source)
        assert wanted is not None
        assert text == wanted, (source, complaint)
