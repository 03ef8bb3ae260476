"""Hub ids and hf:// data, against a hub that the tests serve themselves."""

import contextlib
import fcntl
import json
import os
import pty
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import (
    BIN,
    GRADPIPE,
    PATIENCE_SECONDS,
    STORIES,
    Run,
    gradpipe,
    read_safetensors,
    refused,
    wait_until,
    write_safetensors,
)
from mock_hub import TOKEN, MockHub, blob_name
from timeouts import growing_timeouts

ID, WEIGHTS, DATA = "acme/tiny", "model.safetensors", "hf://datasets/acme/rows"
DUPLICATES = {"pytorch_model.bin": b"pickle", "onnx/model.onnx": b"graph", "consolidated.safetensors": b"again"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("trained")).run().folder / "final"


@pytest.fixture
def files(trained):
    unread = ("gradpipe.json", "README.md")
    return {path.name: path.read_bytes() for path in sorted(trained.iterdir()) if path.name not in unread}


@pytest.fixture
def hub(monkeypatch, tmp_path, files):
    with contextlib.closing(MockHub()) as hub:
        monkeypatch.chdir(tmp_path)
        hub.closed_url = os.environ["HF_ENDPOINT"]  # conftest.py's
        monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("HF_HUB_OFFLINE")
        hub.commit = hub.push(ID, {**files, **DUPLICATES, "README.md": b"# Tiny"})
        hub.folder = tmp_path / "home/hub/models--acme--tiny"
        hub.draft = hub.folder / f"blobs/{blob_name(WEIGHTS, files[WEIGHTS])}.incomplete"
        yield hub


def generate(model=ID, *options, code=0):
    return gradpipe("generate", model, "--prompt", "The", "--tokens", 8, *options, code=code)


def hub_run(name="run", **settings):
    return Run(Path.cwd(), name, **{"run__model": ID, "run__tokenizer": None, **settings})


def changed(files):
    config = {**json.loads(files["config.json"]), "rms_norm_eps": 0.5}
    return {**files, "config.json": json.dumps(config).encode()}


def row(number):
    return json.dumps({"input_ids": [number, 1, 2]}).encode() + b"\n"


def ranges(hub):
    return [seen.range for seen in hub.requests if seen.server is hub.store]


# ---- What is fetched, and where it goes ----


def test_a_hub_id_trains_as_its_folder_does(hub, trained, files):
    run = hub_run(trainer__replicas=3).run()
    assert run.weights_hash() == hub_run("local", run__model=trained, trainer__replicas=3).run().weights_hash()
    assert sorted(hub.sent) == sorted(files)  # each once, for all replicas, and no duplicate of the weights
    assert run.output.stderr == "" and not (run.folder / "final/tokenizer.json").is_symlink()
    assert (hub.folder / "refs/main").read_text() == hub.commit
    for name, content in files.items():
        link = hub.folder / "snapshots" / hub.commit / name
        assert os.readlink(link) == f"../../blobs/{blob_name(name, content)}" and link.read_bytes() == content


def test_generate_and_eval(hub, trained, files):
    assert generate().stdout == generate(trained).stdout == generate(f"hf://{ID}").stdout
    Path("valid.txt").write_text(STORIES.read_text()[:200])
    rows = "loader.valid=valid.txt", "loader.seq_len=16"
    ours, local = (gradpipe("eval", model, *rows, "--json").stdout for model in (ID, trained))
    assert ours == local and len(hub.sent) == len(files)


def test_a_tokenizer_or_a_look_at_the_data_fetches_no_weights(hub, trained):
    assert gradpipe("tokenize", ID, input='"ab"\n').stdout == "[97,98]\n"
    assert sorted(hub.sent) == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    assert Run(Path.cwd(), run__tokenizer=ID).run().series("step")[-1] == 6
    assert generate(trained, "--tokenizer", ID).stdout == generate(trained).stdout
    assert len(hub_run().rows("--rows", 2)) == 2
    assert WEIGHTS not in hub.sent


