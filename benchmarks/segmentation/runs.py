"""Train the U-Nets. A finished run is kept, and not repeated."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import branchify
from benchmarks.segmentation import tiles

STEPS = 500
BATCH = 12
WEIGHT_DECAY = 0.01
INPUT_SIZE = (1, tiles.TILE, tiles.TILE)
# The weight of distillation. The plain network has no branches to distil.
ALPHAS = {"plain": None, "branched": 1.0, "branched, no distillation": 0.0}


def two_convs(inputs: int, outputs: int) -> nn.Sequential:
    def conv(channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*conv(inputs), *conv(outputs))


class UNet(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.down1 = two_convs(1, width)
        self.down2 = nn.Sequential(nn.MaxPool2d(2), two_convs(width, 2 * width))
        self.down3 = nn.Sequential(nn.MaxPool2d(2), two_convs(2 * width, 4 * width))
        self.up2 = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2)
        self.merge2 = two_convs(4 * width, 2 * width)
        self.up1 = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.merge1 = two_convs(2 * width, width)
        self.head = nn.Conv2d(width, len(tiles.CLASSES), 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.down1(x)
        middle = self.down2(fine)
        middle = self.merge2(torch.cat([self.up2(self.down3(middle)), middle], 1))
        return self.head(self.merge1(torch.cat([self.up1(middle), fine], 1)))


def _batch(random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Turned and mirrored at random."""
    images, masks = tiles.load("train")
    chosen = torch.randperm(len(images), generator=random)[:BATCH]
    turns, mirrored = (int(torch.randint(count, (), generator=random)) for count in (4, 2))
    images, masks = (part[chosen].rot90(turns, (-2, -1)) for part in (images, masks))
    return (images.flip(-1), masks.flip(-1)) if mirrored else (images, masks)


@dataclass(frozen=True)
class Run:
    work: Path
    arm: str
    lr: float
    seed: int = 0

    def build(self) -> nn.Module:
        torch.manual_seed(self.seed)
        model = UNet()
        return model if self.arm == "plain" else branchify.transform(model, input_size=INPUT_SIZE)

    def members(self, model: nn.Module, images: Tensor) -> Tensor:
        return model(images)[None] if self.arm == "plain" else model(images, members=True)

    def train(self) -> nn.Module:
        model = self.build().to(memory_format=torch.channels_last)
        criterion = branchify.SelfDistillationLoss(alpha=ALPHAS[self.arm] or 0)
        optimizer = torch.optim.AdamW(model.parameters(), self.lr, weight_decay=WEIGHT_DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, STEPS, pct_start=0.1)
        random = torch.Generator().manual_seed(self.seed)
        for _ in range(STEPS):
            images, masks = _batch(random)
            optimizer.zero_grad()
            criterion(self.members(model, images).contiguous(), masks).backward()
            optimizer.step()
            schedule.step()
        return model.eval()

    def logits(self, split: str) -> Tensor:
        """Each member's, (N, B, classes, height, width)."""
        file = self.work / f"{self.arm}-lr{self.lr}-seed{self.seed}.safetensors"
        if not file.exists():
            model = self.train()
            with torch.no_grad():
                outputs = {name: self.members(model, tiles.load(name)[0]) for name in tiles.SLICES}
            self.work.mkdir(parents=True, exist_ok=True)
            save_file({name: output.contiguous() for name, output in outputs.items()}, file)
        return load_file(file)[split]
