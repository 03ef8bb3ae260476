"""What goes into a chat template comes out of it, or the run is refused."""

import json
import random
import re
import subprocess

import pytest

from chats import PLAIN_TEMPLATE, PROMPT, TEMPLATE, chatting, marked, text_of, turns
from harness import GRADPIPE, ROOT, gradpipe, refused, shared_file

FUNCTION = {"name": "depth", "description": "Water depth.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "call00007", "type": "function", "function": {"name": "depth", "arguments": '{"bay":  "Nord"}'}}
CALLING = [
    *turns("q"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call00007", "content": "9"},
    {"role": "assistant", "content": "9 m"},
]
THINKING = turns("p", "<think>\nr\n</think>\n\nb", "q", "<think>\ns\n</think>\n\na")


def looping(turn, before=""):
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + PROMPT


KEEPS_LAST_REASONING = looping(
    "<{{ m.role }}>{{ m.content if loop.last else m.content.split('</think>')[-1] | trim }}<|end|>"
)
KEEPS_NO_REASONING = looping("<{{ m.role }}>{{ m.content.split('</think>')[-1] | trim }}<|end|>")
HAS_THINKING = looping("<{{ m.role }}>{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content }}<|end|>")
SYSTEM_IN_PROMPTS = looping(
    "{% if m.role != 'system' %}<{{ m.role }}>{{ messages[0].content if loop.last and m.role == 'user' and "
    "messages[0].role == 'system' }}{{ m.content }}<|end|>{% endif %}"
)
TWO_ROLES = looping("{% if m.role in ['user', 'assistant'] %}<{{ m.role }}>{{ m.content }}<|end|>{% endif %}")
CALLS_AS_TEXT = looping(
    "<{{ m.role }}>{% if m.content is none %}{% for call in m.tool_calls %}"
    "{{ call.function.name + call.function.arguments }}{% endfor %}{% else %}{{ m.content }}{% endif %}<|end|>"
)
RESULTS_IN_TURN = looping(
    "{% if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name ~ call.function.arguments.bay }}={{ messages[2].content }}{% endfor %}<|end|>{% endif %}"
)
# In the manner of Gemma 4: a call ends with the token that opens its result, and only a call has reasoning.
RESULTS_IN_MARKS = looping(
    "{% if m.role != 'tool' %}<{{ m.role }}>{% set at = loop.index %}{% for call in m.tool_calls or [] %}"
    "{{ '(' ~ m.reasoning ~ ')' if m.reasoning }}{{ call.function.name ~ call.function.arguments.bay }}{% endfor %}"
    "{% for r in messages[at : at + (m.tool_calls or []) | length] if r.role == 'tool' %}</s>r={{ r.content }};"
    "{% else %}{{ '</s>' if m.tool_calls else m.content + '<|end|>' }}{% endfor %}{% endif %}"
)
# In the manner of OLMo 3, and of gpt-oss.
LAST_ENDS_TEXT = looping("<{{ m.role }}>{{ m.content }}{{ '</s>' if loop.last and m.role != 'user' else '<|end|>' }}")
ENDS_REASONING_ALIKE = LAST_ENDS_TEXT.replace(
    "{{ m.content }}", "{{ m.thinking + '<|end|>' if m.thinking }}{{ m.content }}"
)
# The end of an answer comes from the next pass, and a call ends with a token of its own before that.
ENDS_BETWEEN_TURNS = (
    "{% for m in messages %}{{ '<|end|>' if m.role == 'user' and not loop.first }}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}</s>{% endfor %}{% endfor %}<|end|>" + PROMPT
)
NO_END = looping("<{{ m.role }}>{{ m.content }}")
OWN = {
    "default": None,
    "tools": TEMPLATE,
    "plain": PLAIN_TEMPLATE,
    "last reasoning": KEEPS_LAST_REASONING,
    "no reasoning": KEEPS_NO_REASONING,
    "thinking": HAS_THINKING,
    "system in prompts": SYSTEM_IN_PROMPTS,
    "two roles": TWO_ROLES,
    "calls as text": CALLS_AS_TEXT,
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reasoned(name):
    return {"messages": [*turns("q"), {"role": "assistant", "content": "a", name: "r"}]}


@pytest.mark.parametrize(
    ("template", "record", "rows"),
    [
        (PLAIN_TEMPLATE, reasoned("reasoning_content"), ["<user>q$<assistant>[<think>\nr\n</think>\n\na$]"]),
        (HAS_THINKING, reasoned("reasoning_content"), ["<user>q$<assistant>[(r)a$]"]),
        *[
            (
                template,
                {"messages": THINKING},
                [
                    "<user>p$<assistant>[<think>\nr\n</think>\n\nb$]",
                    "<user>p$<assistant>b$<user>q$<assistant>[<think>\ns\n</think>\n\na$]",
                ],
            )
            for template in (KEEPS_LAST_REASONING, KEEPS_NO_REASONING)
        ],
        (
            SYSTEM_IN_PROMPTS,
            {"system": "s", "messages": turns("p", "b", "q", "a")},
            ["<user>sp$<assistant>[b$]", "<user>p$<assistant>b$<user>sq$<assistant>[a$]"],
        ),
        (
            CALLS_AS_TEXT,
            {"messages": CALLING, "tools": TOOLS},
            ['<user>q$<assistant>[depth{"bay":  "Nord"}$]<tool>9$<assistant>[9 m$]'],
        ),
        (RESULTS_IN_TURN, {"messages": CALLING}, ["<user>q$<assistant>[depthNord=]9[$]<assistant>[9 m$]"]),
        (
            RESULTS_IN_MARKS,
            {
                "messages": [
                    CALLING[0],
                    CALLING[1] | {"tool_calls": [CALL] * 2},
                    CALLING[2],
                    CALLING[2] | {"content": ""},
                    CALLING[3],
                ]
            },
            ["<user>q$<assistant>[depthNorddepthNord$]r=9;$r=;<assistant>[9 m$]"],
        ),
        (
            RESULTS_IN_MARKS,
            {"messages": [CALLING[0], CALLING[1] | {"reasoning_content": "r"}]},
            ["<user>q$<assistant>[(r)depthNord$]"],
        ),
        (LAST_ENDS_TEXT, {"messages": turns("p", "b", "q", "a")}, ["<user>p$<assistant>[b$]<user>q$<assistant>[a$]"]),
        (
            ENDS_REASONING_ALIKE,
            {"messages": turns("p", "b", "q", "a", "more")},
            ["<user>p$<assistant>[b]$<user>q$<assistant>[a$]"],
        ),
        (
            NO_END,
            {"messages": turns("p", "b", "q", "a")},
            ["<user>p<assistant>[b$]", "<user>p<assistant>b<user>q<assistant>[a$]"],
        ),
    ],
    ids=[
        "no-place",
        "other-place",
        "last-reasoning",
        "no-reasoning",
        "system",
        "calls-as-text",
        "result",
        "results-in-marks",
        "reasoning-of-a-call",
        "two-stops",
        "end-that-is-no-stop",
        "no-end",
    ],
)
def test_each_turn_is_learned_as_the_model_will_meet_it(template, record, rows):
    run = chatting(record, template=template)
    made = run.rows()
    assert [marked(row) for row in made] == rows
    printed = gradpipe("tokenize", "m", "--chat", input=json.dumps(record)).stdout
    assert [json.loads(line) for line in printed.splitlines()] == made


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (LAST_ENDS_TEXT, [256, 257]),
        (ENDS_REASONING_ALIKE, 256),
        (RESULTS_IN_MARKS.replace("</s>", "<s>"), [256, 257, 258]),
        (ENDS_BETWEEN_TURNS.replace("</s>", "<s>"), [256, 257]),
    ],
    ids=["earlier-answer", "within-a-turn", "call", "call-before-the-end"],
)
def test_an_export_stops_at_each_end_that_was_learned(template, stops):
    final = chatting({"question": "q", "answer": "a"}, template=template).run().folder / "final"
    assert json.loads((final / "generation_config.json").read_text())["eos_token_id"] == stops


def test_the_rows_of_one_chat_stay_in_one_split_and_come_from_a_source_too():
    records = [{"messages": [turns(f"{number:02}")[0], *THINKING[1:]]} for number in range(20)]
    run = chatting(*records, template=KEEPS_LAST_REASONING)
    trained = [marked(row)[6:8] for row in run.rows("loader.split=50/50")]
    assert 0 < len(trained) < 40 and trained[::2] == trained[1::2]
    for keys in ([], ["loader.pack=true", "loader.seq_len=60", "loader.too_long=truncate"]):
        assert run.rows(*keys, "loader.source=cat a.jsonl", "run.steps=99") == run.rows(*keys)


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (PLAIN_TEMPLATE, {"messages": CALLING}, "leaves out a tool call of message 2"),
        (TWO_ROLES, {"system": "q", "messages": turns("q", "a")}, "leaves out the text of message 1 (system)"),
        (TWO_ROLES, {"messages": [*turns("9"), *CALLING[2:]]}, "leaves out the text of message 2 (tool)"),
        (looping("<{{ m.role }}>{{ m.content[:20] }}<|end|>"), {"question": "q", "answer": "word " * 9}, "message 2"),
    ],
    ids=["call", "system", "result", "cut"],
)
def test_what_a_template_has_no_place_for_is_refused(template, record, cause):
    run = chatting({"question": "q", "answer": "a"}, record, template=template)
    refused("data", run.manifest, naming=["a.jsonl:2:", cause, "loader.on_bad_record=skip"])


