"""A file's metadata: its format version, the libraries that wrote it, and the description of its model."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from branchify.errors import BranchifyError
from branchify.files import limits
from branchify.files.tensor_files import CHECKSUM_KEY

_VERSION_KEY = "branchify.format_version"
_LIBRARIES_KEY = "branchify.libraries"
MODEL_KEY = "branchify.model"
_LIBRARIES = ("branchify", "torch", "torchvision", "timm", "safetensors")


class OtherFormat(BranchifyError):
    """A whole file, of a kind or a version that this branchify does not read."""


@dataclass(frozen=True)
class Header:
    model: dict[str, Any]
    libraries: dict[str, str]


def _from_format_1(header: Header) -> Header:
    """It recorded no libraries, and only one version wrote it."""
    return replace(header, libraries={"branchify": "0.1.0"})


def _from_format_2(header: Header) -> Header:
    """Only the checksum differs, which now covers the header too."""
    return header


# The step at index i turns format i + 1 into the next. To change the format, append one.
MIGRATIONS: tuple[Callable[[Header], Header], ...] = (_from_format_1, _from_format_2)
FORMAT_VERSION = len(MIGRATIONS) + 1


@cache
def installed_libraries() -> dict[str, str]:
    found = {}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):  # a checkout that was not installed
            found[name] = version(name)
    return found


def write_header(model: dict[str, Any]) -> dict[str, str]:
    description = json.dumps(model, separators=(",", ":"))
    limits.parse(description)
    return {
        _VERSION_KEY: str(FORMAT_VERSION),
        _LIBRARIES_KEY: json.dumps(installed_libraries()),
        MODEL_KEY: description,
    }


def read_header(path: Path, metadata: dict[str, str]) -> Header:
    """In today's format, whichever the file has."""
    written_in = _format_version(path, metadata)
    header = Header(limits.parse(metadata[MODEL_KEY]), _libraries(metadata))
    for migrate in MIGRATIONS[written_in - 1 :]:
        header = migrate(header)
    return header


def library_changes(metadata: dict[str, str]) -> str:
    """A sentence to append to an error, or nothing if the installed libraries wrote the file."""
    installed, written = installed_libraries(), _libraries(metadata)
    changed = [name for name in installed if written.get(name, installed[name]) != installed[name]]
    listed = " and ".join(f"{name} {written[name]:.40} (here {installed[name]})" for name in changed)
    return f" It was written with {listed}, so installing that may help." if changed else ""


def _libraries(metadata: dict[str, str]) -> dict[str, str]:
    """They only inform, so a damaged entry does not keep a model from loading."""
    with suppress(ValueError, AttributeError, limits.TooLarge):
        written = limits.parse(metadata.get(_LIBRARIES_KEY, "{}"))
        return {name: text for name, text in written.items() if isinstance(text, str)}
    return {}


def _format_version(path: Path, metadata: dict[str, str]) -> int:
    if _VERSION_KEY not in metadata:
        raise OtherFormat(
            f"{path} was not written by branchify.save: it has weights but no model. "
            "Build the model and use its load_state_dict."
        )
    found = int(metadata[_VERSION_KEY])
    if found > FORMAT_VERSION:
        raise OtherFormat(
            f"{path} is from a newer branchify: it has format version '{found}', and this one reads up to "
            f"{FORMAT_VERSION}. Update your clone of branchify and install it again."
        )
    if found < 1:
        raise ValueError(f"there is no format {found}")
    if found > 2 and CHECKSUM_KEY not in metadata:
        raise ValueError("its checksum is missing")
    return found
