"""Write masks and their uncertainty as PNG files, laid out as `train` reads masks."""

import os
from itertools import chain, count
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from branchify._utils.atomic import write_atomically
from branchify.data.folders import PREDICTED_MARK, name_key
from branchify.data.masks import NAMES_FILE, are_shades
from branchify.errors import BranchifyError
from branchify.files.results import drafting_result, require_replaceable, write_result
from branchify.report.pictures import palette
from branchify.workflows.predict.masks import Masks

_KINDS = ("masks", "uncertainty")
_LONGEST_STEM = 240  # bytes, which leave room for a number and the suffix


class MaskFiles:
    """Making one refuses a folder that holds masks which predict did not write, or which were corrected."""

    def __init__(self, folder: Path, masks: Masks, overwrite: bool) -> None:
        self.folder = folder
        self._palette = None if are_shades(masks.values) else palette()
        self._taken: set[str] = set()
        earlier = (file for kind in _KINDS for file in sorted((folder / kind).rglob("[!.]*")))
        for file in () if overwrite else chain(earlier, [folder / NAMES_FILE]):
            require_replaceable(file)
        for kind in _KINDS:
            _make_folder(folder / kind)
            write_atomically(folder / kind / PREDICTED_MARK, b"")  # so that they are not read as images
        if not all(name.isdigit() for name in masks.names[1:]):
            names = "".join(f"{name}\n" for name in masks.names)
            write_result(folder / NAMES_FILE, names.encode(errors="replace"))

    def write(self, short_name: str, mask: NDArray[np.uint8], uncertainty: NDArray[np.float32]) -> list[Path]:
        """The paths of both files."""
        name = self._unused_name(PurePosixPath(short_name))
        pictures = Image.fromarray(mask), Image.fromarray((uncertainty * 255).round().astype(np.uint8))
        if self._palette:
            pictures[0].putpalette(self._palette)
        paths = [self.folder / kind / name for kind in _KINDS]
        for picture, path in zip(pictures, paths, strict=True):
            _make_folder(path.parent)
            with drafting_result(path) as file:
                picture.save(file, "PNG")
        return paths

    def _unused_name(self, image: PurePosixPath) -> str:
        """a.jpg and a.png, or two files called a.jpg, must not share a mask."""
        stem = image.with_name(os.fsencode(image.stem)[:_LONGEST_STEM].decode(errors="ignore") or "image")
        names = chain([f"{stem}.png"], (f"{stem}-{number}.png" for number in count(2)))
        name = next(name for name in names if name_key(name) not in self._taken)
        self._taken.add(name_key(name))
        return name


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BranchifyError(f"Cannot make {folder}: {error.strerror}. Choose another place.") from error
