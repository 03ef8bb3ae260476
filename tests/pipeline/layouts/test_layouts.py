"""The layout does not change the maths: sharded, split, offloaded and recomputed runs against one plain process."""

import itertools
import math
import shutil
from typing import NamedTuple

import pytest

from cases import CALM_ADAMW, CASES, SGD, TOLERANCE, Case, gradpipe_run
from harness import PLAIN_LAYOUT, read_safetensors, refused, write_json, write_records
from stored_reference import assert_follows_reference
from tuning_models import FAMILIES, answer, tuning

OPTIMIZERS = {"sgd": {**SGD, "momentum": 0.9, "clip": 0.05}, "adamw": CALM_ADAMW}
# Qwen3's q_norm and k_norm are replicated over split heads. The vocabulary of 101 and the MLP are primes.
QWEN3 = {"model_type": "qwen3", "head_dim": 10, "intermediate_size": 67, "attention_bias": True}
QWEN3 |= {"attention_dropout": 0.1, "tie_word_embeddings": True}


def trained(folder):
    return {
        name: values for path in folder.glob("*.safetensors") for name, (_, values) in read_safetensors(path).items()
    }


def assert_same_steps(run, single):
    for field in ("step", "rows", "tokens", "targets", "lr"):
        assert run.series(field) == single.series(field)
    for field in ("loss", "grad_norm"):
        assert run.series(field) == pytest.approx(single.series(field), rel=TOLERANCE)
    losses = [[record["loss"] for record in each.records("eval")] for each in (run, single)]
    assert losses[0] == pytest.approx(losses[1], rel=TOLERANCE)


def assert_same_tensors(folder, expected, first):
    """Each is off by under a thousandth of the way that it moved. The optimizer's state starts from zeros."""
    ours, theirs = trained(folder), trained(expected)
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        moved = math.dist(values, first.get(name, [0] * len(values)))
        assert moved > 0 and math.dist(ours[name], values) <= 1e-3 * moved, name


def first_weights(run):
    folder = run.folder.with_name("unmoved")
    run.run(f"run.dir={folder}", "run.steps=1", "trainer.lr=0")
    return trained(folder / "final")


# ---- Every pair of settings ----


class Layout(NamedTuple):
    zero: int
    offload: str
    tensor_parallel: int
    recompute: str
    micro_batch: str
    tune: str
    optimizer: str
    replicas: int


CHOICES = [
    range(4),
    ["none", "optimizer", "all", "auto"],
    [1, 2],
    ["false", "true"],
    ["auto", "1"],
    ["full", "lora"],
    OPTIMIZERS,
]
PAIRWISE = [
    Layout(0, "none", 1, "true", "1", "full", "sgd", replicas=1),
    Layout(0, "optimizer", 2, "true", "auto", "full", "adamw", replicas=1),
    Layout(0, "all", 1, "false", "auto", "lora", "adamw", replicas=3),
    Layout(0, "auto", 2, "false", "1", "lora", "sgd", replicas=2),
    Layout(1, "none", 2, "true", "auto", "lora", "sgd", replicas=2),
    Layout(1, "optimizer", 1, "true", "1", "lora", "adamw", replicas=3),
    Layout(1, "all", 2, "false", "1", "full", "adamw", replicas=2),
    Layout(1, "auto", 1, "false", "auto", "full", "sgd", replicas=4),
    Layout(2, "none", 1, "false", "auto", "full", "adamw", replicas=2),
    Layout(2, "optimizer", 2, "false", "1", "full", "sgd", replicas=2),
    Layout(2, "all", 1, "true", "1", "lora", "sgd", replicas=3),
    Layout(2, "auto", 2, "true", "auto", "lora", "adamw", replicas=2),
    Layout(3, "none", 2, "false", "1", "lora", "adamw", replicas=2),
    Layout(3, "optimizer", 1, "false", "auto", "lora", "sgd", replicas=4),
    Layout(3, "all", 2, "true", "auto", "full", "sgd", replicas=2),
    Layout(3, "auto", 1, "true", "1", "full", "adamw", replicas=3),
]
EVERY = [Layout(*row, replicas=2 if row[2] == 2 else 3) for row in itertools.product(*CHOICES)]


