"""Bad data, models and tokenizers: exit 2, one line that names the place and the cause, and no process left."""

import contextlib
import gzip
import json
import os
import struct
import subprocess
from pathlib import Path

import pytest

from harness import STORIES, TINY_LLAMA, Run, refused, write_json, write_safetensors

GOOD = b'{"text": "fine"}\n'
EMBEDDING, NORM, UP = "model.embed_tokens.weight", "model.norm.weight", "model.layers.1.mlp.up_proj.weight"
SMALL_TOKENIZER = {"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}}


def processes_with(variable):
    found = []
    for path in Path("/proc").iterdir():
        with contextlib.suppress(OSError):
            found += [path.name] if variable in (path / "environ").read_bytes().split(b"\0") else []
    return found


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch, socket_folder):
    monkeypatch.chdir(tmp_path)
    yield
    assert processes_with(f"TMPDIR={socket_folder}".encode()) == []  # which only this test's processes inherit
    assert not list(tmp_path.glob("run/checkpoints/*"))


def refuse(*naming, command="run", **settings):
    return refused(command, Run(Path.cwd(), **settings).manifest, naming=naming)


def write(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content)
    return name


def shard(ids, count=None, magic=20240520):
    return struct.pack(f"<256i{len(ids)}H", magic, 1, count or len(ids), *[0] * 253, *ids)


# ---- Data ----


@pytest.mark.parametrize("key", ["data", "valid", "test"])
def test_missing_data(key):
    refuse("run.pipe:", f"loader.{key}", "absent.txt", "No such file", **{f"loader__{key}": "absent.txt"})


def test_names_that_lead_to_no_file():
    Path("empty").mkdir()
    os.mkfifo("queue")
    write("linked/a.txt", b"text")
    Path("linked/b.txt").symlink_to("absent")
    refuse("no file matches *.txt", loader__data="*.txt")
    refuse("no file matches **/*.md", loader__data="**/*.md")
    refuse("empty holds no file", loader__data="empty")
    refuse("queue is not a regular file", loader__data="queue")
    refuse("linked/b.txt", "No such file", loader__data="linked")


BAD_FILES = {
    "empty.txt": (b"", "holds no usable record"),
    "blank.jsonl": (b"\n \n", "holds no usable record"),
    "latin.txt": (b"one\ntwo\ncaf\xe9\n", ":3: the byte 0xe9 is not valid UTF-8"),
    "late.txt": (b"a line\n" * 100_000 + b"\xff", ":100001: the byte 0xff"),
    "late.jsonl": (GOOD * 50_000 + b"[]\n" + GOOD * 50_000 + b"{\n", ":50001: expected a JSON object"),
    "half-character.txt": ("é".encode()[:1], ":1: the byte 0xc3"),
    "cut-utf-16.txt": ("text".encode("utf-16")[:-1], "cut short"),
    "picture.txt": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is a binary file"),
    "sheet.xlsx": (b"PK\x03\x04\x14\0\0\0", "is an Excel workbook; save each sheet as CSV"),
    "packed.txt.gz": (gzip.compress(b"\0\1\2"), "is a binary file"),
    "unmarked.csv": ("text\nsome\n".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
    "cut.parquet": (b"PAR1\0\0\0\0\0", "is truncated"),
    "text.parquet": (b"text\nsome\n", "is not a Parquet file"),
    "parquet.csv.gz": (gzip.compress(b"PAR1\0\0\0\0PAR1"), "is a Parquet file"),
    "pointer.txt": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    "no-targets.jsonl": (b'{"input_ids": [1]}\n{"input_ids": [1, 2], "labels": [1, -100]}', "has a target"),
    "weights.bin": (shard([1, 2], magic=20240326), "not an llm.c token shard"),
    "header.bin": (shard([1, 2])[:500], "truncated inside its header"),
    "short.bin": (shard([1, 2, 3], count=5), "truncated: its header counts 5 tokens, and it holds 3"),
    "odd.bin": (shard([1, 2, 3])[:-1], "truncated"),
    "long.bin": (shard([1, 2, 3], count=2), "too long"),
    "foreign.bin": (shard([1, 2, 257]), "token 3: the token id 257 is outside the model's vocabulary of 257"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(name):
    content, cause = BAD_FILES[name]
    refuse(name, cause, loader__data=write(name, content))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "cut short"),
        (b'{"text": "a"} {"text": "b"}', "invalid JSON"),
        (b"{'text': 'a'}", "Python's quoting"),
        (b'{"text": "a", "text": "b"}', "duplicate object key"),
        (b'{"text": "\\ud800"}', "\\uD800"),
        (b'{"text": "caf\xe9"}', "0xe9"),
        (b'{"text": null}', "`text` is null"),
        (b'{"text": ["a"]}', "not a string"),
        (b'"text"', "expected a JSON object"),
        (b'{"messages": []}', "at least one turn"),
        (b'{"prompt": "a", "chosen": "b"}', "only: prompt, chosen"),
        (b'{"input_ids": []}', "at least one"),
        (b'{"input_ids": [1, 257]}', "token id 257, outside the model's vocabulary of 257"),
        (b'{"input_ids": [1, -100]}', "token id -100"),
        (b'{"input_ids": [1, 4294967297]}', "token id 4294967297"),
        (b'{"input_ids": [1, 2.5]}', "input_ids[1] is not a whole number"),
        (b'{"input_ids": [[1, 2]]}', "input_ids[0]"),
        (b'{"input_ids": [1, 2], "labels": [1, 300]}', "labels has the token id 300"),
        (b'{"input_ids": [1, 2], "labels": [2]}', "labels has 1 entries and input_ids 2"),
        (b'{"input_ids": [1, 2], "attention_mask": [1]}', "attention_mask has 1 entries"),
        (b'{"input_ids": [1, 2], "attention_mask": [0, 0]}', "leaves no token"),
        (b'{"input_ids": [1, 2], "attention_mask": [1, 2]}', "attention_mask[1] is neither 0 nor 1"),
        (b'{"input_ids": [1, 2], "attention_mask": [1, "1"]}', "attention_mask[1] is neither 0 nor 1"),
        (b'{"input_ids": [1, 2], "attention_mask": "[1, 0]"}', "attention_mask must be a list"),
    ],
)
def test_bad_records(line, cause):
    refuse("a.jsonl:3:", cause, loader__data=write("a.jsonl", GOOD + b"\r\n" + line))