@pytest.mark.parametrize(
    ("name", "record", "rows"),
    [
        (
            "more-templates/deepseek-ai-DeepSeek-V3",
            {"messages": THINKING[2:]},
            ["^<｜User｜>q<｜Assistant｜><think>\n[s\n</think>\n\na<｜end▁of▁sentence｜>]"],
        ),
        (
            "more-templates/deepseek-ai-DeepSeek-V3",
            {"messages": CALLING, "tools": TOOLS},
            [
                "^<｜User｜>q<｜Assistant｜>[<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>depth\n"
                '```json\n{"bay":  "Nord"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>]'
                "<｜tool▁outputs▁begin｜><｜tool▁output▁begin｜>9<｜tool▁output▁end｜><｜tool▁outputs▁end｜>"
                "[9 m<｜end▁of▁sentence｜>]"
            ],
        ),
        (
            "templates/Qwen-Qwen3",
            {"messages": THINKING},
            [
                "<|im_start|>user\np<|im_end|>\n<|im_start|>assistant\n[<think>\nr\n</think>\n\nb<|im_end|>]\n",
                "<|im_start|>user\np<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
                "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n[<think>\ns\n</think>\n\na<|im_end|>]\n",
            ],
        ),
    ],
    ids=["deepseek-reasoning", "deepseek-call", "qwen3-reasoning"],
)
def test_published_templates(name, record, rows):
    run = chatting(record, template=shared_file(f"{name}.jinja").read_text())
    assert [marked(row) for row in run.rows()] == rows


