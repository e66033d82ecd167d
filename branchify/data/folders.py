"""Find images in folders, and read the names of splits."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

from branchify.errors import BranchifyError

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
_BESIDE_IMAGES = frozenset({".txt", ".xml", ".json", ".csv", ".bak", ".part", ".thm"})
_WITH_A_SIGNATURE = ("JPEG", "PNG", "WEBP", "GIF", "TIFF")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# A split's folder: train, Training, test_set, seg_test and the like.
_SPLIT = re.compile(rf"(?P<prefix>.*[_ -])?(?P<word>{'|'.join(SPLIT_WORDS)})([_ -]?(set|data|images))?")
UNSPLIT = "all"
PREDICTED_MARK = ".branchify-predicted"  # an empty file in each folder of pictures that `predict` wrote


def name_key(name: str) -> str:
    """The same for names that differ only in letter case, or in how the system stores accents."""
    return unicodedata.normalize("NFC", name).casefold()


def split_named(name: str) -> str | None:
    match = _SPLIT.fullmatch(name_key(name))
    return SPLIT_WORDS[match["word"]] if match else None


def split_prefix(name: str) -> str:
    """What comes before the split in its name: "seg_" for seg_train."""
    match = _SPLIT.fullmatch(name_key(name))
    return (match and match["prefix"]) or ""


def by_split(paths: Iterable[Path]) -> dict[str, Path]:
    """Those of the folders or files that are named after a split."""
    found: dict[str, Path] = {}
    for path in paths:
        split = split_named(path.name if path.is_dir() else path.stem)
        if split and (first := found.setdefault(split, path)) != path:
            raise BranchifyError(f"{first} and {path} are both the {split} split. Rename one.")
    return found


def is_run(folder: Path) -> bool:
    """Whether `train` wrote this folder. Its plots are not data."""
    return (folder / "run.json").is_file() and any(folder.glob("*.safetensors"))


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(folder / entry.name for entry in entries if is_visible(entry.name) and entry.is_dir())


def image_folders(folder: Path) -> list[Path]:
    """The subfolders that hold images, at any depth."""
    return [each for each in subfolders(folder) if any(images_in(each))]


def images_in(
    folder: Path, *, keep_unlistable: bool = False, _parents: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """The images at any depth, in the order of their names.

    The folders that `train` and `predict` wrote are passed over.
    With `keep_unlistable`, a folder that cannot be listed is given as if it were one, and fails when read.
    """
    real = folder.resolve()
    links_back = real in _parents
    try:
        is_output = is_run(folder) or (bool(_parents) and (folder / PREDICTED_MARK).exists())
        if links_back or is_output:
            return
        with os.scandir(folder) as entries:
            found = sorted((entry.name, entry.is_dir()) for entry in entries if is_visible(entry.name))
    except OSError:
        if not keep_unlistable:
            raise
        yield folder
        return
    for name, is_folder in found:
        path = folder / name
        if is_folder:
            yield from images_in(path, keep_unlistable=keep_unlistable, _parents=_parents | {real})
        elif is_image(path):
            yield path


def is_image(file: Path) -> bool:
    """By its suffix, or else by its first bytes, as for downloads such as `photo` or `photo.jpg_large`."""
    suffix = file.suffix.lower()
    if suffix in SUFFIXES or suffix in _BESIDE_IMAGES or not file.is_file():
        return suffix in SUFFIXES
    try:
        Image.open(file, formats=_WITH_A_SIGNATURE).close()
    except Image.DecompressionBombError:
        return True  # and is refused when it is read
    except OSError:
        return False
    return True