def test_the_table_has_every_pair():
    for a, b in itertools.combinations(range(len(CHOICES)), 2):
        assert {(row[a], row[b]) for row in PAIRWISE} == set(itertools.product(CHOICES[a], CHOICES[b]))
    assert {row.replicas * row.tensor_parallel for row in PAIRWISE} == {1, 2, 3, 4}


def qwen3_run(base, tune, optimizer):
    """On every third step the second half of the rows has no target, so some replica has none."""
    settings = {"trainer__tune": tune, "trainer__lora_dropout": 0.1 if tune == "lora" else None}
    return gradpipe_run(base, Case(QWEN3, OPTIMIZERS[optimizer]), loader__valid=base / "rows.jsonl", **settings)


@pytest.fixture(scope="module")
def singles(tmp_path_factory):
    """For each way to train, the plain process's run and its first weights."""
    runs = {way: qwen3_run(tmp_path_factory.mktemp("single"), *way).run() for way in itertools.product(*CHOICES[-2:])}
    return {way: (run, first_weights(run)) for way, run in runs.items()}


def name_of(layout):
    return "-".join(map(str, layout))


@pytest.mark.parametrize(
    "layout",
    [*PAIRWISE, *(pytest.param(row, marks=pytest.mark.long) for row in EVERY if row not in PAIRWISE)],
    ids=name_of,
)
def test_a_layout_follows_the_single_process(tmp_path, singles, layout):
    single, first = singles[layout.tune, layout.optimizer]
    assert layout.optimizer != "sgd" or min(single.series("grad_norm")) > OPTIMIZERS["sgd"]["clip"]
    run = qwen3_run(tmp_path, layout.tune, layout.optimizer)
    keys = [f"trainer.{key}={getattr(layout, key)}" for key in ("zero", "tensor_parallel", "recompute", "replicas")]
    keys.append(f"loader.micro_batch={layout.micro_batch}")
    if layout.offload == "auto":  # with too little room for all of the state
        least, most = (run.check(*keys, f"trainer.offload={each}")["device_bytes"] for each in ("all", "none"))
        keys.append(f"trainer.device_memory={(least + most) // 2}")
    run.run(*keys, f"trainer.offload={layout.offload}")
    assert_same_steps(run, single)
    assert_same_tensors(run.checkpoint(12), single.checkpoint(12), first)
    assert trained(run.folder / "final").items() <= trained(run.checkpoint(12)).items()


# ---- Tensor parallelism ----


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("llama-biases-padding-linear-rope", 4),
        ("llama-packed", 2),
        ("mistral-window", 2),
        ("qwen2-yarn-late-window", 2),
        ("qwen3-plain-sgd", 2),
        ("smollm3-listed-layers", 2),
        ("gpt2", 2),
        ("gpt2-scaled-by-layer-untied-packed", 4),
        ("bloom", 4),
        ("bloom-six-heads-post-norm-packed", 3),
    ],
)
def test_each_family_follows_pytorch_when_split(tmp_path, name, ranks):
    assert_follows_reference(gradpipe_run(tmp_path, CASES[name]).run(f"trainer.tensor_parallel={ranks}"), name)


@pytest.mark.parametrize(
    ("family", "kind", "classifies"),
    [
        ("gpt2", "full", False),
        ("gpt2", "lora", True),
        ("bloom", "deep_prompt", False),
        ("bloom", "full", True),
        ("llama", "prompt", False),
    ],
)
def test_random_weights_dropout_and_tuning_are_the_same_when_split(tmp_path, family, kind, classifies):
    settings = {"trainer__optimizer": "sgd", "trainer__lr": 0.5, "loader__split": "80/20"}
    if classifies:
        rows = [{"input_ids": [n, 200 + n, 7], "label": n % 3} for n in range(20)]
        settings |= {"run__task": "classify", "loader__data": write_records(tmp_path / "labelled.jsonl", rows)}
    model = write_json(tmp_path / "config.json", FAMILIES[family])
    single, split = (tuning(tmp_path, model, kind, name, **settings) for name in ("single", "split"))
    assert_same_steps(split.run("trainer.tensor_parallel=2"), single.run())
    assert_same_tensors(split.folder / "final", single.folder / "final", first_weights(single))
    assert [each.get("accuracy") for each in split.records()] == [each.get("accuracy") for each in single.records()]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_split_model_trains_in_16_bits(tmp_path, singles, precision):
    run = qwen3_run(tmp_path, "full", "sgd").run("trainer.tensor_parallel=2", f"trainer.precision={precision}")
    for field in ("loss", "grad_norm"):
        assert run.series(field) == pytest.approx(singles["full", "sgd"][0].series(field), rel=0.02)


