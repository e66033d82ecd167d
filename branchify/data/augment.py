"""Random crops, flips and mixes for a whole batch at once, each image with its own draw."""

from math import log
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from branchify.nn.preprocessing import Preprocessing

_PADDING = 1 / 8  # of each side: the usual 4 pixels at 32
_AREAS = (0.08, 1.0)
_LOG_ASPECT = log(4 / 3)


class AugmentSettings(Protocol):
    """The part of a training recipe that concerns the images."""

    @property
    def crop(self) -> str: ...
    @property
    def flip(self) -> bool: ...
    @property
    def mix(self) -> str: ...


class Augment:
    """uint8 images and class indices in; the model's input and its target out."""

    def __init__(self, recipe: AugmentSettings, preprocessing: Preprocessing, classes: int) -> None:
        self.recipe, self.preprocessing = recipe, preprocessing
        mixers = {"cutmix": v2.CutMix(num_classes=classes), "mixup": v2.MixUp(alpha=0.2, num_classes=classes)}
        chosen = [mixer for name, mixer in mixers.items() if recipe.mix in (name, "both")]
        self.mix = v2.RandomChoice(chosen) if chosen else None

    def __call__(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        crop = _padded_crop if self.recipe.crop == "padded" else _resized_crop
        pixels = crop(pixels, *self.preprocessing.input_size[1:])
        if self.recipe.flip:
            flipped = torch.rand(len(pixels), 1, 1, 1, device=pixels.device) < 0.5
            pixels = torch.where(flipped, pixels.flip(3), pixels)
        images = self.preprocessing.normalise(pixels)
        return self.mix(images, labels) if self.mix else (images, labels)


def _padded_crop(pixels: Tensor, height: int, width: int) -> Tensor:
    down, across = round(height * _PADDING), round(width * _PADDING)
    padded = F.pad(pixels, (across, across, down, down))
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    rows, columns = (torch.randint(count, (len(pixels),)) for count in windows.shape[2:4])
    return windows[torch.arange(len(pixels)), :, rows, columns]


def _resized_crop(pixels: Tensor, height: int, width: int) -> Tensor:
    batch, channels = pixels.shape[:2]
    area = torch.empty(batch, 1).uniform_(*_AREAS)
    aspect = torch.empty(batch, 1).uniform_(-_LOG_ASPECT, _LOG_ASPECT).exp()
    sides = torch.cat([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    centres = (1 - sides) * torch.empty(batch, 2).uniform_(-1, 1)
    affine = torch.cat([sides.diag_embed(), centres[..., None]], 2).to(pixels.device)
    grid = F.affine_grid(affine, [batch, channels, height, width], align_corners=False)
    return F.grid_sample(pixels.float(), grid, padding_mode="border", align_corners=False)
