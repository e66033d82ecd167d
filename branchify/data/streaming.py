"""Decode a stream of images in batches, ahead of the model, and carry on past those that cannot be read."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from PIL import Image
from torch import Tensor

from branchify.core.preprocessing import Preprocessing
from branchify.data.pixels.decoding import decode, reading
from branchify.data.pixels.resizing import make_resize
from branchify.data.sources import NamedImage
from branchify.data.threads import map_ahead
from branchify.errors import BranchifyError

_MOST_THREADS = 8
_LONGEST_ASPECT = 1000  # scaled until it covers the input, a longer strip would take gigabytes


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
        return map_ahead(self._read_the_rest, batches, min(os.cpu_count() or 1, _MOST_THREADS))

    def read(self, source: NamedImage) -> Decoded:
        try:
            image = decode(source.image, self.preprocessing.input_size[0], self.preprocessing.pixel_range)
            with reading(source.name):
                if self.preprocessing.crop_mode == "center" and _aspect(image) > _LONGEST_ASPECT:
                    raise ValueError(f"one side is over {_LONGEST_ASPECT} times the other")
                return Decoded(source, self._resize(image), image.size)
        except BranchifyError as error:
            return Decoded(source, error=str(error))

    def _read_the_rest(self, batch: list[NamedImage | Decoded]) -> list[Decoded]:
        return [self.read(item) if isinstance(item, NamedImage) else item for item in batch]


def _aspect(image: Image.Image) -> float:
    return max(image.size) / min(image.size)