def test_a_model_that_cannot_be_used_is_refused_before_its_weights(hub, files):
    hub.push("acme/odd", {**files, "config.json": b'{"model_type": "odd"}'})
    refused("run", hub_run(run__model="acme/odd").manifest, naming=["run.model", "model_type"])
    refused("generate", "acme/odd", naming=["model_type"])
    hub.push("acme/old", {"config.json": files["config.json"], **DUPLICATES})
    refused("generate", "acme/old", naming=["acme/old", "pickled"])
    refused("tokenize", "acme/old", naming=["acme/old has no tokenizer.json"])
    assert not {WEIGHTS, *DUPLICATES} & set(hub.sent)


def test_shards_are_taken_from_the_index(hub, trained, files):
    tensors, places = read_safetensors(trained / WEIGHTS), {}
    del files[WEIGHTS]
    for part in (0, 1):
        shard = Path(f"model-0000{part + 1}-of-00002.safetensors")
        write_safetensors(shard, {name: tensors[name] for name in list(tensors)[part::2]})
        places.update(dict.fromkeys(list(tensors)[part::2], shard.name))
        files[shard.name] = shard.read_bytes()
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    hub.push(ID, {**files, **DUPLICATES})
    assert generate().stdout == generate(trained).stdout and sorted(hub.sent) == sorted(files)
    del files[shard.name]
    hub.push(ID, files)
    refused("generate", ID, naming=[shard.name, "index"])


@pytest.mark.parametrize("base", [ID, "oldest"])
def test_an_adapter_names_its_base_as_peft_does_and_a_model_beside_it_is_not_that(hub, files, base):
    hub.push("oldest", files)
    Path("acme").mkdir()
    final = hub_run(run__model=f"hf://{base}", trainer__tune="lora", trainer__lr=0.1).run().folder / "final"
    assert json.loads((final / "adapter_config.json").read_text())["base_model_name_or_path"] == base
    adapter = {name: (final / name).read_bytes() for name in ("adapter_config.json", "adapter_model.safetensors")}
    hub.push("other/tuned", {**changed(files), **adapter, "checkpoint-5/adapter_model.safetensors": b"old"})
    assert generate("other/tuned").stdout == generate(final).stdout != generate(f"hf://{base}").stdout
    assert "checkpoint-5/adapter_model.safetensors" not in hub.sent


def test_a_partly_cached_model_is_refused_offline(hub, files, monkeypatch):
    templates = {
        "chat_template.jinja": b"{{ messages[0].content }}",
        "additional_chat_templates/tool_use.jinja": b"{{ 1 }}",
    }
    snapshot = hub.folder / "snapshots" / hub.push(ID, files | templates)
    generate()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in [*templates, "generation_config.json"]:
        (snapshot / name).rename(snapshot / "aside")
        refused("generate", ID, "--chat", "a", naming=[name])
        (snapshot / "aside").rename(snapshot / name)
    shutil.rmtree(hub.folder / ".gradpipe")
    shutil.rmtree(snapshot / "additional_chat_templates")
    (snapshot / "chat_template.jinja").unlink()
    refused("generate", ID, "--chat", "a", naming=["partly cached", "chat_template.jinja"])
    absent = hub.folder / ".no_exist" / snapshot.name  # as huggingface_hub notes it
    absent.mkdir(parents=True)
    (absent / "chat_template.jinja").touch()
    gradpipe("generate", ID, "--chat", "a", "--tokens", 1)
    (snapshot / "tokenizer_config.json").unlink()
    refused("generate", ID, "--prompt", "a", naming=["has no tokenizer_config.json"])


def test_a_rate_limit_is_waited_out(hub):
    hub.rate_limits = ['"resolvers";r=0;t=0']
    assert "limits the rate of requests; waiting 1 s" in generate().stderr


