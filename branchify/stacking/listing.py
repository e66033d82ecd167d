"""From a folder or a list of paths to checkpoint files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from branchify._utils.checks import check_path, check_sequence
from branchify.errors import BranchifyError
from branchify.files.origins import CHECKPOINT_SUFFIXES, Origin, origin_of, saved_model_file
from branchify.files.run_files import SNAPSHOTS, RunFiles
from branchify.files.tensor_files import metadata_of

RESULT_NOTE = "branchify.stacked"  # marks what `branchify stack` wrote, which a folder does not give again
MAX_CHECKPOINTS = 10_000
# What trainers save beside the weights.
_COMPANION = re.compile(
    r"(optim(izer)?|scheduler|scaler|training_args|rng_state)([-_]?(epoch|step)?[-_]?\d+)?"
)

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def list_files(paths: Paths) -> list[Path]:
    """A list keeps its order, and a folder gives its files in the order of training.

    A run gives its model, or its snapshots if it is all that is given.
    """
    given = (
        [paths] if isinstance(paths, str | os.PathLike) else list(check_sequence("paths", paths, "['a.pt']"))
    )
    files = []
    for path in map(check_path, given):
        if not path.exists():
            raise BranchifyError(f"{path} does not exist. Give checkpoint files, or their folder.")
        files += _files_of(path, is_alone=len(given) == 1)
    if not 1 <= len(files) <= MAX_CHECKPOINTS:
        raise BranchifyError(f"Give from 1 to {MAX_CHECKPOINTS:,} checkpoints; got {len(files):,}.")
    return files


def training_order(path: Path) -> tuple[bool, list[int | str]]:
    """epoch9 before epoch10, and then names such as `best` and `last`, which are usually copies."""
    parts = re.split("([0-9]+)", path.as_posix().lower())
    return not re.search("[0-9]", path.name), [int(p) if i % 2 else p for i, p in enumerate(parts)]


def _files_of(path: Path, is_alone: bool) -> list[Path]:
    origin, has_snapshots = origin_of(path), (path / SNAPSHOTS).is_dir()
    if origin is Origin.RUN and not (is_alone and has_snapshots):
        return [RunFiles(path).network_file()]
    if path.is_dir():
        return _in_folder(path / SNAPSHOTS if has_snapshots else path)
    return [saved_model_file(path) if origin in (Origin.ONNX, Origin.PROGRAM) else path]  # it refuses those


def _in_folder(folder: Path) -> list[Path]:
    runs = [path for path in folder.iterdir() if path.is_dir() and origin_of(path) is Origin.RUN]
    if runs:
        return sorted(
            [*(RunFiles(run).network_file() for run in runs), *_checkpoints(folder, "*")], key=training_order
        )
    files = _checkpoints(folder, "*") or _checkpoints(folder, "**/*")
    if not files:
        raise BranchifyError(
            f"{folder} has no checkpoints: no file ends in {', '.join(CHECKPOINT_SUFFIXES)}."
        )
    if len(folders := sorted({file.parent for file in files})) > 1:
        raise BranchifyError(
            f"{folder} has checkpoints in {len(folders)} folders, such as {folders[0]} and {folders[1]}. "
            "Name the folders or files that you mean."
        )
    return sorted(files, key=training_order)


def _checkpoints(folder: Path, pattern: str) -> list[Path]:
    return [
        path
        for path in folder.glob(pattern)
        if path.suffix.lower() in CHECKPOINT_SUFFIXES
        and not path.is_dir()
        and not _COMPANION.fullmatch(path.stem.lower())
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not is_result(path)
    ]


def is_result(path: Path) -> bool:
    return RESULT_NOTE in metadata_of(path)
