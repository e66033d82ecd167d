"""One image, and what is known about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from branchify.data.folders import name_key
from branchify.data.pixels.decoding import upright_size


@dataclass(frozen=True)
class Mask:
    path: Path
    legend: Mapping[int, str]  # the class of each pixel value; other values are unlabelled
    values: frozenset[int] = frozenset()  # those that this mask holds


@dataclass(frozen=True)
class Sample:
    """It is labelled by one of `class_name`, `tags`, `numbers` and `mask`."""

    name: str  # a path from the data's folder, or a position in a built-in set
    class_name: str
    image: Path | NDArray[Any]
    tags: tuple[str, ...] | None = None
    numbers: Mapping[str, float] | None = None
    mask: Mask | None = None
    group: str | None = None  # such as the patient

    def size(self) -> tuple[int, int]:
        """Width and height, without decoding the pixels."""
        if isinstance(self.image, Path):
            return upright_size(self.image)
        return self.image.shape[1], self.image.shape[0]

    def taught(self) -> tuple[str, ...]:
        """The class or tags that a model can learn from this image."""
        return (self.class_name,) if self.class_name else self.tags or ()

    def classes_shown(self) -> tuple[str, ...]:
        """Those that it teaches as a whole, or those of its mask's pixels."""
        if self.mask is None:
            return self.taught()
        return tuple(self.mask.legend[value] for value in self.mask.values if value in self.mask.legend)

    def identity(self) -> str:
        return f"{name_key(self.name)}:{_bytes_in(self.image)}"

    def identity_with_labels(self) -> str:
        """For data whose labels can change while the images' names stay."""
        labels = sorted(map(name_key, self.taught())), sorted((self.numbers or {}).values())
        return f"{self.identity()}:{labels}:{self.group}:{_bytes_in(self.mask and self.mask.path)}"


def _bytes_in(file: object) -> int:
    return file.stat().st_size if isinstance(file, Path) and file.exists() else 0