def test_revisions_and_renamed_repositories(hub, files):
    other = hub.push(ID, changed(files), branch="refs/pr/1")
    generate(f"{ID}@refs/pr/1")
    assert (hub.folder / "refs/refs/pr/1").read_text() == other
    hub.sent.clear()
    generate(f"{ID}@{hub.commit}")
    assert hub.sent == ["config.json"]  # the blobs that two commits share are not fetched again
    hub.requests.clear()
    generate(f"{ID}@{hub.commit}")
    assert hub.requests == []
    refused("generate", f"{ID}@v9", naming=[ID, "no revision v9"])
    hub.renamed["acme/former"] = ID
    assert generate("acme/former").stdout == generate().stdout


def test_all_files_come_from_one_commit(hub, files):
    hub.after_resolve = lambda: hub.push(ID, changed(files))
    generate()
    assert [path.name for path in (hub.folder / "snapshots").iterdir()] == [hub.commit]
    assert (hub.folder / "snapshots" / hub.commit / "config.json").read_bytes() == files["config.json"]


def test_stages_that_see_different_commits_do_not_start(hub, files):
    hub.after_resolve = lambda: hub.push(ID, changed(files))
    assert f"{ID}@main moved" in hub_run(run__tokenizer=ID).run(code=1).output.stderr


def test_a_run_keeps_its_commits_when_main_moves(hub, files):
    data = hub.push("datasets/acme/rows", {"rows.jsonl": b"".join(map(row, range(20)))})
    settings = {"loader__data": f"{DATA}/rows.jsonl", "loader__split": "80/20", "trainer__schedule": "constant"}
    whole, run = hub_run("whole", **settings).run(), hub_run(**settings).run("run.steps=3")
    pins = {f"{ID}@main": hub.commit, "datasets/acme/rows@main": data}
    assert json.loads((run.folder / "pins.json").read_text()) == pins
    hub.push(ID, changed(files))
    hub.push("datasets/acme/rows", {"rows.jsonl": b"".join(map(row, range(30, 60)))})
    assert hub_run("fresh", **settings).run().weights_hash() != whole.weights_hash()
    hub.requests.clear()
    assert run.run().weights_hash() == whole.weights_hash() and hub.requests == []
    shutil.rmtree("home")
    loss = json.loads(gradpipe("eval", run.folder, "--json").stdout)["loss"]
    assert loss == pytest.approx(run.records("eval")[-1]["loss"], rel=1e-6)
    shutil.rmtree("home")
    del hub.repositories[ID].commits[hub.commit]
    refused("run", run.manifest, naming=["pins.json", f"no revision {hub.commit}"])


def test_an_adapter_names_the_commit_of_its_base(hub, files):
    run = hub_run(trainer__tune="lora").run()
    gradpipe("export", run.folder, "out")
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (ID, hub.commit)
    before = generate("out").stdout
    hub.push(ID, files | {WEIGHTS: files[WEIGHTS][:-4] + bytes(4)})
    assert generate("out").stdout == before
    naming = ["does not hold the weights that the adapter was tuned on"]
    refused("eval", ID, "trainer.adapter=out", f"loader.valid={STORIES}", naming=naming)
    branch = hub_run("branch", run__from=run.folder, run__steps=7).run()
    assert json.loads((branch.folder / "final/adapter_config.json").read_text())["revision"] == hub.commit


def test_data_globs_read_as_local_ones_do(hub):
    names = ["a.jsonl", "data/.b.jsonl", "data/more-train/c #1.jsonl", "data/test-0.jsonl", "data/train-0.jsonl"]
    content = {name: row(number) for number, name in enumerate([*names, "data/train-1.jsonl"])}
    hub.push("datasets/acme/rows", content)
    hub.push("datasets/acme/rows", {"a.jsonl": row(9)}, branch="refs/convert/parquet")
    for name, rows in content.items():
        Path("local", name).parent.mkdir(parents=True, exist_ok=True)
        Path("local", name).write_bytes(rows)
    run = Run(Path.cwd(), loader__shuffle="false")

    def first_ids(source):
        return [each["input_ids"][0] for each in run.rows(f"loader.data={source}")]

    assert first_ids(f"{DATA}/data/train-*.jsonl") == [4, 5] and len(hub.sent) == 2
    for glob, expected in {"*.jsonl": [0], "data/": [2, 4, 5], "**/train*.jsonl": [4, 5]}.items():
        assert first_ids(f"{DATA}/{glob}") == first_ids(f"local/{glob}") == expected
    assert len(hub.sent) == 4  # the held-out file is not even downloaded
    assert first_ids(f"x={DATA}@refs/convert/parquet/a.jsonl,y={DATA}@refs%2Fconvert%2Fparquet/*") == [9, 9]
    refused("data", run.manifest, f"loader.data={DATA}/*.csv", naming=["loader.data", "*.csv", "data/test-0.jsonl"])
    refused("data", run.manifest, f"loader.data={DATA}", naming=["which files", "a.jsonl"])
    refused("data", run.manifest, "loader.data=hf://acme/rows/a.jsonl", naming=["hf://datasets/OWNER/NAME/GLOB"])