@pytest.mark.parametrize(("ending", "program"), [("gz", "gzip"), ("zst", "zstd"), ("lz4", "lz4")])
def test_truncated_and_damaged_archives(ending, program):
    whole = subprocess.check_output([program, "-c", STORIES])
    for size in (0, 1, 7, len(whole) // 2, len(whole) - 1):
        name = write(f"a.txt.{ending}", whole[:size])
        refuse(name, "truncated", loader__data=f"{STORIES}, {name}", loader__on_bad_record="skip")
    for at in (len(whole) // 3, len(whole) - 6):
        refuse(name, "damaged", loader__data=write(name, whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]))


def test_skipping_every_record():
    data = write("a.jsonl", b'{"body": "a"}\n')
    refuse("every record is bad", "a.jsonl:1:", "only: body", loader__data=data, loader__on_bad_record="skip")


def test_nothing_is_left_to_train_on():
    record = {"input_ids": [1] * 20, "labels": [-100] * 19 + [1]}
    data = write("a.jsonl", json.dumps(record).encode())
    refuse("a.jsonl:1:", "no record keeps a target", loader__data=data, loader__too_long="truncate")
    refuse("a.jsonl:1:", "longer than loader.seq_len, 16", loader__data=data, loader__too_long="stop")
    refuse("loader.drop_last", "1 rows", loader__data=data, loader__seq_len=20, loader__drop_last="true")


def test_data_too_small_for_its_split():
    refuse("loader.split", "a.txt is too small", "valid", loader__data=write("a.txt", b"short"), loader__split="99/1")


def test_a_cache_folder_that_cannot_be_made():
    refuse("loader.cache", "taken", "File exists", loader__cache=write("taken", b""))


# ---- Tokenizers ----


@pytest.mark.parametrize("text", ["short", "上" * 200_000], ids=["short", "long"])
def test_text_without_a_tokenizer(text):
    refuse("a.txt:1:", "needs a tokenizer", loader__data=write("a.txt", text.encode()), run__tokenizer=None)


def test_a_tokenizer_larger_than_the_model():
    model = write_json(Path("narrow/config.json"), TINY_LLAMA | {"vocab_size": 128})
    data = write("a.txt", "one\ntwo\ncafé\n".encode())
    refuse("a.txt:3:", "token id 195", "of 128", run__model=model, loader__data=data, loader__on_bad_record="skip")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(SMALL_TOKENIZER, indent=1)[:30], ":3: the JSON is cut short"),
        (json.dumps({"model": {"type": "Unigram", "vocab": []}}), "Unigram"),
        (json.dumps(SMALL_TOKENIZER | {"normalizer": {"type": "Precompiled"}}), "Precompiled"),
        (json.dumps(SMALL_TOKENIZER | {"pre_tokenizer": {"type": "MadeUp"}}), "MadeUp"),
    ],
    ids=["truncated", "model", "normalizer", "pre-tokenizer"],
)
def test_bad_tokenizers(text, cause):
    write("tiny/tokenizer.json", text.encode())
    refuse("run.tokenizer", "tiny/tokenizer.json", cause, run__tokenizer="tiny")
    refuse("tiny/tokenizer.json", cause, run__tokenizer=None)


