"""What encoders have that test_families.py does not try: dropout, their defaults, and what they refuse."""

import pytest

from cases import TOLERANCE
from family_case import ENCODER_CASES
from harness import gradpipe, read_safetensors, refused, write_json
from servers import serve, through

BERT_RATES = ["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"]
RATES = {
    "bert": BERT_RATES,
    "roberta": BERT_RATES,
    "distilbert": ["dropout", "attention_dropout", "seq_classif_dropout"],
    "modernbert": ["embedding_dropout", "attention_dropout", "mlp_dropout", "classifier_dropout"],
}
BERT = ENCODER_CASES["bert"]


def config_with(tmp_path, name, label="model", **changes):
    return write_json(
        tmp_path / label / "config.json", ENCODER_CASES[name].config | {"initializer_range": 0.15} | changes
    )


def assert_like(run, plain):
    for field in ("loss", "grad_norm"):
        assert run.series(field) == pytest.approx(plain.series(field), rel=TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize("name", RATES)
def test_each_dropout_applies_in_training_only(tmp_path, name):
    case, losses, held_out = ENCODER_CASES[name], set(), set()
    for key in ["none", *RATES[name]]:
        model = config_with(tmp_path, name, f"{key}-model", **dict.fromkeys(RATES[name], 0.0) | {key: 0.3})
        run = case.run(tmp_path, key, model, run__steps=1, trainer__lr=1e-20, trainer__eval_every=1)
        losses.add(run.run(f"loader.valid={tmp_path / 'rows.jsonl'}").series("loss")[0])
        held_out.add(run.records("eval")[-1]["loss"])
    assert (len(losses), len(held_out)) == (1 + len(RATES[name]), 1)


@pytest.mark.parametrize(
    "name", ["roberta", *(pytest.param(each, marks=pytest.mark.long) for each in ("bert", "distilbert", "modernbert"))]
)
def test_dropout_masks_do_not_depend_on_the_layout(tmp_path, name):
    model = config_with(tmp_path, name, **dict.fromkeys(RATES[name], 0.2))
    lora = {"trainer__tune": "lora", "trainer__lr": 0.5, "trainer__lora_dropout": 0.2}
    plain, run = (ENCODER_CASES[name].run(tmp_path, each, model, **lora) for each in ("plain", "run"))
    assert_like(run.run("trainer.tensor_parallel=2", "trainer.recompute=true", "loader.micro_batch=2"), plain.run())


@pytest.mark.long
def test_a_block_server_runs_the_whole_last_layer_under_the_same_masks(tmp_path):
    model = config_with(tmp_path, "bert", **dict.fromkeys(BERT_RATES, 0.2))
    local, run = (
        BERT.run(tmp_path, each, model, trainer__tune="prompt", trainer__prompt_len=3) for each in ("local", "run")
    )
    assert_like(run.run(*through(serve(tmp_path, model, "0:2")[0])), local.run())


def test_an_encoder_classifies_and_does_not_generate(tmp_path):
    run = BERT.run(tmp_path, run__steps=1)
    refused("check", run.manifest, "run.task=causal_lm", naming=["run.task", "an encoder", "classify"])
    assert read_safetensors(run.run().folder / "final/model.safetensors").keys() >= {"classifier.bias"}
    assert not (run.folder / "final/generation_config.json").exists()
    refused("generate", run.folder, "--prompt", "The", naming=["an encoder", "cannot generate", "predict"])


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("bert", "is_decoder", True),
        ("bert", "is_causal", True),
        ("bert", "add_cross_attention", True),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "hidden_act", "mish"),
        ("bert", "pad_token_id", 257),
        ("distilbert", "n_heads", 5),
        ("roberta", "pad_token_id", None),
        ("roberta", "pad_token_id", 73),
        ("modernbert", "classifier_pooling", "max"),
        ("modernbert", "num_attention_heads", 16),
        ("modernbert", "head_dim", 8),
        ("modernbert", "sliding_window", 10),
        ("modernbert", "layer_types", ["full_attention"]),
        ("modernbert", "rope_scaling", {"rope_type": "linear", "factor": 2.0}),
        ("modernbert", "initializer_cutoff_factor", 0.01),
    ],
)
def test_a_config_that_is_not_built_is_refused_by_its_key(tmp_path, name, key, value):
    run = ENCODER_CASES[name].run(tmp_path, model=config_with(tmp_path, name, **{key: value}))
    refused("check", run.manifest, naming=["config.json", key])


def test_the_positions_before_robertas_first_are_no_room_for_a_row(tmp_path):
    run = ENCODER_CASES["roberta"].run(tmp_path, records=[{"input_ids": [5] * 72, "label": label} for label in (0, 1)])
    gradpipe("check", run.manifest, "loader.seq_len=72")
    longer = ENCODER_CASES["roberta"].run(
        tmp_path, records=[{"input_ids": [5] * 73, "label": label} for label in (0, 1)]
    )
    refused("check", longer.manifest, "loader.seq_len=73", naming=["72 positions"])
