"""Find images in folders, and read the names of splits."""

import os
import re
import unicodedata
from collections.abc import Iterator, Set
from pathlib import Path

from PIL import Image

HEIC_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
FIRST_SUFFIXES = frozenset(  # all that the first release read
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
)
# Pictures that Pillow cannot read, or only as a preview. They are refused by name, and not passed over.
FOREIGN_SUFFIXES = frozenset({".dcm", ".exr", ".jxl", ".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf"})
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF", "WMF"}  # of Pillow's formats
SUFFIXES = frozenset(
    {suffix for suffix, kind in Image.registered_extensions().items() if kind not in _NOT_PICTURES}
    | FIRST_SUFFIXES
    | HEIC_SUFFIXES
    | FOREIGN_SUFFIXES
)
# A split's folder: train, Training, test_set, seg_test and the like.
_SPLIT = re.compile(
    r"(?P<prefix>.*[_ -])?"
    r"((?P<train>train(ing)?)|(?P<test>test(ing)?)|(?P<val>val|valid|validation|eval|dev))"
    r"([_ -]?(set|data|images))?"
)
UNSPLIT = "all"
PREDICTED_MARK = ".branchify-predicted"  # an empty file in each folder of pictures that `predict` wrote


def name_key(name: str) -> str:
    """The same for names that differ only in letter case, or in how the system stores accents."""
    return unicodedata.normalize("NFC", name).casefold()


def split_named(name: str) -> str | None:
    match = _SPLIT.fullmatch(name_key(name))
    return next((split for split in ("train", "val", "test") if match and match[split]), None)


def split_prefix(name: str) -> str:
    """What comes before the split in its name: "seg_" for seg_train."""
    match = _SPLIT.fullmatch(name_key(name))
    return (match and match["prefix"]) or ""


def is_run(folder: Path) -> bool:
    """Whether `train` wrote this folder. Its plots are not data."""
    return (folder / "run.json").is_file() and any(folder.glob("*.safetensors"))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _is_visible(path.name) and path.is_dir())


def images_in(
    folder: Path,
    suffixes: Set[str] = SUFFIXES,
    *,
    skip_outputs: bool = True,
    keep_unlistable: bool = False,
    _parents: frozenset[Path] = frozenset(),
) -> Iterator[Path]:
    """The images at any depth, in the order of their names.

    Outputs are the folders that `train` and `predict` wrote.
    With `keep_unlistable`, a folder that cannot be listed is given as if it were one, and fails when read.
    """
    real = folder.resolve()
    links_back = real in _parents
    try:
        is_output = is_run(folder) or (bool(_parents) and (folder / PREDICTED_MARK).exists())
        if links_back or (skip_outputs and is_output):
            return
        with os.scandir(folder) as entries:
            found = sorted((entry.name, entry.is_dir()) for entry in entries if _is_visible(entry.name))
    except OSError:
        if not keep_unlistable:
            raise
        yield folder
        return
    for name, is_folder in found:
        path = folder / name
        if is_folder:
            yield from images_in(
                path,
                suffixes,
                skip_outputs=skip_outputs,
                keep_unlistable=keep_unlistable,
                _parents=_parents | {real},
            )
        elif path.suffix.lower() in suffixes:
            yield path
