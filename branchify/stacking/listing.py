"""From a folder or a list of paths to checkpoint files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from branchify._utils.checks import check_path, check_sequence
from branchify.errors import BranchifyError
from branchify.files.run_files import SNAPSHOTS

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
RESULT_NOTE = "branchify.stacked"  # marks what `branchify stack` wrote, which is not stacked again
MAX_CHECKPOINTS = 10_000
# What trainers save beside the weights.
_COMPANION = re.compile(
    r"(optim(izer)?|scheduler|scaler|training_args|rng_state)([-_]?(epoch|step)?[-_]?\d+)?"
)

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def list_files(paths: Paths) -> list[Path]:
    """A list keeps its order, and a folder gives its files in the order of training."""
    given = [paths] if isinstance(paths, str | os.PathLike) else check_sequence("paths", paths, "['a.pt']")
    files = []
    for path in map(check_path, given):
        if not path.exists():
            raise BranchifyError(f"{path} does not exist. Give checkpoint files, or their folder.")
        files += _in_folder(path) if path.is_dir() else [path]
    if not 1 <= len(files) <= MAX_CHECKPOINTS:
        raise BranchifyError(f"Give from 1 to {MAX_CHECKPOINTS:,} checkpoints; got {len(files):,}.")
    return files


def training_order(path: Path) -> tuple[bool, list[int | str]]:
    """epoch9 before epoch10, and then names such as `best` and `last`, which are usually copies."""
    parts = re.split("([0-9]+)", path.as_posix().lower())
    return not re.search("[0-9]", path.name), [int(p) if i % 2 else p for i, p in enumerate(parts)]


def _in_folder(folder: Path) -> list[Path]:
    if (folder / SNAPSHOTS).is_dir():
        folder = folder / SNAPSHOTS
    files = _checkpoints(folder, "*") or _checkpoints(folder, "**/*")
    if not files:
        raise BranchifyError(f"{folder} has no checkpoints: no file ends in {', '.join(SUFFIXES)}.")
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
        if path.suffix.lower() in SUFFIXES
        and not path.is_dir()
        and not _COMPANION.fullmatch(path.stem.lower())
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not is_result(path)
    ]


def is_result(path: Path) -> bool:
    try:
        with safe_open(path, framework="pt") as file:
            return RESULT_NOTE in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False
