"""Write masks and their uncertainty as PNG files, laid out as `train` reads masks."""

import colorsys
import io
from itertools import chain, count
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from branchify._utils.atomic import write_atomically
from branchify.data.folders import PREDICTED_MARK, name_key
from branchify.data.masks import NAMES_FILE, are_shades
from branchify.errors import BranchifyError
from branchify.workflows.predict.masks import Masks

_KINDS = ("masks", "uncertainty")
_GOLDEN_TURN = 0.618  # of the colour wheel, which keeps any number of hues apart


class MaskFiles:
    def __init__(self, folder: Path, masks: Masks) -> None:
        self.folder = folder
        self._palette = None if are_shades(masks.values) else palette()
        self._taken: set[str] = set()
        self._claim_folders()
        if not all(name.isdigit() for name in masks.names[1:]):
            _write(folder / NAMES_FILE, "".join(f"{name}\n" for name in masks.names).encode(errors="replace"))

    def write(self, short_name: str, mask: NDArray[np.uint8], uncertainty: NDArray[np.float32]) -> list[Path]:
        """The paths of both files."""
        name = self._unused_name(PurePosixPath(short_name))
        pictures = Image.fromarray(mask), Image.fromarray((uncertainty * 255).round().astype(np.uint8))
        if self._palette:
            pictures[0].putpalette(self._palette)
        paths = [self.folder / kind / name for kind in _KINDS]
        for picture, path in zip(pictures, paths, strict=True):
            content = io.BytesIO()
            picture.save(content, "PNG")
            _write(path, content.getvalue())
        return paths

    def _claim_folders(self) -> None:
        """The mark lets a later run replace these files, and keeps them from being read as images."""
        folders = [self.folder / kind for kind in _KINDS]
        is_ours = (folders[0] / PREDICTED_MARK).exists()
        for path in () if is_ours else (*folders, self.folder / NAMES_FILE):
            if path.is_file() or (path.is_dir() and any(path.iterdir())):
                raise BranchifyError(
                    f"{path} exists and predict did not write it, so it may hold true labels. "
                    "Choose another --out (out= in Python)."
                )
        for folder in folders:
            _write(folder / PREDICTED_MARK, b"")

    def _unused_name(self, image: PurePosixPath) -> str:
        """a.jpg and a.png, or two files called a.jpg, must not share a mask."""
        stem = image.with_suffix("")
        names = chain([f"{stem}.png"], (f"{stem}-{number}.png" for number in count(2)))
        name = next(name for name in names if name_key(name) not in self._taken)
        self._taken.add(name_key(name))
        return name


def palette() -> list[int]:
    """Black for 0, white for what is unlabelled, and a hue for each class between."""
    hues = (colorsys.hsv_to_rgb(index * _GOLDEN_TURN % 1, 0.75, 1) for index in range(254))
    return [0, 0, 0, *(round(255 * part) for colour in hues for part in colour), 255, 255, 255]


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BranchifyError(f"Cannot make {path.parent}: {error.strerror}. Choose another place.") from error
    write_atomically(path, content)
