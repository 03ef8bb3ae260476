"""timm's ResNet folders, against timm and transformers' TimmWrapper."""

import base64
import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image, ImageOps

from harness import gradpipe, hub_model, shared_file, write_json
from image_data import picture
from resnets import resnet_run
from vision_models import TIMM_BASIC, TIMM_WIDE, TRANSFORM
from vision_reference import (
    CLASSES,
    assert_pipeline_agrees,
    assert_same_step,
    predicted_logits,
    run_in_order,
    write_oblong_pictures,
    write_pictures,
)

SIDE, BATCH = 35, 6


def load(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def transform_of(model):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def reference_logits(folder, files):
    model = load(folder)
    images = [transform_of(model)(ImageOps.exif_transpose(Image.open(file)).convert("RGB")) for file in files]
    with torch.no_grad():
        return model(torch.stack(images))


def save_random_model(folder, config, **transform):
    """No two norms are alike, and none multiplies by zero."""
    torch.manual_seed(0)
    model = timm.create_model(config["architecture"], num_classes=config["num_classes"], **config["model_args"])
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight.data, module.bias.data, module.running_mean, module.running_var):
                tensor += torch.rand(tensor.shape) / 2
    write_json(folder / "config.json", config | {"pretrained_cfg": TRANSFORM | transform})
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def follow(tmp_path, config, steps):
    """Where a ReLU's input is within rounding of zero, float32 may go the other way than float64, and a gradient then
    differs by a thousandth. These pictures have no such place, and the sse2 kernels round alike on every machine."""
    model = load(save_random_model(tmp_path / "model", config, input_size=[3, SIDE, SIDE])).double().train()
    pictures, labels = write_pictures(tmp_path / "data.tar", SIDE, steps * BATCH)
    pixels = torch.stack([transform_of(model)(each) for each in pictures]).double()
    run = run_in_order(tmp_path, steps, BATCH, trainer__lr=1e-3, trainer__kernels="sse2")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for record, rows in zip(run.records("step"), torch.arange(len(labels)).split(BATCH), strict=True):
        loss = torch.nn.functional.cross_entropy(model(pixels[rows]), labels[rows])
        loss.backward()
        assert_same_step(run, record, loss.item(), {name: each.grad for name, each in model.named_parameters()})
        optimizer.step()
        optimizer.zero_grad()
    final = load(run.folder / "final")
    torch.testing.assert_close(final.double().state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
    assert final.pretrained_cfg["label_names"] == CLASSES
    assert_pipeline_agrees(run.folder / "final", write_oblong_pictures(tmp_path, SIDE), 1e-5)


def test_two_steps_and_the_export(tmp_path):
    follow(tmp_path, TIMM_BASIC, 2)


@pytest.mark.long
@pytest.mark.parametrize("config", [TIMM_BASIC, TIMM_WIDE], ids=["basic", "wide"])
def test_twelve_steps(tmp_path, config):
    follow(tmp_path, config, 12)


def test_the_crop_and_the_normalization_are_timms(tmp_path):
    folder = save_random_model(tmp_path / "model", TIMM_BASIC, crop_pct=0.8, mean=[0.5])
    files = write_oblong_pictures(tmp_path, 20)
    torch.testing.assert_close(predicted_logits(folder, files), reference_logits(folder, files), rtol=0, atol=1e-5)


@pytest.mark.parametrize("transform", [{}, {"crop_pct": 0.9, "crop_mode": "squash", "interpolation": "bilinear"}])
def test_images_are_resized_as_timm_does(tmp_path, transform):
    """Resizing is within two levels of Pillow's."""
    transform = {"input_size": [3, 16, 16]} | transform
    for name in "ab":
        (tmp_path / "two" / name).mkdir(parents=True)
        picture(45, 30).save(tmp_path / "two" / name / "wide.png")
    run = resnet_run(tmp_path, config=TIMM_BASIC | {"pretrained_cfg": transform}, loader__data=tmp_path / "two")
    row = json.loads(gradpipe("data", run.manifest, "--rows", 1, "--json").stdout)
    ours = np.frombuffer(base64.b64decode(row["pixels"]), np.uint8).reshape(16, 16, 3)
    as_bytes = timm.data.create_transform(**timm.data.resolve_data_config(transform), normalize=False)
    assert np.abs(as_bytes(picture(45, 30)).permute(1, 2, 0).int().numpy() - ours).max() <= 2


@pytest.mark.long
def test_a_new_head_and_size_and_the_folder_that_transformers_saves(tmp_path):
    base = save_random_model(tmp_path / "model", TIMM_BASIC, test_input_size=[3, 20, 20])
    final = resnet_run(tmp_path, run__model=base, loader__image_size=24).run().folder / "final"
    saved = json.loads((final / "config.json").read_text())
    assert saved["label_names"] == list("abc") and "test_input_size" not in saved["pretrained_cfg"]
    assert saved["pretrained_cfg"]["input_size"] == [3, 24, 24]
    files = write_oblong_pictures(tmp_path, 24)
    ours = predicted_logits(final, files)
    torch.testing.assert_close(ours, reference_logits(final, files), rtol=1e-4, atol=1e-5)
    transformers.AutoModelForImageClassification.from_pretrained(final).save_pretrained(tmp_path / "saved")
    assert torch.equal(predicted_logits(tmp_path / "saved", files), ours)


@pytest.mark.long
def test_random_weights_are_drawn_as_timm_does(tmp_path):
    config = TIMM_WIDE | {"model_args": {"layers": [1, 1, 1, 1], "channels": [16, 16, 16, 32]}}
    names = ",".join([*"abc", *(f"class {number}" for number in range(400))])
    final = resnet_run(tmp_path, config=config, loader__classes=names, trainer__lr=1e-12).run().folder / "final"
    torch.manual_seed(0)
    theirs = timm.create_model(f"local-dir:{final}")
    for (key, ours), expected in zip(load(final).named_parameters(), theirs.parameters(), strict=True):
        assert ours.std().item() == pytest.approx(expected.std().item(), rel=0.1, abs=1e-6), key
        assert ours.mean().item() == pytest.approx(expected.mean().item(), abs=1e-6 + expected.std().item() / 4), key


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [*(f"resnet{depth}" for depth in (18, 26, 34, 50, 101, 152, 200)), "wide_resnet50_2", "wide_resnet101_2"]
)
def test_each_architecture_has_timms_size(tmp_path, name):
    config = {"architecture": name, "pretrained_cfg": {}}
    with torch.device("meta"):
        tensors = list(timm.create_model(name, num_classes=3).parameters())
    assert resnet_run(tmp_path, config=config).check()["parameters"] == sum(each.numel() for each in tensors)


@pytest.mark.long
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_real_weights_name_photographs_as_timm_does(tmp_path, name):
    folder, files = hub_model(name), sorted(shared_file("images").glob("*.jpg"))
    ours, expected = predicted_logits(name, files), reference_logits(folder, files)
    assert ours.argmax(1).tolist() == expected.argmax(1).tolist()
    assert torch.allclose(ours.softmax(1), expected.softmax(1), atol=0.01)
    Image.open(files[0]).convert("RGB").resize((250, 235)).save(exact := tmp_path / "unscaled.png")
    torch.testing.assert_close(predicted_logits(name, [exact]), reference_logits(folder, [exact]), rtol=0, atol=1e-4)
