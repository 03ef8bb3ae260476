"""What test_families.py does not try on encoders: each problem, pairs, base folders, their heads in peft, and real
weights."""

import json
import string

import peft
import pytest
import safetensors.torch
import torch
import transformers

from cases import TOLERANCE
from family_case import ENCODER_CASES, each_case, never
from family_reference import KEEPING_GRADIENTS, assert_follows, assert_same_loss, load, save_random_model
from harness import Run, gradpipe, hub_model, refused, write_json, write_records

BERTS = ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert"]
CLASSIFIER = transformers.AutoModelForSequenceClassification
TEXTS = [
    "A lovely trip.",
    "Dull, overlong and <pad> [PAD] loud: I left before the end.",
    "Café crème, 東京 2024!",
    "ok",
]


def each_of(argument, values, in_ci):
    return pytest.mark.parametrize(
        argument, [pytest.param(each, marks=[pytest.mark.long] * (each != in_ci)) for each in values]
    )


def as_pair(record):
    length = len(record["input_ids"])
    return {"input_ids": record["input_ids"], "token_type_ids": [int(3 * at > length) for at in range(length)]}


LABELLED = {
    "single_label_classification": lambda length: length % 3,
    "multi_label_classification": lambda length: [float(length % divisor == 0) for divisor in (2, 3, 5)],
    "regression": lambda length: length / 50 - 0.7,
}


@each_case(lambda name, case: name == "bert", ENCODER_CASES)
@each_of("problem", LABELLED, "multi_label_classification")
def test_twelve_steps_on_pairs_for_each_problem(tmp_path, name, problem):
    case = ENCODER_CASES[name]
    head = {"problem_type": problem} | ({"id2label": {"0": "score"}} if problem == "regression" else {})
    base = save_random_model(case, tmp_path / "model", **head)
    model = load(case, base)
    inputs = (
        as_pair if getattr(model.config, "type_vocab_size", 1) > 1 else lambda each: {"input_ids": each["input_ids"]}
    )
    steps = [[inputs(each) | {"label": LABELLED[problem](len(each["input_ids"]))} for each in s] for s in case.steps()]
    lr = 0.005 if problem == "regression" else 0.05  # at the higher rate a squared error diverges, and rounding with it
    run = case.run(tmp_path, "run", base, sum(steps, []), run__steps=12, trainer__lr=lr, **KEEPING_GRADIENTS).run()
    assert_follows(run, model, steps, lr)
    exported = load(case, run.folder / "final")
    assert exported.config.problem_type == problem
    assert_same_loss(exported, model, steps[0])


def rewrite_weights(folder, rename, more=()):
    path = folder / "model.safetensors"
    renamed = {rename(name): value.clone() for name, value in safetensors.torch.load_file(path).items()}
    renamed.pop(None, None)
    safetensors.torch.save_file(renamed | dict(more), path, {"format": "pt"})


def in_tensorflows_words(name):
    return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")


@each_of("name", BERTS, "bert")
@each_of("kind", ["AutoModelForMaskedLM", "AutoModelForPreTraining", "AutoModel"], "AutoModelForMaskedLM")
def test_a_base_folder_gives_all_that_it_has_and_the_rest_of_the_head_is_new(tmp_path, name, kind):
    case = ENCODER_CASES[name]
    if (name, kind) == ("modernbert", "AutoModelForPreTraining"):
        pytest.skip("transformers has no such class")
    base = save_random_model(case, tmp_path / "model", kind)
    prefix = "" if kind == "AutoModel" else f"{name.removeprefix('xlm-')}."
    if name != "modernbert":  # as the oldest files are
        buffers = {f"{prefix}embeddings.{each}_ids": torch.arange(70)[None] for each in ("position", "token_type")}
        rewrite_weights(base, in_tensorflows_words, buffers)
    gradpipe("export", base, tmp_path / "export")
    run = case.run(tmp_path, model=base, run__steps=1, trainer__lr=1e-20).run()
    torch.manual_seed(0)
    theirs, report = CLASSIFIER.from_pretrained(base, num_labels=3, output_loading_info=True)
    for key, value in load(case, run.folder / "final").state_dict().items():
        if key in report["missing_keys"]:
            assert value.std().item() == pytest.approx(theirs.state_dict()[key].std().item(), rel=0.3, abs=1e-9), key
        else:
            assert torch.equal(value, theirs.state_dict()[key]), key


