"""A text classifier that is trained on other classes, or for another problem, than its head's."""

import json

import pytest

from family_case import FAMILY_CASES
from harness import assert_same_run, gradpipe, read_safetensors, refused

LONG = pytest.mark.long
OLD, NEW = ["bad", "good", "so so"], ["good", "late", "bad", "rude"]
STILL = {"run__steps": 1, "trainer__lr": 1e-20}
OUTPUTS = {
    "bert": "classifier",
    "distilbert": "classifier",
    "roberta": "classifier.out_proj",
    "modernbert": "classifier",
    "qwen3": "score",
}


def run_on(tmp_path, name, labels, family="bert", model=None, **settings):
    records = [{"input_ids": [5 + at, 9, 7 * at], "label": labels[at % len(labels)]} for at in range(24)]
    usual = {"run__task": "classify", "loader__batch": 4, "loader__pack": None}
    (tmp_path / name).mkdir()
    return FAMILY_CASES[family].run(tmp_path / name, "run", model, records, **usual | settings)


def classifier(tmp_path, family="bert", **settings):
    return run_on(tmp_path, "old", OLD, family, **settings).run().folder / "final"


def rows(tensor):
    shape, values = tensor
    width = len(values) // shape[0]
    return [pytest.approx(values[at : at + width], abs=1e-12) for at in range(0, len(values), width)]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def held_out_loss(folder, run):
    return json.loads(gradpipe("eval", folder, f"loader.valid={run.folder.parent}/rows.jsonl", "--json").stdout)["loss"]


@pytest.mark.parametrize("family", [pytest.param(each, marks=[LONG] * (each != "bert")) for each in OUTPUTS])
def test_listed_classes_get_a_new_output_layer_and_all_else_is_kept(tmp_path, family):
    model = classifier(tmp_path, family)
    run = run_on(tmp_path, "new", NEW, family, model, **STILL)
    refused("check", run.manifest, naming=['"late" is none of the 3 classes', "new head", "loader.classes"])
    run.run(f"loader.classes={','.join(NEW)}")
    assert ["new head" in each["message"] and "2 of them" in each["message"] for each in run.records("warning")] == [
        True
    ]
    assert list(config_of(run.folder / "final")["id2label"].values()) == NEW
    before = read_safetensors(model / "model.safetensors")
    for name, tensor in run.weights().items():
        old, new = rows(before[name]), [each.expected for each in rows(tensor)]
        if name.rpartition(".")[0] == OUTPUTS[family]:
            assert [old.index(row) if row in old else None for row in new] == [1, None, 0, None], name
        else:
            assert new == old, name


@pytest.mark.parametrize(
    ("tune", "of_model"),
    [("lora", "full"), pytest.param("full", "full", marks=LONG), pytest.param("lora", "lora", marks=LONG)],
)
def test_a_new_head_resumes_branches_and_evaluates(tmp_path, tune, of_model):
    base = run_on(tmp_path, "base", ["no", "yes"]).run().folder / "final" if of_model == "lora" else None
    model = classifier(tmp_path, model=base, trainer__tune=of_model, loader__classes=",".join(OLD))
    settings = {"model": model, "trainer__tune": tune, "loader__classes": ",".join(NEW)}
    run, unbroken = (run_on(tmp_path, name, NEW, **settings) for name in ("run", "unbroken"))
    assert_same_run(run.run("run.steps=2").run(), unbroken.run())
    gradpipe("export", run.folder, tmp_path / "export", *["--merge"] * (tune == "lora"))
    assert held_out_loss(tmp_path / "export", run) == pytest.approx(held_out_loss(run.folder, run), rel=1e-5)
    settings |= {"run__from": run.folder, "run__steps": 4, "loader__classes": None}
    branch = run_on(tmp_path, "branch", NEW, **settings)
    refused("check", branch.manifest, f"loader.classes={','.join(sorted(NEW))}", naming=["classes"])
    refused("check", branch.manifest, "loader.problem=multi_label", naming=["loader.problem"])
    assert branch.run().series("loss")[-1:] == unbroken.run("run.steps=4").series("loss")[-1:]


@LONG
@pytest.mark.parametrize("layout", ["tensor_parallel=2", "replicas=2 zero=3"])
def test_a_new_head_does_not_depend_on_the_layout(tmp_path, layout):
    settings = {"model": classifier(tmp_path), "loader__classes": ",".join(NEW)}
    plain, run = (run_on(tmp_path, name, NEW, **settings) for name in ("plain", "run"))
    run.run(*(f"trainer.{key}" for key in layout.split()))
    assert run.series("loss") == pytest.approx(plain.run().series("loss"), rel=1e-4)


@LONG
@pytest.mark.parametrize("states_problem", [True, False])
@pytest.mark.parametrize(
    ("labels", "keys", "classes", "problem"),
    [
        ([0.5, 1.5, 2.25], ["loader.problem=regression"], ["score"], "regression"),
        ([["x"], ["x", "y"]], ["loader.classes=x,y"], ["x", "y"], "multi_label_classification"),
        ([["good"], ["bad", "so so"]], ["loader.problem=multi_label"], OLD, "multi_label_classification"),
        ([0, 1], ["loader.classes=2"], ["0", "1"], "single_label_classification"),
    ],
)
def test_another_problem_or_count(tmp_path, states_problem, labels, keys, classes, problem):
    model = tmp_path / "model"
    gradpipe("export", classifier(tmp_path), model)
    if not states_problem:
        (model / "config.json").write_text(json.dumps(config_of(model) | {"problem_type": None}))
    run = run_on(tmp_path, "new", labels, model=model).run(*keys).run("run.steps=4")
    saved = config_of(run.folder / "final")
    assert (list(saved["id2label"].values()), saved["problem_type"]) == (classes, problem)
    again = run_on(tmp_path, "again", OLD, model=run.folder / "final", loader__classes=",".join(reversed(OLD))).run()
    assert config_of(again.folder / "final")["problem_type"] == "single_label_classification"


def test_an_adapter_may_not_reorder_its_bases_classes(tmp_path):
    """transformers' pipeline would give each answer the name that its place has in the base."""
    run = run_on(tmp_path, "new", OLD, model=classifier(tmp_path), trainer__tune="lora")
    for classes in ("good,bad,so so", "Good,Bad,so so"):
        refused(
            "check", run.manifest, f"loader.classes={classes}", naming=['answer "bad"', "base's order", "tune=full"]
        )
    run.check(f"loader.classes={','.join(OLD)}")
    run.check("loader.classes=good,bad,so so", "trainer.tune=full")
