"""Captures a training step of a small transformer and of a small ResNet, as one workload.

Usage: python -m benchmarks.captured_models shapes.csv
"""

from pathlib import Path

import torch
import typer
from torch import Tensor, nn

import cktune


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = (
            nn.Conv2d(inputs, outputs, 1, stride, bias=False) if stride > 1 else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        Residual(64, 64),
        Residual(64, 128),
        Residual(128, 128),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(128, 1000),
    ).to(memory_format=torch.channels_last)


def transformer() -> nn.Module:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True), 4)


def main(output: Path, device: str = "cuda") -> None:
    with torch.device(device):
        images = torch.randn(32, 3, 224, 224).to(memory_format=torch.channels_last)
        steps = (resnet(), images), (transformer(), torch.randn(8, 256, 512))
    with cktune.capture() as workload:
        for model, x in steps:
            model.half()(x.half()).sum().backward()
    workload.save(output)


if __name__ == "__main__":
    typer.run(main)
