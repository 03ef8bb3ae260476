"""The files of a model, a tokenizer or an adapter are honoured or refused by name. tests/parity has the references."""

import json
import os
import shutil

import pytest

from harness import TINY_LLAMA, Run, gradpipe, refused, write_json, write_records
from tiny_tokenizers import END, PAD, added, gpt2_like, smollm_like, template, write_tokenizer
from tuning_models import answer, make_base, tuning

CHAT = {"messages": [{"role": "user", "content": "u"}, {"role": "assistant", "content": "a"}]}


def turns(opening):
    each = "{% for m in messages %}" + opening + "{{ m.content }}" + END + "{% endfor %}"
    return each + "{% if add_generation_prompt %}" + opening + "{% endif %}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), TINY_LLAMA | {"vocab_size": 264, "initializer_range": 0.3})


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, base):
    run = tuning(tmp_path_factory.mktemp("adapter"), base, trainer__lora_targets="q_proj,v_proj", trainer__lr=0.1)
    return run.run().folder / "final"


def edit(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def copy_adapter(adapter, folder):
    """As peft saves it, with no tokenizer."""
    folder.mkdir(exist_ok=True)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(adapter / name, folder)
    return folder


def greedy(model, *options):
    return answer("generate", model, "--prompt", "abc", "--tokens", 12, "--temperature", 0, *options)["ids"]


def test_a_token_that_only_the_settings_list_gets_its_id_though_the_pieces_were_cached(tmp_path, base):
    words = write_tokenizer(tmp_path / "words", gpt2_like())
    data = write_records(tmp_path / "rows.jsonl", [{"text": "<b>"}])
    run = Run(tmp_path, run__model=base, run__tokenizer=words, loader__data=data)
    for settings, ids in [
        ({}, [*b"<b>"]),
        ({"added_tokens_decoder": {"260": added("<b>")}}, [260]),
        ({"added_tokens_decoder": {"260": added("<b>")}, "split_special_tokens": True}, [*b"<b>"]),
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, [*b" <b>"]),
    ]:
        write_json(words / "tokenizer_config.json", settings)
        assert [row["input_ids"] for row in run.rows()] == [[*ids, 259]]


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config", "is_causal", False),
        ("config", "transformers_weights", "other.safetensors"),
        ("config", "per_layer_config", {"1": {"rms_norm_eps": 1}}),
        ("tokenizer_config", "fast_tokenizer_files", ["tokenizer.4.0.json"]),
        ("tokenizer_config", "added_tokens_decoder", {"x": {}}),
        ("tokenizer_config", "split_special_tokens", "yes"),
        ("generation_config", "num_beams", 4),
        ("generation_config", "stop_strings", ["a"]),
        ("generation_config", "top_p", 7),
    ],
)
def test_a_key_that_is_not_built_is_refused_by_name(tmp_path, base, file, key, value):
    folder = shutil.copytree(base, tmp_path / "model")
    edit(folder / f"{file}.json", **{key: value})
    refused("generate", folder, "--prompt", "a", naming=[f"{file}.json", key])
    if file == "generation_config":
        assert greedy(folder, "--ignore-generation-config") == greedy(base)


def test_a_folder_with_a_model_and_an_adapter_is_both(tmp_path, base, adapter):
    both = copy_adapter(adapter, shutil.copytree(base, tmp_path / "both"))
    edit(both / "adapter_config.json", base_model_name_or_path="nobody/knows")
    gradpipe("export", both, tmp_path / "export")
    gradpipe("export", both, tmp_path / "merged", "--merge")
    assert greedy(both) == greedy(tmp_path / "export") == greedy(tmp_path / "merged") == greedy(adapter) != greedy(base)
    further = tuning(tmp_path, both, trainer__lr=1e-12, run__steps=1).run()
    assert greedy(further.folder) == greedy(adapter)
    (both / "adapter_model.safetensors").unlink()
    refused("generate", both, "--prompt", "a", naming=["no adapter_model.safetensors"])


def test_targets_match_as_in_peft(tmp_path, base, adapter):
    refused("check", tuning(tmp_path, base, trainer__lora_targets="q_proj,V_proj").manifest, naming=["`V_proj`"])
    refused("check", tuning(tmp_path, base, None, trainer__lora_r=4).manifest, naming=["lora_r", "set trainer.tune"])
    for key, value in [
        ("target_modules", ["q_proj", "V_proj"]),
        ("target_modules", "q_proj|v_proj"),
        ("exclude_modules", ["1.self_attn.v_proj"]),
        ("layers_to_transform", [1]),
    ]:
        edit(copy_adapter(adapter, tmp_path / "edited") / "adapter_config.json", **{key: value})
        refused("generate", tmp_path / "edited", "--prompt", "a", naming=[f"{key} leaves out", "_proj"])
    edit(copy_adapter(adapter, tmp_path / "edited") / "adapter_config.json", target_modules=r".*\.[qv]_proj")
    assert greedy(tmp_path / "edited") == greedy(adapter)


