"""trainer.sample_prompts: answers at each evaluation, which leave the run as it was."""

import json
import os
import signal

import pytest

from family_case import DECODER_CASES, FAMILY_CASES, each_case, never
from group import Group
from harness import TINY_LLAMA, Run, assert_same_run, refused, write_records
from peers import DILOCO, SWARM
from tuning_models import make_base, tuning
from tutored import ANSWERS, answers, tutored

PROMPTS = ["Once, the", "a | b"]
SAMPLING = {"trainer__sample_prompts": json.dumps(PROMPTS), "trainer__sample_tokens": 20}
VALIDATING = {"loader__split": "99/1", "trainer__eval_every": 3}


@pytest.fixture
def run(tmp_path_factory):
    return tutored(tmp_path_factory.getbasetemp())


def samples(run):
    return [(record["step"], record["prompt"], record["answer"]) for record in run.records("sample")]


def generated(model, tokens=20):
    return [line["text"] for line in answers(model, "--input=-", "--raw", "--tokens", tokens, input="\n".join(PROMPTS))]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"replicas": 2, "tensor_parallel": 2, "zero": 3},
        long({"replicas": 2}),
        long({"replicas": 2, "zero": 1}),
        long({"replicas": 3, "zero": 2}),
        long({"replicas": 2, "zero": 3, "offload": "all", "recompute": "true"}),
        long({"offload": "all"}),
        long({"recompute": "true", "chunk_tokens": 5, "offload_inputs": 2}),
        long({"tensor_parallel": 2}),
        long({"precision": "bf16"}),
    ],
    ids=str,
)
def test_samples_are_the_models_answers_and_change_no_bit(run, tmp_path, layout):
    settings = {f"trainer__{key}": value for key, value in layout.items()} | VALIDATING | {"run__model": run.folder}
    sampled = Run(tmp_path, "sampled", **settings | SAMPLING).run()
    plain = Run(tmp_path, **settings).run()
    assert_same_run(sampled, plain)
    assert len(set(sampled.series("device_bytes"))) == 1  # all that sampling took is given back
    found = samples(sampled)
    assert [each[:2] for each in found] == [(step, prompt) for step in (0, 3, 6) for prompt in PROMPTS]
    if "precision" not in layout:
        assert [each[2] for each in found[-2:]] == generated(sampled.folder) != [each[2] for each in found[:2]]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("lora", []),
        long("prompt", []),
        long("deep_prompt", []),
        long("lora", ["trainer.quantize=nf4", "trainer.replicas=2"]),
    ],
)
def test_an_adapter_is_sampled_without_its_dropout(run, tmp_path, kind, keys):
    sampled = tuning(tmp_path, run.folder, kind, "sampled", **SAMPLING).run(*keys)
    assert_same_run(sampled, tuning(tmp_path, run.folder, kind).run(*keys))
    assert [each[2] for each in samples(sampled)[-2:]] == generated(sampled.folder)


def test_a_run_on_chats_asks_through_the_template_and_needs_no_validation_rows(run, tmp_path):
    data = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "yes"}])
    settings = {"run__model": run.folder, "loader__data": data, "loader__seq_len": 60, "run__steps": 2}
    chats = Run(tmp_path, trainer__sample_prompts="a | d", trainer__lr=0, **settings).run()
    assert samples(chats) == [(step, ask, ANSWERS[ask]) for step in range(3) for ask in "ad"]
    assert not chats.records("eval") and "\x1b[2J" not in chats.output.stdout + chats.output.stderr
    chats.run("trainer.sample_prompts=", "run.steps=3")
    assert len(samples(chats)) == 6
    chats.run("trainer.sample_prompts=a | <|x|>b", "trainer.sample_system=s", "run.steps=4")
    assert samples(chats)[-2] == (4, "a", "sir") and samples(chats)[-1][1] == "<|x|>b"


def test_a_comment_cannot_cut_a_prompt_short(tmp_path):
    manifest = tmp_path / "a.pipe"
    manifest.write_text('[trainer]\nsample_prompts = Is C # or item #3 good? | "Hi"\n')
    refused("check", manifest, naming=["a.pipe:2", "sample_prompts has a #", "double quotes"])