def test_a_missing_tokenizer():
    refuse("run.pipe:4:", "absent", "No such file", run__tokenizer="absent")
    refuse("tiny/tokenizer.json", run__tokenizer="tiny")


# ---- config.json ----


def test_a_missing_model():
    Path("empty").mkdir()
    refuse("run.pipe:3:", "absent/config.json", "no such file", run__model="absent/config.json")
    refuse("Some/Hub-Model", "hub", run__model="Some/Hub-Model")
    refuse("empty/config.json", "No such file", run__model="empty")
    refuse("tiny has no model.safetensors", run__model="tiny")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cut short"),
        (b'{\n"model_type": "llama",\n"vocab', ":3: the JSON is cut short"),
        (b"[]", ":1: expected a JSON object"),
        (b"<html>", ":1: invalid JSON"),
        (b"{}", "config.json: model_type is missing"),
        (b'{"a": "model_type", "b\\"{": {\n"model_type": "llama"},\n"model_type": "x"}', ':3: model_type "x"'),
    ],
)
def test_damaged_configs(content, cause):
    refuse("config.json", cause, run__model=write("config.json", content))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, '"mamba" is not supported'),
        ({"hidden_act": "relu"}, '"relu" is not supported'),
        ({"quantization_config": {"bits": 4}}, "not supported"),
        ({"hidden_size": "32"}, "whole number"),
        ({"hidden_size": 30}, "no multiple"),
        ({"vocab_size": 0}, "whole number"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"tie_word_embeddings": "yes"}, "true or false"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, '"dynamic", which is not supported'),
        ({"rope_parameters": {"rope_type": "made-up"}}, '"made-up", which is not supported'),
        ({"rope_theta": 500, "rope_parameters": {"rope_theta": 1000}}, "conflict"),
        ({"rms_norm_eps": 1e300}, "from 1e-30 to 1e30"),
        ({"max_position_embeddings": 2**24 + 1}, "over the limit"),
        ({"num_attention_heads": 4098, "head_dim": 2}, "over the limit"),
        ({"num_labels": 2**16 + 1, "architectures": ["LlamaForSequenceClassification"]}, "over the limit"),
    ],
    ids=str,
)
def test_unsupported_configs(changes, cause):
    path, key = write_json(Path("config.json"), TINY_LLAMA | changes), next(iter(changes))
    line = next(number for number, text in enumerate(path.read_text().splitlines(), 1) if f'"{key}"' in text)
    refuse(f"config.json:{line}: {key}", cause, run__model=path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "pad_token_id is missing, and its default of 128004"),
        ({"pad_token_id": None, "no_rope_layers": [1]}, "0 or 1 for each of the 2 layers"),
        ({"pad_token_id": None, "sliding_window": 4, "layer_types": ["sliding_attention"] * 2}, "sets no window"),
    ],
    ids=str,
)
def test_unsupported_smollm3_configs(changes, cause):
    config = TINY_LLAMA | {"model_type": "smollm3"} | changes
    refuse("config.json", cause, run__model=write_json(Path("config.json"), config))


@pytest.mark.parametrize(
    ("family", "key", "value", "cause"),
    [
        ("gemma2", "final_logit_softcapping", 0, "must be a number from 1e-30"),
        ("gemma2", "hidden_activation", "relu", '"relu" is not supported'),
        ("gemma3_text", "use_bidirectional_attention", True, "must be false"),
        ("granite", "logits_scaling", 0, "must be a number from 1e-30"),
        ("granite", "classification_head", "pooler", '"pooler" is not supported'),
        ("olmo3", "sliding_window", None, "is null, but"),
    ],
)
def test_unsupported_gemma_granite_and_olmo_configs(family, key, value, cause):
    config = TINY_LLAMA | {"model_type": family, key: value}
    refuse("config.json", f"{key} {cause}", run__model=write_json(Path("config.json"), config))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_scaling": {"type": "linear", "rope_type": "yarn", "factor": 2}}, "rope_type is given twice"),
        ({"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"factor": 4}}, "factor is given twice"),
        ({"rope_scaling": {"type": "linear"}}, "factor must be given"),
        ({"rope_scaling": {"type": "linear", "factor": 1e-300}}, "factor must be 0, or a number from"),
    ],
)
def test_rope_that_conflicts_or_is_incomplete(changes, cause):
    refuse("config.json", cause, run__model=write_json(Path("config.json"), TINY_LLAMA | changes))


