"""Vision transformers, against transformers and peft."""

import peft
import pytest
import torch
import transformers
from PIL import Image, ImageOps

from family_case import PLAIN_SGD, FamilyCase
from family_reference import gradients_as_in_files, load, save_random_adapter, save_random_model
from harness import gradpipe, hub_model, shared_file, write_json
from resnets import resnet_run
from vision_models import ODD_VIT, VIT, vit_run
from vision_reference import (
    CLASSES,
    assert_pipeline_agrees,
    assert_same_step,
    predicted_logits,
    run_in_order,
    write_pictures,
)

BATCH = 5
LORA = {"task_type": None, "modules_to_save": ["classifier"]}
USUAL, ODD = (FamilyCase(config, loader="AutoModelForImageClassification", lora=LORA) for config in (VIT, ODD_VIT))


def prepare(tmp_path, case, steps):
    """Returns the base's folder, the pixels and the labels. As in google's folders, the file names no processor."""
    base = save_random_model(case, tmp_path / "model", id2label=dict(enumerate(CLASSES)))
    side, is_grey = (29, True) if case is ODD else (16, False)
    figures = {"image_mean": [0.4], "image_std": [0.3]} if is_grey else {"image_std": [0.2, 0.3, 0.4]}
    write_json(base / "preprocessor_config.json", {"size": side} | figures)
    pictures, labels = write_pictures(tmp_path / "data.tar", side, steps * BATCH)
    processor = transformers.AutoImageProcessor.from_pretrained(base, backend="pil")
    pictures = [each.convert("L") if is_grey else each for each in pictures]
    return base, processor(pictures, return_tensors="pt").pixel_values, labels


def assert_follows(run, model, pixels, labels):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=PLAIN_SGD["lr"])
    for record, rows in zip(run.records("step"), torch.arange(len(labels)).split(BATCH), strict=True):
        loss = model(pixel_values=pixels[rows], labels=labels[rows]).loss
        loss.backward()
        assert_same_step(run, record, loss.item(), gradients_as_in_files(model))
        optimizer.step()
        optimizer.zero_grad()


def assert_same_logits(model, other, pixels):
    with torch.no_grad():
        ours, theirs = (each.eval()(pixel_values=pixels).logits for each in (model, other))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def write_squares(folder, side):
    for number, image in enumerate(write_pictures(folder / "squares.tar", side, 3, seed=50)[0]):
        image.save(folder / f"square{number}.png")
    return sorted(folder.glob("square*.png"))


def reference_logits(folder, files, model):
    images = [ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files]
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    with torch.no_grad():
        return model.eval()(**processor(images, return_tensors="pt")).logits


EACH_LENGTH = pytest.mark.parametrize(
    ("case", "steps"),
    [
        pytest.param(USUAL, 2, id="usual-2"),
        pytest.param(USUAL, 12, id="usual-12", marks=pytest.mark.long),
        pytest.param(ODD, 12, id="odd-12", marks=pytest.mark.long),
    ],
)


@EACH_LENGTH
def test_full_tuning_and_the_export(tmp_path, case, steps):
    base, pixels, labels = prepare(tmp_path, case, steps)
    run, model = run_in_order(tmp_path, steps, BATCH, loader__micro_batch=3), load(case, base)
    assert_follows(run, model, pixels, labels)
    assert_same_logits(load(case, run.folder / "final"), model, pixels)
    if case is USUAL:  # the pipeline makes every image RGB
        assert_pipeline_agrees(run.folder / "final", write_squares(tmp_path, 16), 1e-5)


@EACH_LENGTH
def test_lora_in_and_out(tmp_path, case, steps):
    base, pixels, labels = prepare(tmp_path, case, steps)
    model = save_random_adapter(case, load(case, base), tmp_path / "adapter")
    run = run_in_order(tmp_path, steps, BATCH, trainer__adapter=tmp_path / "adapter")
    assert_follows(run, model, pixels, labels)
    assert_same_logits(peft.PeftModel.from_pretrained(load(case, base), run.folder / "final"), model, pixels)
    gradpipe("export", run.folder, tmp_path / "merged", "--merge")
    assert_same_logits(load(case, tmp_path / "merged"), model, pixels)


@pytest.mark.long
def test_dora_and_modules_that_train_whole(tmp_path):
    lora = LORA | {"use_dora": True, "modules_to_save": ["classifier", "layernorm_before", "k_proj", "fc2"]}
    test_lora_in_and_out(tmp_path, FamilyCase(VIT, loader=USUAL.loader, lora=lora), 3)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForImageClassification"])
def test_a_new_adapter_brings_a_head_for_other_classes(tmp_path, kind):
    base = save_random_model(USUAL, tmp_path / "model", kind, id2label=dict(enumerate("wxyz")))
    final = vit_run(tmp_path, run__model=base, trainer__tune="lora", trainer__lr=0.3).run().folder / "final"
    headless = transformers.AutoModelForImageClassification.from_pretrained(
        base, id2label=dict(enumerate("abc")), ignore_mismatched_sizes=True
    )
    files = write_squares(tmp_path, 16)
    expected = reference_logits(final, files, peft.PeftModel.from_pretrained(headless, final))
    torch.testing.assert_close(predicted_logits(final, files), expected, rtol=1e-4, atol=1e-5)
    gradpipe("export", final, tmp_path / "merged", "--merge")
    torch.testing.assert_close(predicted_logits(tmp_path / "merged", files), expected, rtol=1e-4, atol=1e-5)
    assert_pipeline_agrees(tmp_path / "merged", files, 1e-5)


@pytest.mark.long
def test_missing_keys_and_random_weights_are_transformers(tmp_path):
    config = {"model_type": "vit", "num_hidden_layers": 1}
    run = resnet_run(tmp_path, config=config, loader__image_size=None, trainer__lr=1e-12, run__steps=1).run()
    torch.manual_seed(0)
    theirs = transformers.ViTForImageClassification(transformers.ViTConfig(num_hidden_layers=1, num_labels=3))
    final = load(USUAL, run.folder / "final")
    for (key, ours), expected in zip(final.named_parameters(), theirs.parameters(), strict=True):
        assert ours.shape == expected.shape
        assert ours.std().item() == pytest.approx(expected.std().item(), rel=0.1, abs=1e-6), key
        assert ours.mean().item() == pytest.approx(expected.mean().item(), abs=1e-6 + expected.std().item() / 4), key


@pytest.mark.long
def test_real_weights_name_photographs_as_transformers_does(tmp_path):
    name = "google/vit-base-patch16-224"
    folder, files = hub_model(name), sorted(shared_file("images").glob("*.jpg"))
    Image.open(files[0]).convert("RGB").resize((224, 224)).save(unscaled := tmp_path / "unscaled.png")
    files.append(unscaled)
    ours, expected = predicted_logits(name, files), reference_logits(folder, files, load(USUAL, folder))
    assert ours.argmax(1).tolist() == expected.argmax(1).tolist()
    assert torch.allclose(ours.softmax(1), expected.softmax(1), atol=0.01)
    print((ours[-1] - expected[-1]).abs().max())
    torch.testing.assert_close(ours[-1], expected[-1], rtol=0, atol=1e-4)
