"""Where a training run keeps its files, for everything that reads one."""

import json
from pathlib import Path
from typing import Any

from branchify.errors import BranchifyError, summarise
from branchify.files.tensor_files import CHECKSUM_KEY, OF_EVERYTHING, metadata_of

FORMAT_VERSION = 1
SNAPSHOTS = "snapshots"
_MADE_FROM = "branchify.made_from"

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

    def holds(self, file: Path) -> bool:
        """Whether this is a run, and the file is one that only `train` and `calibrate` may write."""
        own = self.settings_file, self.checkpoint_file, self.metrics_file, self.model_file, self.best_file
        names = [path.name for path in (*own, self.predictor_file)]
        return self.settings_file.exists() and file.name.lower() in names

    def stands_for(self) -> Path:
        """What the folder means to every verb: its predictor if it has one, and otherwise its model."""
        network = self.network_file()
        if not self.predictor_file.exists():
            return network
        tie = metadata_of(self.predictor_file).get(_MADE_FROM)
        if tie is not None and tie != _described(network):
            raise BranchifyError(
                f"{self.predictor_file} was calibrated for another model than {network} now is. "
                "Delete that predictor, and calibrate the run again."
            )
        return self.predictor_file

    def network_file(self) -> Path:
        """The model that the run's predictor was made from: its result, unless the user chose another."""
        self._require_finished()
        name = metadata_of(self.predictor_file).get(_MADE_FROM, "").rpartition(" ")[0]
        return self.path / Path(name).name if name else self.model_file

    def has_users_predictor(self) -> bool:
        """One that `save` put there. Those of earlier releases have no tie, and cannot be told apart."""
        metadata = metadata_of(self.predictor_file)
        return _MADE_FROM not in metadata and metadata.get(CHECKSUM_KEY, "").startswith(OF_EVERYTHING)

    def tie_to(self, model_file: Path) -> dict[str, str]:
        """Metadata for the run's predictor, which the folder stands for only while that file is the same."""
        self._require_finished()
        if not model_file.parent.samefile(self.path) or model_file.name == self.predictor_file.name:
            raise BranchifyError(
                f"{self.predictor_file} would stand for the run, so it must be made from one of the run's "
                f"own models, such as {self.model_file.name}. Choose another name."
            )
        return {_MADE_FROM: _described(model_file)}

    def _require_finished(self) -> None:
        self.read_settings()
        if not self.model_file.exists():
            raise BranchifyError(
                f"The run in {self.path} has not finished. Train it again with resume=True, "
                f"or give {self.checkpoint_file.name} in it."
            )


def _described(model_file: Path) -> str:
    return f"{model_file.name} {metadata_of(model_file).get(CHECKSUM_KEY)}"