# ---- Weights ----


def zeros(*shape):
    return list(shape), [0.0] * (shape[0] * (shape[1] if len(shape) > 1 else 1))


def tiny_weights():
    layer = {
        "input_layernorm": zeros(32),
        "post_attention_layernorm": zeros(32),
        "self_attn.q_proj": zeros(32, 32),
        "self_attn.k_proj": zeros(16, 32),
        "self_attn.v_proj": zeros(16, 32),
        "self_attn.o_proj": zeros(32, 32),
        "mlp.gate_proj": zeros(56, 32),
        "mlp.up_proj": zeros(56, 32),
        "mlp.down_proj": zeros(32, 56),
    }
    layers = {f"model.layers.{number}.{name}.weight": layer[name] for number in (0, 1) for name in layer}
    return {EMBEDDING: zeros(257, 32), NORM: zeros(32), **layers}


def write_weights(tensors, name="tiny/model.safetensors"):
    Path(name).parent.mkdir(exist_ok=True)
    write_safetensors(Path(name), tensors)
    return Path(name)


def test_the_unharmed_weights_are_accepted(tmp_path):
    write_weights(tiny_weights())
    assert Run(tmp_path, run__model="tiny").check()["parameters"] == 25_280


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({UP: zeros(32, 56)}, ["tiny/model.safetensors", UP, "[32, 56]", "[56, 32]"]),
        ({EMBEDDING: zeros(256, 32)}, ["tiny/model.safetensors", EMBEDDING, "[256, 32]", "[257, 32]"]),
        ({NORM: None}, ["tiny", f"lack {NORM}"]),
        ({"score.weight": zeros(2, 32)}, ["tiny/model.safetensors", "score.weight", "no place"]),
        ({"lm_head.weight": ([257, 32], [1.0] * 257 * 32)}, ["tiny/model.safetensors", "tie_word_embeddings"]),
    ],
    ids=["transposed", "short", "missing", "left-over", "untied"],
)
def test_tensors_that_do_not_fit(command, changes, naming):
    write_weights({name: tensor for name, tensor in (tiny_weights() | changes).items() if tensor})
    refuse(*naming, command=command, run__model="tiny")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda raw: b"", "truncated"),
        (lambda raw: raw[:100], "truncated"),
        (lambda raw: raw[:-1], "truncated"),
        (lambda raw: raw + b"\0", "too long"),
        (lambda raw: raw.replace(b'{"__meta', b'["__meta'), "header"),
        (lambda raw: raw.replace(b'"F32"', b'"F16"', 1), "disagree"),
        (lambda raw: raw.replace(b'"F32"', b'"I32"', 1), "stored as I32"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda raw: b"<!DOCTYPE html>", "not a safetensors file"),
    ],
)
def test_damaged_weights(damage, cause):
    path = write_weights(tiny_weights())
    path.write_bytes(damage(path.read_bytes()))
    refuse(path, cause, run__model="tiny", trainer__replicas=2)


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("../outside.safetensors", "outside the folder"),
        ("{here}/outside.safetensors", "outside the folder"),
        ("absent.safetensors", "tiny/absent.safetensors: No such file"),
        ("first.safetensors", f"tiny/first.safetensors lacks {NORM}"),
    ],
)
def test_bad_shard_indexes(tmp_path, place, cause):
    tensors = tiny_weights()
    write_weights({NORM: tensors.pop(NORM)}, "outside.safetensors")
    write_weights(tensors, "tiny/first.safetensors")
    places = dict.fromkeys(tensors, "first.safetensors") | {NORM: place.format(here=tmp_path)}
    write_json(Path("tiny/model.safetensors.index.json"), {"weight_map": places})
    refuse("tiny", cause, run__model="tiny")


def test_pickled_weights():
    write("tiny/pytorch_model.bin", b"PK")
    refuse("tiny", "pickled", run__model="tiny")
