"""`gradpipe export` to a GGUF file: what it refuses, and what it leaves. tests/parity has llama.cpp read the files."""

import fcntl
import math
import os
import resource
import signal

import pytest

from gguf_models import tiny_model
from harness import TINY_LLAMA, Run, gradpipe, refused, write_records
from tiny_tokenizers import END, QWEN_PATTERN, byte_level, gpt2_like, llama_like, qwen_like
from tuning_models import make_base, tuning

CHAT = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}\n{% endfor %}"
CHAT += "{% if add_generation_prompt %}<assistant>{% endif %}"


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path / "model", gpt2_like(), CHAT, generation_config={"do_sample": True, "top_p": 0.9})


def left(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_file())


def test_the_modelfile(model, tmp_path):
    gradpipe("export", model, tmp_path / "new/my model.GGUF")
    assert left(tmp_path / "new") == ["my model.GGUF", "my model.Modelfile"]
    lines = (tmp_path / "new/my model.Modelfile").read_text().splitlines()
    assert lines[0] == 'FROM "./my model.GGUF"'
    assert f'{{{{- else }}}}{{{{ "{END}\\n<user>" }}}}' in lines
    assert {f'PARAMETER stop "{END}"', "PARAMETER top_p 0.9", "PARAMETER temperature 1"} <= set(lines)


def test_no_text_becomes_an_instruction_of_the_modelfile(tmp_path):
    end = '"\nSYSTEM a'
    text = CHAT.replace("<{{ m.role }}>", '"""\nSYSTEM b{{ m.role }}').replace("<assistant>", '"""\nSYSTEM bassistant')
    folder = tiny_model(tmp_path / "model", gpt2_like([end]), text, tokenizer_config={"eos_token": end})
    gradpipe("export", folder, tmp_path / "m.gguf")
    before, _, after = (tmp_path / "m.Modelfile").read_text().split('"""')
    assert before == 'FROM "./m.gguf"\nTEMPLATE ' and "SYSTEM" not in after and "stop" not in after
    refused("export", folder, tmp_path / 'a"\nSYSTEM c.gguf', naming=["Modelfile", "quotes"])


def test_nothing_is_replaced(model, tmp_path):
    out, modelfile = tmp_path / "m.gguf", tmp_path / "m.Modelfile"
    gradpipe("export", model, out)
    first = out.read_bytes()
    refused("export", model, out, "--quant", "f16", naming=[out, "already exists"])
    assert out.read_bytes() == first
    out.unlink()
    gradpipe("export", model, out, env=os.environ | {"OMP_NUM_THREADS": "3"})
    assert out.read_bytes() == first
    out.unlink()
    modelfile.write_text("mine")
    refused("export", model, out, naming=[modelfile, "already exists"])
    assert left(tmp_path) == ["m.Modelfile"] and modelfile.read_text() == "mine"


def test_the_file_appears_whole_or_not_at_all(model, tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    out, draft = tmp_path / "m.gguf", tmp_path / ".m.gguf.gradpipe-draft"
    done = gradpipe("export", model, out, code=1, restore_signals=False, preexec_fn=limit)
    assert "File too large" in done.stderr and left(tmp_path) == []
    draft.write_bytes(b"left by a killed export" * 10000)
    with open(draft) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        refused("export", model, out, naming=["another process is writing"])
    gradpipe("export", model, out)
    assert left(tmp_path) == ["m.Modelfile", "m.gguf"] and b"killed" not in out.read_bytes()


def test_values_that_a_type_cannot_hold(tmp_path):
    large = tiny_model(tmp_path / "large", gpt2_like(), first_weight=1e5)
    refused("export", large, tmp_path / "m.gguf", naming=["q_proj.weight", "100000", "--quant bf16"])
    broken = tiny_model(tmp_path / "broken", gpt2_like(), first_weight=math.nan)
    refused("export", broken, tmp_path / "m.gguf", "--quant", "bf16", naming=["q_proj.weight", "nan"])
    assert left(tmp_path) == []
    gradpipe("export", large, tmp_path / "m.gguf", "--quant", "bf16")


def with_model(words, **keys):
    return words | {"model": words["model"] | keys}


def flagged(words, flag):
    words["added_tokens"][-1][flag] = True
    return words


def unmerged(words, token):
    return with_model(words, vocab=words["model"]["vocab"] | {token: len(words["model"]["vocab"])})


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (qwen_like(QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,2}|")), "pre_tokenizer"),
        (gpt2_like(pre_tokenizer=byte_level(add_prefix_space=True)), "pre_tokenizer"),
        (gpt2_like(pre_tokenizer=byte_level(use_regex=False)), "pre_tokenizer"),
        (gpt2_like(normalizer={"type": "Lowercase"}), "normalizer"),
        (with_model(unmerged(qwen_like(), "abc"), ignore_merges=True), "ignore_merges"),
        (with_model(llama_like(), byte_fallback=False), "byte_fallback"),
        (unmerged(llama_like(), "aa"), "SentencePiece"),
        (flagged(gpt2_like(), "rstrip"), "rstrip"),
        (flagged(llama_like(), "normalized"), "normalized"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_read_otherwise_is_refused(tmp_path, words, cause):
    folder = tiny_model(tmp_path / "model", words, CHAT)
    refused("export", folder, tmp_path / "m.gguf", naming=["tokenizer", "other ids", cause])
    assert left(tmp_path) == []


def test_options_of_the_other_kind_of_export(model, tmp_path):
    refused("export", model, tmp_path / "m.gguf", "--dtype", "fp32", naming=["--dtype", "--quant"])
    refused("export", model, tmp_path / "out", "--quant", "q8_0", naming=["--quant", ".gguf"])


def test_models_that_are_no_gguf_file(tmp_path):
    out, base = tmp_path / "m.gguf", make_base(tmp_path / "base", TINY_LLAMA)
    refused("export", tuning(tmp_path, base, "prompt", run__steps=1).run().folder, out, naming=["prompt adapter"])
    data = write_records(tmp_path / "labels.jsonl", [{"text": "a" * at, "label": at % 2} for at in range(1, 9)])
    classify = {"run__task": "classify", "loader__data": data, "run__steps": 1}
    refused("export", Run(tmp_path, "head", run__model=base, **classify).run().folder, out, naming=["classifier"])
    bert = tmp_path / "bert.json"
    bert.write_text('{"model_type": "bert", "hidden_size": 12, "num_hidden_layers": 1, "vocab_size": 257}')
    refused("export", Run(tmp_path, "bert", run__model=bert, **classify).run().folder, out, naming=["a bert model"])


def test_generation_settings_are_carried_or_named(tmp_path):
    settings = {"max_new_tokens": 9, "no_repeat_ngram_size": 2, "suppress_tokens": [5]}
    model = tiny_model(tmp_path / "model", gpt2_like(), CHAT, generation_config=settings)
    notes = gradpipe("export", model, tmp_path / "m.gguf").stderr
    assert "no_repeat_ngram_size" in notes and "suppress_tokens" in notes and "min_length" not in notes
    assert "PARAMETER num_predict 9" in (tmp_path / "m.Modelfile").read_text().splitlines()
