"""What docs/limits.md promises: sizes, the links and devices of a foreign folder, and secrets."""

import contextlib
import gzip
import io
import os
import resource
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness import GRADPIPE, PATIENCE_SECONDS, STORIES, Run, gradpipe, refused, write_json
from image_data import encoded, picture
from mock_hub import TOKEN, Handler, MockHub

PRIVATE = {"password": "only the user may see this"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("trained"), run__steps=1).run()


@pytest.fixture
def model(trained, tmp_path):
    folder = shutil.copytree(trained.folder / "final", tmp_path / "model")
    (folder / "gradpipe.json").unlink()
    return folder


@pytest.fixture
def hub(monkeypatch):
    with contextlib.closing(MockHub()) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        yield hub


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def holding(folder, text):
    return [path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


# ---- Sizes ----


def test_a_file_that_is_too_large_is_refused_unread(tmp_path, model):
    with open(model / "config.json", "ab") as config:
        config.truncate(2**30 + 1)
    refused("generate", model, naming=["config.json has 1,073,741,825 bytes", "1.0 GiB"])
    refused("check", model / "config.json", naming=["1.0 MiB"])
    for body in ("[run]\n" + "".join(f"k{n} = 1\n" for n in range(10001)), "[wiring]\na" + "->a" * 10001):
        (tmp_path / "long.pipe").write_text(body)
        refused("check", tmp_path / "long.pipe", naming=["long.pipe:", "10,000 keys, stages and edges"])


def test_nesting(tmp_path):
    def nested(depth):
        (tmp_path / "deep.jsonl").write_text('{"text": "ab", "x": ' + "[" * depth + "]" * depth + "}\n")
        return Run(tmp_path, loader__data=tmp_path / "deep.jsonl")

    assert nested(2047).rows()[0]["input_ids"] == [97, 98, 256]
    refused("data", nested(100_000).manifest, naming=["deep.jsonl:1", "depth"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", 'text\n"')]
)
def test_an_endless_record_is_refused_in_bounded_memory(tmp_path, name, start):
    """8 GiB of text in an 8 MB file."""
    data = tmp_path / f"{name}.gz"
    data.write_bytes(gzip.compress(start.encode()) + gzip.compress(b"a" * 2**24) * 512)
    done = subprocess.run(
        [GRADPIPE, "data", Run(tmp_path, loader__data=data).manifest],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30)),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 2 and "runs on for over" in done.stderr, done.stderr


def test_an_endless_error_page_is_given_up_on(hub, monkeypatch):
    def answer_for_ever(self):
        self.answer(400, length=2**60)
        while True:
            self.wfile.write(bytes(2**16))

    monkeypatch.setattr(Handler, "do_GET", answer_for_ever)
    done = subprocess.run([GRADPIPE, "generate", "acme/tiny"], capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode and "run on for over 1.0 MiB" in done.stderr


# ---- Folders ----


@pytest.mark.parametrize(
    "name", ["merges.txt", "chat_template.jinja", "tokenizer_config.json", "generation_config.json"]
)
def test_a_link_brings_no_private_file_into_a_run(tmp_path, model, name):
    link(model / name, write_json(tmp_path / "private" / name, PRIVATE))
    run = Run(tmp_path, run__model=model, run__tokenizer=None)
    refused("run", run.manifest, naming=[f"{name} is a link to", "outside the model's folder"])
    assert not holding(run.folder, PRIVATE["password"])


@pytest.mark.parametrize("name", ["README.md", "config.json"])
def test_nor_into_an_export(tmp_path, model, name):
    link(model / name, write_json(tmp_path / "private" / name, PRIVATE))
    refused("export", model, tmp_path / "out", naming=[f"{name} is a link to", "outside the model's folder"])
    assert holding(tmp_path, PRIVATE["password"]) == [name, name]


def test_a_folder_of_links_to_another_model_is_a_model(tmp_path, model):
    (tmp_path / "links").mkdir()
    for path in model.iterdir():
        link(tmp_path / "links" / path.name, path)
    Run(tmp_path, run__model=tmp_path / "links", run__tokenizer=None, run__steps=1).run()
    gradpipe("export", tmp_path / "links", tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "vocab.json", "model.safetensors", "index.json"])
def test_a_pipe_is_not_waited_for(model, name):
    (model / name).unlink(missing_ok=True)
    os.mkfifo(model / name)
    refused("generate", model, naming=[f"{name} is a device or a pipe"])


def test_the_members_of_a_tar_are_never_written_or_followed(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("tar")  # a member under the usual test_.../ would be held out
    pixel = encoded(picture(8, 8))
    (tmp_path / "private.png").write_bytes(pixel)
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        for name in ("../a/up.png", f"{tmp_path}/b/absolute.png", "b/link.png"):
            member = tarfile.TarInfo(name)
            if "link" in name:
                member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path / "private.png")
            else:
                member.size = len(pixel)
            archive.addfile(member, io.BytesIO(pixel))
    (tmp_path / "inside").mkdir()
    command = [
        "data",
        "fashion-mnist",
        f"loader.data={tmp_path}/shard.tar",
        "loader.classes=",
        "loader.test=",
        "--json",
    ]
    assert "b/link.png" in gradpipe(*command, code=2, cwd=tmp_path / "inside").stderr
    assert len(gradpipe(*command, "loader.on_bad_record=skip", cwd=tmp_path / "inside").stdout.splitlines()) == 2
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["inside", "private.png", "shard.tar"]


@pytest.mark.parametrize("locale", ["C", "tr_TR.ISO-8859-9"])
def test_spaces_and_accents_in_every_path(tmp_path, trained, monkeypatch, locale):
    base = tmp_path / "Mes données İ"
    base.mkdir()
    monkeypatch.setenv("LC_ALL", locale)
    monkeypatch.setenv("XDG_CACHE_HOME", str(base / "caché"))
    shutil.copy(STORIES, base / "cafe\u0301 文.TXT")
    run = Run(base, "mon essai é", run__steps=1, loader__data=base / "caf* 文.*").run()
    assert run.weights_hash() == trained.weights_hash()
    gradpipe("export", run.folder, base / "modèle final")
    assert (base / "modèle final/model.safetensors").read_bytes() == (
        run.folder / "final/model.safetensors"
    ).read_bytes()


# ---- Secrets ----


def test_a_secret_in_a_value_is_refused_and_not_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "0123456789abcdefghij")
    run = Run(tmp_path, loader__data=None)
    for secret, override in [
        ("0123456789abcdefghij", "loader.source=cat --key {}"),
        ("hf_" + "aB" * 17, "loader.source=cat --token={}"),
        ("rq:rM>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf7", "run.key={}"),
    ]:
        assert secret not in refused("run", run.manifest, override.format(secret), naming=[override.split("=")[0]])
    assert not run.folder.exists()


