"""Where a training run keeps its files, for everything that reads one."""

import json
from pathlib import Path
from typing import Any

from branchify._utils.checks import check_path
from branchify.errors import BranchifyError, summarise

FORMAT_VERSION = 1
SNAPSHOTS = "snapshots"

History = list[dict[str, float | None]]


class RunFiles:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_file = path / "run.json"
        self.checkpoint_file = path / "checkpoint.safetensors"
        self.metrics_file = path / "metrics.csv"
        self.model_file = path / "model.safetensors"
        self.best_file = path / "best.safetensors"
        self.stack_file = path / "stack.safetensors"
        self.predictor_file = path / "predictor.safetensors"
        self.snapshots = path / SNAPSHOTS

    def read_settings(self) -> dict[str, Any]:
        try:
            settings: dict[str, Any] = json.loads(self.settings_file.read_bytes())
            version = settings["format_version"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BranchifyError(
                f"{self.settings_file} is not the settings of a run ({summarise(error)}). "
                "Give a folder that branchify train made, or a new one to train into."
            ) from error
        if version != FORMAT_VERSION:
            raise BranchifyError(
                f"{self.path} has format version {version!r}, and this branchify reads version "
                f"{FORMAT_VERSION}. Update your clone of branchify and install it again."
            )
        return settings


def model_file_of(run: object) -> Path:
    """`run` is a run's folder, or a model file itself."""
    path = check_path(run)
    if not path.exists():
        raise BranchifyError(f"{path} does not exist. Give a saved model, or the folder that train wrote to.")
    if not path.is_dir():
        return path
    folder = RunFiles(path)
    folder.read_settings()
    if not folder.model_file.exists():
        raise BranchifyError(
            f"The run in {path} has not finished. Repeat its command with --resume, "
            f"or give {folder.checkpoint_file.name} in it."
        )
    return folder.model_file
