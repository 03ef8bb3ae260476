"""ResNets against transformers."""

import copy
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, ResNetConfig, ResNetForImageClassification

from harness import ROOT, gradpipe, hub_model, refused, shared_file, write_json
from image_data import encoded, picture, write_tar
from resnets import BASIC, BOTTLENECK, resnet_run

CLASSES = list("abcdefg")
SIDE, IMAGES, BATCH, STEPS = 27, 21, 8, 4  # the third step is short
# Where a ReLU's input is within rounding of zero, or the pool's two greatest of each other, float32 may go the other
# way than the reference's float64, and the gradient then differs by a thousandth. SEEDS has, for each case, the first
# pictures that keep the reference this far from that; the test checks that they do.
LEAST_MARGIN = 1e-5
PREPROCESSOR = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4], "size": SIDE}
NESTEROV = {"optimizer": "sgd", "lr": 0.02, "momentum": 0.9, "nesterov": "true", "weight_decay": 0.01}
ADAMW = {"optimizer": "adamw", "lr": 1e-3, "eps": 1e-3, "weight_decay": 0.1}
CASES = {
    "basic": (BASIC, NESTEROV | {"label_smoothing": 0.1}, {}),
    "basic-halved-grey": (
        BASIC | {"downsample_in_first_stage": True, "num_channels": 1},
        ADAMW,
        {"loader__micro_batch": 5, "trainer__kernels": "sse2"},
    ),
    "wide-enough-for-winograd": (BASIC | {"embedding_size": 32, "hidden_sizes": [32, 64]}, NESTEROV, {}),
    "bottleneck": (BOTTLENECK, ADAMW, {"trainer__replicas": 2}),
    "bottleneck-early-sharded": (
        BOTTLENECK | {"downsample_in_first_stage": True, "downsample_in_bottleneck": True},
        NESTEROV,
        {"trainer__replicas": 2, "trainer__zero": 3, "trainer__recompute": "true"},
    ),
}
SEEDS = {
    "basic": 2,
    "basic-halved-grey": 0,
    "wide-enough-for-winograd": 1,
    "bottleneck": 1,
    "bottleneck-early-sharded": 1,
}


def load(folder):
    model, report = ResNetForImageClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def make_model(folder, config):
    """No two norms are alike."""
    torch.manual_seed(0)
    model = ResNetForImageClassification(ResNetConfig(**config, id2label=dict(enumerate(CLASSES))))
    for name, tensor in model.state_dict().items():
        if "normalization" in name:
            tensor += torch.rand(tensor.shape) / 2 if tensor.is_floating_point() else 5
    model.save_pretrained(folder)
    if model.config.num_channels == 3:
        write_json(folder / "preprocessor_config.json", PREPROCESSOR)
    return model.double()


def make_data(path, channels, seed):
    pictures = [picture(SIDE, SIDE, seed * IMAGES + number) for number in range(IMAGES)]
    labels = [3 * number % len(CLASSES) for number in range(IMAGES)]
    members = {}
    for number, image in enumerate(pictures):
        members |= {f"{number:02}.png": encoded(image), f"{number:02}.cls": b"%d" % labels[number]}
    write_tar(path, members)
    if channels == 1:
        pixels = (np.stack([image.convert("L") for image in pictures])[..., None] / 255 - 0.449) / 0.226
    else:
        pixels = (np.stack(pictures) / 255 - PREPROCESSOR["image_mean"]) / PREPROCESSOR["image_std"]
    return torch.tensor(pixels).permute(0, 3, 1, 2), torch.tensor(labels)


def make_optimizer(model, keys):
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": keys["weight_decay"]},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0},
    ]
    if keys["optimizer"] == "sgd":
        return torch.optim.SGD(groups, keys["lr"], keys["momentum"], nesterov=True)
    return torch.optim.AdamW(groups, keys["lr"], (0.9, 0.95), keys["eps"])


