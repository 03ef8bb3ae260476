"""Holding a vision model's run and its export to PyTorch."""

import json

import numpy as np
import pytest
import torch
import transformers

from cases import TOLERANCE
from family_case import PLAIN_SGD
from family_reference import KEEPING_GRADIENTS, kept_gradients
from harness import gradpipe
from image_data import encoded, picture, write_tar
from resnets import resnet_run

CLASSES = list("abcdefg")


def write_pictures(path, side, count, seed=0):
    """Returns the pictures and their labels."""
    pictures = [picture(side, side, seed * count + number) for number in range(count)]
    labels = [3 * number % len(CLASSES) for number in range(count)]
    members = {}
    for number, image in enumerate(pictures):
        members |= {f"{number:03}.png": encoded(image), f"{number:03}.cls": b"%d" % labels[number]}
    write_tar(path, members)
    return pictures, torch.tensor(labels)


def run_in_order(base, steps, batch, **settings):
    """Plain SGD from base/model on base/data.tar, which keeps each step's gradient."""
    usual = {
        "run__model": base / "model",
        "run__steps": steps,
        "loader__data": base / "data.tar",
        "loader__classes": ",".join(CLASSES),
        "loader__shuffle": "false",
        "loader__batch": batch,
        "loader__image_size": None,
        **{f"trainer__{key}": value for key, value in PLAIN_SGD.items()},
    }
    return resnet_run(base, **usual | KEEPING_GRADIENTS | settings).run()


def assert_same_step(run, record, loss, expected):
    """A gradient that is zero but for rounding, such as that of a bias on the keys, is held to a millionth of all."""
    ours, whole = kept_gradients(run, record["step"]), torch.nn.utils.get_total_norm(expected.values()).item()
    assert (record["loss"], record["grad_norm"]) == pytest.approx((loss, whole), rel=TOLERANCE)
    assert set(ours) == set(expected)
    for name, wanted in expected.items():
        allowed = TOLERANCE * wanted.norm() if wanted.norm() > 1e-6 * whole else 1e-6 * whole
        assert (ours[name] - wanted).norm() <= allowed, (record["step"], name)


def predictions(model, files):
    return [json.loads(line) for line in gradpipe("predict", model, *files, "--json").stdout.splitlines()]


def predicted_logits(model, files):
    return torch.tensor([list(each["logits"].values()) for each in predictions(model, files)])


def write_oblong_pictures(folder, side):
    """Their short side needs no resizing to `side`, and their margins leave each remainder of four."""
    sizes = [(side + 3, side), (side, side + 5), (side + 6, side), (side, side + 7)]
    for number, size in enumerate(sizes):
        picture(*size, number).save(folder / f"oblong{number}.png")
    return sorted(folder.glob("oblong*.png"))


def assert_pipeline_agrees(folder, files, tolerance):
    classify = transformers.pipeline("image-classification", str(folder), device="cpu")
    theirs = classify([str(file) for file in files], top_k=len(CLASSES), batch_size=len(files))
    for ours, ranked in zip(predictions(folder, files), theirs, strict=True):
        assert ours["probabilities"] == pytest.approx({each["label"]: each["score"] for each in ranked}, abs=tolerance)
        assert np.ptp(list(ours["probabilities"].values())) > 10 * tolerance
