"""Training through block servers: the local run's results, whatever becomes of the servers, and what is refused."""

import json
import os
import random
import signal
import subprocess

import pytest

from callers import GoBetween, message
from cases import CASES, write_model
from harness import (
    ROOT,
    TINY_LLAMA,
    Run,
    gradpipe,
    read_safetensors,
    refused,
    write_json,
    write_records,
    write_safetensors,
)
from servers import (
    Server,
    make_key,
    new_endpoint,
    serve,
    table,
    through,
    wait_for,
    wait_for_warning,
    warnings,
)
from timeouts import growing_timeouts
from tuning_models import BLOOM, GPT2, adapter_weights, answer, assert_close, tuning

LLAMA = TINY_LLAMA | {"num_hidden_layers": 4, "attention_dropout": 0.1, "initializer_range": 0.2}
# Every one has dropout, and most have something that depends on the layer's number.
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 5, "tie_word_embeddings": False},
    "qwen2": LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 12},
    "gpt2": GPT2 | {"n_layer": 4, "scale_attn_by_inverse_layer_idx": True, "initializer_range": 0.2},
    "bloom": BLOOM | {"n_layer": 4, "attention_dropout": 0.1, "initializer_range": 0.2},
}
ENDLESS = ["run.steps=1000000", "trainer.schedule=constant"]


def config(folder, family="llama", **changes):
    return write_json(folder / f"{family}{len(changes)}/config.json", FAMILIES[family] | changes)


def client(folder, model, name, kind="deep_prompt", **settings):
    usual = {"loader__micro_batch": 1, "loader__split": "80/20", "logger__tensorboard": "false"}
    return tuning(folder, model, kind, name, run__tokenizer="bytes", **usual | settings)


def assert_like(run, local, tolerance=1e-4):
    for field in ("loss", "grad_norm"):
        assert run.series(field) == pytest.approx(local.series(field), rel=tolerance)
    evaluations = [[record["loss"] for record in each.records("eval")] for each in (run, local)]
    assert evaluations[0] == pytest.approx(evaluations[1], rel=tolerance) and evaluations[0]
    assert run.series("targets") == local.series("targets")


