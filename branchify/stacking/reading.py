"""What a checkpoint file holds: its tensors, its loss, and what it records about its model."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import isfinite
from numbers import Real
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from branchify.core.info import ModelInfo
from branchify.errors import BranchifyError, summarise
from branchify.files.header import MODEL_KEY, read_header
from branchify.files.names import Names, NeedsSource
from branchify.files.run_files import SNAPSHOTS, RunFiles
from branchify.files.tensor_files import metadata_of, open_verified
from branchify.files.values import decode
from branchify.stacking.listing import Paths, list_files
from branchify.stacking.unpickle import unpickle

SNAPSHOT_NOTE = "branchify.snapshot"
FORMAT_VERSION = 1
_LOSS_KEYS = ("train_loss", "loss", "val_loss")
_DEEPEST = 8
_BYTES_AT_A_TIME = 2**20


@dataclass(frozen=True)
class Contents:
    tensors: dict[str, Tensor]  # the keys of nested dicts are joined with dots
    losses: dict[str, float]


def read(path: Path, verify: bool = True) -> Contents:
    """The tensors may be mapped from the file: copy what you keep. `verify` reads every byte of it."""
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path, verify)
        if verify and zipfile.is_zipfile(path):
            _verify_checksums(path)
        return _read_pickle(path)
    except BranchifyError:
        raise
    except Exception as error:
        # torch's own message advises turning the restriction off; the cause is behind it.
        cause = error.__context__ if "weights_only" in str(error) and error.__context__ else error
        raise BranchifyError(
            f"{path} is cut short, or is not a checkpoint that can be read safely ({summarise(cause)}). "
            "Copy it again, save its state_dict alone with torch's defaults, or leave it out."
        ) from error


def _verify_checksums(path: Path) -> None:
    """torch writes them, and does not check them when it loads."""
    with zipfile.ZipFile(path) as archive:
        # torch can be told to skip the checksums, and then writes zeros.
        for entry in (entry for entry in archive.infolist() if entry.CRC):
            try:
                with archive.open(entry) as content:
                    while content.read(_BYTES_AT_A_TIME):
                        pass
            except zipfile.BadZipFile as error:
                raise BranchifyError(
                    f"{path} is damaged: {entry.filename} does not match its checksum. "
                    "Copy it again, or leave it out."
                ) from error


def _read_safetensors(path: Path, verify: bool) -> Contents:
    with open_verified(path) if verify else safe_open(path, framework="pt") as file:
        note = json.loads((file.metadata() or {}).get(SNAPSHOT_NOTE, "{}"))
        if (version := note.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise BranchifyError(
                f"{path} has format version {version!r}, and this branchify reads version {FORMAT_VERSION}. "
                "Update your clone of branchify and install it again."
            )
        return Contents({key: file.get_tensor(key) for key in file.offset_keys()}, _losses(note))


def _read_pickle(path: Path) -> Contents:
    root = unpickle(path)
    if not (tensors := dict(_tensors(root))):
        raise BranchifyError(
            f"{path} holds no state dict. Leave it out or, if it is a whole model, save its state_dict()."
        )
    return Contents(tensors, _losses(root))


def _tensors(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and keys:
        yield ".".join(keys), value if is_lazy(value) else value.detach()
    elif isinstance(value, Mapping | list | tuple) and len(keys) < _DEEPEST:
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(inner, (*keys, str(key)))


def _losses(root: Any) -> dict[str, float]:
    found = {key: root.get(key) for key in _LOSS_KEYS} if isinstance(root, Mapping) else {}
    return {
        key: float(value.detach() if isinstance(value, Tensor) else value)
        for key, value in found.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def saved_model_of(path: Path) -> Path | None:
    """The file that has these weights' network: itself if `save` wrote it, or for a snapshot its run's."""
    run = RunFiles(path.parent.parent)
    is_of_a_run = path.parent.name == SNAPSHOTS and run.settings_file.exists()
    files = (path, run.model_file, run.checkpoint_file) if is_of_a_run else (path,)
    return next((file for file in files if MODEL_KEY in metadata_of(file)), None)


def recorded_info(path: Path) -> ModelInfo:
    """From the header alone, so that it needs none of the user's own layers."""
    if (file := saved_model_of(path)) is None:
        return ModelInfo()
    with open_verified(file) as opened:
        root = read_header(file, opened.metadata()).model
    holder, names = nn.Module(), Names(None)
    for name, value in root["attributes"].items():
        with suppress(NeedsSource):
            vars(holder)[name] = decode(value, names)
    return ModelInfo.of(holder)


def recorded_losses(paths: Paths) -> list[float]:
    """The loss stored in each file: a `Collector`'s, or an entry named train_loss, loss or val_loss."""
    files = list_files(paths)
    return common_loss(files, [read(file).losses for file in files])


def common_loss(files: list[Path], losses: list[dict[str, float]]) -> list[float]:
    """Under one name for all files, since a training loss and a validation loss do not compare."""
    key = max(_LOSS_KEYS, key=lambda key: sum(key in found for found in losses))
    for file, found in zip(files, losses, strict=True):
        if key not in found:
            raise BranchifyError(f"{file} has no recorded {key}. Measure the losses on data instead.")
        if not isfinite(found[key]) or found[key] < 0:
            raise BranchifyError(f"{file} records a {key} of {found[key]}. Leave that file out.")
    return [found[key] for found in losses]


def have_losses(losses: list[dict[str, float]]) -> bool:
    return any(all(key in found for found in losses) for key in _LOSS_KEYS)