# ---- Without the hub ----


def test_offline_mode(hub, monkeypatch):
    expected = generate().stdout
    monkeypatch.setenv("HF_HUB_OFFLINE", "True")
    hub.requests.clear()
    again = generate()
    assert (again.stdout, again.stderr) == (expected, "")
    refused("generate", "acme/other", naming=["acme/other", "HF_HUB_OFFLINE", "home/hub"])
    (hub.folder / "snapshots" / hub.commit / WEIGHTS).unlink()
    refused("generate", ID, naming=[WEIGHTS, "HF_HUB_OFFLINE"])
    assert hub.requests == []


def test_a_cache_without_a_listing_serves_offline_and_is_completed_online(hub, monkeypatch, trained):
    hub.push("datasets/acme/rows", {"a.jsonl": row(0), "b.jsonl": row(1)})
    run = hub_run(loader__data=f"{DATA}/a.jsonl").run()
    for listings in Path("home").glob("hub/*/.gradpipe"):
        shutil.rmtree(listings)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert generate().stdout == generate(trained).stdout
    assert len(run.rows()) == 1
    line = refused(
        "data", run.manifest, f"loader.data={DATA}/*.jsonl", naming=["matches 1 cached", "hub may have more"]
    )
    assert len(run.rows(f"loader.data={line.rpartition('which are in ')[2]}/a.jsonl")) == 1
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert len(run.rows(f"loader.data={DATA}/*.jsonl")) == 2
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert len(run.rows(f"loader.data={DATA}/*.jsonl")) == 2


@pytest.mark.parametrize("outage", [None, (503,), (200, b"<html>Sign in</html>")])
def test_the_cache_stands_in_when_the_hub_is_down(hub, outage, monkeypatch):
    expected = generate().stdout
    hub.outage = outage
    if not outage:
        monkeypatch.setenv("HF_ENDPOINT", hub.closed_url)
    cause = {None: "cannot reach 127.0.0.1", 503: "HTTP 503", 200: "login page"}[outage and outage[0]]
    again = generate()
    assert again.stdout == expected and again.stderr.count("cached copy") == 1 and cause in again.stderr


def test_a_run_records_that_the_hub_was_down_and_fails_without_a_copy(hub):
    generate()
    hub.outage = (503,)
    assert ["cached copy" in each["message"] for each in hub_run().run().records("warning")] == [True]
    hub.requests.clear()
    failed = generate("acme/other", code=1).stderr
    assert "HTTP 503" in failed and "not in the hub's cache" in failed and len(hub.requests) == 3


def test_a_silent_hub_is_given_up_on(hub, files, monkeypatch, tmp_path):
    for attempt in growing_timeouts(tmp_path):
        with attempt as (_, seconds):
            monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", str(seconds))
            shutil.rmtree(hub.folder, ignore_errors=True)
            hub.draft.parent.mkdir(parents=True)
            hub.draft.write_bytes(files[WEIGHTS][:-1])
            hub.sent.clear()
            hub.faults[WEIGHTS] = ["hold"]
            generate()
            assert hub.sent.count(WEIGHTS) == 2