def test_ranks_cut_the_head_alike_though_their_vocabularies_pad_differently(tmp_path):
    """Shares of 65,536 and 65,537 rows would give chunks of 512 and of 511 targets."""
    config = {**FAMILIES["llama"], "vocab_size": 2 * 65536 + 1, "hidden_size": 8, "num_hidden_layers": 1}
    settings = {
        "run__steps": 1,
        "loader__data": "synthetic",
        "loader__batch": 16,
        "loader__micro_batch": 16,
        "loader__seq_len": 33,
        "checkpointer__every": "never",
    }
    model = write_json(tmp_path / "config.json", config)
    single, split = (tuning(tmp_path, model, "full", name, **settings) for name in ("single", "split"))
    assert_same_steps(split.run("trainer.tensor_parallel=2"), single.run())
    assert split.series("targets") == [512]


def test_a_split_model_is_evaluated(tmp_path, singles):
    single = singles["lora", "adamw"][0]
    keys = [f"loader.valid={single.folder.parent / 'rows.jsonl'}", "loader.seq_len=70", "trainer.tensor_parallel=2"]
    assert answer("eval", single.folder, *keys)["loss"] == pytest.approx(single.records("eval")[-1]["loss"], rel=1e-5)


@pytest.mark.parametrize(("ranks", "cause"), [(3, "4 attention heads"), (4, "2 key-value heads; it can be 1, 2")])
def test_heads_that_do_not_divide_are_refused(tmp_path, ranks, cause):
    run = qwen3_run(tmp_path, "full", "sgd")
    for command in ("run", "check"):
        refused(command, run.manifest, f"trainer.tensor_parallel={ranks}", naming=["trainer.tensor_parallel", cause])
    assert not run.records()


# ---- Saving under one layout, and resuming under another ----

FOUR_RANKS = {
    "zero3": ["trainer.replicas=4", "trainer.zero=3"],
    "split": ["trainer.tensor_parallel=4"],
    "both": ["trainer.replicas=2", "trainer.tensor_parallel=2", "trainer.zero=1", "trainer.offload=optimizer"],
}
FEWER_RANKS = [[], ["trainer.tensor_parallel=2"], ["trainer.replicas=3", "trainer.zero=3"]]


def prime_run(base):
    """Two biases of each layer have a prime length."""
    config = {"model_type": "llama", "num_key_value_heads": 4, "mlp_bias": True, "intermediate_size": 67}
    return gradpipe_run(base, Case(config, CALM_ADAMW), checkpointer__every=5, checkpointer__keep="all")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = prime_run(tmp_path_factory.mktemp("unbroken")).run()
    return run, first_weights(run)


@pytest.mark.parametrize("saved", FOUR_RANKS)
def test_what_four_ranks_save_resumes_on_one_two_and_three(tmp_path, unbroken, saved):
    single, first = unbroken
    run = prime_run(tmp_path).run(*FOUR_RANKS[saved])
    assert {path.name for path in run.checkpoint(5).iterdir()} == {path.name for path in single.checkpoint(5).iterdir()}
    # The ranks hashed their pieces in place; one process that reads the merged file must find the same.
    reread = prime_run(tmp_path).run(
        f"run.dir={tmp_path / 'reread'}", f"run.model={run.folder}", "run.steps=1", "trainer.lr=0"
    )
    reread.folder = tmp_path / "reread"
    assert reread.weights_hash() == run.weights_hash()
    for layout in FEWER_RANKS:
        for later in (run.folder / "final", run.checkpoint(10), run.checkpoint(12)):
            shutil.rmtree(later)
        assert run.run(*PLAIN_LAYOUT, *layout).records("start")[-1]["step"] == 5
        assert_same_steps(run, single)
        assert_same_tensors(run.checkpoint(12), single.checkpoint(12), first)