# ---- A word of its own in every text of a generated record ----

PUBLISHED = sorted((ROOT.parent / "shared/data").glob("*templates/*.jinja"))


class Planter:
    """Makes records, and remembers for each word the field that holds it, and whether it is to be learned."""

    def __init__(self, seed):
        self.draw, self.words = random.Random(seed), {}

    def text(self, path, learned=False, form="Some {} is here, and more besides."):
        word = f"zq{len(self.words):04}x"
        self.words[word] = (path, learned)
        return form.format(word)

    def maybe(self, chance):
        return self.draw.random() < chance

    def extra(self, prefix):
        name = self.draw.choice(["note", "tag", "source", "explanation"])
        if not self.maybe(0.12 if prefix else 0.3):
            return {}
        return {name: self.text(prefix + name, form=self.draw.choice(["{}", "{}", "It says {} at some length."]))}

    def answer(self):
        learned = not self.maybe(0.1)
        turn = {"role": "assistant", "content": self.text("messages.content", learned)}
        kind = self.draw.choice(["inline", "reasoning_content", "thinking", "parts", None, None]) if learned else None
        if kind == "inline":
            turn["content"] = f"<think>\n{self.text('messages.content', True)}\n</think>\n\n{turn['content']}"
        elif kind == "parts":
            turn["content"] = [{"type": "text", "text": turn["content"]} | self.extra("messages.content.")]
        elif kind:
            turn[kind] = self.text(f"messages.{kind}", True)
        return turn | ({} if learned else {"weight": 0}) | self.extra("messages.")

    def calls(self):
        calls = [
            CALL | {"function": {"name": "depth", "arguments": json.dumps({"bay": self.text("messages", True)})}}
            for _ in range(self.draw.choice([1, 1, 2]))
        ]
        content = self.text("messages.content", True) if self.maybe(0.3) else None
        results = [CALLING[2] | {"content": self.text("messages.content")} for _ in calls]
        return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]

    def chat(self):
        messages = [{"role": "system", "content": self.text("messages.content")}] if self.maybe(0.4) else []
        has_tools = self.maybe(0.3)
        for _ in range(self.draw.randint(1, 3)):
            messages.append({"role": "user", "content": self.text("messages.content")} | self.extra("messages."))
            messages += self.calls() if has_tools and self.maybe(0.6) else []
            messages.append(self.answer())
        if not has_tools or self.maybe(0.3):
            return {"messages": messages}
        return {
            "messages": messages,
            "tools": [TOOLS[0] | {"function": FUNCTION | {"description": self.text("tools")}}],
        }

    def record(self):
        form = self.draw.choice([None] * 4 + [("prompt", "completion"), ("instruction", "output"), ("text",)])
        if not form:
            return self.chat() | self.extra("")
        record = {name: self.text(name, name == form[-1]) for name in form}
        names = ("input", "context", "system", "text", "chosen")
        return (
            record
            | {name: self.text(name) for name in names if name not in record and self.maybe(0.15)}
            | self.extra("")
        )


