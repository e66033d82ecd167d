"""Prepare images for a model: one at a time, or as a stream that carries on past unreadable ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from PIL import Image
from torch import Tensor

from branchify.core.preprocessing import Preprocessing
from branchify.data.pixels.decoding import decode, reading
from branchify.data.pixels.resizing import make_resize
from branchify.data.sources import NamedImage
from branchify.data.threads import map_ahead, usual_threads
from branchify.errors import BranchifyError

# Scaled until it covers the input, a longer strip would take gigabytes, and the crop would keep next to none.
_LONGEST_STRIP = 100  # in crops


@dataclass(frozen=True)
class Decoded:
    source: NamedImage
    pixels: Tensor | None = None  # (C, H, W) bytes, at the model's input size
    size: tuple[int, int] = (0, 0)  # the upright image's own width and height
    error: str | None = None


class ImageReader:
    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing, self._resize = preprocessing, make_resize(preprocessing)

    def batches(self, sources: Iterable[NamedImage], batch_size: int) -> Iterator[list[Decoded]]:
        # A PIL image is read at once, since its owner may close it, or move it to another frame.
        items = (self.read(each) if isinstance(each.image, Image.Image) else each for each in sources)
        batches = iter(lambda: list(islice(items, batch_size)), [])
        return map_ahead(self._read_the_rest, batches, usual_threads())

    def read(self, source: NamedImage) -> Decoded:
        try:
            return Decoded(source, *self.prepare(source.image, source.name))
        except BranchifyError as error:
            return Decoded(source, error=str(error))

    def prepare(self, source: Path | Image.Image, name: object) -> tuple[Tensor, tuple[int, int]]:
        """The one way from an image to a model's bytes. It gives the image's own width and height too."""
        channels, height, width = self.preprocessing.input_size
        image = decode(source, channels, self.preprocessing.pixel_range)
        shorter, longer = sorted((image.width / width, image.height / height))
        is_lost = {"center": longer > _LONGEST_STRIP * shorter, "border": longer >= 2 * min(image.size)}
        if is_lost.get(self.preprocessing.crop_mode):
            raise BranchifyError(
                f"{name} is a strip of {image.width:,} x {image.height:,} pixels, of which the model would "
                "see next to nothing. Cut it into pieces, or train with crop_mode='squash'."
            )
        with reading(name):
            return self._resize(image), image.size

    def _read_the_rest(self, batch: list[NamedImage | Decoded]) -> list[Decoded]:
        return [self.read(item) if isinstance(item, NamedImage) else item for item in batch]
