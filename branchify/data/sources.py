"""Any mix of folders, image files, lists of file names and PIL images, as one stream of images."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from PIL import Image

from branchify._utils.checks import check_path
from branchify.data.folders import images_in
from branchify.data.label_files.image_lists import listed_images
from branchify.data.layouts.mask_folders import mask_folders_in
from branchify.errors import BranchifyError

Input = str | os.PathLike[str] | Image.Image
_LIST_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class NamedImage:
    name: str  # as the user would write it
    image: Path | Image.Image
    short_name: str  # a relative path, after which files about this image can be named


class _Folder:
    """Walked anew on each pass, so that a million names are never held at once."""

    def __init__(self, path: Path, is_only_input: bool) -> None:
        self.path = path
        self.prefix = "" if is_only_input else path.resolve().name

    def __iter__(self) -> Iterator[NamedImage]:
        masks, depth = tuple(folder.parts for folder in mask_folders_in(self.path)), len(self.path.parts)
        for file in images_in(self.path, keep_unlistable=True):
            if not any(file.parts[: len(parts)] == parts for parts in masks):
                yield NamedImage(str(file), file, "/".join((self.prefix, *file.parts[depth:])).lstrip("/"))


class Sources:
    """Paths are checked at once. Those from a generator are checked as they come."""

    def __init__(self, inputs: Sequence[Input | Iterable[Input]]) -> None:
        self.lists: list[Path] = []
        self._is_one_input = len(inputs) == 1 and isinstance(inputs[0], str | os.PathLike)
        self._numbers = count()
        self._can_be_counted = True
        self._groups = [self._open(given) for given in inputs]
        if self._can_be_counted and not any(self):
            named = " or ".join(str(given) for given in inputs[:3] if isinstance(given, str | os.PathLike))
            raise no_images(named)

    def __iter__(self) -> Iterator[NamedImage]:
        for group in self._groups:
            yield from group

    def total(self) -> int | None:
        return sum(1 for _ in self) if self._can_be_counted else None

    def _open(self, given: object) -> Iterable[NamedImage]:
        if isinstance(given, Image.Image):
            number, file = next(self._numbers), os.fsdecode(getattr(given, "filename", ""))
            return [NamedImage(file or f"image {number}", given, Path(file).name or f"image-{number}")]
        if isinstance(given, str | os.PathLike):
            return self._open_path(given)
        if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping) or _holds_pixels(given):
            raise BranchifyError(
                f"Expected folders, files or PIL images; got {type(given).__name__}. "
                "Use PIL.Image.fromarray for an array, and PIL.Image.open for an open file."
            )
        if isinstance(given, Sized):
            return _Joined([self._open(each) for each in given])
        self._can_be_counted = False
        return (source for each in given for source in self._open(each))

    def _open_path(self, given: str | os.PathLike[str]) -> Iterable[NamedImage]:
        path = check_path(given)
        if given == "" or not os.path.lexists(path):
            raise BranchifyError(f"{str(given)!r} does not exist. Give a folder, an image or a CSV file.")
        if path.is_dir():
            folder = _Folder(path, self._is_one_input)
            if not self._is_one_input and not any(folder):
                warnings.warn(f"{path} has no images.", stacklevel=2)
            return folder
        if path.suffix.lower() not in _LIST_SUFFIXES:
            return [NamedImage(str(path), path, path.name)]
        self.lists.append(path)
        return [NamedImage(cell, file, _below(path, file)) for cell, file in listed_images(path)]


@dataclass(frozen=True)
class _Joined:
    groups: list[Iterable[NamedImage]]

    def __iter__(self) -> Iterator[NamedImage]:
        for group in self.groups:
            yield from group


def no_images(where: str = "") -> BranchifyError:
    place = f" in {where}" if where else ""
    return BranchifyError(f"There are no images{place}. Give folders that hold some, images or a CSV file.")


def _holds_pixels(given: object) -> bool:
    """An array, a tensor or an open file. An array of file names has one axis."""
    return getattr(given, "ndim", 1) != 1 or hasattr(given, "readinto")


def _below(listing: Path, file: Path) -> str:
    """The path from the list's folder, or the bare name of a file elsewhere."""
    home = Path(os.path.abspath(listing)).parent  # noqa: PTH100
    is_below = file.is_relative_to(home) and ".." not in file.parts
    return file.relative_to(home).as_posix() if is_below else file.name