def test_a_classifier_that_lacks_part_of_its_head_is_refused(tmp_path):
    case = ENCODER_CASES["bert"]
    base = save_random_model(case, tmp_path / "model")
    rewrite_weights(base, lambda name: None if "pooler" in name else name)
    refused("check", case.run(tmp_path, model=base).manifest, naming=["lack bert.pooler.dense.weight"])


def held_out_loss(folder, path):
    return json.loads(gradpipe("eval", folder, f"loader.valid={path}", "--json").stdout)["loss"]


@each_of("name", BERTS, "bert")
@each_of("tune", ["lora", "prompt"], "lora")
def test_peft_loads_a_new_adapter_with_the_head_that_its_base_lacks(tmp_path, name, tune):
    case = ENCODER_CASES[name]
    base = save_random_model(case, tmp_path / "model", "AutoModelForMaskedLM", max_position_embeddings=99)
    final = case.run(tmp_path, model=base, trainer__tune=tune, trainer__lr=0.5).run().folder / "final"
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(final, num_labels=3)
    saved = peft.load_peft_weights(str(final))
    torch.testing.assert_close(peft.get_peft_model_state_dict(model), saved, rtol=0, atol=0)
    records = case.steps()[0]
    ids = [torch.tensor([each["input_ids"]]) for each in records]
    with torch.no_grad():
        logits = torch.cat([model(input_ids=each, attention_mask=torch.ones_like(each)).logits for each in ids])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([each["label"] for each in records])).item()
    assert held_out_loss(final, write_records(tmp_path / "valid.jsonl", records)) == pytest.approx(expected, 1e-5)
    if tune == "lora":
        gradpipe("export", final, tmp_path / "merged", "--merge")
        assert_same_loss(load(case, tmp_path / "merged"), model, records)


@pytest.mark.long
@pytest.mark.parametrize("name", BERTS)
def test_peft_loads_an_adapter_whose_head_has_other_classes_than_its_base(tmp_path, name):
    case = ENCODER_CASES[name]
    base = save_random_model(case, tmp_path / "model", id2label={"0": "no", "1": "yes"})
    run = case.run(tmp_path, model=base, trainer__tune="lora", trainer__lr=0.5, loader__classes=3).run()
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        run.folder / "final", num_labels=3, ignore_mismatched_sizes=True
    )
    gradpipe("export", run.folder, tmp_path / "merged", "--merge")
    assert_same_loss(load(case, tmp_path / "merged"), model, case.steps()[0])


@pytest.mark.long
@pytest.mark.parametrize("saved", [None, ["pooler"], ["bert.pooler.dense"]], ids=str)
def test_the_pooler_trains_only_if_an_adapter_of_peft_saves_it(tmp_path, saved):
    case = ENCODER_CASES["bert"]
    base = save_random_model(case, tmp_path / "model")
    settings = peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=saved, init_lora_weights=False)
    model = peft.get_peft_model(load(case, base), settings)
    model.save_pretrained(tmp_path / "adapter")
    run = case.run(tmp_path, model=base, run__steps=2, trainer__adapter=tmp_path / "adapter", **KEEPING_GRADIENTS)
    assert_follows(run.run(), model, case.steps())
    assert_same_loss(peft.PeftModel.from_pretrained(load(case, base), run.folder / "final"), model, case.steps()[0])


@each_of("name", BERTS, "distilbert")
def test_missing_keys_take_the_defaults_of_transformers(tmp_path, name):
    path = write_json(tmp_path / "config.json", {"model_type": name})
    with torch.device("meta"):
        model = CLASSIFIER.from_config(transformers.AutoConfig.from_pretrained(path, num_labels=3))
    assert ENCODER_CASES[name].run(tmp_path, model=path).check()["parameters"] == model.num_parameters()


@each_case(never, ENCODER_CASES)
def test_random_weights_start_as_those_of_transformers(tmp_path, name):
    case = ENCODER_CASES[name]
    ours = load(case, case.run(tmp_path, run__steps=1, trainer__lr=1e-20).run().folder / "final")
    torch.manual_seed(0)
    theirs = CLASSIFIER.from_config(
        transformers.AutoConfig.from_pretrained(tmp_path / "start", num_labels=3)
    ).state_dict()
    for key, value in ours.state_dict().items():
        if "position_embeddings" in key and case.config.get("sinusoidal_pos_embds") or value.dim() == 1:
            torch.testing.assert_close(value, theirs[key], rtol=0, atol=1e-6)
        else:
            assert value.std().item() == pytest.approx(theirs[key].std().item(), rel=0.3), key
            assert torch.equal(value.abs().amax(1) < 1e-9, theirs[key].abs().amax(1) == 0), key


