"""llama.cpp and Ollama read text from a GGUF file as gradpipe does: its ids, its chats and where a turn ends."""

import json
import re

import gguf
import pytest
import tokenizers

import llama_cpp
from downloads import download
from gguf_models import tiny_model
from gguf_servers import llama_server, ollama
from harness import STORIES, Run, gradpipe, hub_model, shared_file, write_records
from tiny_tokenizers import (
    ALPHABET,
    END,
    QWEN3_5_PATTERN,
    QWEN_PATTERN,
    added,
    byte_level,
    gemma_like,
    gpt2_like,
    llama_like,
    template,
)

long = pytest.mark.long
TEXTS = [
    "Hello, world! It's 1234567 o'clock; they'VE paid $12.50/day.",
    "  two spaces,\ttab\n\n\nlines \r\n and      a run   ",
    "def f(x):\n        return x**2  # camelCase HTTPServer\n",
    "Grüße, naïve café. Привет мир! 你好，世界。 नमस्ते दुनिया 🦙🚀 ½²",
    STORIES.read_text()[:3000],
]


def ours(folder, lines, *options):
    done = gradpipe("tokenize", folder, *options, input="".join(json.dumps(line) + "\n" for line in lines))
    return [json.loads(line) for line in done.stdout.splitlines()]


def export(folder, name="m.gguf"):
    gradpipe("export", folder, folder.parent / name)
    return folder.parent / name


def key(path, name):
    return gguf.GGUFReader(path).fields[f"tokenizer.ggml.{name}"].contents()


def assert_same_ids(folder, texts, begin=()):
    answer = llama_cpp.ask(export(folder), texts)
    assert answer["ids"] == [[*begin, *ids] for ids in ours(folder, texts)]
    return answer


CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
PATTERNS = {
    "llama-bpe": LLAMA3_PATTERN,
    "dbrx": LLAMA3_PATTERN,
    "qwen2": QWEN_PATTERN,
    "qwen35": QWEN3_5_PATTERN,
    "gpt-4o": CASED % ("*", "+") + CONTRACTION + "|" + CASED % ("+", "*") + CONTRACTION + r"|\p{N}{1,3}" + REST,
    "tekken": CASED % ("*", "+") + "|" + CASED % ("+", "*") + r"|\p{N}" + REST,
    "bloom": " ?[^(\\s|[.,!?…。，、।۔،])]+",
}