def remote_sum(run, field):
    return sum(figures[field] for figures in run.series("remote"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.one_in(2)
def test_three_servers_give_the_local_losses(tmp_path, family):
    model = config(tmp_path, family)
    servers = serve(tmp_path, model, "1:3", "0:1", "3:4")
    for kind in ("prompt", "deep_prompt"):
        local = client(tmp_path, model, f"local-{kind}", kind).run()
        run = client(tmp_path, model, kind, kind).run(*through(servers[0]))
        assert_like(run, local)
        assert kind != "prompt" or run.weights_hash() == local.weights_hash()
        assert remote_sum(run, "calls") == 6 * 4 * 3 * 2 and not warnings(run)
        for steps in zip(run.records("step"), local.records("step"), strict=True):
            work, expected = (step["tflops"] * step["step_seconds"] for step in steps)
            assert abs(work - expected) <= 1e-2 * expected + 1e-6 * sum(step["step_seconds"] for step in steps)
    assert [server.stop() for server in servers] == [2 * (6 * 4 * 2 + 2 * 4)] * 3


@pytest.mark.parametrize("problem", ["single_label", pytest.param("multi_label", marks=pytest.mark.long)])
def test_a_classifier_on_two_replicas_from_files_and_its_evaluation(tmp_path, problem):
    model = write_model(tmp_path / "model", CASES["llama"].config)
    draw = random.Random(0)
    records = [{"input_ids": [i % 3] * draw.randrange(1, 9), "label": "abc"[i % 3]} for i in range(30)]
    data = write_records(tmp_path / "labelled.jsonl", records)
    keys = {"run__task": "classify", "loader__data": data, "loader__split": "80/20", "loader__batch": 7}
    keys["loader__problem"] = problem
    local, run = (tuning(tmp_path, model, "deep_prompt", name, **keys) for name in ("local", "run"))
    servers = serve(tmp_path, model, "0:1", "1:2", server__recompute="true")
    layout = ["trainer.replicas=2", "loader.micro_batch=1", "trainer.remote_in_flight=2", "trainer.inspect_every=6"]
    assert_like(run.run(*through(*servers), *layout), local.run())
    learned, expected = adapter_weights(run.folder / "final"), adapter_weights(local.folder / "final")
    assert learned.keys() == expected.keys()
    assert all(learned[name][1] == pytest.approx(expected[name][1], abs=1e-4) for name in learned)
    assert not any(".layers." in tensor["name"] for tensor in run.records("inspect")[0]["tensors"])
    assert_close(answer("eval", run.folder, *through(servers[1])), answer("eval", run.folder))


def test_activations_travel_in_16_bits(tmp_path):
    model = config(tmp_path)
    servers = serve(tmp_path, model, "0:2", "2:4")
    whole = client(tmp_path, model, "fp32").run(*through(*servers))
    for name, tolerance in (("bf16", 3e-2), ("fp16", 3e-3)):
        run = client(tmp_path, model, name).run(*through(*servers), f"trainer.remote_dtype={name}")
        assert_like(run, whole, tolerance)
        assert run.series("loss") != whole.series("loss")
        assert 0.5 <= remote_sum(run, "sent_bytes") / remote_sum(whole, "sent_bytes") < 0.52


def test_fp16_servers_serve_only_clients_with_a_loss_scale(tmp_path):
    model = config(tmp_path)
    servers = serve(tmp_path, model, "0:4", server__precision="fp16")
    local, run = (client(tmp_path, model, name, trainer__precision="fp16") for name in ("local", "run"))
    assert_like(run.run(*through(*servers)), local.run(), 3e-3)
    refused("run", client(tmp_path, model, "fp32").manifest, *through(*servers), naming=["fp16", "loss scale"])


@pytest.mark.parametrize("spares", [["1:3"], ["0:2", "2:4"]], ids=["one-spare", "two-halves"])
def test_a_server_is_killed_between_forward_and_backward(tmp_path, spares):
    model, backward_calls = config(tmp_path, "gpt2"), []

    def meddle(between, fields, frames):
        backward_calls.extend([fields] * (fields["type"] == "call" and fields["backward"]))
        return between.vanish() if len(backward_calls) == 10 else frames

    ends = serve(tmp_path, model, "0:1", "3:4", server__speed=10**9)
    spares = [Server(tmp_path, model, span, server__speed=1) for span in spares]
    with GoBetween(tmp_path, model, "1:3", meddle, server__speed=10**9) as doomed:
        run = doomed.run_with_spares(client(tmp_path, model, "run"), ends, spares)
    assert_like(run, client(tmp_path, model, "local").run())
    assert not run.records("restart") and f"lost the server {doomed.endpoint} (layers 1:3)" in warnings(run)[-1]
    assert [figures["repeated_calls"] > 0 for figures in run.series("remote")] == [False] * 2 + [True] + [False] * 3
    assert [server.stop() for server in ends] == [6 * 4 * 2 + 2 * 4] * 2  # only that span was done again


def test_the_route_and_the_calls_in_flight_do_not_change_a_bit(tmp_path):
    model, open_calls, most = config(tmp_path), set(), []

    def meddle(_, fields, frames):
        {"call": open_calls.add, "receipt": open_calls.discard}.get(fields["type"], id)(fields["step"])
        most.append(len(open_calls))
        return frames

    several = client(tmp_path, model, "several").run(*through(*serve(tmp_path, model, "0:3", "1:4", "0:1")))
    with GoBetween(tmp_path, model, "0:4", meddle) as whole:
        single = client(tmp_path, model, "single").run(*through(whole), "trainer.remote_in_flight=1")
    assert max(most) == 1 and single.weights_hash() == several.weights_hash()


def test_micro_batches_are_in_flight_together(tmp_path):
    """No call is ever answered."""
    model, calls = config(tmp_path), []

    def hold_back(_, fields, frames):
        calls.extend([fields] * (fields["type"] == "call"))
        return None if calls else frames

    with GoBetween(tmp_path, model, "0:4", hold_back) as whole:
        run = client(tmp_path, model, "run").start(*through(whole), "trainer.remote_timeout=5m")
        wait_for(run, lambda: len(calls) == 4, "four calls")
    assert not any(call["backward"] for call in calls)


def test_it_names_missing_layers_and_goes_on_when_a_server_appears(tmp_path):
    model = config(tmp_path)
    first, down = serve(tmp_path, model, "1:2")[0], new_endpoint()
    run = client(tmp_path, model, "run")
    run.start(f"run.key={first.key}", f"trainer.remote={down},{first.endpoint}")
    wait_for_warning(run, "no server has layers 0:1, 2:4; waiting up to 5m")
    wait_for_warning(run, down, "nothing listens")
    wait_for(run, lambda: {"layers": "0:1, 2:4", "state": "missing"} in table(run), "the table")
    assert "waiting for a server of layers 0:1, 2:4" in gradpipe("status", run.folder).stdout
    Server(tmp_path, model, "2:4", server__peers=first.endpoint).start()
    Server(tmp_path, model, "0:1", server__listen=down).start()
    run.end(0)
    assert_like(run, client(tmp_path, model, "local").run())


@pytest.mark.long
def test_it_waits_over_a_minute_and_is_not_taken_for_stuck(tmp_path):
    model = config(tmp_path)
    first = serve(tmp_path, model, "0:2", run__stall_timeout="20s")[0]
    run = client(tmp_path, model, "run", run__stall_timeout="20s").start(*through(first))
    wait_for_warning(run, "no server has layers 2:4")
    with pytest.raises(subprocess.TimeoutExpired):
        run.process.wait(65)
    Server(tmp_path, model, 2, server__peers=first.endpoint).start()
    run.end(0)
    assert not run.records("restart") and not first.records("restart")


@pytest.mark.parametrize(
    ("ending", "replicas"), [("timeout", 1), ("stop", 1), pytest.param("timeout", 2, marks=pytest.mark.long)]
)
def test_a_wait_in_vain_saves_what_is_done(tmp_path, ending, replicas):
    model = config(tmp_path)
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            first, second = serve(folder, model, "0:3", "3:4")
            run, unbroken = (client(folder, model, name, trainer__replicas=replicas) for name in ("run", "unbroken"))
            run.start(*through(first), *ENDLESS, f"trainer.remote_wait={seconds if ending == 'timeout' else 3600}s")
            run.wait_for_step(2)
    second.kill()
    if ending == "stop":
        wait_for_warning(run, "no server has layers 3:4")
        run.ctl("stop")
    last_line = run.end(1 if ending == "timeout" else 75).splitlines()[-1]
    if ending == "timeout":
        assert f"no server has had layers 3:4 for {seconds}" in last_line and second.endpoint in last_line
    done = run.series("step")[-1]
    assert run.checkpoints() == [done]
    second.start()
    keys = [*through(first), f"run.steps={done + 2}", "trainer.schedule=constant", "trainer.remote_wait=1h"]
    assert run.run(*keys).weights_hash() == unbroken.run(*keys).weights_hash()


@pytest.mark.parametrize("ending", ["timeout", "stop"])
def test_endless_refusals_are_named_and_what_is_done_is_saved(tmp_path, ending):
    model, answers = config(tmp_path), []

    def turn_away(between, fields, frames):
        answers.extend([fields] * (fields["type"] == "answer"))
        if fields["type"] != "answer" or len(answers) <= 4 + 4 * 2 + 4:  # an evaluation and 1.5 steps
            return frames
        for back in between.backs.values():
            back.send(message("receipt", fields["step"]))
        return [message("refusal", fields["step"], retry=True, cause="no room today", window=4)]

    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            answers.clear()
            with GoBetween(folder, model, "0:4", turn_away) as busy:
                run = client(
                    folder, model, "run", trainer__remote_wait=f"{seconds * (1 if ending == 'timeout' else 20)}s"
                )
                run.start(*through(busy), *ENDLESS)
                if ending == "stop":
                    wait_for_warning(run, "turned away")
                    run.ctl("stop")
                last_line = run.end(1 if ending == "timeout" else 75).splitlines()[-1]
            assert ending == "stop" or f"turned away for {seconds}" in last_line
            assert ending == "stop" or f"{busy.endpoint}: no room today" in last_line
    assert sum(f"turned away by {busy.endpoint}: no room today" in text for text in warnings(run)) == 1
    assert run.checkpoints() == run.series("step") == [1]


def test_a_frozen_server_is_left_and_a_killed_one_comes_back(tmp_path):
    model = config(tmp_path)
    quick, slow = serve(tmp_path, model, "0:4", server__speed=10**9) + serve(tmp_path, model, "0:4", server__speed=1)
    run = client(tmp_path, model, "run").start(*through(quick, slow), *ENDLESS, "trainer.remote_timeout=1s")
    run.wait_for_step(1)
    os.kill(quick.pids()["server"], signal.SIGSTOP)
    wait_for_warning(run, quick.endpoint, "silent for 1")
    run.wait_for_step(run.series("step")[-1] + 2)
    slow.kill()
    os.kill(quick.pids()["server"], signal.SIGKILL)
    quick.serving(times=2)
    run.wait_for_step(run.series("step")[-1] + 2).ctl("stop")
    run.end(75)
    local = client(tmp_path, model, "local").run(f"run.steps={run.series('step')[-1]}", "trainer.schedule=constant")
    assert run.series("loss")[:200] == pytest.approx(local.series("loss")[:200], rel=1e-4)
    assert not run.records("restart") and len(quick.records("restart")) == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [("long", "sent an answer of the wrong size"), ("dropped", "it dropped a call"), ("garbled", "another version")],
)
def test_a_faulty_server_is_left_for_another(tmp_path, fault, words):
    model, answers = config(tmp_path), []

    def meddle(_, fields, frames):
        answers.extend([fields["step"]] * (fields["type"] == "answer"))
        if fields["type"] != "piece" or answers[8:9] != [fields["step"]]:
            return frames
        return {"long": [frames[0], frames[1] + b"1234"], "dropped": None, "garbled": [b"\xc1"]}[fault]

    spare = Server(tmp_path, model, "0:4", server__speed=1)
    with GoBetween(tmp_path, model, "0:4", meddle, server__speed=10**9) as faulty:
        run = faulty.run_with_spares(client(tmp_path, model, "run"), [], [spare])
    assert any(faulty.endpoint in text and words in text for text in warnings(run))
    assert_like(run, client(tmp_path, model, "local").run())


def test_other_weights_are_refused_by_name(tmp_path):
    shape = CASES["llama"].config
    model, changed = write_model(tmp_path / "model", shape), write_model(tmp_path / "changed", shape)
    tensors = read_safetensors(changed / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][1][0] += 1e-3  # where no sample looks
    write_safetensors(changed / "model.safetensors", tensors)
    others = {
        "has other weights than run.model in layers 1:2": Server(tmp_path, changed, "1:2"),
        "its config's rope_theta is 500": Server(tmp_path, write_model(tmp_path / "m", shape | {"rope_theta": 500}), 2),
        "its are random, from run.seed = 0, and those here are from files": Server(tmp_path, model / "config.json", 2),
        "takes 8 tokens a call (server.max_tokens)": Server(tmp_path, model, 2, server__max_tokens=8),
        "deep prompts of 2 rows": Server(tmp_path, model, 2, server__max_prompt_len=2),
    }
    for server in others.values():
        server.start()
    data = write_records(tmp_path / "ids.jsonl", [{"input_ids": list(range(9))}] * 4)
    run = tuning(tmp_path, model, "deep_prompt", loader__data=data)
    for words, server in others.items():
        server.serving()
        refused("run", run.manifest, *through(server), naming=["trainer.remote", server.endpoint, words])
    # The layers that it has are the same, and the rest come later.
    wrong, partly = next(iter(others.values())), Server(tmp_path, changed, "0:1").start()
    run.start(*through(wrong, partly))
    wait_for_warning(run, f"refused the server {wrong.endpoint}, which has other weights")
    wait_for_warning(run, "no server has layers 1:2")
    Server(tmp_path, model, "1:2", server__peers=partly.endpoint).start()
    run.end(0)


def test_a_wrong_key_is_named_on_both_sides(tmp_path):
    model = config(tmp_path)
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            server = serve(folder, model, "0:4")[0]
            run = client(folder, model, "run", trainer__remote=server.endpoint, trainer__remote_wait=f"{seconds}s")
            last_line = run.run(f"run.key={make_key(folder / 'other.key')}", code=1).output.stderr.splitlines()[-1]
            assert server.endpoint in last_line and "another run.key" in last_line and not run.checkpoints()
    wait_for_warning(server, "refused a connection", "run.key")
    assert run.run(*through(server), "trainer.remote_wait=1h").records("done") and len(warnings(server)) <= 2


def test_a_clients_memory_does_not_grow_with_the_layers(tmp_path):
    def plan(layers):
        run = client(tmp_path, config(tmp_path, num_hidden_layers=layers), "run", "prompt")
        return run.check(f"run.key={make_key(tmp_path / 'blocks.key')}", f"trainer.remote={new_endpoint()}")

    shallow, deep = plan(2), plan(200)
    assert deep["parameters"] > 50 * shallow["parameters"] and deep["device_bytes"] == shallow["device_bytes"]
    model = config(tmp_path, num_hidden_layers=40)
    run = client(tmp_path, model, "run", "prompt", run__steps=1).run(*through(*serve(tmp_path, model, "0:40")))
    assert run.series("device_bytes")[0] <= shallow["device_bytes"]


def test_what_does_not_go_with_remote_layers_is_refused_by_name(tmp_path):
    key = make_key(tmp_path / "blocks.key")
    run = client(tmp_path, config(tmp_path), "run", run__key=key, trainer__remote=new_endpoint())
    for override, words in [
        ("trainer.tune=lora", ["trainer.tune", "lora", "trainer.remote"]),
        ("trainer.tune=", ["trainer.tune", "full", "deep_prompt"]),
        ("trainer.zero=1", ["trainer.zero", "trainer.remote"]),
        ("trainer.tensor_parallel=2", ["trainer.tensor_parallel", "trainer.remote"]),
        ("trainer.offload=all", ["trainer.offload", "trainer.remote"]),
        ("trainer.recompute=true", ["trainer.recompute", "trainer.remote"]),
        ("trainer.sample_prompts=a", ["trainer.sample_prompts", "trainer.remote", "KV cache"]),
        ("trainer.remote=ipc://x", ["trainer.remote", "tcp://HOST:PORT"]),
        ("trainer.remote_wait=10", ["trainer.remote_wait", "time"]),
        ("run.key=", ["run.key", "keygen"]),
        (f"run.key={run.manifest}", ["run.key", "not a key"]),
        ("trainer.remote=", ["run.key", "trainer.remote"]),
    ]:
        refused("run", run.manifest, "trainer.prompt_len=", override, naming=words)
    resnet = "share:models/resnet-8/config.json"
    images = Run(tmp_path, "images", run__model=resnet, run__tokenizer=None, loader__seq_len=None)
    refused("run", images.manifest, f"run.key={key}", f"trainer.remote={new_endpoint()}", naming=["language models"])
    run.run("trainer.remote=", "run.key=", "trainer.remote_in_flight=2")
    assert warnings(run) == ["trainer.remote_in_flight has no effect without trainer.remote"]


@pytest.mark.parametrize("task", ["causal_lm", "classify"])
def test_the_shipped_manifests_are_a_benchmark(tmp_path, task):
    model = config(tmp_path, max_position_embeddings=256)
    server, run = Server(tmp_path, model, 4), Run(tmp_path)
    server.manifest, run.manifest = (ROOT / f"pipelines/{name}.pipe" for name in ("serve-blocks", "remote-prompt-tune"))
    keys = [f"run.model={model}", f"run.key={server.key}"]
    server.start(*keys, f"run.dir={server.folder}", f"server.listen={server.listen}", "server.blocks=4")
    labels = ["loader.classes=3"] * (task == "classify")
    run.run(*keys, f"run.dir={run.folder}", *through(server), f"run.task={task}", *labels, "run.steps=3")
    speed = run.records("speed")[0]
    assert min(speed["forward_tokens_per_second"], speed["backward_tokens_per_second"]) > speed["tokens_per_second"]
    assert run.series("tokens") == [16 * 128] * 3 and remote_sum(run, "calls") == 3 * 6 * 2
    assert json.loads((run.folder / "final/adapter_config.json").read_text())["num_virtual_tokens"] == 16
    assert "forward" in run.output.stdout.split("median of")[1].splitlines()[1]
