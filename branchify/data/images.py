"""Decode images to batches of bytes at one size: once if they fit in memory, else on every pass."""

import multiprocessing
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from math import ceil, prod
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from branchify.core.batches import Batch
from branchify.core.preprocessing import Preprocessing
from branchify.data.samples import Sample
from branchify.data.streaming import ImageReader
from branchify.data.targets import MaskTargets, targets_of
from branchify.data.threads import map_ahead, usual_threads
from branchify.errors import BranchifyError

MEMORY_LIMIT = 2**31  # bytes for one split
_FILES_FOR_A_WORKER = 4096  # fewer are decoded before a process could start
_CHUNK = 256


class _Decoder(Dataset[Tensor | BranchifyError]):
    """A sample's mask, if it has one, comes as one more channel."""

    def __init__(
        self, samples: Sequence[Sample], preprocessing: Preprocessing, masks: MaskTargets | None
    ) -> None:
        self.samples, self.reader, self.masks = samples, ImageReader(preprocessing), masks

    def __getitem__(self, indices: list[int]) -> Tensor | BranchifyError:
        try:
            return torch.stack([self._planes(self.samples[index]) for index in indices]).contiguous()
        except BranchifyError as error:
            return error  # raised in a worker, its message would gain a traceback

    def _planes(self, sample: Sample) -> Tensor:
        if isinstance(sample.image, Path):
            pixels, _ = self.reader.prepare(sample.image, sample.image)
        else:
            pixels, _ = self.reader.prepare(Image.fromarray(sample.image), sample.name)
        return torch.cat([pixels, self.masks.read(sample.mask)]) if self.masks and sample.mask else pixels


class Images:
    """One split. With `reused`, it is kept in memory if it fits.

    `workers` decode beside the caller. By default, there are as many as the files and the cores warrant.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        classes: Sequence[str],
        preprocessing: Preprocessing,
        reused: bool,
        workers: int | None = None,
    ) -> None:
        self.preprocessing = preprocessing
        files = sum(isinstance(sample.image, Path) for sample in samples)
        self._workers = min(files // _FILES_FOR_A_WORKER, usual_threads()) if workers is None else workers
        first_mask = samples[0].mask if samples else None
        self._masks = MaskTargets(first_mask, classes, preprocessing) if first_mask else None
        self._decoder = _Decoder(samples, preprocessing, self._masks)
        if self._masks is None:
            self.labels = targets_of(samples, classes)
        self._planes: Tensor | None = None
        channels, *sides = preprocessing.input_size
        if reused and len(samples) * (channels + bool(self._masks)) * prod(sides) <= MEMORY_LIMIT:
            self._planes = torch.cat(list(self._decode(torch.arange(len(samples)).split(_CHUNK))))

    def __len__(self) -> int:
        return len(self._decoder.samples)

    @cached_property
    def labels(self) -> Tensor:
        """Every target. Masks take much memory, so they are gathered only when asked for."""
        return torch.cat([masks for _, masks in self.batches(torch.arange(len(self)).split(_CHUNK))])

    def batches(self, indices: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """uint8 images and their targets, for each tensor of indices.

        Targets are classes (B,), tags or numbers (B, classes), or masks (B, H, W). For a model with one
        output, masks are (B, 1, H, W).
        """
        decoded = self._decode(indices) if self._planes is None else (self._planes[each] for each in indices)
        for planes, batch in zip(decoded, indices, strict=True):
            if self._masks is None:
                yield planes, self.labels[batch]
            else:
                yield planes[:, :-1], self._masks.for_the_loss(planes[:, -1:])

    def normalised(
        self, batch_size: int, device: torch.device | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The model's inputs and their targets, in the order of the samples."""
        for pixels, targets in self.batches(torch.arange(len(self)).split(batch_size)):
            yield self.preprocessing.normalise(pixels.to(device)), targets.to(device)

    def _decode(self, indices: Sequence[Tensor]) -> Iterator[Tensor]:
        batches = [batch.tolist() for batch in indices]
        decoded: Iterable[Tensor | BranchifyError]
        if self._workers and _processes_are_forked():
            # With a generator of its own, or it would draw from the one that augmentation uses.
            decoded = DataLoader(
                self._decoder, None, sampler=batches, num_workers=self._workers, generator=torch.Generator()
            )
        else:
            decoded = map_ahead(self._decoder.__getitem__, batches, self._workers)
        for batch in decoded:
            if isinstance(batch, BranchifyError):
                raise batch
            yield batch


class ImageBatches:
    """Images that are decoded once, and read many times. Without `classes` they have no labels."""

    def __init__(
        self,
        samples: Sequence[Sample],
        classes: Sequence[str] | None,
        preprocessing: Preprocessing,
        size: int,
    ) -> None:
        self.size, self.has_labels = size, classes is not None
        names = [samples[0].class_name] if classes is None else classes
        self._images = Images(samples, names, preprocessing, reused=True)

    def __iter__(self) -> Iterator[Batch]:
        for inputs, labels in self._images.normalised(self.size):
            yield Batch(inputs.contiguous(), labels if self.has_labels else None)

    def inputs(self, most: int | None = None) -> Iterator[Tensor]:
        count = None if most is None else ceil(most / self.size)
        return (batch.inputs for batch in islice(self, count))


def _processes_are_forked() -> bool:
    """A process that is spawned instead runs the user's script again, and hangs one without a main guard."""
    default, *_ = multiprocessing.get_all_start_methods()
    return (multiprocessing.get_start_method(allow_none=True) or default) == "fork"
