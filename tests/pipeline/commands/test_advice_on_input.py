"""The advice in the messages about keys, data, models and commands, each followed to a command that works.

A case is a command that is refused, words of its advice, and a remedy. A remedy is more arguments; or, after `=>`, the
command to give instead; or a function that changes the files. Without one, it is the `key=value`s in those words.
"""

import gzip
import json
import re
import shlex
import shutil
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest

from chats import PLAIN_TEMPLATE, TEMPLATE, turns
from harness import STORIES, TINY_LLAMA, Run, gradpipe, write_json, write_records
from resnets import BASIC, write_classes
from tuning_models import BLOOM, GPT2

pytestmark = pytest.mark.long

PROSE = "A few more words than any short tag would have, and a full stop."
RECORDS = {
    "text": [{"text": f"record {number}"} for number in range(10)],
    "labelled": [{"text": f"record {number}", "label": "ab"[number % 2]} for number in range(10)],
    "one-label": [{"text": "a", "label": "yes"}] * 2,
    "named-labels": [{"text": "a", "label": label} for label in ("x", "y", "z")],
    "mixed-labels": [{"text": "a", "label": label} for label in (0, 1, "other")],
    "twin-labels": [{"text": "a", "label": label} for label in ("Pos", "pos", "neg")],
    "label-lists": [{"text": "a", "label": '["x", "y"]', "topic": topic} for topic in "ab"],
    "no-label": [{"text": "a", "topic": topic} for topic in "ab"],
    "no-text": [{"blurb": PROSE, "tag": "t", "more": PROSE[::-1], "label": label} for label in "ab"],
    "odd-names": [{"asked": "q", "told": "a"}],
    "extra-field": [{"prompt": "q", "completion": "a", "remark": PROSE}],
    "two-texts": [{"text": "some text", "remark": PROSE}],
    "preference": [{"prompt": "q", "chosen": "a", "rejected": "b"}],
    "bad-answer": [{"prompt": "q", "completion": "a", "label": label} for label in (True, False)],
    "long-chat": [{"messages": turns("q", "a")}, {"messages": turns("q", "a" * 60)}],
    "half-weight": [{"messages": [turn | {"weight": 0.5} for turn in turns("q", "a")]}],
    "tools": [{"messages": turns("q", "a"), "tools": [{"type": "function", "function": {"name": "add"}}]}],
}
MANIFESTS = {
    "lm": "[run]\nmodel = base/final\n[loader]\ndata = text.jsonl\n",
    "fresh": "[run]\nmodel = llama/config.json\n[loader]\ndata = text.jsonl\n",
    "classifier": "[run]\nmodel = base/final\ntask = classify\n[loader]\ndata = labelled.jsonl\n",
    "resnet": "[run]\nmodel = resnet/config.json\n[loader]\ndata = photos\nimage_size = 16\n",
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advice")
    for name, config in {"llama": TINY_LLAMA | {"max_position_embeddings": 256}, "gpt2": GPT2, "resnet": BASIC}.items():
        write_json(folder / name / "config.json", config)
    for name, records in RECORDS.items():
        write_records(folder / f"{name}.jsonl", records)
    for name, text in MANIFESTS.items():
        (folder / f"{name}.pipe").write_text(text + "[trainer]\nthreads = 1\n")
    write_classes(folder / "photos")
    write_classes(folder / "other-photos", names="xy")
    for line in (
        "keygen my.key",
        f"run fresh.pipe run.dir=base run.steps=1 run.tokenizer=bytes loader.data={STORIES}",
        "run lm.pipe run.dir=unsaved run.steps=1 checkpointer.every=never",
        "export base plain",
        "run lm.pipe run.dir=lora run.model=plain run.steps=1 trainer.tune=lora",
        "run classifier.pipe run.dir=labeller run.steps=1",
        "run resnet.pipe run.dir=seer run.steps=1",
    ):
        gradpipe(*line.split(), cwd=folder)
    return folder


def edit(path, **changes):
    return lambda: write_json(Path(path), json.loads(Path(path).read_text()) | changes)


def write(path, content):
    def act():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(content)

    return act


def replace_base():
    shutil.copy("unsaved/final/model.safetensors", "plain")
    gradpipe("export", "plain", "out")


def link_out():
    Path("plain/tokenizer_config.json").rename("outside.json")
    Path("plain/tokenizer_config.json").symlink_to(Path("outside.json").resolve())


def pack_a_link():
    Path("photos/a/link.png").symlink_to("0.png")
    pack_photos()


def pack_photos(dereference=False):
    with tarfile.open("photos.tar", "w", dereference=dereference) as tar:
        for name in "abc":
            tar.add(f"photos/{name}", name)
    Path("photos.tar.gz").write_bytes(gzip.compress(Path("photos.tar").read_bytes()))


def case(command, advice, remedy=None, before=None):
    return pytest.param(
        command, advice, remedy, before, id=re.sub(r"\W+", "-", f"{getattr(advice, 'pattern', advice)} {command}")[:70]
    )


LM, CLASSIFIER, RESNET = "check lm.pipe", "check classifier.pipe", "check resnet.pipe"
SOURCE = f"{LM} 'loader.source=cat text.jsonl'"
SWARM = f"{LM} averager.mode=swarm averager.target_batch=8 run.steps=2"
HOSTS = "run.hosts=2 run.leader=tcp://127.0.0.1:1 run.key=my.key"

KEYS = [
    case(f"{LM} trainer.seq_len=8", "did you mean loader.seq_len?", f"=> {LM} loader.seq_len=8"),
    case(f"{LM} trainr.lr=1", "did you mean `trainer`?", f"=> {LM} trainer.lr=1"),
    case(f"{LM} --jsn", "did you mean --json?", f"=> {LM} --json"),
    case(f"{LM} run.steps=2 run.epochs=2", "keep one of them", "run.epochs="),
    case(f"{LM} loader.split=80/20 loader.valid=labelled.jsonl", "keep one of them", "loader.valid="),
    case(f"{LM} loader.data=", "files, folders or globs to train on, or synthetic", "loader.data=text.jsonl"),
    case(f"{LM} loader.data=synthetic", "set run.steps", "run.steps=2"),
    case(f"{LM} loader.data=synthetic", "or loader.rows", "loader.rows=9"),
    case(f"{LM} loader.data=synthetic loader.split=90/10", "set loader.rows", "loader.rows=100"),
    case(SOURCE, "needs run.steps", "run.steps=2"),
    case(f"{SOURCE} run.steps=2 loader.data=text.jsonl", "keep one of them", "loader.data="),
    case(
        f"{SOURCE} run.steps=2 loader.split=90/10", "loader.split=, and hold", "loader.split= loader.valid=text.jsonl"
    ),
    case(
        f"{LM} loader.data=a=text.jsonl,b=labelled.jsonl loader.ignore_fields=label loader.mix=a=1,2",
        "NAME=WEIGHT",
        "loader.mix=a=1,b=2",
    ),
    case(f"{LM} loader.data=labelled.jsonl loader.classes=a,b", "needs run.task=classify"),
    case(f"{LM} trainer.eval_every=2", "set loader.split", "loader.split=80/20"),
    case(f"{LM} trainer.eval_every=2", "or loader.valid", "loader.valid=labelled.jsonl loader.ignore_fields=label"),
    case(f"{LM} trainer.base_batch=1 loader.batch=10", "use a batch of at most 9", "loader.batch=9"),
    case(f"{LM} trainer.base_batch=1 loader.batch=10", "a larger base_batch", "trainer.base_batch=2"),
    case(f"{LM} trainer.momentum=0.9", "belongs to optimizer = sgd", "trainer.optimizer=sgd"),
    case(f"{LM} trainer.optimizer=sgd trainer.nesterov=true", "needs a momentum", "trainer.momentum=0.9"),
    case(f"{LM} run.device=cpu trainer.kernels=cuda", "`trainer.kernels=` unsets it"),
    case(f"{LM} trainer.tensor_parallel=3", re.compile("it can be 1.*2"), "trainer.tensor_parallel=2"),
    case(f"{RESNET} trainer.tensor_parallel=2", "trainer.zero", f"=> {RESNET} trainer.replicas=2 trainer.zero=3"),
    case(f"{LM} run.host_rank=1", "set run.hosts, with run.leader and run.key", HOSTS),
    case(f"{LM} run.leader=tcp://127.0.0.1:1", "set run.hosts and run.key", HOSTS),
    case(f"{LM} run.key=my.key", "set run.hosts and run.leader", HOSTS),
    case(f"{LM} averager.target_batch=8 run.steps=2", "averager.mode = swarm", "averager.mode=swarm"),
    case(f"{LM} averager.mode=diloco run.steps=2", "is needed with mode = diloco", "averager.local_steps=2"),
    case(f"{SWARM} run.steps=", "is needed in a swarm", "run.steps=2"),
    case(f"{SWARM} averager.listen=tcp://127.0.0.1:1", "`gradpipe keygen`", "run.key=my.key"),
    case(f"{SWARM} run.key=my.key averager.peers=tcp://0.0.0.0:1", "name the host", "averager.peers=tcp://127.0.0.1:1"),
    case(
        f"{SWARM} run.key=my.key averager.announce=tcp://127.0.0.1:1",
        "needs averager.listen",
        "averager.listen=tcp://127.0.0.1:1",
    ),
    case(f"{SWARM} run.key=text.jsonl", "`gradpipe keygen FILE` makes one", "run.key=my.key"),
]

DATA = [
    case("check fresh.pipe", "set run.tokenizer, for example to bytes", "run.tokenizer=bytes"),
    case(
        f"check fresh.pipe run.model=gpt2/config.json run.tokenizer=bytes loader.data={STORIES} loader.seq_len=99",
        "the most is 64",
        "loader.seq_len=64",
    ),
    case(
        f"{LM} loader.data=odd-names.jsonl",
        "loader.prompt_field and",
        "loader.prompt_field=asked loader.response_field=told",
    ),
    case(f"{LM} loader.data=odd-names.jsonl", "name its fields with loader.text_field", "loader.text_field=asked,told"),
    case(f"{LM} loader.data=extra-field.jsonl", "loader.prompt_field=prompt,remark"),
    case(f"{LM} loader.data=extra-field.jsonl", "loader.reasoning_field=remark"),
    case(f"{LM} loader.data=extra-field.jsonl", "loader.ignore_fields=remark"),
    case(f"{LM} loader.data=two-texts.jsonl", "loader.prompt_field=text loader.response_field=remark"),
    case(f"{LM} loader.data=two-texts.jsonl", "loader.text_field=text,remark"),
    case(f"{LM} loader.data=preference.jsonl", "loader.response_field=chosen loader.ignore_fields=rejected"),
    case(f"{LM} loader.data=bad-answer.jsonl", "loader.on_bad_record=skip"),
    case(f"{LM} loader.data=bad-answer.jsonl", "loader.ignore_fields=label"),
    case(f"{LM} loader.data=half-weight.jsonl", "loader.ignore_fields=messages.weight"),
    case(f"{LM} loader.data=long-chat.jsonl loader.seq_len=50", "loader.too_long=skip"),
    case(f"{LM} loader.data=long-chat.jsonl loader.seq_len=50", "loader.too_long=truncate"),
    case(f"{LM} loader.data=long-chat.jsonl loader.seq_len=50", re.compile(r"loader.seq_len=\d+")),
    case(
        f"{LM} loader.data=tools.jsonl run.add_tokens=<|end|>",
        "loader.ignore_fields=tools",
        before=write("base/final/chat_template.jinja", PLAIN_TEMPLATE),
    ),
    case(
        f"{LM} loader.data=tools.jsonl run.add_tokens=<|end|>",
        "a chat_template.jinja that has one",
        write("base/final/chat_template.jinja", TEMPLATE),
        write("base/final/chat_template.jinja", PLAIN_TEMPLATE),
    ),
    case(
        f"{LM} loader.data=set",
        "to train on one all the same, name it",
        "loader.data=set/test.txt",
        write("set/test.txt", PROSE),
    ),
    case(f"{CLASSIFIER} loader.data=one-label.jsonl", "loader.classes lists those", "loader.classes=yes,no"),
    case(f"{CLASSIFIER} loader.data=named-labels.jsonl loader.classes=2", "list the names", "loader.classes=x,y,z"),
    case(f"{CLASSIFIER} loader.data=mixed-labels.jsonl", "list the classes", "loader.classes=0,1,other"),
    case(f"{CLASSIFIER} loader.data=twin-labels.jsonl", "with one of these", "loader.classes=pos,neg"),
    case(f"{CLASSIFIER} loader.data=twin-labels.jsonl", "or with both", "loader.classes=Pos,pos,neg"),
    case(
        f"{CLASSIFIER} loader.data=label-lists.jsonl loader.problem=single_label",
        "loader.label_field names",
        "loader.label_field=topic",
    ),
    case(f"{CLASSIFIER} loader.data=no-label.jsonl", "loader.label_field names", "loader.label_field=topic"),
    case(f"{CLASSIFIER} loader.data=no-text.jsonl", "loader.text_field names", "loader.text_field=blurb,more"),
    case(RESNET, "loader.on_bad_record=skip", before=write("photos/a/broken.png", "no image")),
    case(
        f"{RESNET} loader.data=photos.tar.gz",
        "to a plain .tar",
        f"=> {RESNET} loader.data=photos.tar",
        pack_photos,
    ),
    case(f"{RESNET} loader.data=photos.tar", "with --dereference", lambda: pack_photos(dereference=True), pack_a_link),
]

MODELS = [
    case(
        "export plain out",
        "copy it there",
        lambda: Path("outside.json").replace("plain/tokenizer_config.json"),
        link_out,
    ),
    case("check fresh.pipe run.model=llama run.tokenizer=bytes", "name its config.json", "run.model=llama/config.json"),
    case(
        "check fresh.pipe run.tokenizer=bytes",
        "set it to false",
        edit("llama/config.json", slow_but_exact=False),
        write("llama/config.json", json.dumps(BLOOM | {"slow_but_exact": True, "pretraining_tp": 2})),
    ),
    case(
        f"{CLASSIFIER} run.model=labeller/final run.task=causal_lm loader.ignore_fields=label",
        "set run.task = classify",
        "run.task=classify loader.ignore_fields=",
    ),
    case(f"{LM} run.model=lora/final trainer.lora_r=4", "`trainer.lora_r=` unsets it"),
    case(f"{LM} run.model=lora/final trainer.lora_targets=q_proj", "`trainer.lora_targets=` unsets it"),
    case(
        f"{LM} run.model=lora/final",
        "give that as run.model, and this as trainer.adapter",
        "run.model=base/final trainer.adapter=lora/final",
        edit("lora/final/adapter_config.json", base_model_name_or_path=None),
    ),
    case(
        f"{LM} run.model=lora/final",
        "Name those as run.model, and the adapter as trainer.adapter",
        "run.model=base/final trainer.adapter=lora/final",
        replace_base,
    ),
    case(
        f"{LM} run.model=lora/final",
        "set trainer.other_base=true",
        "run.model=out trainer.adapter=lora/final trainer.other_base=true",
        replace_base,
    ),
]

RUNS = [
    case(
        f"{LM} run.from=unsaved/final", "name it as run.model, and unset run.from", "run.model=unsaved/final run.from="
    ),
    case(
        f"{LM} run.from=base trainer.tune=lora", "name it as run.model, and unset run.from", "run.model=base run.from="
    ),
    case(
        f"{RESNET} run.from=seer loader.data=other-photos",
        "name it as run.model, and unset run.from",
        "run.model=seer run.from=",
    ),
    case(f"{LM} run.from=base run.steps=1", "must be greater", "run.steps=2"),
    case(
        "run lm.pipe run.dir=unsaved run.steps=2",
        "another run.dir, with run.model=unsaved/final",
        "run.dir=new run.model=unsaved/final",
    ),
    case("run lm.pipe run.steps=1 run.dir=base/final", "choose another run.dir", "run.dir=new"),
]

COMMANDS = [
    case("eval base/final", "add loader.valid=FILE", "loader.valid=text.jsonl"),
    case("export base photos", "name a new folder", "=> export base out"),
    case("export base photos", "remove it", lambda: shutil.rmtree("photos")),
    case("keygen my.key", "remove it first", lambda: Path("my.key").unlink()),
    case("generate llama/config.json --prompt a", "name a model's folder or a run", "=> generate base --prompt a"),
    case("generate base --prompt a --chat b", "not both", "=> generate base --chat b --tokens 1"),
    case("generate labeller --prompt a", "`gradpipe predict` asks it", "=> predict labeller --prompt a"),
    case("generate seer --prompt a", "`gradpipe predict` asks it", "=> predict seer photos/a/0.png"),
    case("predict base --text a", "`gradpipe generate` continues a text", "=> generate base --prompt a --tokens 1"),
    case("predict seer --text a", "name their files", "=> predict seer photos/a/0.png"),
    case("predict labeller a", "give it with --text", "=> predict labeller --text a"),
    case(
        "generate base/final --prompt abc",
        "give --tokens",
        "--tokens 1",
        edit("base/final/generation_config.json", max_length=2),
    ),
    case(
        "generate base/final --prompt a --tokens 1",
        "--ignore-generation-config goes without it",
        "--ignore-generation-config",
        edit("base/final/generation_config.json", num_beams=4),
    ),
    case("trian", "`gradpipe --help` lists them", "=> --help"),
    case("ctl base halt", "`gradpipe ctl --help` lists them", "=> ctl --help"),
]


@pytest.fixture
def here(world, tmp_path, monkeypatch):
    """The files stay where the runs recorded them, and are put back afterwards."""
    shutil.copytree(world, tmp_path / "before", symlinks=True)
    monkeypatch.chdir(world)
    yield
    shutil.rmtree(world)
    (tmp_path / "before").rename(world)


@pytest.mark.parametrize(("command", "advice", "remedy", "before"), KEYS + DATA + MODELS + RUNS + COMMANDS)
def test_following_the_advice_leads_to_no_second_error(here, command, advice, remedy, before):
    if before:
        before()
    words = shlex.split(command)
    found = re.search(advice if isinstance(advice, re.Pattern) else re.escape(advice), said := refusal(words))
    assert found, said
    if callable(remedy):
        remedy()
    elif remedy is None:
        words += re.findall(r"\w+\.\w+=[\w.,]*", found[0])
    else:
        words = shlex.split(remedy[2:]) if remedy.startswith("=>") else words + shlex.split(remedy)
    gradpipe(*words, stdin=subprocess.DEVNULL)


def refusal(words):
    return gradpipe(*words, code=2, stdin=subprocess.DEVNULL).stderr.splitlines()[-1]


def test_a_run_that_diverged_goes_on_from_an_early_checkpoint(here):
    words = ["run", "lm.pipe", "run.from=base", "run.steps=40", "trainer.optimizer=sgd", "trainer.clip=0"]
    said = gradpipe(*words, "trainer.lr=30000", code=1).stderr
    assert "a lower trainer.lr in another run.dir, with run.from for an early checkpoint" in said
    gradpipe(*words, "trainer.lr=1e-3", "run.dir=calmer")


def test_a_peer_that_cannot_join_goes_on_alone(here):
    words = f"{SWARM} run.key=my.key".replace("check", "run").split()
    gradpipe(*words)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        words += [
            "run.steps=4",
            f"averager.peers=tcp://127.0.0.1:{closed.getsockname()[1]}",
            "averager.join_timeout=1s",
        ]
        assert "`averager.peers=`" in gradpipe(*words, code=1).stderr
    assert "finished at step 4" in gradpipe(*words, "averager.peers=").stdout


def test_a_source_that_does_not_repeat_itself_goes_on_in_a_branch(here):
    words = ["run", "lm.pipe", "loader.source=cat text.jsonl", "loader.batch=1", "loader.pack=false"]
    gradpipe(*words, "run.steps=2", "run.seed=5")
    write_records(Path("text.jsonl"), RECORDS["text"][::-1])
    assert "to branch, also set `run.from=runs/lm` `run.seed=5`" in refusal([*words, "run.steps=4"])
    gradpipe(*words, "run.steps=4", "run.dir=branch", "run.from=runs/lm", "run.seed=5")


def test_a_folder_that_is_in_use_is_free_once_its_run_is_stopped(tmp_path):
    run = Run(tmp_path, run__steps=1000000, trainer__schedule="constant").start().wait_for_step(1)
    assert "stop that, or choose another run.dir" in refusal(["run", run.manifest])
    run.run(f"run.dir={tmp_path}/other", "run.steps=1").ctl("stop")
    run.end(75)
    run.run(f"run.steps={run.checkpoints()[-1] + 1}")


def test_a_token_in_a_command_can_be_named_as_a_variable(here, monkeypatch):
    token, words = "hf_" + "aB3" * 12, ["check", "lm.pipe", "run.steps=1"]
    monkeypatch.setenv("HF_TOKEN", token)
    assert "name it as $NAME" in refusal([*words, f"loader.source=test -n {token} && cat text.jsonl"])
    gradpipe(*words, 'loader.source=test -n "$HF_TOKEN" && cat text.jsonl')