def test_an_update_that_fails_leaves_the_older_commit_for_use_offline(hub, files):
    generate()
    hub.push(ID, {**files, WEIGHTS: files[WEIGHTS][::-1]})
    hub.faults[WEIGHTS] = ["damage"]
    generate(code=1)
    assert (hub.folder / "refs/main").read_text() == hub.commit


def test_libcurl_is_not_loaded_at_the_start():
    for program in BIN.iterdir():
        assert "libcurl" not in subprocess.check_output(["ldd", program], text=True)


# ---- Access and names ----


def test_the_token_goes_to_the_hub_alone(hub, files, monkeypatch):
    hub.push("acme/secret", files, access="private")
    refused("generate", "acme/secret", naming=["no repository acme/secret", "HF_TOKEN"])
    Path("home").mkdir(exist_ok=True)
    Path("home/token").write_text(TOKEN + "\r\n")
    hub.requests.clear()
    run = hub_run(run__model="acme/secret").run()
    assert {(seen.server, seen.token) for seen in hub.requests} == {(hub.front, TOKEN), (hub.store, None)}
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    monkeypatch.setenv("HF_TOKEN", "hf_expired")  # it goes before the file
    assert "hf_expired" not in refused("generate", ID, naming=["does not accept your token"])
    monkeypatch.setenv("HF_TOKEN", "two\nlines")
    refused("generate", ID, naming=["HF_TOKEN", "one token"])


def test_a_gated_repository(hub, files, monkeypatch):
    hub.push("acme/gated", files, access="gated")
    hub.push("datasets/acme/rows", {"a.jsonl": row(0)}, access="gated")
    refused("run", hub_run(run__model="acme/gated").manifest, naming=["run.model", "acme/gated is gated", "HF_TOKEN"])
    refused("data", hub_run(loader__data=f"{DATA}/*").manifest, naming=["acme/rows is gated"])
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert generate("acme/gated").stdout == generate().stdout
    assert len(hub_run(loader__data=f"{DATA}/*").rows()) == 1


def test_the_advice_on_naming_a_data_set_can_be_followed(hub, monkeypatch):
    hub.push("datasets/acme/rows", {"README.md": b"# Rows", "data/a.jsonl": row(3)}, access="private")
    run = Run(Path.cwd(), loader__data="hf://acme/rows/data/a.jsonl")
    form = re.search(r"hf://datasets/\S+", refused("data", run.manifest, naming=[]))[0]
    named = "loader.data=" + form.replace("OWNER/NAME", "acme/rows")
    refused("data", run.manifest, named.replace("GLOB", "*.csv"), naming=["if it is private, set HF_TOKEN"])
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    for glob in ("", "*.csv"):
        shown = re.search(r"data/\w+\.jsonl", refused("data", run.manifest, named.replace("GLOB", glob), naming=[]))[0]
        assert [each["input_ids"][0] for each in run.rows(named.replace("GLOB", shown))] == [3]


def test_the_model_card_names_the_hubs_base_and_data_set(hub):
    hub.push("datasets/acme/rows", {"data/a.jsonl": row(3)})
    card = (hub_run(loader__data=f"{DATA}/data/*.jsonl").run().folder / "final/README.md").read_text()
    assert f'base_model: "{ID}"\ndatasets:\n- "acme/rows"\n' in card and f"    {ID}@{hub.commit}\n" in card


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, trained):
    shutil.copytree(trained, "acme/tidy")
    refused("generate", ID, naming=["no such file", "did you mean acme/tidy?", f"hf://{ID}"])
    refused("tokenize", ID, naming=["No such file", f"hf://{ID}"])
    refused("generate", "gpt2", naming=["no such file", "OWNER/NAME"])
    for path in ("./other/tiny", "other/config.json", "other/tiny/final", "other/tiny/", "other/tiny@../x"):
        refused("generate", path, naming=["no such file"])
    refused("generate", "hf://other/../x", naming=["not a hub id"])
    refused("run", Run(Path.cwd(), run__from="rnus/first").manifest, naming=["run.from", "no such file"])
    generate("acme/tidy")
    assert hub.requests == []
    refused("generate", "modles/tiny", naming=["no file or folder here", "no repository modles/tiny"])
    assert not Path("home").exists()