def take_step(model, pixels, labels, replicas, micro_batch, smoothing):
    """Each replica normalises its own passes, and their running statistics are then averaged by rows."""
    before, pooled, loss = copy.deepcopy(dict(model.named_buffers())), {}, 0
    for share in torch.arange(len(labels)).tensor_split(replicas):
        model.load_state_dict(before, strict=False)
        for rows in share.split(micro_batch):
            logits = model(pixels[rows]).logits
            term = torch.nn.functional.cross_entropy(logits, labels[rows], reduction="sum", label_smoothing=smoothing)
            (term / len(labels)).backward()
            loss += term.item() / len(labels)
        for name, buffer in model.named_buffers():
            pooled[name] = pooled.get(name, 0) + buffer.double() * len(share) / len(labels)
    model.load_state_dict({name: each if each.ndim else each.round() for name, each in pooled.items()}, strict=False)
    return loss


def watch_margins(model):
    """Returns a list that gets the least margin of each call to a ReLU or the pool, in training."""
    margins = []

    def watch(module, inputs):
        (x,) = inputs
        if isinstance(module, torch.nn.MaxPool2d):
            windows = torch.nn.functional.unfold(x.flatten(0, 1)[:, None], 3, padding=1, stride=2)
            first, second = windows.topk(2, dim=1).values.unbind(1)
            x = (first - second)[first > 0]
        if module.training:
            margins.append(x.abs().min().item())

    for module in model.modules():
        if isinstance(module, torch.nn.ReLU | torch.nn.MaxPool2d):
            module.register_forward_pre_hook(watch)
    return margins


def follow_steps(model, pixels, labels, keys, layout):
    """Each step's loss and gradient norm, and the least margin of all."""
    optimizer, margins, figures = make_optimizer(model.train(), keys), watch_margins(model), []
    passes = layout.get("trainer__replicas", 1), layout.get("loader__micro_batch", BATCH)
    for rows in (2 * torch.arange(IMAGES).split(BATCH))[:STEPS]:
        loss = take_step(model, pixels[rows], labels[rows], *passes, keys.get("label_smoothing", 0))
        figures.append((loss, torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()))
        optimizer.step()
        optimizer.zero_grad()
    return figures, min(margins)


