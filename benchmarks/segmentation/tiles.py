"""Tiles of the MNI152 brain template (Fonov et al., 2009), which nilearn installs with its tissue maps.

It is one averaged brain, and neighbouring slices are nearly alike. So the splits are regions with gaps
between them, and since the template is symmetric only one half is used.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

CLASSES = ("other", "grey matter", "white matter")
TILE = 32  # pixels of 1 mm
# Coronal slices, from the back of the head to the front.
SLICES = {"train": range(32, 104, 3), "val": range(112, 124, 2), "test": range(132, 200, 2)}
LEAST_TISSUE = 0.5
# An average of 152 scans is so clean that a threshold segments it. These make a tile more like one scan's.
NOISE = 0.05  # of white matter's brightness
GAINS = (0.8, 1.2)


@cache
def _volumes() -> tuple[Tensor, Tensor]:
    """The scan, with white matter at 1, and each voxel's likeliest class: (slices, height, width)."""
    from nilearn import datasets

    loaders = (
        datasets.load_mni152_template,
        datasets.load_mni152_gm_template,
        datasets.load_mni152_wm_template,
    )
    volumes = (torch.from_numpy(load(resolution=1).get_fdata(dtype=np.float32)) for load in loaders)
    scan, grey, white = (volume[: len(volume) // 2].permute(1, 2, 0).flip(1) for volume in volumes)
    classes = torch.stack([1 - grey - white, grey, white], -1).argmax(-1)
    return scan / scan[classes == 2].mean(), classes


@cache
def load(split: str) -> tuple[Tensor, Tensor]:
    """Images (B, 1, TILE, TILE) and masks (B, TILE, TILE). They are the same on every call."""

    def cut(volume: Tensor) -> Tensor:
        return volume[list(SLICES[split])].unfold(1, TILE, TILE).unfold(2, TILE, TILE).flatten(0, 2)

    images, masks = map(cut, _volumes())
    kept = (masks > 0).float().mean((1, 2)) >= LEAST_TISSUE
    images, masks = images[kept].unsqueeze(1), masks[kept]
    random = torch.Generator().manual_seed(SLICES[split].start)
    gains = torch.empty(len(images), 1, 1, 1).uniform_(*GAINS, generator=random)
    return images * gains + NOISE * torch.randn(images.shape, generator=random), masks
