"""Write results over nothing but earlier results that nobody has changed.

Each folder that gets a result has a hidden list with the hash of every file that was written there.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from branchify._utils.atomic import drafting
from branchify._utils.checks import check_path
from branchify.errors import BranchifyError
from branchify.files.run_files import RunFiles

_LIST = ".branchify-written"


def check_result(
    given: object, suffixes: Collection[str], overwrite: bool = False, inputs: Iterable[object] = ()
) -> Path:
    """Before the work is done. Not even `overwrite` replaces one of the `inputs`, or a run's own file."""
    path = check_path(given)
    if path.suffix.lower() not in suffixes or not path.parent.is_dir() or path.is_dir():
        raise BranchifyError(f"{path} must end in {' or '.join(suffixes)}, in a folder that exists.")
    if RunFiles(path.parent).holds(path):
        raise BranchifyError(f"{path} is the run's own record. Choose another name.")
    files = (check_path(each) for each in inputs if isinstance(each, str | Path))
    if path.exists() and any(file.exists() and path.samefile(file) for file in files):
        raise BranchifyError(f"{path} is also an input, and would be lost. Choose another name.")
    if not overwrite:
        require_replaceable(path)
    return path


def require_replaceable(path: Path) -> None:
    if path.is_file() and _hash_of_file(path) not in _listed_in(path.parent):
        raise BranchifyError(
            f"{path} exists, and either branchify did not write it or it has been changed since. "
            "Choose another name, or pass overwrite=True to replace it."
        )


def write_result(path: Path, content: bytes) -> None:
    with drafting_result(path) as file:
        file.write(content)


@contextmanager
def drafting_result(path: Path) -> Iterator[BinaryIO]:
    with drafting(path) as file:
        yield file
        file.seek(0)
        _add_to_list(path.parent, _hash(file))  # first, so that a kill leaves no result unlisted


def note_as_result(path: Path) -> None:
    """For a file that was just written in another way."""
    _add_to_list(path.parent, _hash_of_file(path))


def _hash(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _hash_of_file(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return _hash(file)
    except OSError:
        return None


def _add_to_list(folder: Path, digest: str | None) -> None:
    with (folder / _LIST).open("a", encoding="ascii") as listing:
        print(digest, file=listing)


def _listed_in(folder: Path) -> frozenset[str]:
    listing = (folder / _LIST).resolve()
    return (
        _lines_of(listing, listing.stat().st_size, listing.stat().st_mtime_ns)
        if listing.exists()
        else frozenset()
    )


@lru_cache(maxsize=1)  # a folder of masks is checked file by file
def _lines_of(listing: Path, *_version: int) -> frozenset[str]:
    return frozenset(listing.read_text("ascii", errors="replace").split())