@each_case(never, DECODER_CASES)
def test_each_family_is_sampled(tmp_path, name):
    case = FAMILY_CASES[name]
    sampled = case.run(tmp_path, "sampled", run__steps=2, **SAMPLING | {"trainer__sample_tokens": 8}).run()
    assert_same_run(sampled, case.run(tmp_path, "plain", run__steps=2).run())
    assert [each[2] for each in samples(sampled)[-2:]] == generated(sampled.folder, 8)


@pytest.mark.long
@pytest.mark.parametrize("keys", [[], ["trainer.tensor_parallel=2"], ["run.shard_across_hosts=true", "trainer.zero=3"]])
def test_several_hosts_record_each_sample_once(run, tmp_path, keys):
    group = Group(tmp_path, run__model=run.folder, **SAMPLING | VALIDATING).run(*keys)
    assert len(samples(group)) == 6 and [each[2] for each in samples(group)[-2:]] == generated(group.folder)


@pytest.mark.long
@pytest.mark.parametrize("home", ["host", "files"])
def test_an_embedding_that_is_not_on_the_device_is_read(tmp_path, home):
    base = make_base(tmp_path / "base", TINY_LLAMA | {"tie_word_embeddings": False, "initializer_range": 0.2})
    sampled = tuning(tmp_path, base, trainer__offload_embedding=home, **SAMPLING).run()
    assert [each[2] for each in samples(sampled)[-2:]] == generated(sampled.folder)


@pytest.mark.long
@pytest.mark.parametrize("mode", [SWARM, DILOCO], ids=["swarm", "diloco"])
def test_a_peer_samples_and_changes_no_bit(run, tmp_path, mode):
    settings = mode | VALIDATING | {"run__model": run.folder}
    peer = Run(tmp_path, "peer", **settings | SAMPLING).run()
    assert peer.weights_hash() == Run(tmp_path, **settings).run().weights_hash()
    assert [each[2] for each in samples(peer)[-2:]] == generated(peer.folder)


def test_a_killed_trainer_neither_loses_nor_repeats_a_sample(tmp_path):
    settings = SAMPLING | {"trainer__eval_every": 2, "checkpointer__every": 5, "run__steps": 10**6}
    killed = Run(tmp_path, "killed", **settings).start().wait_for_step(8)
    os.kill(killed.pids()["trainer.0"], signal.SIGKILL)
    killed.wait_for_step(killed.last_step() + 12).process.send_signal(signal.SIGTERM)
    killed.end(75)
    found = samples(killed)
    assert found == samples(Run(tmp_path, **settings).stop_after(killed.last_step() + 1))[: len(found)]
    assert [each[0] for each in found[::2]] == list(range(0, len(found), 2)) and len(found) > 18


def test_the_plan_counts_the_cache(tmp_path):
    wide = json.loads((Run(tmp_path).manifest.parent / "tiny/config.json").read_text())
    (tmp_path / "wide.json").write_text(json.dumps(wide | {"max_position_embeddings": 8192}))
    run = Run(tmp_path, run__model=tmp_path / "wide.json")
    plain, sampled = run.check(), run.check("trainer.sample_prompts=a", "trainer.sample_tokens=8000")
    cache_bytes = 8000 * 2 * 2 * 16 * 4  # keys and values of 16 floats in two layers
    assert sampled["device_bytes"] > cache_bytes > plain["device_bytes"]


def test_what_cannot_be_sampled_is_refused_by_name(tmp_path):
    manifest = Run(tmp_path).manifest
    labelled = write_records(tmp_path / "a.jsonl", [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}])
    for keys, cause in [
        (["trainer.sample_prompts=a |  | b"], "none empty"),
        (["trainer.sample_prompts=['a', 'b']"], "JSON list"),
        (["trainer.sample_system=s"], "needs trainer.sample_prompts"),
        (["trainer.sample_prompts=a", "trainer.sample_system=s"], "the data has none"),
        (["trainer.sample_tokens=3"], "needs trainer.sample_prompts"),
        ([f"trainer.sample_prompts=a | {'b' * 65}"], "prompt 2: it has 65 tokens"),
        (["trainer.sample_prompts=a", "run.task=classify", f"loader.data={labelled}"], "classifier"),
    ]:
        refused("check", manifest, *keys, naming=["trainer.sample_", cause])