def predictions(folder, lines, *options):
    answers = gradpipe("predict", folder, "--json", *options, input="\n".join(lines) + "\n").stdout
    return [json.loads(line) for line in answers.splitlines()]


def assert_pipeline_agrees(exported, folder):
    """In one padded batch, and text by text."""
    classifier, ours = (
        transformers.pipeline("text-classification", str(exported), top_k=None),
        predictions(folder, TEXTS),
    )
    for batch_size in (len(TEXTS), 1):
        for answer, scores in zip(ours, classifier(TEXTS, batch_size=batch_size), strict=True):
            assert answer["probabilities"] == pytest.approx({each["label"]: each["score"] for each in scores}, abs=1e-5)


def tune_on_texts(tmp_path, base, tune):
    records = [
        {"text": text, "label": label} for text, label in zip(TEXTS, ["good", "bad", "so so", "so so"], strict=True)
    ]
    unset = dict.fromkeys(["run__tokenizer", "loader__seq_len"])
    data = {"loader__data": write_records(tmp_path / "texts.jsonl", records), "loader__batch": 4}
    sgd = {"trainer__optimizer": "sgd", "trainer__lr": 0.05, "trainer__warmup": 0}
    run = Run(tmp_path, run__model=base, run__steps=2, trainer__tune=tune, **unset | data | sgd).run()
    gradpipe("export", run.folder, tmp_path / "export", *["--merge"] * (tune == "lora"))
    assert_pipeline_agrees(tmp_path / "export", run.folder)


@each_of("tune", ["full", "lora"], "full")
def test_the_pipeline_of_transformers_gives_our_probabilities(tmp_path, tune):
    base = save_random_model(ENCODER_CASES["bert"], tmp_path / "model", "AutoModelForMaskedLM")
    pieces = [start + letter for letter in string.ascii_lowercase for start in ("", "##")]
    (base / "vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", *pieces]) + "\n")
    write_json(base / "tokenizer_config.json", {"do_lower_case": True})
    tune_on_texts(tmp_path, base, tune)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "tune"),
    [
        ("distilbert/distilbert-base-uncased", "full"),
        ("sentence-transformers/all-MiniLM-L6-v2", "full"),
        ("google-bert/bert-base-uncased", "lora"),
        ("FacebookAI/roberta-base", "full"),
        ("FacebookAI/xlm-roberta-base", "lora"),
        ("answerdotai/ModernBERT-base", "lora"),
    ],
)
def test_a_published_base_is_tuned_and_the_pipeline_gives_our_probabilities(tmp_path, name, tune):
    tune_on_texts(tmp_path, hub_model(name), tune)


def logits_of_transformers(folder, *texts):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        return CLASSIFIER.from_pretrained(folder, dtype=torch.float32)(**inputs).logits


@pytest.mark.long
def test_the_published_sst2_classifier_gives_the_logits_of_transformers():
    folder = hub_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    ours = torch.tensor(
        [[each["logits"][name] for name in ("NEGATIVE", "POSITIVE")] for each in predictions(folder, TEXTS)]
    )
    print((ours - logits_of_transformers(folder, TEXTS)).abs().max())
    torch.testing.assert_close(ours, logits_of_transformers(folder, TEXTS), rtol=0, atol=TOLERANCE)


@pytest.mark.long
def test_the_published_cross_encoder_gives_the_scores_of_transformers():
    folder, questions = hub_model("cross-encoder/ms-marco-MiniLM-L6-v2"), ["How was the trip?"] * len(TEXTS)
    answers = predictions(folder, map("\t".join, zip(questions, TEXTS, strict=True)), "--pairs")
    ours, theirs = torch.tensor([[each["value"]] for each in answers]), logits_of_transformers(folder, questions, TEXTS)
    print((ours - theirs).abs().max())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE)


@pytest.mark.long
def test_the_published_modernbert_gives_the_logits_of_transformers(tmp_path):
    """It has no classifier, so transformers draws one. The last text is longer than the local layers' window."""
    base, texts = hub_model("answerdotai/ModernBERT-base"), [*TEXTS, " ".join(TEXTS * 6)]
    torch.manual_seed(0)
    CLASSIFIER.from_pretrained(base, num_labels=3, dtype=torch.float32).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path)
    ours = torch.tensor([list(each["logits"].values()) for each in predictions(tmp_path, texts)])
    theirs = logits_of_transformers(tmp_path, texts)
    print((ours - theirs).abs().max())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE)