def assert_same_evaluation(record, model, pixels, labels):
    with torch.no_grad():
        logits = model.eval()(pixels).logits
    assert record["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-5)
    for field, count in (("accuracy", 1), ("top5_accuracy", 5)):
        assert record[field] == pytest.approx((logits.topk(count).indices == labels[:, None]).sum().item() / IMAGES)


@pytest.mark.parametrize("name", CASES)
def test_training_follows_transformers(tmp_path, name):
    config, keys, layout = CASES[name]
    model = make_model(tmp_path / "model", config)
    first = copy.deepcopy(model.state_dict())
    data = tmp_path / "data.tar"
    pixels, labels = make_data(data, model.config.num_channels, SEEDS[name])
    valid = tmp_path / "others.tar"
    held_out = make_data(valid, model.config.num_channels, max(SEEDS.values()) + 1)
    loader = {"data": data, "valid": valid, "classes": ",".join(CLASSES), "shuffle": "false", "batch": BATCH}
    settings = {f"loader__{key}": value for key, value in (loader | {"image_size": SIDE}).items()}
    settings |= {f"trainer__{key}": value for key, value in (keys | {"schedule": "constant", "warmup": 0}).items()}
    run = resnet_run(tmp_path, run__model=tmp_path / "model", run__steps=STEPS, **settings, **layout).run()
    assert not run.records("warning")

    assert_same_evaluation(run.records("eval")[0], model, *held_out)
    figures, margin = follow_steps(model, pixels, labels, keys, layout)
    assert margin > LEAST_MARGIN
    for record, expected in zip(run.records("step"), figures, strict=True):
        assert (record["loss"], record["grad_norm"]) == pytest.approx(expected, rel=1e-4)
    assert_same_evaluation(run.records("eval")[-1], model, *held_out)

    final = load(run.folder / "final")
    assert list(final.config.id2label.values()) == CLASSES
    for key, expected in model.state_dict().items():
        ours = final.state_dict()[key]
        if expected.is_floating_point():  # off by under a thousandth of the way that it moved
            assert (ours - expected).norm() <= 1e-3 * (expected - first[key]).norm(), key
        else:
            assert (ours.dtype, ours.item()) == (torch.int64, expected.item())


def predicted_logits(model, files):
    lines = gradpipe("predict", model, *files, "--json").stdout.splitlines()
    return torch.tensor([list(json.loads(line)["logits"].values()) for line in lines])


def reference_logits(folder, files):
    images = [ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files]
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    with torch.no_grad():
        return load(folder)(**processor(images, return_tensors="pt")).logits


def test_random_weights_are_drawn_as_transformers_does_and_exported_with_a_preprocessor(tmp_path):
    config = BOTTLENECK | {"embedding_size": 32, "hidden_sizes": [128, 512]}
    names = ",".join([*"abc", *(f"class {number}" for number in range(400))])
    final = resnet_run(tmp_path, config=config, loader__classes=names, trainer__lr=1e-12).run().folder / "final"
    torch.manual_seed(0)
    theirs = ResNetForImageClassification(ResNetConfig.from_pretrained(final))
    for (key, ours), expected in zip(load(final).named_parameters(), theirs.parameters(), strict=True):
        assert ours.std().item() == pytest.approx(expected.std().item(), rel=0.1, abs=1e-6), key
        assert ours.mean().item() == pytest.approx(expected.mean().item(), abs=1e-6 + expected.std().item() / 4), key
    picture(45, 30).save(file := tmp_path / "wide.png")
    assert torch.allclose(predicted_logits(final, [file]), reference_logits(final, [file]), atol=1e-3)


@pytest.mark.parametrize("name", ["deit", "poolformer", "resnet"])
def test_an_export_of_the_first_release_gives_transformers_the_pixels_that_were_trained_on(tmp_path, name):
    run = ROOT / "tests/released/derived" / name
    gradpipe("export", run, tmp_path / "out")
    picture(45, 30).save(file := tmp_path / "wide.png")
    assert torch.allclose(predicted_logits(run, [file]), reference_logits(tmp_path / "out", [file]), atol=1e-3)


def test_each_processor_has_its_own_defaults(tmp_path):
    final = resnet_run(tmp_path, run__steps=1).run().folder / "final"
    picture(45, 38).save(file := tmp_path / "wide.png")
    for family, settings in [
        ("ConvNext", {"size": 28}),
        ("ConvNext", {"size": 28, "do_center_crop": True, "crop_size": 20, "image_std": [1, 2, 3]}),
        ("Bit", {"size": 30, "crop_size": 24, "crop_pct": 0.5}),
        ("CLIP", {"do_resize": False, "crop_size": 24}),
        ("ViT", {"size": 20, "crop_size": 10}),
        ("Beit", {"size": 20}),
        ("DeiT", {"size": 30, "crop_size": 20}),
        ("MobileNetV2", {"size": 30, "crop_size": 20}),
    ]:
        write_json(final / "preprocessor_config.json", {"image_processor_type": f"{family}ImageProcessor", **settings})
        assert torch.allclose(predicted_logits(final, [file]), reference_logits(final, [file]), atol=1e-3), family
    for settings, key in [
        ({"image_processor_type": "EfficientNetImageProcessor"}, "image_processor_type"),
        ({"image_processor_type": "BitImageProcessor", "do_center_crop": False}, "do_center_crop"),
        ({"do_pad": True}, "do_pad"),
        ({"do_resize": False}, "do_resize"),
    ]:
        write_json(final / "preprocessor_config.json", settings)
        refused("predict", final, file, naming=["preprocessor_config.json", key])


@pytest.mark.long
def test_resnet_50_names_photographs_as_transformers_does():
    folder = hub_model("microsoft/resnet-50")
    files = sorted(shared_file("images").glob("*.jpg"))
    assert len(files) == 6
    ours, expected = predicted_logits("microsoft/resnet-50", files), reference_logits(folder, files)
    assert ours.topk(5).indices.tolist() == expected.topk(5).indices.tolist()
    assert torch.allclose(ours.softmax(1), expected.softmax(1), atol=0.01)