def test_an_adapter_brings_its_tokenizer_or_only_its_template(tmp_path, base, adapter):
    own = copy_adapter(adapter, tmp_path / "own")
    (own / "chat_template.jinja").write_text(turns("#"))
    data = write_records(tmp_path / "chats.jsonl", [CHAT])
    worded = write_tokenizer(shutil.copytree(base, tmp_path / "base"), gpt2_like(), tokenizer_config={"eos_token": END})
    (worded / "chat_template.jinja").write_text(turns("!"))
    run = tuning(tmp_path, worded, loader__data=data, trainer__adapter=own, run__steps=1)
    assert run.rows()[0]["input_ids"] == [*b"#u", 259, *b"#a", 259]
    write_tokenizer(own, gpt2_like([PAD, END]), tokenizer_config={"eos_token": END})
    assert run.rows()[0]["input_ids"] == [*b"#u", 260, *b"#a", 260]


def test_the_template_for_tools_is_exported(tmp_path, base):
    words = write_tokenizer(tmp_path / "words", gpt2_like())
    name = "additional_chat_templates/tool_use.jinja"
    (words / name).parent.mkdir()
    (words / name).write_text(turns("?"))
    (words / "chat_template.jinja").write_text(turns("#"))
    run = tuning(tmp_path, base, run__tokenizer=words, run__steps=3, checkpointer__every=1, checkpointer__keep=1).run()
    gradpipe("export", run.run("run.steps=4").folder, tmp_path / "export")
    gradpipe("export", run.folder, tmp_path / "merged", "--merge")
    for folder in (run.folder / "final", tmp_path / "export", tmp_path / "merged"):
        assert (folder / name).read_text() == turns("?")
    assert len(list(run.folder.rglob("tool_use.jinja"))) == 2
    assert not run.records("warning")[1:]


def test_an_export_mends_the_class_that_a_run_has_kept(tmp_path, base):
    final = write_tokenizer(
        shutil.copytree(base, tmp_path / "final"), smollm_like(), tokenizer_config={"tokenizer_class": "GPT2Tokenizer"}
    )
    gradpipe("export", final, tmp_path / "out")
    assert (
        json.loads((tmp_path / "out/tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"
    )


def test_predict_cuts_and_ends_a_text_as_training_does(tmp_path, base):
    words = write_tokenizer(
        tmp_path / "words",
        gpt2_like([END, PAD], post_processor=template(after=(END, 259))),
        tokenizer_config={"pad_token": PAD},
    )
    data = write_records(tmp_path / "labelled.jsonl", [{"text": "abcdefgh", "label": 0}, {"text": "x", "label": 1}])
    settings = {"run__task": "classify", "run__steps": 1, "loader__seq_len": 4, "loader__shuffle": "false"}
    run = Run(tmp_path, run__model=base, run__tokenizer=words, loader__data=data, **settings).run()
    assert [row["input_ids"] for row in run.rows()] == [[*b"abc", 259], [*b"x", 259]]
    lines = gradpipe("predict", run.folder, "--json", input="abcdefgh\n\nabc\nab\n").stdout.splitlines()
    assert lines[0] == lines[2] != lines[3] and json.loads(lines[1])["label"] is None
    assert gradpipe("predict", run.folder, "--json", "--seq-len", 9, input="abcdefgh").stdout != lines[0] + "\n"


def test_generate_answers_each_line_of_its_input(tmp_path, base):
    prompts = ["a", "", "a prompt that needs more room than the first"]
    options = ["--tokens", 4, "--json"]
    expected = "".join(gradpipe("generate", base, "--prompt", each, *options).stdout for each in prompts)
    (tmp_path / "prompts.txt").write_text("\r\n".join(prompts))
    with (tmp_path / "prompts.txt").open() as lines:
        assert gradpipe("generate", base, *options, stdin=lines).stdout == expected
    with (tmp_path / "prompts.txt").open("rb", buffering=0) as lines:
        for command, flag in [("generate", "--prompt"), ("generate", "--chat"), ("predict", "--text")]:
            assert f"leave out {flag}," in gradpipe(command, base, flag, "a", stdin=lines, code=2).stderr
        lines.readline()  # as `while read` does
        assert expected.startswith(gradpipe("generate", base, "--prompt", "a", *options, stdin=lines).stdout)
        assert lines.tell() == len("a\r\n")
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as pipe, open(writing, "wb", buffering=0) as loop:
        loop.write(b"next\n")
        gradpipe("generate", base, "--prompt", "a", *options, stdin=pipe)
        loop.close()
        assert pipe.read() == b"next\n"
    refused("generate", base, "--prompt", "a" * 65, naming=["65 tokens", "at most 64"])


def test_omp_num_threads_is_obeyed(tmp_path, monkeypatch):
    threads = len(os.sched_getaffinity(0)) + 1
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    resolved = (Run(tmp_path, trainer__threads=None, run__steps=1).run().folder / "run.pipe").read_text().splitlines()
    assert {f"threads = {threads}", f"workers = {threads}"} <= set(resolved)