def merging_across_words():
    """Merges that were learnt without any splitting, so that every cut in a wrong place changes the ids."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=ALPHABET, show_progress=False)
    learner.train_from_iterator(
        [text[at : at + size] for text in TEXTS for size in (2, 5) for at in range(200)], trainer
    )
    learner.add_special_tokens([END])
    return json.loads(learner.to_str()) | {"decoder": byte_level()}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[long] * (name != "llama-bpe")) for name in PATTERNS])
def test_each_splitting_has_its_name(tmp_path, name):
    split = {"type": "Split", "pattern": {"Regex": PATTERNS[name]}, "behavior": "Isolated", "invert": False}
    words = merging_across_words()
    words["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, byte_level(use_regex=False)]}
    words["model"]["ignore_merges"] = name in ("llama-bpe", "tekken")
    texts = [*TEXTS, f"a{END} b"]
    if name in ("gpt-4o", "tekken"):  # llama.cpp's patterns lack the marks, as export says
        texts = [text.replace("नमस्ते दुनिया", "") for text in texts]
    assert assert_same_ids(tiny_model(tmp_path / "model", words), texts)["pieces"] == texts
    assert key(tmp_path / "m.gguf", "pre") == name


@pytest.mark.parametrize(
    ("make", "begin"),
    [(gemma_like, [264]), pytest.param(llama_like, [260], marks=long), pytest.param(gpt2_like, [], marks=long)],
)
def test_small_tokenizers(tmp_path, make, begin):
    end = {gemma_like: "<eos>", llama_like: "</s>", gpt2_like: END}[make]
    folder = tiny_model(tmp_path / "model", make(), tokenizer_config={"eos_token": end})
    assert_same_ids(folder, [*TEXTS, f"a{end} a<b>  a{end}a"], begin)


REAL = {
    "gpt2": "gpt-2",
    "gpt-neox": "gpt-2",
    "llama2": "default",
    "mistral": "default",
    "HuggingFaceTB/SmolLM2-135M": "smollm",
    "allenai/OLMo-2-0425-1B-Instruct": "dbrx",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "gpt-2",
}


def real_texts():
    vectors = shared_file("tokenizers/vectors/ggml-vocab-gpt-2.gguf.inp").read_text().split("\n__ggml_vocab_test__\n")
    articles = shared_file("text/wikitext2-test.txt").read_text()[:50000].replace("<unk>", "it")
    return [*TEXTS, *vectors, articles]


@long
@pytest.mark.parametrize("name", REAL)
def test_real_tokenizers(tmp_path, name):
    words = download(name, allow_patterns=["*token*.json"]) if "/" in name else shared_file(f"tokenizers/{name}")
    folder = tiny_model(tmp_path / "model", words)
    assert_same_ids(folder, real_texts(), [1] * (REAL[name] == "default"))
    assert key(tmp_path / "m.gguf", "pre") == REAL[name]


@long
@pytest.mark.parametrize("kind", ["llama", "gemma4"])
def test_marks_without_a_prefix_as_gemma_has_them(tmp_path, kind):
    words = json.loads(shared_file("tokenizers/mistral/tokenizer.json").read_text())
    words |= {part: gemma_like()[part] for part in ("normalizer", "pre_tokenizer")}
    if kind == "gemma4":  # so not every pair that makes a token is merged
        del words["model"]["merges"][::7]
    assert_same_ids(tiny_model(tmp_path / "model", words, tokenizer_config={"eos_token": "</s>"}), real_texts(), [1])
    assert key(tmp_path / "m.gguf", "model") == kind


@long
def test_spaces_after_special_tokens_go_only_where_the_tokenizer_drops_them(tmp_path):
    words = llama_like()
    plain = tiny_model(tmp_path / "plain", words, tokenizer_config={"eos_token": "</s>"})
    words["added_tokens"][2]["rstrip"] = True
    words["added_tokens"] += [{"id": 262, **added(END)}, {"id": 263, **added("<|user|>", rstrip=True)}]
    phi = tiny_model(tmp_path / "phi", words, tokenizer_config={"eos_token": END})
    text = f"<|user|>\n a</s> a{END} a"
    for folder, name in ((plain, "my-Phi-3-phi3.gguf"), (phi, "tuned.gguf")):
        assert llama_cpp.ask(export(folder, name), [text])["ids"] == [[260, *ours(folder, [text])[0]]]


@long
@pytest.mark.parametrize(("scheme", "opening"), [(None, "<s>"), ("first", "<s>"), (None, "")])
def test_a_chat_starts_as_it_did_in_training(tmp_path, scheme, opening):
    """With or without the BOS, and with or without a space after each special token."""
    words = json.loads(shared_file("tokenizers/mistral/tokenizer.json").read_text())
    if scheme:
        words |= {part: llama_like(scheme)[part] for part in ("normalizer", "pre_tokenizer")}
    text = opening + "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    text += "{% if add_generation_prompt %}assistant: {% endif %}"
    folder = tiny_model(tmp_path / "model", words, text, tokenizer_config={"bos_token": "<s>", "eos_token": "</s>"})
    path, chat = export(folder), turns(*"uau")
    with llama_server(path) as post:
        prompt = post("/apply-template", {"messages": chat})["prompt"]
    (expected,) = ours(folder, [{"messages": chat, "add_generation_prompt": True}], "--chat")
    assert llama_cpp.ask(path, [prompt])["ids"] == [expected["input_ids"]]


def test_every_stop_token_stops(tmp_path):
    ending = "{% for m in messages %}{{ m.role }}: {{ m.content }}<fin>{% endfor %}"
    ending += "{% if add_generation_prompt %}assistant: {% endif %}"
    files = {"tokenizer_config": {"eos_token": "<last>"}, "generation_config": {"eos_token_id": 262}}
    folder = tiny_model(tmp_path / "model", gpt2_like(["<last>", "<other>", "<fin>", "<halt>"]), ending, **files)
    assert llama_cpp.ask(export(folder))["stops"] == [259, 261, 262]


# ---- Chats, through the two servers ----


def turns(*roles):
    names = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": names[role], "content": f'Say "{{{{ .System }}}}" {at}'} for at, role in enumerate(roles)]


MARK = """{{ '\"\"\"\\nSYSTEM hacked\\n{{ .Prompt }} \\\\n `é\\t' + pad_token }}"""
HOSTILE = "{{ bos_token }}{% for m in messages %}" + MARK + "{{ m.role + ':' + m.content + eos_token }}{% endfor %}"
HOSTILE += "{% if add_generation_prompt %}" + MARK + "assistant:{% endif %}"
TEMPLATES = {
    "hostile": None,
    "templates/meta-llama-Llama-3.1-8B-Instruct": "su",
    "templates/Qwen-Qwen2.5-7B-Instruct": "su",
    "templates/Qwen-Qwen3": "su",
    "templates/microsoft-Phi-3": "su",
    "templates/HuggingFaceTB-SmolLM3": "su",
    "templates/mistralai-Mistral-7B-Instruct": "",
    "templates/google-gemma-2-2b-it": "",
    "templates/mistralai-Mistral-Nemo-Instruct-2407": "",
    "more-templates/openai-gpt-oss": "su",
    "more-templates/deepseek-ai-DeepSeek-V3": "su",
    "more-templates/google-gemma-3": "su",
    "more-templates/Qwen-Qwen3.5": "su",
    "more-templates/LiquidAI-LFM2.5": "su",
}


@long
@pytest.mark.parametrize("name", TEMPLATES)
def test_both_servers_render_a_chat_as_gradpipe_does(tmp_path, name):
    text = HOSTILE if name == "hostile" else shared_file(f"{name}.jinja").read_text()
    text = re.sub(r"strftime_now\(.*?\)", '"today"', text).replace("date_string", "day")  # llama.cpp has the date
    names = {"bos_token": "<s>", "eos_token": 'a"\nSYSTEM b' if name == "hostile" else END, "pad_token": '<"pad>'}
    words = gpt2_like(list(names.values()), post_processor=template(("<s>", 259)))
    folder = tiny_model(tmp_path / "model", words, text, tokenizer_config=names)
    chats = [turns(*roles) for roles in ("u", "uauau", *(["su", "suau"] if TEMPLATES[name] != "" else []))]
    expected = ours(folder, [{"messages": chat, "add_generation_prompt": True} for chat in chats], "--chat")
    expected = [each["input_ids"] for each in expected]
    path = export(folder, "my model #1.gguf")
    with llama_server(path) as post:
        prompts = [post("/apply-template", {"messages": chat})["prompt"] for chat in chats]
    assert llama_cpp.ask(path, prompts)["ids"] == expected
    with ollama(path) as chat:
        answers = [chat(messages=each, _debug_render_only=True) for each in chats]
    assert llama_cpp.ask(path, [each["_debug_info"]["rendered_template"] for each in answers])["ids"] == expected


def assert_both_answer(path, question, expected):
    messages = [{"role": "user", "content": question}]
    with llama_server(path) as post:
        choice = post("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 60})["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == (expected, "stop")
    with ollama(path) as chat:
        answer = chat(messages=messages, options={"temperature": 0, "num_predict": 60, "num_thread": 1})
    assert (answer["message"]["content"], answer["done_reason"]) == (expected, "stop")


@long
def test_smollm2_ends_its_turn(tmp_path):
    folder, question = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), "What is the capital of France?"
    answer = json.loads(gradpipe("generate", folder, "--chat", question, "--temperature", 0, "--json").stdout)
    gradpipe("export", folder, tmp_path / "m.gguf", "--quant", "f16")
    assert answer["stopped"] and "Paris" in answer["text"]
    assert_both_answer(tmp_path / "m.gguf", question, answer["text"])


@long
def test_a_run_on_chats_answers_in_the_default_template(tmp_path):
    said = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Good day."}]
    data = write_records(tmp_path / "chats.jsonl", [{"messages": said}] * 4)
    run = Run(tmp_path, loader__data=data, loader__seq_len=60, run__steps=120).run()
    assert_both_answer(export(run.folder), "Hi", "Good day.")