@pytest.mark.parametrize("name", ["../../../../../out.jsonl", "a//b.jsonl", "a\033[2J.jsonl"])
def test_a_file_name_cannot_leave_the_cache(hub, name):
    hub.push("datasets/acme/rows", {name: row(0)})
    source = f"loader.data={DATA}/{name if name[0] == '.' else '*'}"
    assert "\033" not in refused("data", Run(Path.cwd()).manifest, source, naming=["not safe"])
    assert hub.sent == [] and not Path("out.jsonl").exists()


def test_bad_settings_are_named(hub, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("HF_HUB_CACHE", "file/hub")
    refused("generate", ID, naming=["HF_HUB_CACHE", "file"])
    monkeypatch.setenv("HF_ENDPOINT", hub.url.removeprefix("http://"))
    refused("generate", ID, naming=["HF_ENDPOINT", "https://"])


# ---- Transfers that go wrong ----


def test_a_broken_transfer_goes_on_where_it_stopped(hub, files):
    size = len(files[WEIGHTS])
    hub.faults[WEIGHTS] = ["cut", "busy", "cut", "whole"]
    generate()
    assert ranges(hub) == [None] + [f"bytes={first}-" for first in (size // 2, size // 2, size * 3 // 4)]
    assert hub.draft.with_suffix("").read_bytes() == files[WEIGHTS] and not hub.draft.exists()


@pytest.mark.parametrize(
    ("path", "fault", "cause"),
    [(WEIGHTS, "damage", "hash"), ("config.json", "damage", "hash"), (WEIGHTS, "pad", "more")],
)
def test_a_damaged_file_is_not_kept(hub, files, path, fault, cause):
    hub.faults[path] = [fault]
    errors = generate(code=1).stderr
    assert path in errors and cause in errors and "secret" not in errors
    assert not (hub.folder / "blobs" / blob_name(path, files[path])).exists()
    generate()


@pytest.mark.parametrize("share", [0.5, 1, 2])
def test_a_damaged_leftover_is_replaced(hub, files, share):
    hub.draft.parent.mkdir(parents=True)
    hub.draft.write_bytes(b"x" * int(share * len(files[WEIGHTS])))
    generate()
    assert hub.draft.with_suffix("").read_bytes() == files[WEIGHTS]


def test_whoever_holds_the_lock_is_waited_for(hub, files):
    lock = Path(f"home/hub/.locks/{hub.folder.name}/{hub.draft.stem}.lock")
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        runs = [hub_run(name).start() for name in ("one", "two")]
        for run in runs:
            status = run.folder / "status.json"
            wait_until(lambda at=status: at.exists() and "downloading" in at.read_text(), "the download")
        assert WEIGHTS not in hub.sent
    for run in runs:
        run.end(0)
    assert runs[0].weights_hash() == runs[1].weights_hash() and sorted(hub.sent) == sorted(files)


@pytest.mark.parametrize(("command", "code"), [("run", 75), ("generate", -signal.SIGINT)])
def test_a_terminal_shows_a_bar_and_ctrl_c_ends_the_download(hub, files, monkeypatch, command, code):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", str(2 * PATIENCE_SECONDS))  # so only the signal can end it
    monkeypatch.setenv("TERM", "xterm")
    hub.faults[WEIGHTS] = ["hold"]
    arguments = [command, hub_run(trainer__replicas=2).manifest if command == "run" else ID]
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    screen = bytearray()

    def shows_half():
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(ours, 4096))
        return re.search(rb"\r\033\[K\[##### {5}\] 50% of [\d.]+ KiB .* downloading acme/tiny", screen)

    def take_interrupts():  # which a shell's background job inherits as ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    process = subprocess.Popen([GRADPIPE, *arguments], stdout=theirs, stderr=theirs, preexec_fn=take_interrupts)
    try:
        wait_until(shows_half, "the bar")
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE_SECONDS) == code
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    gradpipe(*arguments)
    assert ranges(hub) == [None, f"bytes={len(files[WEIGHTS]) // 2}-"]