def test_a_secret_in_a_stages_command_is_used_and_starred_out(tmp_path):
    secret = "f00d" * 10
    command = f"""WANDB_API_KEY='{secret}' sh -c 'echo $WANDB_API_KEY >{tmp_path}/got; exec gradpipe-loader "$@"' -"""
    run = Run(tmp_path, loader__command=command, run__steps=10**6).start().wait_for_step(1)
    run.ctl("swap", "loader", "env gradpipe-loader")
    run.ctl("stop")
    run.end(75)
    assert (tmp_path / "got").read_text().strip() == secret and not holding(run.folder, secret)
    assert f"WANDB_API_KEY='{'*' * 40}'" in (run.folder / "swaps.json").read_text()
    (tmp_path / "got").unlink()
    run.stop_after(run.checkpoints()[-1] + 1)
    assert run.status()["stages"][0]["command"] == "env gradpipe-loader"
    Run(tmp_path, "plain", loader__command=command).run()
    assert not holding(tmp_path / "plain", secret)
    refused("run", Run(tmp_path, "plain").manifest, naming=["loader.command held a secret"])
    Run(tmp_path, "plain").run("loader.command=")


def test_a_secret_that_a_command_prints_stays_out_of_the_records(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("PAD_TOKEN", "<|a_long_padding_token|>")
    source = 'echo "<|a_long_padding_token|> refused $HF_TOKEN" >&2; exit 3'
    run = Run(tmp_path, loader__data=None, loader__source=source).run(code=1)
    assert f"<|a_long_padding_token|> refused {'*' * len(TOKEN)}" in run.output.stderr
    assert TOKEN not in run.output.stderr
    assert holding(run.folder, TOKEN) == ["loader.log"]  # the command's own output


def test_a_hub_that_quotes_the_token_is_not_quoted(tmp_path, hub, monkeypatch):
    def complain(self):
        self.answer(400, X_Error_Message=f"bad header {self.headers['Authorization']}")

    (Path(os.environ["HF_HOME"]) / "token").write_text(TOKEN)
    monkeypatch.setattr(Handler, "do_GET", complain)
    run = Run(tmp_path, run__model="acme/tiny").run(code=2)
    assert "bad header Bearer ****" in run.output.stderr and not holding(run.folder, TOKEN)
