"""Augmentation against torchvision's, and framing against transformers' image processor."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from transformers import ConvNextImageProcessorPil

from image_data import ImageRun, encoded, picture, write_files, write_tar

DRAWS = 2000
# Two samples of this size from one distribution differ by more once in ten thousand times (Kolmogorov and Smirnov).
GREATEST_GAP = 2.23 * (2 / DRAWS) ** 0.5


def ramps(width, height):
    """Red tells a pixel's column, and green its row."""
    x, y = np.meshgrid(np.linspace(8, 255, width), np.linspace(8, 255, height))
    return Image.fromarray(np.stack([x, y, np.full_like(x, 255)], -1).round().astype(np.uint8))


def both_sides(tmp_path, image, size, augment, transform):
    content = encoded(image)
    tar = write_tar(tmp_path / "copies.tar", {f"{'ab'[i % 2]}/{i}.png": content for i in range(DRAWS)})
    ours = [row["pixels"] for row in ImageRun(tmp_path, tar, image_size=size, augment=augment).rows()]
    torch.manual_seed(0)
    flip = transforms.RandomHorizontalFlip()
    return np.array(ours, float), np.array([np.array(flip(transform(image))) for _ in range(DRAWS)], float)


def gap(first, second):
    points = np.concatenate([first, second])
    return (
        np.abs(np.subtract(*(np.searchsorted(np.sort(each), points, "right") for each in (first, second)))).max()
        / DRAWS
    )


def crop_figures(pixels):
    left, right, top, bottom = pixels[:, 0, 0, 0], pixels[:, 0, -1, 0], pixels[:, 0, 0, 1], pixels[:, -1, 0, 1]
    width, height = right - left, bottom - top  # a flip makes the first negative
    return left, right, top, bottom, width, height, abs(width) * height, abs(width) / height


@pytest.mark.parametrize("shape", [(100, 75), (30, 200)])  # the narrow one often falls back to the centre
def test_random_resized_crops_are_distributed_as_torchvisions(tmp_path, shape):
    ours, theirs = both_sides(tmp_path, ramps(*shape), 16, "imagenet", transforms.RandomResizedCrop(16))
    gaps = [gap(*pair) for pair in zip(crop_figures(ours), crop_figures(theirs), strict=True)]
    assert max(gaps) < GREATEST_GAP, gaps


def test_padded_crops_are_torchvisions_and_equally_likely(tmp_path):
    ours, theirs = both_sides(tmp_path, ramps(28, 28), 28, "crop_flip", transforms.RandomCrop(28, padding=4))
    outcomes = {content: number for number, content in enumerate(sorted({each.tobytes() for each in theirs}))}
    assert len(outcomes) == 9 * 9 * 2 and {each.tobytes() for each in ours} == outcomes.keys()
    assert gap(*([outcomes[each.tobytes()] for each in side] for side in (ours, theirs))) < GREATEST_GAP


def test_framing_is_that_of_a_resnets_image_processor(tmp_path):
    processor = ConvNextImageProcessorPil(size={"shortest_edge": 224}, do_rescale=False, do_normalize=False)
    shapes = [(500, 375), (333, 500), (120, 97)]
    files = {f"{number}/a.jpg": encoded(picture(*shape), "JPEG") for number, shape in enumerate(shapes)}
    processor.save_pretrained(tmp_path)
    model = {"preprocessor": json.loads((tmp_path / "preprocessor_config.json").read_text())}
    rows = ImageRun(tmp_path, write_files(tmp_path / "data", files), model, image_size=None).rows()
    assert len(rows) == len(shapes)
    for row in rows:
        expected = processor(Image.open(row["file"]))["pixel_values"][0].transpose(1, 2, 0)
        assert np.abs(row["pixels"].astype(int) - expected).max() <= 2
