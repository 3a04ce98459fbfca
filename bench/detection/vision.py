"""Image classifiers, which learn the direction of noisy stripes."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from detection.loop import Batch, Job, accuracy_above, warmup_cosine
from detection.transformer import WIDTH, Transformer

CLASSES = 6
SIDE = 8
PATCH = 4


def stripes(count: int = 16) -> Batch:
    labels = torch.randint(CLASSES, (count,))
    angles = (labels * math.pi / CLASSES).view(-1, 1, 1, 1)
    pixels = torch.arange(SIDE)
    across = angles.cos() * pixels + angles.sin() * pixels[:, None]
    waves = (1.5 * across + 2 * math.pi * torch.rand(count, 1, 1, 1)).sin()
    return waves + 0.7 * torch.randn(count, 3, SIDE, SIDE), labels


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _convolution(channels, channels)
        self.relu = nn.ReLU(inplace=True)
        self.second = _convolution(channels, channels)
        nn.init.zeros_(self.second[1].weight)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x + self.second(self.relu(self.first(x))))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = _convolution(3, 12, stride=2)
        self.relu = nn.ReLU()
        self.blocks = nn.Sequential(Residual(12), Residual(12))
        self.head = nn.Linear(12, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.relu(self.stem(images))).mean((2, 3)))


def resnet() -> Job:
    model = ResNet()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    check = accuracy_above(0.8, model, lambda: stripes(200))
    job = Job(model, optimizer, stripes, functional.cross_entropy, 200, check, zero_grad="before")
    job.schedule = lambda step: 0.1 ** (step // 80)
    return job


class Patches(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.projection = nn.Linear(3 * PATCH**2, WIDTH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn((SIDE // PATCH) ** 2 + 1, WIDTH))

    def forward(self, images: Tensor) -> Tensor:
        patches = self.projection(functional.unfold(images, PATCH, stride=PATCH).transpose(1, 2))
        return (
            torch.cat([self.class_token.expand(len(images), -1, -1), patches], 1) + self.positions
        )


class VisionTransformer(Transformer):
    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(images))[:, 0]))


def vit() -> Job:
    model = VisionTransformer(Patches(), 2, CLASSES, is_causal=False)
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, weight_decay=0.05)
    check = accuracy_above(0.7, model, lambda: stripes(200))
    job = Job(model, optimizer, stripes, nn.CrossEntropyLoss(label_smoothing=0.1), 200, check)
    job.schedule = warmup_cosine(10, job.steps)
    job.autocast = torch.float16
    job.scaler = torch.amp.GradScaler("cpu", growth_interval=25)
    return job
