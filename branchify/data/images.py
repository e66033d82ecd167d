"""Decode images to batches of bytes at one size: once if they fit in memory, else on every pass."""

import os
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from timm.data import create_transform
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from branchify.data.datasets import Sample
from branchify.errors import BranchifyError, summarise
from branchify.nn.preprocessing import Preprocessing

MEMORY_LIMIT = 2**31  # bytes for one split
_MOST_WORKERS = 8
_FILES_FOR_A_WORKER = 4096  # fewer are decoded before a process could start
_CHUNK = 256


def open_image(sample: Sample, channels: int) -> Image.Image:
    mode = "L" if channels == 1 else "RGB"
    if not isinstance(sample.image, Path):
        return Image.fromarray(sample.image).convert(mode)
    try:
        with Image.open(sample.image) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no standard range; save it with 8 or 16 bits")
        if image.mode.startswith("I;16"):
            # Pillow would clip the values at 255.
            image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
        if image.has_transparency_data:
            # On grey, so that neither black nor white strokes vanish.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "grey"), image.convert("RGBA"))
        return image.convert(mode)
    except Exception as error:
        raise BranchifyError(
            f"Cannot read the image {sample.image} ({summarise(error)}). Replace or remove it."
        ) from error


class _Decoder(Dataset[Tensor | BranchifyError]):
    def __init__(self, samples: Sequence[Sample], preprocessing: Preprocessing) -> None:
        self.samples, self.channels = samples, preprocessing.input_size[0]
        self.resize = create_transform(**preprocessing.timm_arguments(), use_prefetcher=True)

    def __getitem__(self, indices: list[int]) -> Tensor | BranchifyError:
        try:
            arrays = [self.resize(open_image(self.samples[index], self.channels)) for index in indices]
        except BranchifyError as error:
            return error  # raised in a worker, its message would gain a traceback
        return torch.from_numpy(np.stack(arrays)).contiguous()


class Images:
    """One split. With `reused`, it is kept in memory if it fits."""

    def __init__(
        self, samples: Sequence[Sample], classes: Sequence[str], preprocessing: Preprocessing, reused: bool
    ) -> None:
        index_of = {name: index for index, name in enumerate(classes)}
        self.labels = torch.tensor([index_of[sample.class_name] for sample in samples])
        self._decoder = _Decoder(samples, preprocessing)
        self._pixels: Tensor | None = None
        if reused and len(samples) * prod(preprocessing.input_size) <= MEMORY_LIMIT:
            self._pixels = torch.cat(list(self._decode(torch.arange(len(samples)).split(_CHUNK))))

    def __len__(self) -> int:
        return len(self.labels)

    def batches(self, indices: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """uint8 images and their labels, for each tensor of indices."""
        pixels = self._decode(indices) if self._pixels is None else (self._pixels[batch] for batch in indices)
        return zip(pixels, (self.labels[batch] for batch in indices), strict=True)

    def _decode(self, indices: Sequence[Tensor]) -> Iterator[Tensor]:
        files = sum(isinstance(sample.image, Path) for sample in self._decoder.samples)
        loader = DataLoader(
            self._decoder,
            batch_size=None,
            sampler=[batch.tolist() for batch in indices],
            num_workers=min(files // _FILES_FOR_A_WORKER, os.cpu_count() or 1, _MOST_WORKERS),
            generator=torch.Generator(),  # or it would draw from the one that augmentation uses
        )
        for batch in loader:
            if isinstance(batch, BranchifyError):
                raise batch
            yield batch
