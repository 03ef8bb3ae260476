"""The peer for images: trains a ResNet with channels last, and writes JSON lines as metrics.jsonl has them.

Without --idx it is torchvision's ResNet-50 on random bytes, and runs until it is killed. With it, it is the recipe of
pipelines/fashion-mnist.pipe, with all the images in one tensor.
"""

import argparse
import gzip
import itertools
import json
import math
import time
from pathlib import Path
from typing import Any, TextIO

import torch
import torchvision
from torch.nn.functional import cross_entropy
from torchvision.models.resnet import BasicBlock, conv1x1

EPOCHS, WARMUP, LEAST_RATE = 4, 0.1, 0.1


def small_resnet() -> Any:
    """The shape of share/models/resnet-8."""
    nn = torch.nn
    layers = [nn.Conv2d(3, 32, 7, 2, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    layers.append(BasicBlock(32, 32))
    for width in (64, 128):
        shortcut = nn.Sequential(conv1x1(width // 2, width, 2), nn.BatchNorm2d(width))
        layers.append(BasicBlock(width // 2, width, 2, shortcut))
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    for weight in (each for each in model.parameters() if each.ndim == 4):
        nn.init.kaiming_normal_(weight, mode="fan_out", nonlinearity="relu")
    return model


class Trainer:
    def __init__(self, model: Any, arguments: argparse.Namespace, records: TextIO) -> None:
        self.model = model.to(arguments.device, memory_format=torch.channels_last)
        self.arguments, self.records = arguments, records
        self.mean = 255 * torch.tensor([0.485, 0.456, 0.406], device=arguments.device)
        self.deviation = 255 * torch.tensor([0.229, 0.224, 0.225], device=arguments.device)
        self.parameters = list(model.parameters())
        groups = [
            {"params": [each for each in self.parameters if each.ndim > 1], "weight_decay": 0.05},
            {"params": [each for each in self.parameters if each.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self.forward = torch.compile(self.logits) if arguments.compile else self.logits

    def logits(self, pixels: Any) -> Any:
        """Of bytes: [images, side, side, 3 or 1]."""
        return self.model(((pixels - self.mean) / self.deviation).permute(0, 3, 1, 2))

    def record(self, event: str, **fields: float) -> None:
        if self.arguments.device == "cuda":
            fields["device_bytes"] = torch.cuda.max_memory_allocated()
        print(json.dumps({"event": event, **fields, "time": time.time()}), file=self.records, flush=True)

    def step(self, number: int, rate: float, pixels: Any, labels: Any) -> None:
        size, losses = self.arguments.micro_batch or len(labels), []
        for part, answers in zip(pixels.split(size), labels.split(size), strict=True):
            with torch.autocast(self.arguments.device, torch.bfloat16, enabled=self.arguments.autocast):
                loss = cross_entropy(self.forward(part), answers, reduction="sum") / len(labels)
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.record("step", step=number, loss=torch.stack(losses).sum().item())  # waits for a GPU


def train_forever(trainer: Trainer) -> None:
    batch, side, device = trainer.arguments.batch, trainer.arguments.image_size, trainer.arguments.device
    pixels = torch.randint(256, (batch, side, side, 3), dtype=torch.uint8, device=device)
    classes = 10 if trainer.arguments.small else 1000
    for step in itertools.count(1):
        trainer.step(step, 3e-4, pixels, torch.randint(classes, (batch,), device=device))


def read_idx(folder: Path, name: str) -> tuple[Any, Any]:
    def read(kind: str, header_bytes: int) -> Any:
        content = gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)

    return read("images-idx3", 16).view(-1, 28, 28, 1), read("labels-idx1", 8).long()


def learn_clothes(trainer: Trainer, folder: Path) -> None:
    pixels, labels = read_idx(folder, "train")
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(labels)).split(trainer.arguments.batch)]
    warmup = round(WARMUP * len(batches))
    for step, rows in enumerate(batches, 1):
        decay = (1 + math.cos(math.pi * (step - warmup) / (len(batches) - warmup))) / 2
        share = step / warmup if step <= warmup else LEAST_RATE + (1 - LEAST_RATE) * decay
        trainer.step(step, 3e-3 * share, pixels[rows], labels[rows])
    pixels, labels = read_idx(folder, "t10k")
    trainer.model.eval()
    with torch.inference_mode():
        answers = torch.cat([trainer.logits(part).argmax(1) for part in pixels.split(trainer.arguments.batch)])
    trainer.record("eval", accuracy=(answers == labels).double().mean().item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--idx", type=Path, help="the folder of Fashion-MNIST")
    parser.add_argument("--small", action="store_true", help="the model of fashion-mnist.pipe")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--autocast", action="store_true", help="to bf16")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    with arguments.records.open("w") as records:
        trainer = Trainer(small_resnet() if arguments.small else torchvision.models.resnet50(), arguments, records)
        if arguments.idx:
            learn_clothes(trainer, arguments.idx)
        else:
            train_forever(trainer)


if __name__ == "__main__":
    main()