def plant_and_look(template, seed):
    """Each refusal names a line or a key; that line goes, or that key is set, until the rest is read."""
    planter = Planter(seed)
    records = [planter.record() for _ in range(16)] + [{"question": "q", "answer": "a"}]
    run = chatting(
        *records, template=template, loader__seq_len=9999, loader__on_bad_record="skip", loader__pack="false"
    )
    named = []
    while True:
        keys = f"loader.ignore_fields={','.join(named)}"
        done = subprocess.run([GRADPIPE, "data", run.manifest, keys, "--json"], capture_output=True, encoding="utf-8")
        if done.returncode == 0:
            break
        advised = re.fullmatch(r".*would not be used.* loader\.ignore_fields=(\S+)\n", done.stderr)
        assert done.returncode == 2 and advised and advised[1].split(",") != named, done.stderr
        named = advised[1].split(",")
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    written = " ".join(text_of(row["input_ids"]) for row in rows)
    targets = " ".join(text_of(label for label in row["labels"] if label >= 0) for row in rows)
    done = subprocess.run([GRADPIPE, "check", run.manifest, keys], capture_output=True, encoding="utf-8")
    turn_end = re.findall(r"`(run\.add_tokens=.+?)`", done.stderr)  # the tokenizer lacks most templates' marks
    report = run.check(keys, *turn_end)
    ignored = report.get("ignored_fields", "").split(", ")
    lost = 0
    for record in records:
        words = {word: planter.words[word] for word in re.findall(r"zq\d+x", json.dumps(record))}
        if words and not any(word in written for word in words):
            lost += 1
            continue
        last_learned = max((word for word, (_, learned) in words.items() if learned), default="")
        for word, (path, learned) in words.items():
            is_listed = path in ignored or (word > last_learned and "the turns after the last answer" in ignored)
            assert targets.count(word) == 1 if learned and not is_listed else word in written or is_listed, record
            assert learned or "text" in record or word not in targets, record
    assert lost == report["dropped_records"] < 16  # each of these stops the run by its line, without `skip`


@pytest.mark.parametrize("name", ["default", "last reasoning"])
def test_a_planted_word_is_in_the_rows_or_listed_or_refused(name):
    plant_and_look(OWN[name], seed=len(name))


@pytest.mark.parametrize("name", ["templates/Qwen-Qwen3", "more-templates/openai-gpt-oss"])
def test_a_planted_word_under_a_published_template(name):
    plant_and_look(shared_file(f"{name}.jinja").read_text(), seed=len(name))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(1, 9))
def test_planted_words_under_every_template(seed):
    for index, template in enumerate([*OWN.values(), *(path.read_text() for path in PUBLISHED)]):
        plant_and_look(template, seed * 100 + index)
